//! Ranking the ways from this worker to a peer.

use super::local::Slot;
use super::{Local, Rejection, Tuning};
use crate::wire::{Address, AddressEntry};
use polyrail_loader::abi::{DeviceFlags, Reach};

/// Lanes are ranked by the time of a message of this size, so that bandwidth breaks near ties.
const RANKING_BYTES: u64 = 1024;

/// The time by which lanes are ranked, in nanoseconds.
pub(crate) fn ranking_time(latency_ns: u64, bandwidth: u64) -> u64 {
    latency_ns.saturating_add(RANKING_BYTES * 1_000_000_000 / bandwidth.max(1))
}

/// A local and a remote interface that might reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Candidate {
    /// An index into the local interfaces.
    pub local: usize,
    /// An index into the address's entries.
    pub remote: usize,
    pub latency_ns: u64,
    pub bandwidth: u64,
    pub remote_slot: Slot,
    pub direct: bool,
    pub last_resort: bool,
    pub intra_node: bool,
}

impl Candidate {
    /// The time that ranks it. A router in between is a guess, so it counts double.
    pub fn score(&self) -> u64 {
        let time = ranking_time(self.latency_ns, self.bandwidth);
        if self.direct {
            time
        } else {
            time.saturating_mul(2)
        }
    }
}

/// The candidates, best first, and why everything else is not one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    pub candidates: Vec<Candidate>,
    pub rejections: Vec<Rejection>,
}

/// Pairs every local interface with the peer's. `reach` gives a plugin's verdict on an address.
pub(crate) fn select(
    locals: &[Local],
    peer: &Address,
    same_host: bool,
    tuning: &Tuning,
    mut reach: impl FnMut(usize, &[u8]) -> Result<Reach, String>,
) -> Selection {
    let mut selection = Selection::default();
    for (index, local) in locals
        .iter()
        .enumerate()
        .filter(|(_, local)| !local.has(DeviceFlags::MANAGER_ONLY))
    {
        let entries = peer.entries().iter().enumerate();
        let mut remotes = entries
            .filter(|(_, entry)| entry.transport == local.transport)
            .peekable();
        if remotes.peek().is_none() {
            let reason = format!(
                "the peer's address has no {} device; `polyrail modules` there says why",
                local.transport
            );
            selection
                .rejections
                .push(Rejection::new(Some(local), None, reason));
        }
        for (remote, entry) in remotes {
            let intra_node =
                local.has(DeviceFlags::INTRA_NODE) || entry.has(DeviceFlags::INTRA_NODE);
            let verdict = if intra_node && !same_host {
                Err("the peer is on another machine".to_owned())
            } else {
                reach(index, &entry.address)
            };
            match verdict {
                Ok(found) => selection.candidates.push(Candidate {
                    local: index,
                    remote,
                    latency_ns: latency_ns(local, entry, tuning),
                    bandwidth: local.device.costs.bandwidth.min(entry.bandwidth),
                    remote_slot: Slot::of(entry),
                    direct: found == Reach::DIRECT,
                    last_resort: local.has(DeviceFlags::LAST_RESORT)
                        || entry.has(DeviceFlags::LAST_RESORT)
                        || (found != Reach::DIRECT && lacks_router(locals, local, peer, entry)),
                    intra_node,
                }),
                Err(reason) => {
                    selection
                        .rejections
                        .push(Rejection::new(Some(local), Some(entry), reason))
                }
            }
        }
    }
    for entry in peer.entries() {
        if !locals
            .iter()
            .any(|local| local.transport == entry.transport)
        {
            let reason = format!(
                "this worker has no {} device; `polyrail modules` says why",
                entry.transport
            );
            selection
                .rejections
                .push(Rejection::new(None, Some(entry), reason));
        }
    }
    // Each side lists its devices in its rank's order. Among a device's equal partners its namesake
    // comes first, since sites cable those to one switch.
    selection.candidates.sort_by_key(|candidate| {
        let unlike = locals[candidate.local].device.name != peer.entries()[candidate.remote].device;
        (
            candidate.last_resort,
            candidate.score(),
            !candidate.intra_node,
            candidate.local,
            unlike,
        )
    });
    selection
}

/// Whether either end has no router behind it, though another device of that machine has.
fn lacks_router(locals: &[Local], local: &Local, peer: &Address, remote: &AddressEntry) -> bool {
    let (flag, transport) = (DeviceFlags::GATEWAY, &local.transport);
    let mut ours = locals.iter().filter(|it| it.transport == *transport);
    let mut theirs = peer
        .entries()
        .iter()
        .filter(|it| it.transport == *transport);
    (!local.has(flag) && ours.any(|it| it.has(flag)))
        || (!remote.has(flag) && theirs.any(|it| it.has(flag)))
}

fn latency_ns(local: &Local, remote: &AddressEntry, tuning: &Tuning) -> u64 {
    let costs = local.device.costs;
    let crowding = costs.peer_latency_ps.saturating_mul(tuning.expected_peers) / 1000;
    costs
        .latency_ns
        .midpoint(remote.latency_ns)
        .saturating_add(costs.overhead_ns)
        .saturating_add(crowding)
}
