//! Making, watching and ending links, all of which happens on their sockets.
#![forbid(unsafe_code)]

use super::probe::Probe;
use super::socket::{Listener, Socket};
use super::window::Window;
use super::{Door, Exchange, Link, Name, Notice, Packet, Peer, Phase, find};
use crate::fabric::Domain;
use crate::wire::{EndpointName, Greeting, Note};
use polyrail_plugin_api::{Error, LogLevel, Result, log};
use polyrail_plugin_kit::Interest;
use std::collections::VecDeque;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

/// The listener's key among the sockets, which is no link's name.
const LISTENER: u64 = u64::MAX;
/// About this many bytes of a link's packets may wait for the receiver's host.
const WINDOW_BYTES: usize = 2 << 20;
/// How long the fabric may lag behind a socket that has ended.
const LAST_PACKETS: Duration = Duration::from_millis(20);
/// How much longer its packets are looked for in a queue that others keep from emptying.
const BUSY_QUEUE: Duration = Duration::from_millis(300);
/// With more sockets than this that have not shown the secret, none may take long over it.
const MANY_UNAUTHENTICATED: usize = 128;

impl Exchange {
    /// Lets peers that know `secret` connect. They reach memory through the endpoint `memory`.
    pub fn listen(&mut self, ip: IpAddr, secret: u64, memory: EndpointName) -> Result<SocketAddr> {
        let (listener, address) = Listener::open(ip)?;
        self.sockets.watch(&listener, LISTENER, Interest::IN)?;
        self.door = Some(Door {
            listener,
            secret,
            memory,
            is_paused: false,
        });
        Ok(address)
    }

    pub fn is_listening(&self) -> bool {
        self.door.is_some()
    }

    pub fn dial(&mut self, peer: SocketAddr, secret: u64) -> Result<Name> {
        let socket = Socket::dial(peer, self.shape.patience)?;
        self.add(socket, Phase::Dialling(secret), Interest::OUT)
    }

    fn add(&mut self, socket: Socket, phase: Phase, interest: Interest) -> Result<Name> {
        self.last_serial = self.last_serial.wrapping_add(1);
        let name = Name(u64::from(self.last_serial) << 24 | self.links.vacant_key() as u64);
        self.sockets.watch(&socket, name.0, interest)?;
        self.links.insert(Link {
            name,
            phase,
            socket: Some(socket),
            peer: None,
            window: Window::new((WINDOW_BYTES / self.shape.packet).clamp(32, 256) as u32),
            probe: Probe::default(),
            batch: None,
            backlog: VecDeque::new(),
            in_flight: 0,
            unanswered: Vec::new(),
        });
        Ok(name)
    }

    /// Serves the sockets and the timers. Says whether a socket had anything.
    pub fn tend(&mut self, domain: &mut Domain, now: Instant) -> Result<bool> {
        let mut moved = false;
        for event in self.sockets.ready()? {
            moved = true;
            if event.key == LISTENER {
                self.accept();
            } else if let Err(error) = self.serve(domain, Name(event.key)) {
                self.lose(Name(event.key), error);
            }
        }
        if now >= self.next_sweep {
            self.next_sweep = now + self.shape.patience.sweep;
            self.sweep();
        }
        while let Some(&name) = self.dying.first() {
            if let Some(&mut Link {
                phase: Phase::Dying(end, _),
                ..
            }) = find(&mut self.links, name)
                && (now < end || now < end + BUSY_QUEUE && self.poll(domain, false)?)
            {
                break;
            }
            self.dying.remove(0);
            if let Some(Phase::Dying(_, reason)) =
                find(&mut self.links, name).map(|it| it.phase.clone())
            {
                self.end(name, reason);
            }
        }
        Ok(moved)
    }

    fn accept(&mut self) {
        for _ in 0..64 {
            let Some(door) = &self.door else { return };
            let added = match door.listener.accept(self.shape.patience) {
                Ok(Some(socket)) => self.add(socket, Phase::Unauthenticated(0), Interest::IN),
                Ok(None) => return,
                Err(error) => Err(error),
            };
            if let Err(error) = added {
                log(
                    LogLevel::WARN,
                    format!("new ofi connections must wait: {error}"),
                );
                return self.pause(true);
            }
        }
    }

    fn pause(&mut self, pauses: bool) {
        if let Some(door) = self.door.as_mut().filter(|door| door.is_paused != pauses) {
            door.is_paused = pauses;
            let interest = if pauses {
                Interest::empty()
            } else {
                Interest::IN
            };
            let _ = self.sockets.change(&door.listener, LISTENER, interest);
        }
    }

    pub fn needs_sweeps(&self) -> bool {
        self.has_links() || self.door.as_ref().is_some_and(|door| door.is_paused)
    }

    fn serve(&mut self, domain: &mut Domain, name: Name) -> Result<()> {
        if let Some(link) = find(&mut self.links, name)
            && let (&Phase::Dialling(secret), Some(socket)) = (&link.phase, &link.socket)
        {
            link.phase = Phase::Greeted;
            self.sockets.change(socket, name.0, Interest::IN)?;
            return self.greet(name, secret);
        }
        while let Some(link) = find(&mut self.links, name)
            && let Some(socket) = &mut link.socket
            && let Some(note) = socket.receive()?
        {
            match (note, &link.phase) {
                (Note::Greeting(greeting), Phase::Greeted) => self.join(domain, name, greeting)?,
                (Note::Greeting(greeting), Phase::Unauthenticated(_))
                    if self
                        .door
                        .as_ref()
                        .is_some_and(|it| it.secret == greeting.secret) =>
                {
                    self.greet(name, greeting.secret)?;
                    self.join(domain, name, greeting)?;
                    self.notices.push_back((name, Notice::Opened));
                }
                (Note::Farewell { sent, arrived }, Phase::Open) => {
                    link.window.confirm(arrived);
                    link.phase = Phase::Ending(sent);
                    self.discard_unsent(name);
                    self.end_if_drained(name);
                }
                // Neither host wants what is still on its way.
                (Note::Farewell { .. }, Phase::Closing) => self.remove(name),
                (Note::Query, Phase::Open | Phase::Closing | Phase::Ending(_)) => {
                    let (arrived, asks) = (link.window.arrived, link.probe.asks_heard);
                    socket.send(&Note::Report { arrived, asks })?;
                }
                (Note::Report { arrived, asks }, Phase::Open | Phase::Closing) => {
                    link.window.confirm(arrived);
                    if link.probe.report(arrived, asks) >= self.shape.patience.sweeps() {
                        return Err(Error::unreachable(
                            "the peer runs, but the fabric carried nothing to it within ofi.timeout: \
                             a link is down, or the two are in different networks or jobs",
                        ));
                    }
                }
                (Note::Report { .. }, Phase::Ending(_)) => {}
                _ => return Err(Error::invalid("the peer spoke out of turn on its socket")),
            }
        }
        Ok(())
    }

    fn greet(&self, name: Name, secret: u64) -> Result<()> {
        let (Some(door), Some(socket)) = (&self.door, &self.links[name.index()].socket) else {
            return Err(Error::cancelled());
        };
        let (messages, memory) = (self.own.clone(), door.memory.clone());
        socket.send(&Note::Greeting(Greeting {
            secret,
            link: name.0,
            messages,
            memory,
        }))
    }

    fn join(&mut self, domain: &mut Domain, name: Name, greeting: Greeting) -> Result<()> {
        let route = self
            .routes
            .find(domain, &mut self.endpoint, &greeting.messages)?;
        let link = &mut self.links[name.index()];
        link.peer = Some(Peer {
            link: greeting.link,
            route,
            memory: greeting.memory,
        });
        link.phase = Phase::Open;
        // The peer's first packets may have overtaken its greeting, and be owed credit or answers.
        let unanswered = std::mem::take(&mut link.unanswered);
        if link.window.arrived > 0 {
            self.signal(domain, name, &[]);
        }
        for ask in unanswered {
            self.signalled(domain, name, &ask.encode());
        }
        self.make_room();
        Ok(())
    }

    fn sweep(&mut self) {
        self.pause(false);
        let patience = self.shape.patience;
        let is_unauthenticated = |link: &Link| matches!(link.phase, Phase::Unauthenticated(_));
        let count = self
            .links
            .iter()
            .filter(|it| is_unauthenticated(it.1))
            .count();
        // A dialler may be stopped between connecting and greeting.
        let most_sweeps = if count > MANY_UNAUTHENTICATED {
            1
        } else {
            20 * patience.sweeps()
        };
        let mut failures = Vec::new();
        for (_, link) in &mut self.links {
            let result = match (&mut link.phase, &link.socket) {
                (Phase::Unauthenticated(sweeps), _) if *sweeps >= most_sweeps => {
                    Err(Error::cancelled())
                }
                (Phase::Unauthenticated(sweeps), _) => {
                    *sweeps += 1;
                    Ok(())
                }
                (phase @ (Phase::Open | Phase::Closing), Some(socket)) => {
                    if link
                        .probe
                        .should_ask(link.window.sent, link.window.confirmed)
                    {
                        socket.send(&Note::Query)
                    } else if link.probe.is_asking() || *phase == Phase::Closing {
                        socket.check_silence(patience)
                    } else {
                        Ok(())
                    }
                }
                _ => Ok(()),
            };
            failures.extend(result.err().map(|error| (link.name, error)));
        }
        for (name, error) in failures {
            self.lose(name, error);
        }
    }

    /// The host lets go. What it has sent is still delivered, and then the peer sees the link lost.
    pub fn close(&mut self, domain: &mut Domain, name: Name) {
        self.send_batch(domain, name);
        if let Some(link) = find(&mut self.links, name)
            && let (Phase::Open | Phase::Closing, Some(socket)) = (&link.phase, &link.socket)
            && let Window { sent, arrived, .. } = link.window
            && (link.phase == Phase::Closing
                || socket.send(&Note::Farewell { sent, arrived }).is_ok())
        {
            link.phase = Phase::Closing;
        } else {
            self.remove(name);
        }
    }

    /// Stops listening, and closes every link.
    pub fn close_all(&mut self, domain: &mut Domain) {
        if let Some(door) = &self.door {
            self.sockets.forget(&door.listener);
            door.listener.stop();
        }
        for name in self.names() {
            self.close(domain, name);
        }
    }

    /// Forgets all about an interface. The endpoint is then free for another.
    pub fn vacate(&mut self) {
        if let Some(door) = self.door.take() {
            self.sockets.forget(&door.listener);
        }
        for name in self.names() {
            self.remove(name);
        }
        for (_, notice) in self.notices.drain(..) {
            if let Notice::Packet(Packet::InPlace(buffer)) = notice {
                self.pool.give(buffer);
            }
        }
    }

    /// Whether some peer is not known to have all that was sent to it.
    pub fn has_unconfirmed_packets(&self) -> bool {
        let is_unconfirmed = |link: &Link| link.window.sent != link.window.confirmed;
        self.links.iter().any(|(_, link)| is_unconfirmed(link))
    }

    fn names(&self) -> Vec<Name> {
        Vec::from_iter(self.links.iter().map(|(_, link)| link.name))
    }

    /// Breaks a link. The host hears of it after the packets that are about to arrive.
    #[cold]
    pub fn lose(&mut self, name: Name, reason: impl Display) {
        let Some(link) = find(&mut self.links, name) else {
            return;
        };
        match link.phase {
            Phase::Dying(..) | Phase::Ended => {}
            Phase::Unauthenticated(_) | Phase::Closing => self.remove(name),
            _ => {
                link.phase = Phase::Dying(Instant::now() + LAST_PACKETS, reason.to_string());
                link.socket.take().inspect(|it| self.sockets.forget(it));
                self.discard_unsent(name);
                self.dying.push(name);
            }
        }
    }

    pub(super) fn end_if_drained(&mut self, name: Name) {
        let link = &self.links[name.index()];
        if link.phase == Phase::Ending(link.window.arrived) {
            self.end(name, "the peer closed the connection".to_owned());
        }
    }

    fn end(&mut self, name: Name, reason: String) {
        let link = &mut self.links[name.index()];
        link.phase = Phase::Ended;
        link.socket.take().inspect(|it| self.sockets.forget(it));
        self.notices.push_back((name, Notice::Lost(reason)));
    }

    fn discard_unsent(&mut self, name: Name) {
        let link = &mut self.links[name.index()];
        for buffer in link.backlog.drain(..).chain(link.batch.take()) {
            self.pool.give(buffer);
        }
    }

    /// Hangs up, and forgets the link.
    fn remove(&mut self, name: Name) {
        if find(&mut self.links, name).is_none() {
            return;
        }
        self.discard_unsent(name);
        let link = self.links.remove(name.index());
        link.socket.inspect(|it| self.sockets.forget(it));
        if let Some(peer) = link.peer {
            self.routes.release(peer.route);
        }
    }
}
