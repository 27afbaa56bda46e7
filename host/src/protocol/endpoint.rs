//! Endpoints: cheap names for a peer, each with a stream of its own.

use super::stream::Stream;
use super::{PeerId, State};
use crate::{Error, ErrorKind, Result};
use slotmap::{Key, KeyData};
use std::net::SocketAddr;

slotmap::new_key_type! {
    /// Names an endpoint of one engine. It is harmless once the endpoint is closed.
    pub struct EndpointId;
}

impl EndpointId {
    /// The id as a number.
    pub fn to_bits(self) -> u64 {
        self.data().as_ffi()
    }

    /// The id that [`to_bits`](Self::to_bits) came from.
    pub fn from_bits(bits: u64) -> Self {
        KeyData::from_ffi(bits).into()
    }
}

pub(crate) struct EndpointState {
    pub peer: PeerId,
    pub channel: u64,
    /// Set once the peer is gone.
    pub error: Option<Error>,
    /// Whether the program knows of it. The peer's traffic can make one before the program does.
    pub known: bool,
    pub stream: Option<Box<Stream>>,
    /// The local and remote socket addresses.
    pub ends: Option<Box<(SocketAddr, SocketAddr)>>,
}

impl State {
    /// The endpoint on one of a peer's channels, made if need be.
    pub fn endpoint_on(&mut self, peer: PeerId, channel: u64) -> EndpointId {
        let make = || EndpointState {
            peer,
            channel,
            error: None,
            known: false,
            stream: None,
            ends: None,
        };
        *self.peers[peer]
            .channels
            .entry(channel)
            .or_insert_with(|| self.endpoints.insert(make()))
    }

    /// The program's next endpoint to a peer.
    pub fn open_endpoint(&mut self, peer: PeerId) -> EndpointId {
        let channel = self.peers[peer].next_channel;
        self.peers[peer].next_channel += 1;
        let id = self.endpoint_on(peer, channel);
        self.endpoints[id].known = true;
        self.recheck_stream(id);
        self.publish_peer(peer);
        id
    }

    /// The peer of an endpoint that can still be used.
    #[inline]
    pub fn peer_of(&self, id: EndpointId) -> Result<PeerId> {
        match self.endpoints.get(id) {
            Some(EndpointState {
                error: None, peer, ..
            }) => Ok(*peer),
            Some(EndpointState {
                error: Some(error), ..
            }) => Err(error.clone()),
            None => Err(closed()),
        }
    }

    /// The same, for a caller that needs no reason.
    #[inline(always)]
    pub fn live_peer_of(&self, id: EndpointId) -> Option<PeerId> {
        let endpoint = self.endpoints.get(id)?;
        endpoint.error.is_none().then_some(endpoint.peer)
    }

    /// Forgets an endpoint, failing its stream receives.
    pub fn remove_endpoint(&mut self, id: EndpointId) {
        self.end_stream(id, &Error::cancelled());
        self.discard_stream(id);
        if let Some(endpoint) = self.endpoints.remove(id)
            && let Some(peer) = self.peers.get_mut(endpoint.peer)
        {
            peer.channels.remove(&endpoint.channel);
            self.publish_peer(endpoint.peer);
        }
    }
}

#[cold]
pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint is closed")
}
