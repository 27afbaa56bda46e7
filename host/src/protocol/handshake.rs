//! What a connection says before it carries traffic.
//!
//! A dialler sends `Hello` with the secret from the address. Unless connecting was proof enough, it
//! waits for `Welcome`, perhaps on several connections, and sends `Select` on the one it keeps. A
//! client sends `Request` with its address instead, and the server dials back or selects that link.

use super::inbound::Fault;
use super::{Chore, LinkId, PeerId, Phase, Route, State};
use crate::wire::{Frame, PROTOCOL_VERSION};
use crate::{Error, ErrorKind};
use polyrail_loader::abi::{DeviceFlags, ListenerId};
use std::time::Instant;

const OUT_OF_TURN: Fault = "it spoke out of turn";

impl State {
    pub(super) fn on_handshake(
        &mut self,
        link: LinkId,
        frame: Frame,
        payload: &[u8],
    ) -> Result<(), Fault> {
        if let Frame::Hello { version, .. }
        | Frame::Welcome { version, .. }
        | Frame::Request { version, .. } = frame
            && version != PROTOCOL_VERSION
        {
            return Err("it speaks another version of the protocol");
        }
        let peer = self.links[link].peer;
        match (&mut self.links[link].phase, frame, peer) {
            (Phase::Broken, ..) => {}
            (
                Phase::Stranger {
                    listener: ListenerId::NONE,
                    ..
                },
                Frame::Hello {
                    secret,
                    sender,
                    session,
                    link: name,
                    resource,
                    chosen,
                    ..
                },
                _,
            ) => {
                if secret != self.identity.secret {
                    return Err("it does not know this worker's secret");
                }
                self.links[link].name = name;
                self.on_hello(link, sender, session, resource, chosen)?;
            }
            (
                Phase::Stranger {
                    listener, address, ..
                },
                Frame::Request {
                    client_id,
                    session,
                    total,
                    ..
                },
                _,
            ) if *listener != ListenerId::NONE => {
                if payload.is_empty()
                    || address.len() + payload.len() > usize::from(total)
                    || session == 0
                {
                    return Err("its request is malformed");
                }
                address.extend_from_slice(payload);
                if address.len() == usize::from(total) {
                    let (listener, address) = (*listener, std::mem::take(address));
                    self.links[link].name = session;
                    self.links[link].phase = Phase::Requested {
                        client_id,
                        session,
                        listener,
                        address,
                        ticket: None,
                    };
                    self.chores.push_back(Chore::Announce(link));
                }
            }
            (
                Phase::Dialed {
                    welcomed,
                    told_to_wait,
                    ..
                },
                Frame::Welcome { wait, .. },
                Some(peer),
            ) => {
                welcomed.get_or_insert_with(Instant::now);
                *told_to_wait = wait;
                self.chores.push_back(Chore::Route(peer));
            }
            (Phase::Spare { .. }, Frame::Welcome { resource, .. }, _) => {
                self.links[link].remote_resource = Some(resource)
            }
            (Phase::Greeted { .. } | Phase::Spare { .. }, Frame::Select { rail }, Some(peer)) => {
                self.on_select(link, peer, rail)
            }
            (Phase::Spare { .. }, Frame::Reject {}, Some(peer)) => {
                self.chores.push_back(Chore::Bury(
                    peer,
                    Error::new(ErrorKind::Rejected, "the server rejected the connection"),
                ));
            }
            _ => return Err(OUT_OF_TURN),
        }
        Ok(())
    }

    fn on_hello(
        &mut self,
        link: LinkId,
        sender: u64,
        session: u64,
        resource: u16,
        chosen: bool,
    ) -> Result<(), Fault> {
        let peer = match session {
            0 => self.peer_for_worker(sender),
            _ => *self
                .peers_by_session
                .get(&session)
                .ok_or("it answered a request that is not open")?,
        };
        self.peers[peer].worker = sender;
        self.adopt_link(link, peer);
        self.links[link].remote_resource = Some(resource);
        if chosen {
            self.on_select(link, peer, false);
            return Ok(());
        }
        // When both dial at once the lower id chooses for both: one connection is faster than two,
        // since replies carry the acknowledgements.
        let wait =
            self.identity.worker < sender && matches!(self.peers[peer].route, Route::Dialing(_));
        self.links[link].phase = Phase::Greeted { told_to_wait: wait };
        self.welcome(link, wait);
        Ok(())
    }

    pub fn welcome(&mut self, link: LinkId, wait: bool) {
        let resource = self.locals[self.links[link].port].resource;
        self.greet(
            link,
            Frame::Welcome {
                version: PROTOCOL_VERSION,
                features: 0,
                resource,
                wait,
            },
            Vec::new(),
        );
    }

    /// Lets the peer choose for itself after all.
    pub fn stop_peer_waiting(&mut self, peer: PeerId) {
        for link in self.peers[peer].links.clone() {
            if let Phase::Greeted {
                told_to_wait: waiting @ true,
            } = &mut self.links[link].phase
            {
                *waiting = false;
                self.welcome(link, false);
            }
        }
    }

    fn on_select(&mut self, link: LinkId, peer: PeerId, rail: bool) {
        self.links[link].phase = Phase::Open { rail };
        self.protect(peer);
        self.chores.push_back(Chore::Route(peer));
    }

    /// The `Hello` for a link that this worker dials.
    pub fn hello(&self, link: LinkId, peer: PeerId, secret: u128) -> Frame {
        let local = &self.locals[self.links[link].port];
        Frame::Hello {
            version: PROTOCOL_VERSION,
            features: 0,
            secret,
            sender: self.identity.worker,
            session: self.peers[peer].session,
            link: self.links[link].name,
            resource: local.resource,
            chosen: local.has(DeviceFlags::CONNECT_PROVES),
        }
    }
}
