//! The protocol's wire on a real device: a UD queue pair and its send buffers.

use super::Sizes;
use crate::port::{Address, Port};
use crate::verbs::{self, AddressHandle, Buffers, Channel, CompletionQueue, Inbox};
use crate::verbs::{Operation, QueuePair, Shape, Work};
use ibverbs_sys::ibv_qp_cap;
use polyrail_plugin_api::{Error, Result};
use polyrail_plugin_kit::reliable::Wire;
use std::{collections::VecDeque, sync::Arc};

/// One send in this many asks for a completion.
const SIGNAL_EVERY: u64 = 16;
/// Buffers that messages may not take, so that acknowledgements always leave.
const RESERVE: usize = 2 * SIGNAL_EVERY as usize;

pub struct Route {
    path: AddressHandle,
    pair: u32,
}

pub struct Packet {
    buffer: u32,
    length: usize,
    /// The last send that had the device read the buffer.
    last_read: u64,
}

pub struct Nic {
    pub pair: QueuePair,
    pub address: Address,
    /// Why nothing more can be sent.
    pub broken: Option<Error>,
    port: Arc<Port>,
    completions: CompletionQueue,
    buffers: Buffers,
    /// Oldest first, as the device may still be reading the newest.
    free: VecDeque<Packet>,
    posted: u64,
    finished: u64,
    depth: u64,
}

impl Nic {
    pub fn new(
        port: &Arc<Port>,
        channel: &Arc<Channel>,
        inbox: &Inbox,
        sizes: Sizes,
    ) -> Result<Self> {
        // Room for each buffer to be resent while it is still queued.
        let depth = 2 * sizes.sends;
        let completions = CompletionQueue::new(channel, depth)?;
        let pair = QueuePair::new(Shape {
            sends: &completions,
            receives: &inbox.completions,
            shared: None,
            capacity: ibv_qp_cap {
                max_send_wr: depth as u32,
                max_recv_wr: sizes.receives as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: port.options.inline,
            },
        })?;
        pair.start_datagrams(port.number, port.pkey_index)?;
        let unused = |buffer| Packet {
            buffer,
            length: 0,
            last_read: 0,
        };
        Ok(Self {
            address: Address {
                place: port.place,
                pair: pair.number,
                nonce: verbs::nonce()?,
            },
            pair,
            broken: None,
            port: port.clone(),
            completions,
            buffers: Buffers::new(&port.domain, sizes.sends, sizes.packet)?,
            free: (0..sizes.sends as u32).map(unused).collect(),
            posted: 0,
            finished: 0,
            depth: depth as u64,
        })
    }

    /// Learns which sends the device has finished.
    pub fn collect(&mut self) {
        while let Some(completion) = self.completions.take() {
            self.finished = completion.wr_id();
            if let Some(error) = verbs::failure(&completion) {
                self.broken.get_or_insert(error);
            }
        }
    }
}

impl Wire for Nic {
    type Route = Route;
    type Packet = Packet;
    const TIMEOUT_SETTING: &str = "ib.timeout";

    fn address(&self) -> Vec<u8> {
        self.address.to_bytes()
    }

    fn route(&mut self, address: &[u8]) -> Result<(Route, u64)> {
        let Address { place, pair, nonce } = Address::parse(address)?;
        self.port.reach(&place)?;
        let path = AddressHandle::new(&self.port.domain, self.port.path(&place));
        let path = path.map_err(|error| {
            Error::unreachable(format!(
                "cannot find a path from {} to {}: {error}; check the route and ib.gid_index",
                self.port.place.gid.to_canonical(),
                place.gid.to_canonical()
            ))
        })?;
        Ok((Route { path, pair }, nonce))
    }

    #[inline]
    fn compose(
        &mut self,
        urgent: bool,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Option<Packet> {
        if !urgent && self.free.len() <= RESERVE {
            return None;
        }
        let last_read = self.free.front()?.last_read;
        if last_read > self.finished {
            self.collect();
        }
        if last_read > self.finished {
            return None;
        }
        let packet = self.free.pop_front()?;
        write(&mut self.buffers.bytes(packet.buffer)[..length]);
        Some(Packet { length, ..packet })
    }

    #[inline]
    fn transmit(&mut self, route: &Route, packet: &mut Packet) {
        if self.posted - self.finished >= self.depth {
            self.collect();
            if self.posted - self.finished >= self.depth {
                // As good as lost on the way.
                return;
            }
        }
        self.posted += 1;
        let inline = packet.length <= self.pair.inline;
        if !inline {
            packet.last_read = self.posted;
        }
        let work = Work {
            operation: Operation::Datagram {
                path: &route.path,
                pair: route.pair,
            },
            pieces: &[self.buffers.piece(packet.buffer, packet.length)],
            inline,
        };
        // At least `RESERVE` sends come between a buffer's release and its reuse, so one of them
        // tells that it is finished.
        let signalled = self.posted.is_multiple_of(SIGNAL_EVERY);
        // SAFETY: the buffer is registered, and is not written again until this send has finished.
        if let Err(error) = unsafe { self.pair.post(self.posted, work, signalled) } {
            let error = Error::failed(format!("cannot post a datagram: {error}"));
            self.broken.get_or_insert(error);
        }
    }

    #[inline]
    fn recycle(&mut self, packet: Packet) {
        self.free.push_back(packet);
    }
}
