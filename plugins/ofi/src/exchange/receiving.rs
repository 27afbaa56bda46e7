//! Polling the endpoint, and putting what arrives in order.
#![forbid(unsafe_code)]

use super::window::Arrival;
use super::{Exchange, Flight, Name, Notice, Packet, Phase, find};
use crate::fabric::{Buffer, Domain, Posted};
use crate::wire::{Header, Signal};
use polyrail_plugin_api::Result;
use std::collections::VecDeque;

impl Exchange {
    /// Drives the provider once, and says whether anything ended. With `in_place`, packets stay in
    /// their buffers, for a caller that takes the notices at once. An error is the endpoint's end.
    #[inline]
    pub fn poll(&mut self, domain: &mut Domain, in_place: bool) -> Result<bool> {
        if self.unposted > 0 {
            self.post_receives(domain)?;
        }
        self.flush(domain);
        // Half stay posted, for the helper thread to use if the worker leaves with the others.
        if !self
            .endpoint
            .poll(domain, self.receives / 2, &mut self.ended)?
        {
            return Ok(false);
        }
        let mut ended = std::mem::take(&mut self.ended);
        for (flight, result) in ended.drain(..) {
            match flight {
                Flight::Send(packet, name, route) => {
                    self.routes.release(route);
                    self.sent(name, packet, result);
                }
                Flight::Receive(mut buffer) => {
                    self.unposted += 1;
                    // A receive fails when its sender dies, which that link's socket will show.
                    buffer.resize(result.unwrap_or(0));
                    if let Some(buffer) = self.arrived(domain, buffer, in_place) {
                        self.pool.give(buffer);
                    }
                }
            }
        }
        self.ended = ended;
        Ok(true)
    }

    #[inline]
    pub(super) fn post_receives(&mut self, domain: &mut Domain) -> Result<()> {
        while self.unposted > 0 {
            let buffer = match self.pool.take(domain, &self.endpoint) {
                Ok(buffer) => buffer,
                Err(_) if self.unposted < self.receives => break,
                Err(error) => return Err(error),
            };
            match self.endpoint.receive(domain, buffer, Flight::Receive) {
                Posted::Taken => self.unposted -= 1,
                Posted::Busy(Flight::Receive(buffer) | Flight::Send(buffer, ..)) => {
                    self.pool.give(buffer);
                    break;
                }
                Posted::Failed(_, code) => return Err(code.while_doing("libfabric cannot receive")),
            }
        }
        Ok(())
    }

    /// Gives the buffer back unless a notice has it.
    #[inline]
    fn arrived(&mut self, domain: &mut Domain, buffer: Buffer, in_place: bool) -> Option<Buffer> {
        let Some((header, body)) = Header::split(buffer.bytes()) else {
            return Some(buffer);
        };
        let name = Name(header.link);
        // The packets of a link that has gone may come at any later time.
        let Some(link) = find(&mut self.links, name).filter(|it| it.phase != Phase::Ended) else {
            return Some(buffer);
        };
        if link.window.credit(header.consumed) {
            self.unblocked |= std::mem::take(&mut self.blocked);
        }
        if body.first().is_none_or(|&first| first == 0) {
            self.signalled(domain, name, body);
            return Some(buffer);
        }
        match link.window.arrive(header.number, buffer.bytes()) {
            Arrival::InOrder => {}
            Arrival::Early => return Some(buffer),
            Arrival::Impossible => {
                self.lose(name, "the peer sent a packet out of turn");
                return Some(buffer);
            }
        }
        let (packet, unused) = match in_place {
            true => (Packet::InPlace(buffer), None),
            false => (Packet::Copied(buffer.bytes().into()), Some(buffer)),
        };
        self.notices.push_back((name, Notice::Packet(packet)));
        while let Some(early) = link.window.next_in_order() {
            (self.notices).push_back((name, Notice::Packet(Packet::Copied(early))));
        }
        if link.phase != Phase::Open {
            self.end_if_drained(name);
        } else if let Some(count) = link.window.answer() {
            self.signal(domain, name, &Signal::Arrived(count).encode());
        }
        unused
    }

    pub(super) fn signalled(&mut self, domain: &mut Domain, name: Name, body: &[u8]) {
        match Signal::decode(body) {
            // An acceptor's packets may overtake its greeting, without which there is no way back.
            Some(ask @ (Signal::Ask { .. } | Signal::Confirm(_)))
                if self.links[name.index()].phase == Phase::Greeted =>
            {
                self.links[name.index()].unanswered.push(ask);
            }
            Some(Signal::Ask { ticket, region }) => {
                let probe = &mut self.links[name.index()].probe;
                probe.asks_heard = probe.asks_heard.wrapping_add(1);
                let is_registered = self.registered.contains(region);
                self.signal(
                    domain,
                    name,
                    &Signal::Answer {
                        ticket,
                        is_registered,
                    }
                    .encode(),
                );
            }
            Some(Signal::Answer {
                ticket,
                is_registered,
            }) => {
                let probe = &mut self.links[name.index()].probe;
                probe.asks_answered = probe.asks_answered.wrapping_add(1);
                (self.notices).push_back((
                    name,
                    Notice::Answer {
                        ticket,
                        is_registered,
                    },
                ));
            }
            Some(Signal::Confirm(count)) => {
                let window = &mut self.links[name.index()].window;
                window.expect(count);
                if let Some(count) = window.answer() {
                    self.signal(domain, name, &Signal::Arrived(count).encode());
                }
            }
            Some(Signal::Arrived(count)) => self.links[name.index()].window.confirm(count),
            None if body.is_empty() => {}
            None => self.lose(name, "the peer sent a malformed packet"),
        }
    }

    /// Moves every notice into `inbox`, which is empty, and lets the peers send as many more.
    #[inline]
    pub fn take_notices(&mut self, domain: &mut Domain, inbox: &mut VecDeque<(Name, Notice)>) {
        if self.notices.is_empty() {
            return;
        }
        std::mem::swap(&mut self.notices, inbox);
        for (name, notice) in inbox {
            if let Notice::Packet(_) = notice
                && find(&mut self.links, *name).is_some_and(|link| link.window.consume())
            {
                self.signal(domain, *name, &[]);
            }
        }
    }

    #[inline]
    pub fn recycle(&mut self, buffer: Buffer) {
        self.pool.give(buffer);
    }
}
