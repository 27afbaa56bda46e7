//! The protocol's wire on a real device: a UD queue pair and its send buffers.

use super::Sizes;
use super::paths::{Path, Paths};
use crate::port::{Address, Port};
use crate::verbs::{self, Buffers, Channel, CompletionQueue, Inbox};
use crate::verbs::{Operation, QueuePair, Shape, Work};
use ibverbs_sys::ibv_qp_cap;
use polyrail_plugin_api::{Error, Result};
use polyrail_plugin_kit::reliable::Wire;
use std::time::{Duration, Instant};
use std::{collections::VecDeque, sync::Arc};

/// One send in this many asks for a completion.
const SIGNAL_EVERY: u64 = 16;
/// Buffers that messages may not take, so that acknowledgements always leave.
const RESERVE: usize = 2 * SIGNAL_EVERY as usize;
pub const FIRST_BUFFERS: usize = 8;
/// A send queue empties at the speed of the wire, with no help from any peer. If it has not moved
/// in this time, the port is paused.
const QUEUE_PATIENCE: Duration = Duration::from_millis(2);

pub struct Route {
    path: Arc<Path>,
    pair: u32,
    nonce: u64,
}

impl Route {
    pub fn address(&self) -> Address {
        Address {
            place: self.path.place,
            pair: self.pair,
            nonce: self.nonce,
        }
    }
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
    /// The queue pair has stopped at an error, and must be [restarted](Self::restart).
    pub is_halted: bool,
    /// What is sent meanwhile counts as lost.
    pub is_port_down: bool,
    port: Arc<Port>,
    paths: Paths,
    completions: CompletionQueue,
    buffers: Buffers,
    /// Oldest first, as the device may still be reading the newest.
    free: VecDeque<Packet>,
    posted: u64,
    finished: u64,
    /// `finished`, when the queue was last waited for in vain.
    stuck_at: Option<u64>,
    depth: u64,
}

impl Nic {
    pub fn new(
        port: &Arc<Port>,
        channel: &Arc<Channel>,
        inbox: &Inbox,
        sizes: Sizes,
    ) -> Result<Self> {
        let completions = CompletionQueue::new(channel, sizes.queue)?;
        let pair = QueuePair::new(Shape {
            reliable: false,
            sends: &completions,
            receives: &inbox.completions,
            shared: None,
            capacity: ibv_qp_cap {
                max_send_wr: sizes.queue as u32,
                max_recv_wr: sizes.receives.most as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: port.options.inline.min(sizes.packet as u32),
            },
        })?;
        pair.start_datagrams(port.number, port.pkey_index)?;
        Ok(Self {
            address: Address {
                place: port.place,
                pair: pair.number,
                nonce: verbs::nonce()?,
            },
            pair,
            broken: None,
            is_halted: false,
            is_port_down: !port.is_active(),
            port: port.clone(),
            paths: Paths::default(),
            completions,
            buffers: Buffers::new(&port.domain, FIRST_BUFFERS..=sizes.sends, sizes.packet)?,
            free: (0..FIRST_BUFFERS as u32).map(unused).collect(),
            posted: 0,
            finished: 0,
            stuck_at: None,
            depth: sizes.queue as u64,
        })
    }

    pub fn pinned_bytes(&self) -> usize {
        self.buffers.pinned_bytes()
    }

    /// Learns which sends the device has finished.
    pub fn collect(&mut self) {
        while let Some(completion) = self.completions.take() {
            self.finished = self.finished.max(completion.wr_id());
            self.is_halted |= !completion.is_valid();
        }
    }

    /// Brings a halted queue pair up again under the same number, with nothing posted. To the
    /// protocol that is only a loss of packets.
    pub fn restart(&mut self) -> Result<()> {
        self.pair.reset()?;
        self.collect();
        (self.finished, self.is_halted) = (self.posted, false);
        (self.pair).start_datagrams(self.port.number, self.port.pkey_index)
    }

    /// Whether the device has finished the send `serial`, or does so in a moment.
    #[inline]
    fn has_finished(&mut self, serial: u64) -> bool {
        serial <= self.finished || self.wait_for(serial)
    }

    fn wait_for(&mut self, serial: u64) -> bool {
        let mut since = None;
        loop {
            self.collect();
            if serial <= self.finished || self.stuck_at == Some(self.finished) {
                return serial <= self.finished;
            }
            if since.get_or_insert_with(Instant::now).elapsed() > QUEUE_PATIENCE {
                self.stuck_at = Some(self.finished);
            }
        }
    }

    #[inline]
    fn has_room(&mut self) -> bool {
        self.has_finished((self.posted + 1).saturating_sub(self.depth))
    }

    #[cold]
    fn grow(&mut self) -> bool {
        let new = self.buffers.grow();
        new.clone().for_each(|it| self.free.push_front(unused(it)));
        !new.is_empty()
    }
}

fn unused(buffer: u32) -> Packet {
    Packet {
        buffer,
        length: 0,
        last_read: 0,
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
        let path = self.paths.find(&self.port, place)?;
        Ok((Route { path, pair, nonce }, nonce))
    }

    #[inline]
    fn spare(&self) -> usize {
        (self.free.len() + self.buffers.most() - self.buffers.count()).saturating_sub(RESERVE)
    }

    #[inline]
    fn compose(
        &mut self,
        urgent: bool,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Option<Packet> {
        while !urgent && self.free.len() <= RESERVE {
            self.grow().then_some(())?;
        }
        let last_read = self.free.front()?.last_read;
        // A send that is not followed by a signalled one is never known to have finished.
        let is_knowable = last_read <= self.posted - self.posted % SIGNAL_EVERY;
        let is_free = last_read <= self.finished || (is_knowable && self.wait_for(last_read));
        if !(is_free || self.grow()) || !self.has_room() {
            return None;
        }
        let packet = self.free.pop_front()?;
        write(&mut self.buffers.bytes(packet.buffer)[..length]);
        Some(Packet { length, ..packet })
    }

    #[inline]
    fn transmit(&mut self, route: &Route, packet: &mut Packet) {
        // In each of these cases the packet is as good as lost on the way.
        if self.is_port_down || self.is_halted || !self.has_room() {
            return;
        }
        let Some(path) = route.path.handle(&self.port) else {
            return;
        };
        let (serial, inline) = (self.posted + 1, packet.length <= self.pair.inline);
        let work = Work {
            operation: Operation::Datagram {
                path,
                pair: route.pair,
            },
            pieces: &[self.buffers.piece(packet.buffer, packet.length)],
            inline,
        };
        // SAFETY: the buffer is registered, and is not written again until this send has finished.
        let posted = unsafe {
            self.pair
                .post(serial, work, serial.is_multiple_of(SIGNAL_EVERY))
        };
        if posted.is_err() {
            self.is_halted = true;
            return;
        }
        self.posted = serial;
        if !inline {
            packet.last_read = serial;
        }
    }

    #[inline]
    fn recycle(&mut self, packet: Packet) {
        self.free.push_back(packet);
    }
}
