//! Which operations each endpoint and each peer has, so that a close or a failure looks only at its own.

use crate::ids::{EndpointId, OpId, PeerId};
use slotmap::SecondaryMap;

/// What is under way on one endpoint.
#[derive(Default)]
struct Group {
    ops: Vec<OpId>,
    /// Sends that a plugin holds, and that have no record.
    unrecorded: usize,
    /// The close that waits for them all.
    closer: Option<OpId>,
}

impl Group {
    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.ops.is_empty() && self.unrecorded == 0
    }

    #[inline(always)]
    fn take_closer(&mut self) -> Option<OpId> {
        self.closer.filter(|_| self.is_idle())?;
        self.closer.take()
    }
}

/// Each operation is in one list: its endpoint's or, if it has none, its peer's.
#[derive(Default)]
pub(in crate::proto) struct Groups {
    by_endpoint: SecondaryMap<EndpointId, Group>,
    by_peer: SecondaryMap<PeerId, Vec<OpId>>,
}

impl Groups {
    pub fn of_endpoint(&self, endpoint: EndpointId) -> &[OpId] {
        self.by_endpoint.get(endpoint).map_or(&[], |it| &it.ops)
    }

    /// Those that belong to no endpoint, such as matched receives.
    pub fn of_peer(&self, peer: PeerId) -> &[OpId] {
        self.by_peer.get(peer).map_or(&[], Vec::as_slice)
    }

    pub fn is_idle(&self, endpoint: EndpointId) -> bool {
        self.by_endpoint.get(endpoint).is_none_or(Group::is_idle)
    }

    pub fn closer(&self, endpoint: EndpointId) -> Option<OpId> {
        self.by_endpoint.get(endpoint)?.closer
    }

    /// Has a close wait for an endpoint that is not idle.
    pub fn set_closer(&mut self, endpoint: EndpointId, closer: OpId) {
        self.by_endpoint[endpoint].closer = Some(closer);
    }

    pub fn forget_peer(&mut self, peer: PeerId) {
        self.by_peer.remove(peer);
    }

    /// Gives what was still under way.
    pub(super) fn forget_endpoint(&mut self, endpoint: EndpointId) -> Vec<OpId> {
        self.by_endpoint.remove(endpoint).unwrap_or_default().ops
    }

    #[inline(always)]
    pub(super) fn add_unrecorded(&mut self, endpoint: EndpointId) {
        if let Some(group) = self.by_endpoint.entry(endpoint) {
            group.or_default().unrecorded += 1;
        }
    }

    #[inline(always)]
    pub(super) fn remove_unrecorded(&mut self, endpoint: EndpointId) -> Option<OpId> {
        let group = self.by_endpoint.get_mut(endpoint)?;
        group.unrecorded -= 1;
        group.take_closer()
    }

    /// Gives the operation's place in its list.
    pub(super) fn add(&mut self, endpoint: EndpointId, peer: PeerId, id: OpId) -> Option<u32> {
        let list = match self.by_endpoint.entry(endpoint) {
            Some(group) => &mut group.or_default().ops,
            None => self.by_peer.entry(peer)?.or_default(),
        };
        list.push(id);
        Some(list.len() as u32 - 1)
    }

    /// Shows `moved` the operation that takes the place, and gives the close that waited for no more.
    pub(super) fn remove(
        &mut self,
        (endpoint, peer): (EndpointId, PeerId),
        (id, place): (OpId, u32),
        moved: impl FnOnce(OpId),
    ) -> Option<OpId> {
        let mut group = self.by_endpoint.get_mut(endpoint);
        let list = match &mut group {
            Some(group) => &mut group.ops,
            None => self.by_peer.get_mut(peer)?,
        };
        if list.get(place as usize) == Some(&id) {
            list.swap_remove(place as usize);
            list.get(place as usize).copied().map(moved);
        }
        group?.take_closer()
    }
}
