//! An open device with its protection domain.

use super::receipts::Receipts;
use super::{Raw, checked, newer, nonce, text};
use ibverbs_sys::*;
use polyrail_plugin_api::{Context, Error, Result};
use polyrail_plugin_kit::Process;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{io, os::fd::BorrowedFd, path::PathBuf};

pub struct Domain {
    pub(super) context: Raw<ibv_context>,
    pub(super) protection: Raw<ibv_pd>,
    owns_context: bool,
    pub name: String,
    /// The device's folder in sysfs.
    pub path: PathBuf,
    /// Tells this domain's keys from those of every other.
    pub identity: u64,
    pub limits: ibv_device_attr,
    pub receipts: Receipts,
}

/// Something that a device has reported.
#[derive(Clone)]
pub struct Fault {
    pub scope: Scope,
    pub reason: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Device,
    /// It has gone down or come up, which ends no connection.
    Port(u8),
    QueuePair(u32),
    /// This halted queue pair will take no more buffers from its shared queue.
    Drained(u32),
}

impl Domain {
    /// Gives every device with its name. A process opens each once, so that one registration serves
    /// all the transports.
    pub fn open_all() -> Result<Vec<(String, Result<Arc<Self>>)>> {
        static OPEN: Mutex<Vec<(Process, Weak<Domain>)>> = Mutex::new(Vec::new());
        let mut known = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|(process, domain)| !process.is_inherited() && domain.strong_count() > 0);
        newer::protect_from_forks();
        let mut count = 0;
        // SAFETY: `count` outlives the call.
        let list = Raw::new(unsafe { ibv_get_device_list(&raw mut count) }).map_err(|error| {
            Error::unavailable(match error.raw_os_error() {
                Some(libc::ENOSYS) => "the kernel has no RDMA support loaded; if this machine has \
                    an RDMA device, install rdma-core and run `modprobe ib_uverbs`"
                    .into(),
                _ => format!("cannot list RDMA devices: {error}; check that `ibv_devices` works"),
            })
        })?;
        // SAFETY: the list has `count` devices, and those that were opened outlive it.
        let devices = unsafe {
            let open = |&device| {
                let is_it = |it: &Arc<Self>| (*it.context.get()).device == device;
                let found = known.iter().filter_map(|it| it.1.upgrade()).find(is_it);
                let domain = found.map(Ok).unwrap_or_else(|| {
                    let domain = Arc::new(Self::open(device)?);
                    known.push((Process::current(), Arc::downgrade(&domain)));
                    Ok(domain)
                });
                (text(ibv_get_device_name(device)), domain)
            };
            let devices = std::slice::from_raw_parts(list.get(), count as usize);
            let devices = Vec::from_iter(devices.iter().map(open));
            ibv_free_device_list(list.get());
            devices
        };
        if devices.is_empty() {
            return Err(Error::unavailable(
                "there is no RDMA device; if `rdma link` shows one, install ibverbs-providers \
                 and make /dev/infiniband visible",
            ));
        }
        Ok(devices)
    }

    /// # Safety
    /// `device` must be in a list that has not been freed.
    unsafe fn open(device: *mut ibv_device) -> Result<Self> {
        // SAFETY: the caller's promise; the context is closed either here or by `drop`.
        unsafe {
            let context = Raw::new(ibv_open_device(device))
                .context("cannot open it (it needs read and write access to /dev/infiniband)")?;
            let mut domain = Self::within(context.get()).inspect_err(|_| {
                ibv_close_device(context.get());
            })?;
            domain.owns_context = true;
            rustix::io::ioctl_fionbio(domain.faults(), true).context("cannot read its events")?;
            Ok(domain)
        }
    }

    /// A new protection domain in a context that something else opened.
    ///
    /// # Safety
    /// `context` must stay open until the domain is dropped.
    pub unsafe fn within(context: *mut ibv_context) -> Result<Self> {
        let (identity, mut limits) = (nonce()?, ibv_device_attr::default());
        let context = Raw::new(context).context("the device is not open")?;
        // SAFETY: the caller's promise, which covers the context's device too.
        unsafe {
            let device = (*context.get()).device;
            if (*device).transport_type != IBV_TRANSPORT_IB {
                return Err(Error::unavailable(
                    "it is neither InfiniBand nor RoCE; for AWS EFA, install the ofi module",
                ));
            }
            checked(ibv_query_device(context.get(), &raw mut limits))
                .context("cannot query the device")?;
            Ok(Self {
                protection: Raw::new(ibv_alloc_pd(context.get()))
                    .context("cannot allocate a protection domain")?,
                context,
                owns_context: false,
                name: text(ibv_get_device_name(device)),
                path: text((*device).ibdev_path.as_ptr()).into(),
                identity,
                limits,
                receipts: Receipts::default(),
            })
        }
    }

    pub fn port(&self, port: u8) -> Result<ibv_port_attr> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the call takes an older form of the struct, which is a prefix of this one.
        checked(unsafe { ibv_query_port(self.context.get(), port, (&raw mut attributes).cast()) })
            .context("cannot query the port")?;
        Ok(attributes)
    }

    /// The GID at `index`, with its type, unless that entry is empty.
    pub fn gid(&self, port: u8, index: u8) -> Option<([u8; 16], ibv_gid_type)> {
        let (mut entry, context) = (ibv_gid_entry::default(), self.context.get());
        // SAFETY: the context is live, `entry` outlives the calls, and any bytes are a valid GID.
        unsafe {
            if let Some(result) = newer::query_gid(context, port, index, &mut entry) {
                return checked(result)
                    .ok()
                    .map(|()| (entry.gid.raw, entry.gid_type));
            }
            checked(ibv_query_gid(
                context,
                port,
                index.into(),
                &raw mut entry.gid,
            ))
            .ok()?;
            let file = format!("ports/{port}/gid_attrs/types/{index}");
            let kind = match std::fs::read_to_string(self.path.join(file)) {
                Ok(kind) if kind.trim() == "RoCE v2" => IBV_GID_TYPE_ROCE_V2,
                _ => IBV_GID_TYPE_IB,
            };
            (entry.gid.raw[8..] != [0; 8]).then_some((entry.gid.raw, kind))
        }
    }

    pub fn pkey(&self, port: u8, index: u16) -> io::Result<u16> {
        let mut key = 0;
        // SAFETY: `key` outlives the call.
        checked(unsafe { ibv_query_pkey(self.context.get(), port, index.into(), &raw mut key) })?;
        Ok(u16::from_be(key))
    }

    /// Readable when [`next_fault`](Self::next_fault) has events to read.
    pub fn faults(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.context.get()).async_fd) }
    }

    /// Reads the device's events, up to the first that matters.
    pub fn next_fault(&self) -> Option<Fault> {
        loop {
            let mut event = ibv_async_event::default();
            // SAFETY: an event's type says which element it has, and its queue pair cannot be
            // destroyed until it is acknowledged.
            let (scope, what) = unsafe {
                checked(ibv_get_async_event(self.context.get(), &raw mut event)).ok()?;
                let scope = match event.event_type {
                    IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => {
                        Some(Scope::Device)
                    }
                    IBV_EVENT_PORT_ERR | IBV_EVENT_PORT_ACTIVE => {
                        Some(Scope::Port(event.element.port_num as u8))
                    }
                    IBV_EVENT_QP_LAST_WQE_REACHED => {
                        Some(Scope::Drained((*event.element.qp).qp_num))
                    }
                    IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                        Some(Scope::QueuePair((*event.element.qp).qp_num))
                    }
                    _ => None,
                };
                ibv_ack_async_event(&raw mut event);
                (scope, text(ibv_event_type_str(event.event_type)))
            };
            if let Some(scope) = scope {
                let reason = format!("{} reported: {what}", self.name);
                return Some(Fault { scope, reason });
            }
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: everything made from the domain holds it, so all of that is gone.
        unsafe {
            ibv_dealloc_pd(self.protection.get());
            if self.owns_context {
                ibv_close_device(self.context.get());
            }
        }
    }
}
