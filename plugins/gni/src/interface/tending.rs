//! Moving a link along: delivering its messages, watching its peer and ending it.
//!
//! The network tells nobody that a peer has left. One that leaves in order writes a goodbye to the
//! mailbox, which needs no credit, and one that dies is found when its beacon cannot be read.

use super::link::Stage;
use super::{BATCH, GniInterface};
use crate::transactions::{Post, Work};
use crate::ugni::sys::{GNI_POST_FMA_GET, GNI_POST_FMA_PUT};
use polyrail_plugin_api::{ConnectionId, Events, Flow, Result, Sent};
use std::time::Instant;

impl GniInterface {
    pub(super) fn schedule_probes(&mut self) {
        if self.last_probes.elapsed() >= self.options.keepalive {
            self.last_probes = Instant::now();
            self.links.wake_each(|link| {
                link.needs_probe |= !std::mem::take(&mut link.heard) && link.in_flight == 0;
                link.needs_probe
            });
        }
    }

    /// Does what a link is waiting for, and says whether anything moved.
    #[inline]
    pub(super) fn tend(
        &mut self,
        number: u32,
        events: &mut Events<'_>,
        housekeeping: bool,
    ) -> bool {
        let link = &self.links[number];
        let moved = match link.owner {
            Some(_) if link.reported_lost => return false,
            Some(connection) => self.serve(number, connection, events),
            None => self.wind_down(number),
        };
        let Some(link) = self.links.get(number).filter(|link| link.failure.is_none()) else {
            return moved;
        };
        let step = match link.stage {
            Stage::Leaving => self.say_goodbye(number),
            _ if link.needs_probe => self.probe(number),
            Stage::Proven if housekeeping && link.owner.is_some() => self.dial(number),
            Stage::Proven => Ok(false),
            _ => return moved,
        };
        if let Err(error) = &step {
            self.links.fail(number, error.clone());
        }
        self.links.wake(number);
        moved || step != Ok(false)
    }

    /// Delivers a link's messages and, after the last, its loss.
    #[inline]
    fn serve(&mut self, number: u32, connection: ConnectionId, events: &mut Events<'_>) -> bool {
        // Read first: all that the peer sent is in the mailbox before its goodbye.
        let goodbye = self.mailboxes.has_goodbye(number);
        let mut moved = false;
        if self.links[number].stage == Stage::Open {
            match self.deliver(number, connection, events, &mut moved) {
                Ok(true) => {}
                Ok(false) => {
                    self.links.wake(number);
                    return moved;
                }
                Err(error) => drop(self.links.fail(number, error)),
            }
        }
        let link = &mut self.links[number];
        link.heard |= moved;
        match &link.failure {
            _ if goodbye && link.stage == Stage::Open => {
                events.lost(connection, "the peer closed the connection")
            }
            Some(failure) => events.lost(connection, failure),
            None => return moved,
        }
        link.reported_lost = true;
        true
    }

    /// Says whether the mailbox is now empty. Messages can overtake their events and each other, so
    /// one event may stand for any number of them.
    #[inline]
    fn deliver(
        &mut self,
        number: u32,
        connection: ConnectionId,
        events: &mut Events<'_>,
        moved: &mut bool,
    ) -> Result<bool> {
        let endpoint = &mut self.links[number].endpoint;
        for _ in 0..BATCH {
            let Some(start) = endpoint.next()? else {
                return Ok(true);
            };
            let (header, payload) = self.mailboxes.message(number, start)?;
            let flow = events.message(connection, header, payload);
            *moved = true;
            endpoint.release()?;
            if flow == Flow::ENOUGH {
                break;
            }
        }
        Ok(false)
    }

    /// Takes a link that the host has let go of one step towards its end.
    #[cold]
    fn wind_down(&mut self, number: u32) -> bool {
        let link = &mut self.links[number];
        let reusable = match link.stage {
            _ if link.in_flight > 0 => return false,
            Stage::Open => return self.stop_writing(number),
            Stage::Probing | Stage::Proven => true,
            Stage::Left if self.mailboxes.has_goodbye(number) => true,
            // A peer that cannot be reached may still be able to write.
            _ if link.failure.is_some() => false,
            _ => return false,
        };
        if link.stage == Stage::Dialling {
            self.dialled.remove(&link.peer.name);
        }
        self.links.remove(number);
        if reusable {
            self.mailboxes.give_back(number);
        }
        true
    }

    /// Only unbinding shows that the credits which the library returns by itself have landed.
    fn stop_writing(&mut self, number: u32) -> bool {
        let link = &mut self.links[number];
        let unbound = link.endpoint.unbind();
        let stopped = unbound != Ok(false);
        if stopped {
            let bound = unbound.and_then(|_| link.endpoint.bind(link.peer.name));
            link.failure = bound
                .and_then(|()| link.endpoint.sign(link.remote.number))
                .err();
            link.stage = Stage::Leaving;
        }
        self.links.wake(number);
        stopped
    }

    fn say_goodbye(&mut self, number: u32) -> Result<bool> {
        let (Some(slot), remote) = (self.transactions.vacancy(), self.links[number].remote) else {
            return Ok(false);
        };
        self.transactions.set_word(slot, remote.goodbye);
        let post = |local| Post {
            kind: GNI_POST_FMA_PUT,
            local,
            remote: remote.start,
            length: 8,
            notify: true,
            ..Post::default()
        };
        let taken = self.start(number, post, || Work::Goodbye)? == Sent::Taken;
        if taken {
            self.links[number].stage = Stage::Left;
        }
        Ok(taken)
    }

    fn probe(&mut self, number: u32) -> Result<bool> {
        let remote = self.links[number].peer.beacon;
        let post = |local| Post {
            kind: GNI_POST_FMA_GET,
            local,
            remote,
            length: 8,
            ..Post::default()
        };
        let taken = self.start(number, post, || Work::Probe)? == Sent::Taken;
        self.links[number].needs_probe = !taken;
        Ok(taken)
    }
}
