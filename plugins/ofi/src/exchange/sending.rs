//! Packing messages into packets, and handing those to the provider.
//!
//! Every message is copied. libfabric cannot cancel a send, so the program's memory could not be
//! given back when a peer stops answering.
#![forbid(unsafe_code)]

use super::{Exchange, Flight, Link, Name, Phase, find};
use crate::fabric::{Buffer, Code, Domain, Posted};
use crate::wire::{EndpointName, Frame, Header, Signal};
use polyrail_plugin_api::optional::Position;
use polyrail_plugin_api::{Error, Result, Sent};

/// Once this many bytes of buffers are in use, a link that has some waits for them.
const BUFFER_BUDGET: usize = 64 << 20;
/// A packet up to this length is put together on the stack.
const TINY: usize = 128;

#[cold]
fn ended() -> Error {
    Error::unreachable("the connection has ended")
}

impl Exchange {
    /// Sends `header`, then `length` bytes that `fill` writes. With `may_batch`, they leave at the
    /// next [`flush`](Self::flush) at the latest.
    #[inline(always)]
    pub fn send(
        &mut self,
        domain: &mut Domain,
        name: Name,
        (header, length): (&[u8], usize),
        may_batch: bool,
        fill: impl Fn(&mut [u8]),
    ) -> Result<Sent> {
        let frame = Frame::PREFIX + header.len() + length;
        let whole = Header::LENGTH + frame;
        if !may_batch
            && whole <= TINY.min(self.longest_inject)
            && let Some(link) = find(&mut self.links, name)
            && let (Phase::Open, Some(peer), None) = (&link.phase, &link.peer, &link.batch)
            && link.backlog.is_empty()
            && link.window.has_room()
        {
            let mut packet = [0; TINY];
            let (start, rest) = packet[..whole].split_at_mut(Header::LENGTH);
            let (number, consumed) = (link.window.sent, link.window.tell());
            start.copy_from_slice(
                &Header {
                    link: peer.link,
                    number,
                    consumed,
                }
                .encode(),
            );
            fill(Frame::start(rest, header));
            // After a refusal, the way below tries again, with the same counts.
            if let Posted::Taken =
                self.endpoint
                    .inject(domain, &packet[..whole], peer.route.address)
            {
                link.window.number();
                return Ok(Sent::Taken);
            }
        }

        let Some(batch) = self.batch_with_room(domain, name, frame)? else {
            self.blocked = true;
            return Ok(Sent::WouldBlock);
        };
        fill(Frame::start(batch.extend(frame), header));
        // The receiver should not idle while a long packet waits to be filled to the last byte.
        if !may_batch || batch.room() < frame {
            self.send_batch(domain, name);
        }
        Ok(Sent::Taken)
    }

    fn batch_with_room(
        &mut self,
        domain: &mut Domain,
        name: Name,
        frame: usize,
    ) -> Result<Option<&mut Buffer>> {
        if Header::LENGTH + frame > self.shape.packet {
            return Err(Error::invalid(
                "the message is longer than the device's limit",
            ));
        }
        let link = find(&mut self.links, name).ok_or_else(ended)?;
        if link
            .batch
            .as_ref()
            .is_some_and(|batch| batch.room() < frame)
        {
            self.send_batch(domain, name);
        }
        let link = find(&mut self.links, name).ok_or_else(ended)?;
        let peer = match (&link.phase, &link.peer) {
            (Phase::Open, Some(peer)) => peer,
            (Phase::Dialling(_) | Phase::Greeted, _) => return Ok(None),
            _ => return Err(ended()),
        };
        if link.batch.is_none() {
            let has_buffers = link.in_flight + link.backlog.len() > 0;
            if !link.window.has_room() || has_buffers && self.pool.bytes_out() > BUFFER_BUDGET {
                return Ok(None);
            }
            let mut buffer = match self.pool.take(domain, &self.endpoint) {
                Ok(buffer) => buffer,
                Err(_) if has_buffers => return Ok(None),
                Err(error) => {
                    self.lose(name, &error);
                    return Err(error);
                }
            };
            let (number, consumed) = (link.window.number(), link.window.tell());
            let header = Header {
                link: peer.link,
                number,
                consumed,
            };
            buffer
                .extend(Header::LENGTH)
                .copy_from_slice(&header.encode());
            link.batch = Some(buffer);
            if self.batched.last() != Some(&name) {
                self.batched.push(name);
            }
        }
        Ok(self.links[name.index()].batch.as_mut())
    }

    pub(super) fn send_batch(&mut self, domain: &mut Domain, name: Name) {
        if let Some(batch) = find(&mut self.links, name).and_then(|link| link.batch.take()) {
            self.batched.pop_if(|last| *last == name);
            self.submit(domain, name, batch);
        }
    }

    /// Sends every batch, and tries again what the provider has refused.
    #[inline]
    pub fn flush(&mut self, domain: &mut Domain) {
        while let Some(name) = self.batched.pop() {
            self.send_batch(domain, name);
        }
        if !self.backlogged.is_empty() {
            let mut names = std::mem::take(&mut self.backlogged);
            names.retain(|&name| !self.drain_backlog(domain, name));
            self.backlogged = names;
        }
    }

    /// Asks the peer whether a region is still registered, which its helper thread can answer.
    pub fn ask(&mut self, domain: &mut Domain, name: Name, ticket: u64, region: u64) {
        if let Some(Link { probe, .. }) = find(&mut self.links, name) {
            probe.asks_sent = probe.asks_sent.wrapping_add(1);
        }
        self.signal(domain, name, &Signal::Ask { ticket, region }.encode());
    }

    /// How many packets have been sent and have arrived. It asks the peer about any difference.
    pub fn position(&mut self, domain: &mut Domain, name: Name) -> Result<Position> {
        self.send_batch(domain, name);
        let window = &mut find(&mut self.links, name).ok_or_else(ended)?.window;
        let position = window.position();
        if let Some(count) = window.question() {
            self.signal(domain, name, &Signal::Confirm(count).encode());
        }
        Ok(position)
    }

    /// Sends a packet that is no part of the order. With no body, it only gives credit.
    pub(super) fn signal(&mut self, domain: &mut Domain, name: Name, body: &[u8]) {
        let Some(link) = find(&mut self.links, name) else {
            return;
        };
        let (Phase::Open, Some(peer)) = (&link.phase, &link.peer) else {
            return;
        };
        let header = Header {
            link: peer.link,
            number: 0,
            consumed: link.window.tell(),
        };
        match self.pool.take(domain, &self.endpoint) {
            Ok(mut buffer) => {
                buffer
                    .extend(Header::LENGTH)
                    .copy_from_slice(&header.encode());
                buffer.extend(body.len()).copy_from_slice(body);
                self.submit(domain, name, buffer);
            }
            Err(error) => self.lose(name, error),
        }
    }

    fn submit(&mut self, domain: &mut Domain, name: Name, packet: Buffer) {
        let backlog = &mut self.links[name.index()].backlog;
        backlog.push_back(packet);
        if backlog.len() == 1 && !self.drain_backlog(domain, name) {
            self.backlogged.push(name);
        }
    }

    /// Says whether nothing is left.
    fn drain_backlog(&mut self, domain: &mut Domain, name: Name) -> bool {
        while let Some(link) = find(&mut self.links, name)
            && let Some(peer) = &link.peer
            && let Some(packet) = link.backlog.pop_front()
        {
            let address = peer.route.address;
            let (packet, failure) = if packet.bytes().len() <= self.longest_inject {
                match self.endpoint.inject(domain, packet.bytes(), address) {
                    Posted::Taken => {
                        self.pool.give(packet);
                        self.make_room();
                        continue;
                    }
                    Posted::Busy(()) => (packet, None),
                    Posted::Failed((), code) => (packet, Some(code)),
                }
            } else {
                let route = self.routes.share(&peer.route);
                let keep = |packet| Flight::Send(packet, name, route);
                let (flight, failure) = match self.endpoint.send(domain, packet, address, keep) {
                    Posted::Taken => {
                        link.in_flight += 1;
                        continue;
                    }
                    Posted::Busy(flight) => (flight, None),
                    Posted::Failed(flight, code) => (flight, Some(code)),
                };
                let Flight::Send(packet, _, route) = flight else {
                    unreachable!("a send came back as a receive")
                };
                self.routes.release(route);
                (packet, failure)
            };
            link.backlog.push_front(packet);
            match failure {
                None => return false,
                Some(code) => self.send_failed(name, code),
            }
        }
        true
    }

    /// A send has ended, and the provider has given its buffer back.
    #[inline]
    pub(super) fn sent(&mut self, name: Name, packet: Buffer, result: Result<usize, Code>) {
        self.pool.give(packet);
        if let Some(link) = find(&mut self.links, name) {
            link.in_flight -= 1;
        }
        self.make_room();
        if let Err(code) = result {
            self.send_failed(name, code);
        }
    }

    #[cold]
    fn send_failed(&mut self, name: Name, code: Code) {
        self.lose(
            name,
            code.while_doing("libfabric could not send to the peer"),
        );
    }

    /// The endpoint through which the peer's memory is reached, once the link is up.
    pub fn memory_of(&mut self, name: Name) -> Result<Option<EndpointName>> {
        let link = find(&mut self.links, name).ok_or_else(ended)?;
        match (&link.phase, &link.peer) {
            (Phase::Open, Some(peer)) => Ok(Some(peer.memory.clone())),
            (Phase::Dialling(_) | Phase::Greeted, _) => {
                self.blocked = true;
                Ok(None)
            }
            _ => Err(ended()),
        }
    }
}
