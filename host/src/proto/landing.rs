//! Puts that end before they have landed.
//!
//! A buffered put ends once it is copied, and any other once the peer's device has its bytes. Neither
//! is then sure to be in the peer's memory, as seen from another path. So the connections that have
//! carried them are flushed, but only when something waits for that: a flush, or an operation that
//! must not overtake them.

use super::doubt::{self, Copied, Doubts, Testimony};
use super::{Rx, Step, Tx, failure, rndv};
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::iface::Sent;
use crate::memory::{RemoteKey, Span};
use crate::wire::{DeviceKey, Frame};
use polyrail_loader::abi::Status;
use std::collections::VecDeque;

/// One peer's puts. Each number counts them, up to the last of some kind.
#[derive(Default)]
pub(super) struct Landing {
    started: u64,
    /// Those that something waits for, those that the flushes under way are for, and those that have
    /// landed.
    wanted: u64,
    asked: u64,
    landed: u64,
    /// The last before the last fence, and the last that a frame on the lane could overtake.
    fenced: u64,
    stray: u64,
    /// The last buffered one of which there is no copy.
    unkept: u64,
    /// The connections with puts since `asked`, those that have yet to take their flush, and those
    /// that have it.
    dirty: Vec<ConnectionId>,
    unasked: Vec<ConnectionId>,
    awaited: Vec<ConnectionId>,
    /// The buffered puts on connections whose loss is survivable.
    kept: VecDeque<(u64, ConnectionId, Copied)>,
    pub doubts: Doubts,
    /// Sends by rendezvous, whose `Fin` waits for their bytes.
    sends: VecDeque<(u64, OpId)>,
    /// A connection has gone with puts that cannot be redone.
    has_lost: bool,
}

impl Landing {
    pub fn has_stray(&self) -> bool {
        self.landed < self.stray
    }

    pub fn is_settled(&self) -> bool {
        self.landed == self.started
    }

    pub fn note_fence(&mut self) {
        self.fenced = self.started;
    }

    pub fn has_passed_fence(&self) -> bool {
        self.landed >= self.fenced
    }

    /// Whether [`progress`] has something to do that no token will announce.
    pub fn has_work(&self) -> bool {
        self.has_flushing() || self.doubts.has_missing()
    }

    fn has_flushing(&self) -> bool {
        let is_due =
            self.awaited.is_empty() && self.landed < self.wanted && !self.doubts.awaits_receipt();
        !self.has_lost && (is_due || !self.unasked.is_empty())
    }

    #[inline]
    fn note(&mut self, connection: ConnectionId, is_stray: bool) {
        self.started += 1;
        if is_stray {
            self.stray = self.started;
        }
        if !self.dirty.contains(&connection) {
            self.dirty.push(connection);
        }
    }
}

/// Which of a peer's puts.
#[derive(Clone, Copy)]
pub(super) enum Puts {
    All,
    Fenced,
    Stray,
    UpTo(u64),
}

#[inline]
pub(super) fn started(rx: &Rx, peer: PeerId) -> Puts {
    Puts::UpTo(rx.peers[peer].order.landing().map_or(0, |it| it.started))
}

/// Whether those puts have landed. If not, their connections are flushed.
#[inline]
pub(super) fn confirm(rx: &mut Rx, peer: PeerId, puts: Puts) -> bool {
    let Some(landing) = rx.peers[peer].order.landing_if_any() else {
        return true;
    };
    let count = match puts {
        Puts::All => landing.started,
        Puts::Fenced => landing.fenced,
        Puts::Stray => landing.stray,
        Puts::UpTo(count) => count.min(landing.started),
    };
    let has_landed = landing.landed >= count;
    if !has_landed && landing.wanted < count {
        landing.wanted = count;
        rx.peers.wake(peer);
    }
    has_landed
}

/// Whether every put to a peer has landed, for a worker that is stopping.
pub(crate) fn confirm_all(rx: &mut Rx, peer: PeerId) -> bool {
    confirm(rx, peer, Puts::All)
}

/// Flushes connections as far as that is wanted, and says whether any put is now known to have landed.
#[inline(never)]
pub(super) fn progress(tx: &mut Tx, id: PeerId) -> bool {
    let landing = tx.rx.peers[id].order.landing();
    let mut moved =
        landing.is_some_and(|it| it.doubts.has_missing()) && doubt::send_missing(tx, id);
    while let Some(landing) = tx.rx.peers[id]
        .order
        .landing_if_any()
        .filter(|it| it.has_flushing())
    {
        if let Some(&connection) = landing.unasked.last() {
            // After a failure, the connection's loss is reported.
            let Ok(sent @ (Sent::Done | Sent::Pending(_))) = tx.wire().flush(connection) else {
                break;
            };
            let landing = tx.rx.peers[id].order.landing_mut();
            landing.unasked.pop();
            landing
                .awaited
                .extend((sent != Sent::Done).then_some(connection));
        } else if landing.landed < landing.asked {
            end_round(tx.rx, id);
            moved = true;
        } else {
            landing.asked = landing.started;
            std::mem::swap(&mut landing.dirty, &mut landing.unasked);
        }
    }
    moved
}

fn end_round(rx: &mut Rx, id: PeerId) {
    let peer = &mut rx.peers[id];
    let landing = peer.order.landing_mut();
    landing.landed = landing.asked;
    let count = landing.kept.partition_point(|it| it.0 <= landing.landed);
    landing
        .kept
        .drain(..count)
        .for_each(|it| rx.pool.give(it.2.bytes));
    let count = landing.sends.partition_point(|it| it.0 <= landing.landed);
    let sends = Vec::from_iter(landing.sends.drain(..count));
    peer.order.on_landed();
    peer.outbox.set_writing(peer.order.is_writing());
    for (_, op) in sends {
        if rx.ops.live(op).is_some() {
            rndv::on_landed(rx, op);
        }
    }
}

/// A connection's flush has completed.
pub(super) fn on_flushed(rx: &mut Rx, connection: ConnectionId) {
    let id = rx.connections[connection].peer().unwrap_or_default();
    if let Some(landing) = rx
        .peers
        .get_mut(id)
        .and_then(|it| it.order.landing_if_any())
    {
        landing.awaited.retain(|&other| other != connection);
        landing.wanted = landing.wanted.max(landing.asked);
        rx.peers.wake(id);
    }
}

/// A device's put from an operation's own buffer has completed. On a lone connection, whatever
/// follows takes the same way into the peer's memory.
#[inline]
pub(super) fn note_complete(rx: &mut Rx, connection: ConnectionId, id: PeerId) {
    let can_flush = rx.local_of(connection).device.buffered.max_length > 0;
    if let Some(peer) = rx
        .peers
        .get_mut(id)
        .filter(|it| can_flush && !it.route.rails().is_empty())
    {
        let is_stray = peer.route.lane() != Some(connection);
        peer.order.landing_mut().note(connection, is_stray);
        peer.outbox.set_writing(peer.order.is_writing());
    }
}

/// Whether a rendezvous whose puts have all completed must wait before it says so.
pub(super) fn holds_back(rx: &mut Rx, id: OpId) -> bool {
    let peer = rx.ops[id].peer;
    let must_wait = !confirm(rx, peer, Puts::Stray);
    if must_wait {
        let landing = rx.peers[peer].order.landing_mut();
        landing.sends.push_back((landing.stray, id));
    }
    must_wait
}

/// A peer's connection has been disconnected. What its puts had yet to write goes as frames.
pub(super) fn on_disconnected(
    rx: &mut Rx,
    id: PeerId,
    (connection, name): (ConnectionId, u64),
    testimony: Option<Testimony>,
) {
    let Some(landing) = rx.peers[id].order.landing_if_any() else {
        return;
    };
    let mut had_puts = false;
    for list in [
        &mut landing.dirty,
        &mut landing.unasked,
        &mut landing.awaited,
    ] {
        had_puts |= list.extract_if(.., |it| *it == connection).count() > 0;
    }
    if had_puts && landing.unkept > landing.landed {
        return give_up(rx, id);
    }
    landing.wanted = landing.started;
    let kept = std::mem::take(&mut landing.kept).into_iter();
    let (lost, kept): (VecDeque<_>, _) = kept.partition(|it| it.1 == connection);
    landing.kept = kept;
    let copies = Vec::from_iter(lost.into_iter().map(|it| it.2));
    doubt::inquire(rx, id, (connection, name), copies, testimony);
}

/// Sends the rest of a buffered put, of which a lost connection had `landed` so many bytes.
pub(super) fn finish_copy(rx: &mut Rx, id: PeerId, mut copy: Copied, landed: usize) {
    let rest = copy.bytes.len() - landed;
    if rest == 0 {
        return rx.pool.give(copy.bytes);
    }
    copy.bytes.copy_within(landed.., 0);
    copy.bytes.truncate(rest);
    let frame = Frame::LongPut {
        op: 0,
        region: copy.region,
        address: copy.address + landed as u64,
    };
    rx.peers[id].order.count_redone_write();
    rx.peers.tell_with(id, frame, copy.bytes);
}

/// A put that was reported complete may not have landed, and cannot be finished.
pub(super) fn give_up(rx: &mut Rx, id: PeerId) {
    rx.peers[id].order.landing_mut().has_lost = true;
    failure::fail_peer(rx, id, "a connection was lost before its puts had landed");
}

/// The longest buffered put that a lane can make to a key's memory; 0 if it can make none.
#[inline]
pub(super) fn longest(rx: &Rx, peer: PeerId, lane: ConnectionId, key: &RemoteKey) -> usize {
    let (device, connection) = (&rx.local_of(lane).device, &rx.connections[lane]);
    let longest = match connection.retransmit() {
        Some(_) => device.buffered.max_length.min(connection.max_payload()),
        None => device.buffered.max_length,
    };
    device_key(rx, peer, lane, key).map_or(0, |_| longest)
}

#[inline]
fn device_key<'a>(
    rx: &Rx,
    peer: PeerId,
    lane: ConnectionId,
    key: &'a RemoteKey,
) -> Option<&'a [u8]> {
    DeviceKey::find(
        &key.contents().devices,
        rx.peers[peer].route.remote_resource(lane)?,
    )
}

/// Makes a buffered put of at most the [`longest`]. `None` if frames must carry the bytes.
#[inline]
pub(super) fn put(
    tx: &mut Tx,
    (id, lane): (PeerId, ConnectionId),
    bytes: Span,
    (key, address): (&RemoteKey, u64),
) -> Option<Step> {
    let there = (address, device_key(tx.rx, id, lane, key)?);
    // The rest of a lost connection's puts comes first.
    if (tx.rx.peers[id].order.landing()).is_some_and(|it| it.doubts.awaits_receipt()) {
        return Some(Step::Blocked);
    }
    let is_kept = tx.rx.connections[lane].retransmit().is_some();
    let copy = match tx.wire().put_buffered(lane, bytes, there, is_kept) {
        Ok(Some(copy)) => copy,
        Err(cause) if cause.status() != Status::UNREACHABLE => return None,
        Ok(None) | Err(_) => return Some(Step::Blocked),
    };
    // A put that is redone must come before whatever was to follow it.
    let is_stray = is_kept || tx.rx.local_of(lane).device.buffered.orders_messages == 0;
    tx.rx.peers.mark_unflushed(id);
    let peer = &mut tx.rx.peers[id];
    let landing = peer.order.landing_mut();
    landing.note(lane, is_stray);
    if is_kept {
        let copy = Copied {
            region: key.region_id(),
            address,
            bytes: copy,
        };
        landing.kept.push_back((landing.started, lane, copy));
    } else {
        landing.unkept = landing.started;
    }
    peer.outbox.set_writing(peer.order.is_writing());
    if is_kept {
        // Only a flush frees the copy.
        confirm_all(tx.rx, id);
    }
    Some(Step::Advanced)
}
