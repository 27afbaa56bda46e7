//! Owners of the connection manager's channel and ids.

use super::ffi;
use crate::options::Options;
use crate::reliable::{BUSY_RETRIES, RECEIVER_BUSY_WAIT, RETRIES};
use crate::verbs::{Domain, QueuePair, Raw, checked, text};
use ibverbs_sys::{ibv_access_flags, ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_state::*};
use polyrail_plugin_api::{Context, Error, Result};
use rustix::net::{SocketAddrAny, addr::SocketAddrArg};
use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, net::SocketAddr, ptr::null, ptr::null_mut};

const BACKLOG: c_int = 1024;
const RESOLVE_MILLISECONDS: c_int = 5000;

pub struct Channel(Raw<ffi::EventChannel>);

/// Something that happened to the id with this tag.
pub struct Event {
    pub tag: usize,
    pub kind: c_int,
    status: c_int,
    /// The id of a connection request, whose `tag` is its listener's.
    pub arrival: Option<Id>,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        // SAFETY: the call takes nothing.
        let channel = Self(
            Raw::new(unsafe { ffi::rdma_create_event_channel() }).map_err(|error| {
                Error::unavailable(format!(
                    "cannot open the RDMA connection manager: {error}; it needs an RDMA device and \
                 `modprobe rdma_ucm`"
                ))
            })?,
        );
        rustix::io::ioctl_fionbio(&channel, true).context("cannot set up an event channel")?;
        Ok(Arc::new(channel))
    }

    pub fn next_event(self: &Arc<Self>) -> Option<Event> {
        let mut raw = null_mut();
        // SAFETY: the channel is live, and so are an event and its ids until it is acknowledged.
        unsafe {
            checked(ffi::rdma_get_cm_event(self.0.get(), &raw mut raw)).ok()?;
            let ffi::Event {
                id,
                listener,
                kind,
                status,
            } = raw.read();
            let arrived = kind == ffi::CONNECT_REQUEST;
            let tag = (*if arrived { listener } else { id }).context as usize;
            ffi::rdma_ack_cm_event(raw);
            let arrival = Raw::new(id).ok().filter(|_| arrived).map(|raw| Id {
                raw,
                _channel: self.clone(),
            });
            Some(Event {
                tag,
                kind,
                status,
                arrival,
            })
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.0.get()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its ids hold it, so they are gone.
        unsafe { ffi::rdma_destroy_event_channel(self.0.get()) };
    }
}

impl Event {
    /// The event as the reason that a connection ended.
    pub fn error(&self) -> Error {
        // SAFETY: the library has a static name for every kind.
        let name = unsafe { text(ffi::rdma_event_str(self.kind)) };
        Error::unreachable(match self.kind {
            ffi::DISCONNECTED => "the peer closed the connection".into(),
            ffi::REJECTED => {
                "nothing listens there through RDMA, or it refused the connection".into()
            }
            _ => format!(
                "RDMA does not reach that address ({name}: {})",
                io::Error::from_raw_os_error(self.status.abs())
            ),
        })
    }
}

/// A listener or one end of a connection. Dropping it refuses or ends the connection.
pub struct Id {
    raw: Raw<ffi::Id>,
    _channel: Arc<Channel>,
}

impl Id {
    pub fn new(channel: &Arc<Channel>, tag: usize) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the channel is live, and the library never follows the context.
        checked(unsafe {
            ffi::rdma_create_id(channel.0.get(), &raw mut raw, tag as _, ffi::PORT_SPACE_TCP)
        })
        .context("cannot make an RDMA connection id")?;
        Ok(Self {
            raw: Raw::new(raw)?,
            _channel: channel.clone(),
        })
    }

    pub fn set_tag(&mut self, tag: usize) {
        // SAFETY: the id is live, and this field is its user's.
        unsafe { (*self.raw.get()).context = tag as _ };
    }

    pub fn listen(&self, address: SocketAddr) -> io::Result<()> {
        // SAFETY: the id is live and the address outlives the call.
        unsafe {
            checked(ffi::rdma_bind_addr(
                self.raw.get(),
                address.as_any().as_ptr().cast(),
            ))?;
            checked(ffi::rdma_listen(self.raw.get(), BACKLOG))
        }
    }

    pub fn resolve_address(&self, from: Option<SocketAddr>, to: SocketAddr) -> io::Result<()> {
        let (from, to) = (from.map(|from| from.as_any()), to.as_any());
        let from = from.as_ref().map_or(null(), |from| from.as_ptr().cast());
        // SAFETY: the id is live and the addresses outlive the call.
        checked(unsafe {
            ffi::rdma_resolve_addr(
                self.raw.get(),
                from,
                to.as_ptr().cast(),
                RESOLVE_MILLISECONDS,
            )
        })
    }

    pub fn resolve_route(&self) -> Result<()> {
        // SAFETY: the id is live.
        checked(unsafe { ffi::rdma_resolve_route(self.raw.get(), RESOLVE_MILLISECONDS) })
            .context("cannot find an RDMA route")
    }

    /// Tells the device that the id is bound to from other devices.
    pub fn device(&self) -> usize {
        // SAFETY: the id is live.
        unsafe { (*self.raw.get()).verbs as usize }
    }

    /// A new protection domain on that device.
    pub fn new_domain(&self) -> Result<Domain> {
        // SAFETY: the id is live, and the library keeps a device open for as long as it exists.
        unsafe { Domain::within((*self.raw.get()).verbs) }
    }

    /// The local and the remote address.
    pub fn ends(&self) -> [Option<SocketAddr>; 2] {
        // SAFETY: the id is live, and its addresses are zeroed or filled in.
        unsafe {
            let id = &*self.raw.get();
            [&raw const id.source, &raw const id.destination].map(|address| {
                let length = size_of::<libc::sockaddr_in6>() as _;
                SocketAddrAny::read(address.cast(), length).try_into().ok()
            })
        }
    }

    /// Asks for a connection for `pair`, or accepts the one that was asked for.
    pub fn offer(&self, pair: &QueuePair, accepts: bool) -> Result<()> {
        let mut parameters = ffi::Parameters {
            retry_count: RETRIES,
            rnr_retry_count: BUSY_RETRIES,
            srq: 1,
            qp_num: pair.number,
            ..Default::default()
        };
        let call = if accepts {
            ffi::rdma_accept
        } else {
            ffi::rdma_connect
        };
        // SAFETY: the id is live and the parameters outlive the call.
        checked(unsafe { call(self.raw.get(), &raw mut parameters) })
            .context("cannot connect through RDMA")
    }

    /// Makes `pair` ready to talk to the peer, once the peer's request or reply has come.
    pub fn join(&self, pair: &QueuePair, options: &Options) -> Result<()> {
        for qp_state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut attributes, mut mask) = (
                ibv_qp_attr {
                    qp_state,
                    ..Default::default()
                },
                0,
            );
            // SAFETY: the id is live and the pointers outlive the call.
            checked(unsafe {
                ffi::rdma_init_qp_attr(self.raw.get(), &raw mut attributes, &raw mut mask)
            })
            .context("cannot learn the path to the peer")?;
            // The write is for probes; no memory of this domain is open to peers.
            attributes.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
            attributes.min_rnr_timer = RECEIVER_BUSY_WAIT;
            attributes.timeout = options.retry_exponent();
            pair.modify(attributes, ibv_qp_attr_mask(mask as _))?;
        }
        Ok(())
    }

    /// Tells the accepting side that this one is ready.
    pub fn establish(&self) -> Result<()> {
        // SAFETY: the id is live.
        checked(unsafe { ffi::rdma_establish(self.raw.get()) }).context("cannot finish connecting")
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the id is live, and each of its events was acknowledged when it was read.
        unsafe { ffi::rdma_destroy_id(self.raw.get()) };
    }
}
