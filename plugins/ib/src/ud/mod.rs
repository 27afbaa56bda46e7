//! The `ud` transport: one queue pair for the messages of all peers, and a bounded number of RC
//! queue pairs, opened on demand, for puts, gets and atomics.

mod borrower;
mod lender;
#[cfg(test)]
mod scale;
mod seats;

use crate::datagram::{Event, FIRST_WINDOW, HEADER, Hub, Name, Sizes, WINDOW, is_aside};
use crate::port::{Address, Port};
use crate::rdma::{LATENCY_NS, Need, Rdma};
use crate::reliable::{Doubts, Engine, LinkId};
use crate::verbs::{Growth, check_memlock};
use borrower::Borrower;
use lender::Lender;
use polyrail_plugin_api::optional::{Delivery, Position, Stalls, Wakeup};
use polyrail_plugin_api::report::{Counter, Counters};
use polyrail_plugin_api::*;
use polyrail_plugin_kit::{Interest, Poller};
use rustc_hash::FxHashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// A transfer's share of the time that it takes to open a queue pair.
const OPENING_NS: u64 = 3000;

fn sizes(packet: usize, buffers: usize) -> Sizes {
    Sizes {
        packet,
        receives: Growth {
            first: 32,
            // Providers add an entry to a queue and then round it up to a power of two.
            most: buffers / 2 - 1,
            per_peer: (FIRST_WINDOW, 2 * WINDOW as usize),
        },
        sends: buffers,
        queue: 127,
    }
}

fn sizes_for(port: &Port) -> Sizes {
    sizes(port.place.mtu_bytes(), port.options.receive_buffers)
}

pub struct Ud {
    /// Made for the first put, get or atomic.
    borrower: Option<Borrower>,
    hub: Hub,
    poller: Poller,
    port: Arc<Port>,
    /// With the position that the hub last gave, since it forgets a link some time after its end.
    names: Connections<(Name, Position)>,
    connections: FxHashMap<Name, ConnectionId>,
    /// What the connections whose queue pairs have failed left in doubt.
    broken: FxHashMap<ConnectionId, Doubts>,
}

impl Ud {
    /// Ends the connections whose queue pairs have failed. Each is lost after its last message.
    #[cold]
    fn break_failed(&mut self, events: &mut Events<'_>) {
        while let Some(borrower) = &mut self.borrower
            && let Some((connection, error)) = borrower.failures.pop()
        {
            (self.broken.entry(connection)).or_insert_with(|| borrower.doubts(connection));
            borrower.release(&self.hub, connection, events);
            if let Ok(&mut (name, _)) = self.names.get(connection) {
                self.hub.attend(|links| links.end(name, error.message()));
            }
        }
    }
}

impl Rdma for Ud {
    const ORDERS_MESSAGES: bool = false;

    fn open(port: &Arc<Port>) -> Result<Self> {
        let hub = Hub::new(port, sizes_for(port), Some(Box::new(Lender::new(port))))?;
        let poller = Poller::new()?;
        poller.watch(hub.descriptor(), 0, Interest::IN)?;
        Ok(Self {
            borrower: None,
            hub,
            poller,
            port: port.clone(),
            names: Connections::default(),
            connections: FxHashMap::default(),
            broken: FxHashMap::default(),
        })
    }

    fn offer(port: &Port) -> Result<(usize, Costs)> {
        let mtu = port.place.mtu_bytes();
        if mtu - HEADER - MAX_HEADER < MIN_PAYLOAD {
            return Err(Error::unavailable(format!(
                "its MTU is {mtu}; raise it to 1024"
            )));
        }
        check_memlock(2 * sizes_for(port).pinned_bytes())?;
        let costs = Costs {
            latency_ns: LATENCY_NS + 200,
            overhead_ns: 120,
            // Each byte is copied on both sides, a packet at a time.
            bandwidth: (port.bandwidth / 4 * 3).min(6_000_000_000),
            poll_ns: 40,
            peer_latency_ps: 0,
        };
        Ok((mtu - HEADER - MAX_HEADER, costs))
    }

    fn get_latency_ns(port: &Port) -> Option<u64> {
        (port.options.pairs > 0).then_some(2 * LATENCY_NS + OPENING_NS)
    }

    #[inline]
    fn access(
        &mut self,
        connection: ConnectionId,
        need: Need,
        start: impl FnOnce(&mut Engine, LinkId) -> Result<Sent>,
    ) -> Result<Sent> {
        let name = self.names.get(connection)?.0;
        let borrower = match &mut self.borrower {
            Some(borrower) => borrower,
            // The host then moves the bytes as messages.
            none => {
                none.insert(Borrower::new(&self.port, &self.poller).map_err(Error::unavailable)?)
            }
        };
        borrower.access(&self.hub, (connection, name), need, start)
    }

    fn doubts(&mut self, connection: ConnectionId) -> Result<Doubts> {
        let current = || Some(self.borrower.as_ref()?.doubts(connection));
        Ok((self.broken.get(&connection).cloned().or_else(current)).unwrap_or_default())
    }
}

impl Interface for Ud {
    fn address(&self) -> Vec<u8> {
        self.hub.address.to_bytes()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        let peer = Address::parse(address)?.place;
        let reach = self.port.reach(&peer)?;
        // A message is one packet, and either side may send its longest.
        let (ours, theirs) = (self.port.place.mtu_bytes(), peer.mtu_bytes());
        if ours != theirs {
            return Err(Error::unreachable(format!(
                "this port's MTU is {ours} and the peer's {theirs}; make them equal, or use rc"
            )));
        }
        Ok(reach)
    }

    fn connect(&mut self, connection: ConnectionId, address: &[u8]) -> Result<()> {
        self.reach(address)?;
        let name = self.hub.open(address)?;
        self.names.insert(connection, (name, Position::default()));
        self.connections.insert(name, connection);
        Ok(())
    }

    fn disconnect(&mut self, connection: ConnectionId, events: &mut Events<'_>) {
        if let Some(borrower) = &mut self.borrower {
            borrower.release(&self.hub, connection, events);
        }
        self.broken.remove(&connection);
        if let Some((name, _)) = self.names.remove(connection) {
            self.connections.remove(&name);
            self.hub.close(name);
        }
    }

    #[inline]
    fn send(&mut self, connection: ConnectionId, message: Message<'_>) -> Result<Sent> {
        let (name, position) = self.names.get(connection)?;
        let fill = |target: &mut [u8]| message.copy_payload(target);
        let sent = (self.hub).send(*name, message.header(), message.payload_len(), fill)?;
        position.sent += u64::from(sent == Sent::Taken);
        Ok(sent)
    }

    #[inline]
    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let (mut refused, mut aside) = (Vec::new(), Vec::new());
        let mut moved = self.hub.progress(|name, event| {
            match (event, self.connections.get(&name)) {
                (Event::Message(header, payload), Some(&connection)) => {
                    return events.message(connection, header, payload);
                }
                (Event::Lost(reason, last), Some(&connection)) => {
                    self.names.insert(connection, (name, last));
                    events.lost(connection, reason);
                }
                (Event::Opened, _) => match events.accepted() {
                    Some(connection) => {
                        self.names.insert(connection, (name, Position::default()));
                        self.connections.insert(name, connection);
                    }
                    None => refused.push(name),
                },
                (event, None) if is_aside(name) => aside.extend(crate::datagram::keep(name, event)),
                (_, None) => {}
            }
            Flow::MORE
        })?;
        refused.into_iter().for_each(|name| self.hub.close(name));
        let faults = if housekeeping {
            self.hub.faults()
        } else {
            Vec::new()
        };
        if let Some(borrower) = &mut self.borrower {
            faults
                .iter()
                .for_each(|fault| borrower.engine.suffer(fault));
            for (name, heard) in aside {
                borrower.hear(&self.hub, name, heard, events);
            }
            moved |= borrower.progress(&self.hub, events, housekeeping)?;
            if !borrower.failures.is_empty() {
                self.break_failed(events);
                moved = true;
            }
        }
        Ok(moved)
    }

    fn close(mut self, events: &mut Events<'_>) {
        if let Some(mut borrower) = self.borrower.take() {
            borrower.release_all(&self.hub, events);
        }
        self.hub.finish();
    }
}

impl Delivery for Ud {
    fn delivery(&mut self, connection: ConnectionId) -> Result<Position> {
        let (name, position) = self.names.get(connection)?;
        *position = self.hub.delivery(*name).unwrap_or(*position);
        Ok(*position)
    }
}

impl Stalls for Ud {
    fn stalled(&mut self, each: impl FnMut(ConnectionId)) {
        if self.hub.is_port_down() {
            return self.connections.values().copied().for_each(each);
        }
        let find = |name| {
            let own = self.connections.get(&name).copied();
            own.or_else(|| self.borrower.as_ref()?.connection_of(name))
        };
        self.hub
            .stalled()
            .into_iter()
            .filter_map(find)
            .for_each(each);
    }

    fn give_up(&mut self, connection: ConnectionId) {
        if let Ok(&mut (name, _)) = self.names.get(connection) {
            self.hub.abandon(name);
        }
    }
}

impl Counters for Ud {
    const COUNTERS: &'static [Counter] = &[
        Counter::level(
            "pinned_bytes",
            "The bytes of the interface's own registered buffers.",
        ),
        Counter::total("resent", "Datagrams that were lost and sent again."),
        Counter::level("pairs_lent", "RC queue pairs for peers' puts and gets."),
        Counter::level("pairs", "RC queue pairs for its own."),
        Counter::total(
            "pairs_opened",
            "How many of its own it has opened. Raise ib.pairs if this keeps rising.",
        ),
    ];

    fn counter(&self, index: usize) -> u64 {
        let [pinned, pairs] = self
            .borrower
            .as_ref()
            .map_or([0; 2], |it| it.engine.counts());
        match index {
            0 => pinned + self.hub.counts()[0],
            1 | 2 => self.hub.counts()[index],
            3 => pairs,
            _ => self.borrower.as_ref().map_or(0, |it| it.opened),
        }
    }
}

impl Wakeup for Ud {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.borrower.as_mut().map_or(Ok(true), Borrower::arm)? && self.hub.arm()?)
    }
}
