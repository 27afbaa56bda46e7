//! Endpoints: the program's ways to a peer, each on a channel of its own.
//!
//! The nth endpoint from here to a peer pairs with the peer's nth endpoint back. An endpoint is
//! open, then closing and gone, or else failed. It is connecting while its peer's route is.

use crate::hint::require;
use crate::ids::{EndpointId, PeerId};
use crate::memory::Headroom;
use crate::{Error, ErrorKind, Result};
use rustc_hash::FxHashMap;
use slotmap::{SecondaryMap, SlotMap};
use std::net::SocketAddr;

/// Who knows of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holder {
    /// The peer's stream made it before the program did.
    Nobody,
    /// The program was given it to answer an active message, and need not close it.
    Borrower,
    /// The program made it, and it keeps the connections open.
    Owner,
}

enum Stage {
    Open,
    Closing,
    Failed {
        error: Error,
        /// Completed sends may not have arrived, and no flush or close has said so yet.
        unreported_loss: bool,
    },
}

struct Endpoint {
    peer: PeerId,
    channel: u64,
    stage: Stage,
    holder: Holder,
    /// The local and remote socket addresses.
    ends: Option<Box<(SocketAddr, SocketAddr)>>,
}

#[derive(Default)]
struct Channels {
    endpoints: FxHashMap<u64, EndpointId>,
    /// One of them, with its channel and whether the program knows of it. Most peers have no other.
    latest: Option<(u64, EndpointId, bool)>,
    next: u64,
    /// How many of them the program knows of, and how many it owns.
    known: usize,
    owned: usize,
}

#[derive(Default)]
pub(crate) struct Endpoints {
    all: SlotMap<EndpointId, Endpoint>,
    channels: SecondaryMap<PeerId, Channels>,
    failed: FxHashMap<(PeerId, u64), EndpointId>,
    /// Those that had an unreported loss when they failed.
    losses: Vec<EndpointId>,
    headroom: Headroom,
}

#[cold]
fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint is closed")
}

impl Endpoints {
    pub fn add_peer(&mut self, peer: PeerId, next_channel: u64) {
        let channels = Channels {
            next: next_channel,
            ..Channels::default()
        };
        self.channels.insert(peer, channels);
    }

    /// Checks that there is memory for one more.
    pub fn admit(&mut self) -> Result<()> {
        self.headroom.admit(self.all.len())
    }

    /// The program's next endpoint to a peer.
    pub fn open(&mut self, peer: PeerId) -> EndpointId {
        let channel = self.next_channel(peer);
        self.channels[peer].next += 1;
        self.on_channel(peer, channel, Holder::Owner)
    }

    /// The endpoint on a channel, made if need be. `holder` now knows of it.
    pub fn on_channel(&mut self, peer: PeerId, channel: u64, holder: Holder) -> EndpointId {
        let channels = &mut self.channels[peer];
        let id = *channels.endpoints.entry(channel).or_insert_with(|| {
            self.all.insert(Endpoint {
                peer,
                channel,
                stage: Stage::Open,
                holder: Holder::Nobody,
                ends: None,
            })
        });
        let known = &mut self.all[id].holder;
        channels.owned += usize::from(*known < Holder::Owner && holder == Holder::Owner);
        channels.known += usize::from(*known == Holder::Nobody && holder > Holder::Nobody);
        *known = holder.max(*known);
        channels.latest = Some((channel, id, *known > Holder::Nobody));
        id
    }

    /// The endpoint on a channel, and whether the program knows of it.
    #[inline(always)]
    pub fn find(&self, peer: PeerId, channel: u64) -> Option<(EndpointId, bool)> {
        match self.channels.get(peer)?.latest {
            Some((latest, id, is_known)) if latest == channel => Some((id, is_known)),
            _ => self.search(peer, channel),
        }
    }

    #[cold]
    #[inline(never)]
    fn search(&self, peer: PeerId, channel: u64) -> Option<(EndpointId, bool)> {
        let id = *self.channels[peer].endpoints.get(&channel)?;
        Some((id, self.all[id].holder > Holder::Nobody))
    }

    /// The endpoint that was on a channel when its peer went, unless it has been closed.
    pub fn find_failed(&self, peer: PeerId, channel: u64) -> Option<EndpointId> {
        let found = self.failed.get(&(peer, channel)).copied();
        found.filter(|&id| self.holder(id) > Some(Holder::Nobody))
    }

    /// The channel of the program's next endpoint. Any lower one that has none was closed.
    pub fn next_channel(&self, peer: PeerId) -> u64 {
        self.channels[peer].next
    }

    /// A peer's endpoints, by channel.
    pub fn of(&self, peer: PeerId) -> Vec<EndpointId> {
        let mut found = Vec::from_iter(self.channels[peer].endpoints.values().copied());
        found.sort_unstable_by_key(|&id| self.all[id].channel);
        found
    }

    /// How many endpoints a peer has, and how many of them the program owns.
    pub fn count(&self, peer: PeerId) -> (usize, usize) {
        let channels = &self.channels[peer];
        (channels.endpoints.len(), channels.owned)
    }

    /// How many of a peer's endpoints the program knows of.
    pub fn known(&self, peer: PeerId) -> usize {
        self.channels[peer].known
    }

    /// The peer and channel of an endpoint that is open.
    #[inline(always)]
    pub fn if_open(&self, id: EndpointId) -> Option<(PeerId, u64)> {
        require!(self.all.contains_key(id));
        let endpoint = &self.all[id];
        require!(matches!(endpoint.stage, Stage::Open));
        Some((endpoint.peer, endpoint.channel))
    }

    /// The same, or why it is not open.
    #[inline(always)]
    pub fn require_open(&self, id: EndpointId) -> Result<(PeerId, u64)> {
        self.if_open(id)
            .ok_or_else(|| self.failure(id).cloned().unwrap_or_else(closed))
    }

    /// The peer and channel of an endpoint in any stage. The peer of a failed one is gone.
    #[inline(always)]
    pub fn place(&self, id: EndpointId) -> Option<(PeerId, u64)> {
        self.all.get(id).map(|it| (it.peer, it.channel))
    }

    pub fn failure(&self, id: EndpointId) -> Option<&Error> {
        match &self.all.get(id)?.stage {
            Stage::Failed { error, .. } => Some(error),
            _ => None,
        }
    }

    pub fn holder(&self, id: EndpointId) -> Option<Holder> {
        Some(self.all.get(id)?.holder)
    }

    /// Gives the program a failed endpoint that it has not met yet.
    pub fn hand_over(&mut self, id: EndpointId) {
        self.all[id].holder = Holder::Owner;
    }

    pub fn ends(&self, id: EndpointId) -> Option<(SocketAddr, SocketAddr)> {
        self.all.get(id)?.ends.as_deref().copied()
    }

    pub fn set_ends(&mut self, id: EndpointId, ends: (SocketAddr, SocketAddr)) {
        self.all[id].ends = Some(Box::new(ends));
    }

    /// An open endpoint takes no more operations.
    pub fn begin_closing(&mut self, id: EndpointId) {
        self.all[id].stage = Stage::Closing;
    }

    /// Fails an endpoint and frees its channel; says whether the program should hear of it. After a
    /// `loss`, sends that were reported complete may not have arrived.
    pub fn fail(&mut self, id: EndpointId, error: Error, loss: bool) -> bool {
        self.leave_channel(id);
        let endpoint = &mut self.all[id];
        let is_told = matches!(endpoint.stage, Stage::Open) && endpoint.holder > Holder::Nobody;
        let unreported_loss = loss && is_told;
        self.failed.insert((endpoint.peer, endpoint.channel), id);
        endpoint.stage = Stage::Failed {
            error,
            unreported_loss,
        };
        if unreported_loss {
            if self.losses.len() == self.losses.capacity() {
                self.losses.retain(|&id| self.all.contains_key(id));
            }
            self.losses.push(id);
        }
        is_told
    }

    /// The failure of an endpoint that may have lost completed sends, unless it was reported.
    pub fn take_loss(&mut self, id: EndpointId) -> Option<Error> {
        match &mut self.all.get_mut(id)?.stage {
            Stage::Failed {
                error,
                unreported_loss,
            } => std::mem::take(unreported_loss).then(|| error.clone()),
            _ => None,
        }
    }

    /// The first such failure of any endpoint. One report stands for them all.
    #[inline]
    pub fn take_losses(&mut self) -> Option<Error> {
        let mut first = None;
        while let Some(id) = self.losses.pop() {
            first = self.take_loss(id).or(first);
        }
        first
    }

    pub fn remove(&mut self, id: EndpointId) {
        self.leave_channel(id);
        if let Some(Endpoint {
            peer,
            channel,
            stage: Stage::Failed { .. },
            ..
        }) = self.all.remove(id)
        {
            self.failed.remove(&(peer, channel));
        }
    }

    /// Forgets a peer whose endpoints have all failed or gone.
    pub fn remove_peer(&mut self, peer: PeerId) {
        self.channels.remove(peer);
    }

    fn leave_channel(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.all.get(id)
            && !matches!(endpoint.stage, Stage::Failed { .. })
            && let Some(channels) = self.channels.get_mut(endpoint.peer)
        {
            channels.endpoints.remove(&endpoint.channel);
            channels.latest = None;
            channels.known -= usize::from(endpoint.holder > Holder::Nobody);
            channels.owned -= usize::from(endpoint.holder == Holder::Owner);
        }
    }

    /// Every endpoint that has not failed.
    pub fn living(&self) -> Vec<EndpointId> {
        let living = self.all.keys().filter(|&id| self.failure(id).is_none());
        living.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_a_peer(next_channel: u64) -> (Endpoints, PeerId) {
        let (mut endpoints, peer) = (Endpoints::default(), SlotMap::with_key().insert(()));
        endpoints.add_peer(peer, next_channel);
        (endpoints, peer)
    }

    #[test]
    fn the_programs_endpoint_is_the_one_that_the_peer_made_first() {
        let (mut endpoints, peer) = with_a_peer(4);
        let early = endpoints.on_channel(peer, 4, Holder::Nobody);
        assert_eq!(endpoints.count(peer), (1, 0));
        assert_eq!(endpoints.open(peer), early);
        assert_eq!(endpoints.on_channel(peer, 4, Holder::Borrower), early);
        assert_eq!(endpoints.count(peer), (1, 1));
        endpoints.begin_closing(early);
        assert_eq!(
            endpoints.require_open(early).unwrap_err().kind(),
            ErrorKind::Closed
        );
        endpoints.remove(early);
        assert_eq!(endpoints.count(peer), (0, 0));
    }

    #[test]
    fn a_loss_is_reported_once_and_only_to_those_who_could_have_sent() {
        let (mut endpoints, peer) = with_a_peer(0);
        let (owned, unknown) = (
            endpoints.open(peer),
            endpoints.on_channel(peer, 9, Holder::Nobody),
        );
        assert!(!endpoints.fail(unknown, Error::cancelled(), true));
        assert_eq!(endpoints.take_losses(), None);
        assert!(endpoints.fail(owned, Error::cancelled(), true));
        assert_eq!(endpoints.take_losses(), Some(Error::cancelled()));
        assert_eq!(endpoints.take_loss(owned), None);
        assert_eq!(endpoints.require_open(owned), Err(Error::cancelled()));
    }
}
