//! The `rc` transport: a queue pair for each peer, and a small hub for the handshakes.

mod sessions;

use crate::datagram::{Hub, Sizes};
use crate::port::{Address, Port};
use crate::rdma::{LATENCY_NS, Need, Rdma};
use crate::reliable::{Doubts, Engine, LinkId, MAX_PAYLOAD, Notice, PINNED_BYTES, Role};
use crate::verbs::{Growth, check_memlock};
use polyrail_plugin_api::optional::{Delivery, Position, Stalls, Wakeup};
use polyrail_plugin_api::report::{Counter, Counters};
use polyrail_plugin_api::*;
use polyrail_plugin_kit::{Interest, Poller};
use sessions::{Parts, Sessions};
use std::os::fd::{AsFd, BorrowedFd};
use std::{sync::Arc, time::Duration};

/// Each queue pair crowds the device's cache. At this rate `ud` is the better from 256 peers or so.
const PEER_LATENCY_PS: u64 = 1000;
const SIZES: Sizes = Sizes {
    packet: 128,
    receives: Growth {
        first: 64,
        most: 511,
        per_peer: (2, 4),
    },
    sends: 1024,
    queue: 63,
};

pub struct Rc {
    /// Made for the first connection, since most of a machine's ports never have one.
    engine: Option<Engine>,
    hub: Hub,
    poller: Poller,
    port: Arc<Port>,
    links: Connections<LinkId>,
    sessions: Sessions,
}

impl Rc {
    #[inline]
    fn link(&mut self, connection: ConnectionId) -> Result<(&mut Engine, LinkId)> {
        let link = *self.links.get(connection)?;
        Ok((self.engine.as_mut().ok_or_else(Error::cancelled)?, link))
    }

    fn parts(&mut self) -> Result<(&mut Sessions, Parts<'_>)> {
        let Self { port, hub, .. } = self;
        let engine = match &mut self.engine {
            Some(engine) => engine,
            none => none.insert(Engine::new(
                &port.domain,
                port.options,
                &self.poller,
                Role::Everything,
            )?),
        };
        Ok((&mut self.sessions, Parts { engine, hub, port }))
    }

    #[cold]
    fn shake_hands(&mut self, events: &mut Events<'_>) -> Result<bool> {
        let (mut moved, news) = self.hub.news()?;
        let faults = self.hub.faults();
        if self.engine.is_none() && news.is_empty() {
            return Ok(moved);
        }
        let (sessions, mut parts) = match self.parts() {
            Ok(found) => found,
            Err(error) => {
                log(
                    LogLevel::WARN,
                    format_args!("ib cannot accept a connection: {error}"),
                );
                news.into_iter().for_each(|(name, _)| self.hub.close(name));
                return Ok(true);
            }
        };
        faults.iter().for_each(|fault| parts.engine.suffer(fault));
        for (name, heard) in news {
            sessions.hear(&mut parts, name, heard, events);
        }
        moved |= sessions.send(&mut parts);
        Ok(moved)
    }

    #[cold]
    fn take_notices(&mut self, events: &mut Events<'_>) -> Result<()> {
        while let Some((tag, notice)) = self.engine.as_mut().and_then(|it| it.notices.pop_front()) {
            if let Notice::Announced(connection, link) = notice {
                self.links.insert(connection, link);
            }
            let (sessions, mut parts) = self.parts()?;
            sessions.note(&mut parts, tag, notice, events);
            sessions.send(&mut parts);
        }
        Ok(())
    }
}

impl Rdma for Rc {
    const ORDERS_MESSAGES: bool = true;

    fn open(port: &Arc<Port>) -> Result<Self> {
        let (poller, hub) = (Poller::new()?, Hub::new(port, SIZES, None)?);
        poller.watch(hub.descriptor(), 0, Interest::IN)?;
        Ok(Self {
            engine: None,
            hub,
            poller,
            port: port.clone(),
            links: Connections::default(),
            sessions: Sessions::default(),
        })
    }

    fn offer(port: &Port) -> Result<(usize, Costs)> {
        if port.domain.limits.max_srq == 0 {
            return Err(Error::unavailable(
                "it has no shared receive queues, so ud carries its messages, puts and gets",
            ));
        }
        check_memlock(PINNED_BYTES + SIZES.pinned_bytes())?;
        let costs = Costs {
            latency_ns: LATENCY_NS,
            overhead_ns: 70,
            // Messages are copied on both sides; put and get are not.
            bandwidth: (port.bandwidth / 10 * 9).min(8_000_000_000),
            poll_ns: 20,
            peer_latency_ps: PEER_LATENCY_PS,
        };
        Ok((MAX_PAYLOAD, costs))
    }

    fn get_latency_ns(_: &Port) -> Option<u64> {
        Some(2 * LATENCY_NS)
    }

    #[inline]
    fn access(
        &mut self,
        connection: ConnectionId,
        _: Need,
        start: impl FnOnce(&mut Engine, LinkId) -> Result<Sent>,
    ) -> Result<Sent> {
        let (engine, link) = self.link(connection)?;
        start(engine, link)
    }

    fn doubts(&mut self, connection: ConnectionId) -> Result<Doubts> {
        let (engine, link) = self.link(connection)?;
        Ok(engine.doubts(link))
    }
}

impl Interface for Rc {
    fn address(&self) -> Vec<u8> {
        self.hub.address.to_bytes()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        self.port.reach(&Address::parse(address)?.place)
    }

    fn connect(&mut self, connection: ConnectionId, address: &[u8]) -> Result<()> {
        let address = Address::parse(address)?;
        let (sessions, mut parts) = self.parts()?;
        let link = sessions.dial(&mut parts, connection, address)?;
        self.links.insert(connection, link);
        Ok(())
    }

    fn disconnect(&mut self, connection: ConnectionId, events: &mut Events<'_>) {
        if let Some((link, engine)) = self.links.remove(connection).zip(self.engine.as_mut()) {
            engine.disconnect(link, events);
        }
    }

    #[inline]
    fn send(&mut self, connection: ConnectionId, message: Message<'_>) -> Result<Sent> {
        let (engine, link) = self.link(connection)?;
        engine.send(link, message)
    }

    #[inline]
    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let mut moved = (housekeeping || self.sessions.is_busy()) && self.shake_hands(events)?;
        if let Some(engine) = &mut self.engine {
            moved |= engine.progress(events, housekeeping)?;
            if !engine.notices.is_empty() {
                self.take_notices(events)?;
            }
        }
        Ok(moved)
    }

    fn close(mut self, events: &mut Events<'_>) {
        self.sessions.refuse_newcomers();
        while self.engine.as_mut().is_some_and(|it| !it.wind_down(events)) {
            match self.progress(events, true) {
                Ok(true) => {}
                Ok(false) => std::thread::sleep(Duration::from_micros(200)),
                Err(_) => break,
            }
        }
        drop(self.engine);
        self.hub.finish();
    }
}

impl Delivery for Rc {
    fn delivery(&mut self, connection: ConnectionId) -> Result<Position> {
        let (engine, link) = self.link(connection)?;
        Ok(engine.delivery(link))
    }
}

impl Stalls for Rc {
    fn stalled(&mut self, each: impl FnMut(ConnectionId)) {
        match &self.engine {
            Some(engine) if self.hub.is_port_down() => engine.connections().for_each(each),
            Some(engine) => self.sessions.mending(engine).for_each(each),
            None => {}
        }
    }

    fn give_up(&mut self, connection: ConnectionId) {
        if let Ok((engine, link)) = self.link(connection) {
            engine.fail(link, Error::cancelled());
        }
    }
}

impl Counters for Rc {
    const COUNTERS: &'static [Counter] = &[
        Counter::level(
            "pinned_bytes",
            "The bytes of the interface's own registered buffers.",
        ),
        Counter::level("pairs", "Its RC queue pairs."),
        Counter::total(
            "mended",
            "Queue pairs that were replaced, as after an outage.",
        ),
    ];

    fn counter(&self, index: usize) -> u64 {
        let [pinned, pairs] = self.engine.as_ref().map_or([0; 2], Engine::counts);
        match index {
            0 => pinned + self.hub.counts()[0],
            1 => pairs,
            _ => self.sessions.mended(),
        }
    }
}

impl Wakeup for Rc {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.engine.as_mut().map_or(Ok(true), Engine::arm)? && self.hub.arm()?)
    }
}
