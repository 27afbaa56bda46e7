//! Making connections with datagrams.
//!
//! The driver swaps the contents of two datagrams: one from an endpoint that is bound to the peer,
//! and one from an unbound endpoint there. Each holds a mailbox, so one swap makes a connection.

use super::link::{Link, Stage};
use super::{BATCH, GniInterface};
use crate::ugni::{Datagram, Endpoint};
use crate::wire::{Address, Greeting};
use polyrail_plugin_api::{ConnectionId, Error, Events, LogLevel, Result, log};

/// How many peers can connect while the worker makes no call. Later ones wait for it.
const BACKLOG: usize = 4;

impl GniInterface {
    fn greeting(&self, number: u32, dialling: bool) -> Vec<u8> {
        let (from, mailbox) = (self.address, self.mailboxes.get(number));
        Greeting {
            from,
            dialling,
            mailbox,
        }
        .to_bytes()
    }

    pub(super) fn listen(&mut self) -> Result<()> {
        while self.listening && self.listeners.len() < BACKLOG {
            let mut endpoint = Endpoint::new(&self.completions)?;
            let number = self.mailboxes.take()?;
            let posted = endpoint.post_datagram(number.into(), &self.greeting(number, false));
            if posted != Ok(true) {
                self.mailboxes.give_back(number);
                return posted.map(drop);
            }
            self.listeners.push((number, endpoint));
        }
        Ok(())
    }

    pub(super) fn start_link(&mut self, connection: ConnectionId, peer: Address) -> Result<()> {
        let mut endpoint = Endpoint::new(&self.completions)?;
        endpoint.bind(peer.name)?;
        let (number, mut link) = (
            self.mailboxes.take()?,
            Link::new(Stage::Probing, endpoint, peer),
        );
        link.owner = Some(connection);
        self.links.insert(number, link);
        self.connections.insert(connection, number);
        Ok(())
    }

    /// Posts a link's datagram, unless that must wait.
    pub(super) fn dial(&mut self, number: u32) -> Result<bool> {
        let name = self.links[number].peer.name;
        if self.dialled.contains(&name) {
            return Ok(false);
        }
        let (greeting, link) = (self.greeting(number, true), &mut self.links[number]);
        let posted = link.endpoint.post_datagram(number.into(), &greeting)?;
        if posted {
            link.stage = Stage::Dialling;
            self.dialled.insert(name);
        }
        Ok(posted)
    }

    /// Deals with the datagrams that have ended, and says whether there were any.
    pub(super) fn wire_up(&mut self, events: &mut Events<'_>) -> bool {
        let mut moved = false;
        for _ in 0..BATCH {
            let Some(number) = self.domain.ended_datagram().map(|id| id as u32) else {
                break;
            };
            moved = true;
            if let Some(index) = self.listeners.iter().position(|it| it.0 == number) {
                if let Err(error) = self.answer(index, events) {
                    log(
                        LogLevel::DEBUG,
                        format_args!("gni dropped a connection request: {error}"),
                    );
                }
            } else if self.links.get(number).is_some() {
                if let Err(error) = self.end_dial(number, events) {
                    self.links.fail(number, error);
                }
                self.links.wake(number);
            }
        }
        match self.listen() {
            Err(error) if !std::mem::replace(&mut self.warned, true) => {
                log(
                    LogLevel::WARN,
                    format_args!("gni cannot take more connections for now: {error}"),
                );
            }
            _ => {}
        }
        moved
    }

    fn answer(&mut self, listener: usize, events: &mut Events<'_>) -> Result<()> {
        let text = match self.listeners[listener].1.test_datagram() {
            Ok(Datagram::Pending) => return Ok(()),
            Ok(Datagram::Unanswered) => None,
            Ok(Datagram::Answered(text)) => Some(Ok(text)),
            Err(error) => Some(Err(error)),
        };
        let (number, mut endpoint) = self.listeners.swap_remove(listener);
        let Some(text) = text else {
            self.mailboxes.give_back(number);
            return Ok(());
        };
        // After a failure the mailbox is not used again, since whoever has it may write to it.
        let greeting = Greeting::read(&text?, &self.address)?;
        endpoint.bind(greeting.from.name)?;
        self.links
            .insert(number, Link::new(Stage::Proven, endpoint, greeting.from));
        self.establish(number, &greeting);
        self.offer(number, events);
        Ok(())
    }

    fn end_dial(&mut self, number: u32, events: &mut Events<'_>) -> Result<()> {
        let link = &mut self.links[number];
        let greeting = match link.endpoint.test_datagram()? {
            Datagram::Pending => return Ok(()),
            Datagram::Unanswered => None,
            Datagram::Answered(text) => Some(Greeting::read(&text, &self.address)?),
        };
        link.stage = Stage::Proven;
        let peer = link.peer;
        self.dialled.remove(&peer.name);
        // A busy peer is asked again, for as long as its beacon is lit.
        let Some(greeting) = greeting else {
            return Ok(());
        };
        self.establish(number, &greeting);
        if greeting.from.identity != peer.identity {
            return Err(Error::unreachable(
                "another worker has taken the peer's place",
            ));
        }
        // Two peers that dial each other at once swap those two datagrams. The connection is then
        // the one with the lower name's, and the other accepts it and dials again.
        if greeting.dialling && peer.name < self.address.name {
            let link = &mut self.links[number];
            let reported_lost = std::mem::take(&mut link.reported_lost);
            if let Some(connection) = link.owner.take() {
                self.connections.remove(connection);
                if !reported_lost && let Err(error) = self.start_link(connection, peer) {
                    events.lost(connection, error);
                }
            }
            self.offer(number, events);
        }
        Ok(())
    }

    /// Opens a link. Even if that fails the peer has the mailbox, and must get a goodbye.
    fn establish(&mut self, number: u32, greeting: &Greeting) {
        let link = &mut self.links[number];
        (link.stage, link.remote) = (Stage::Open, greeting.mailbox);
        if let Err(error) = self
            .mailboxes
            .pair(number, &mut link.endpoint, &link.remote)
        {
            self.links.fail(number, error);
        }
    }

    fn offer(&mut self, number: u32, events: &mut Events<'_>) {
        let owner = self.listening.then(|| events.accepted()).flatten();
        self.links[number].owner = owner;
        if let Some(connection) = owner {
            self.connections.insert(connection, number);
        }
    }
}
