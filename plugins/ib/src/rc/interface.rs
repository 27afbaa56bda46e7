//! An `rc` interface: an engine for the traffic, and a hub for the handshakes.

use super::handshake::{Card, READY, SIZES};
use crate::datagram::{Event, Helpers, Hub, Name, opened_by_peer};
use crate::port::{Address, Port};
use crate::reliable::{Engine, LinkId};
use crate::verbs::Scope;
use polyrail_plugin_api::optional::{Delivery, Position, Wakeup};
use polyrail_plugin_api::*;
use polyrail_plugin_kit::{Interest, Poller};
use rustc_hash::FxHashMap;
use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

pub struct RcInterface {
    engine: Engine,
    hub: Hub,
    poller: Poller,
    port: Arc<Port>,
    /// With the datagram link that set each up.
    links: Connections<(LinkId, Name)>,
    handshakes: FxHashMap<Name, Handshake>,
}

struct Handshake {
    link: LinkId,
    /// This side's card, while it waits for the peer's.
    unanswered: Option<Card>,
    /// What the datagram link has not yet had room for.
    unsent: Option<Vec<u8>>,
    /// Nothing is left to do but send that.
    done: bool,
}

impl RcInterface {
    pub fn new(port: &Arc<Port>, helpers: &Helpers) -> Result<Self> {
        let poller = Poller::new()?;
        let engine = Engine::new(&port.domain, port.options, &poller)?;
        let hub = Hub::new(port, SIZES, helpers)?;
        poller.watch(hub.descriptor(), 0, Interest::IN)?;
        Ok(Self {
            engine,
            hub,
            poller,
            port: port.clone(),
            links: Connections::default(),
            handshakes: FxHashMap::default(),
        })
    }

    #[inline]
    pub fn link(&mut self, connection: ConnectionId) -> Result<(&mut Engine, LinkId)> {
        Ok((&mut self.engine, self.links.get(connection)?.0))
    }

    fn begin(
        &mut self,
        connection: ConnectionId,
        name: Name,
        link: LinkId,
        card: Card,
        answers: bool,
    ) {
        self.links.insert(connection, (link, name));
        let handshake = Handshake {
            link,
            unanswered: (!answers).then_some(card),
            unsent: Some(card.to_bytes()),
            done: false,
        };
        self.handshakes.insert(name, handshake);
    }

    fn accept(&mut self, name: Name, message: &[u8], events: &mut Events<'_>) -> Result<()> {
        let (peer, pair) = (Card::parse(message)?, self.engine.new_pair()?);
        let card = Card::new(&self.port, &pair)?;
        card.join(&self.port, &pair, &peer)?;
        let Some(connection) = events.accepted() else {
            self.hub.close(name);
            return Ok(());
        };
        let link = self.engine.add(pair, connection, None);
        self.engine.set_peer_domain(link, peer.domain());
        self.begin(connection, name, link, card, true);
        Ok(())
    }

    fn hear(&mut self, name: Name, message: &[u8], events: &mut Events<'_>) -> Result<()> {
        let Some(handshake) = self.handshakes.get_mut(&name) else {
            // Anything else is the late part of a handshake that this side gave up.
            let opening = opened_by_peer(name) && message != READY;
            return if opening {
                self.accept(name, message, events)
            } else {
                Ok(())
            };
        };
        let link = handshake.link;
        if let (Some(card), Some(pair)) = (handshake.unanswered.take(), self.engine.joining(link)) {
            let peer = Card::parse(message)?;
            card.join(&self.port, pair, &peer)?;
            self.engine.set_peer_domain(link, peer.domain());
            handshake.unsent = Some(READY.into());
        }
        handshake.done = true;
        self.engine.establish(link);
        Ok(())
    }

    fn abandon(&mut self, name: Name, error: Error) {
        self.hub.close(name);
        match self.handshakes.remove(&name) {
            Some(Handshake { link, .. }) if self.engine.joining(link).is_some() => {
                self.engine.fail(link, error);
            }
            None if error.status() != Status::UNREACHABLE => {
                log(
                    LogLevel::WARN,
                    format_args!("ib cannot accept a connection: {error}"),
                );
            }
            _ => {}
        }
    }

    #[cold]
    fn shake_hands(&mut self, events: &mut Events<'_>) -> Result<bool> {
        let mut news = Vec::new();
        let mut moved = self.hub.progress(|name, event| {
            match event {
                Event::Opened => {}
                Event::Message(message, _) => news.push((name, Ok(message.to_vec()))),
                Event::Lost(reason, _) => news.push((name, Err(Error::unreachable(reason)))),
            }
            Flow::MORE
        })?;
        for (name, message) in news {
            if let Err(error) = message.and_then(|message| self.hear(name, &message, events)) {
                self.abandon(name, error);
            }
        }
        self.handshakes.retain(|&name, handshake| {
            let sent =
                |bytes: &mut Vec<u8>| self.hub.send(name, bytes, 0, |_| {}) != Ok(Sent::WouldBlock);
            moved |= handshake.unsent.take_if(sent).is_some();
            let over = handshake.done && handshake.unsent.is_none();
            if over {
                self.hub.close(name);
            }
            !over
        });
        for fault in self.hub.faults() {
            let only = match fault.scope {
                Scope::QueuePair(number) => Some(number),
                Scope::Port(_) | Scope::Device => None,
            };
            self.engine
                .fail_pairs(only, &Error::unreachable(fault.reason));
        }
        Ok(moved)
    }
}

impl Interface for RcInterface {
    fn address(&self) -> Vec<u8> {
        self.hub.address.to_bytes()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        self.port.reach(&Address::parse(address)?.place)
    }

    fn connect(&mut self, connection: ConnectionId, address: &[u8]) -> Result<()> {
        let pair = self.engine.new_pair()?;
        let card = Card::new(&self.port, &pair)?;
        let name = self.hub.open(address)?;
        let link = self.engine.add(pair, connection, None);
        self.begin(connection, name, link, card, false);
        Ok(())
    }

    fn disconnect(&mut self, connection: ConnectionId, events: &mut Events<'_>) {
        if let Some((link, name)) = self.links.remove(connection) {
            if self.handshakes.remove(&name).is_some() {
                self.hub.close(name);
            }
            self.engine.disconnect(link, events);
        }
    }

    #[inline]
    fn send(&mut self, connection: ConnectionId, message: Message<'_>) -> Result<Sent> {
        let (engine, link) = self.link(connection)?;
        engine.send(link, &message)
    }

    #[inline]
    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let shaken = (housekeeping || !self.handshakes.is_empty()) && self.shake_hands(events)?;
        Ok(self.engine.progress(events, housekeeping)? | shaken)
    }

    fn close(self, events: &mut Events<'_>) {
        Engine::finish(vec![self.engine], events);
        self.hub.finish();
    }
}

impl Delivery for RcInterface {
    fn delivery(&mut self, connection: ConnectionId) -> Result<Position> {
        let (engine, link) = self.link(connection)?;
        Ok(engine.delivery(link))
    }
}

impl Wakeup for RcInterface {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.engine.arm()? && self.hub.arm()?)
    }
}
