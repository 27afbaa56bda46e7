//! What tagged and active messages share: choosing a protocol, going in fragments, and being held.

use super::held::{Claimant, Heading, Message, Messages, Source};
use super::op::{Owner, State};
use super::tag::Receive;
use super::{Fault, Rx, Step, Tx, am, credit, eager, gpu, pieces, rndv, tag};
use crate::event::{Completion, Outcome, Started};
use crate::flow::cost;
use crate::hint::{require, usually};
use crate::ids::{ConnectionId, EndpointId, MessageId, OpId, PeerId};
use crate::iface::{Batching, Purpose};
use crate::memory::{Buffer, Parts, Span};
use crate::select::{MAX_EAGER, Protocol};
use crate::wire::{Class, Frame, Offer, Refusal};
use crate::{Error, Result};
use polyrail_loader::abi::Bytes;
use polyrail_plugin_api::copy;
use rustc_hash::FxHashMap;

/// The longest user header of an active message.
pub const MAX_ACTIVE_HEADER: usize = 60 << 10;
/// Programs count on the receive of a synchronous send this short to end as soon as it matches.
const SHORT_SYNCHRONOUS: usize = 8 << 10;

/// A message to send. Its user header is its operation's prefix.
#[derive(Clone, Copy)]
pub(super) struct Outgoing {
    pub class: Class,
    /// The tag or the active-message id.
    pub key: u64,
    pub channel: u64,
    pub is_synchronous: bool,
    /// Whether the program wants the payload to wait for its receiver, if it has said.
    pub waits: Option<bool>,
}

/// Where the fragments of a message go.
#[derive(Clone, Copy)]
enum Target {
    /// The operation may have ended, and the rest is then dropped.
    Receive(OpId),
    Held(MessageId),
}

#[derive(Clone, Copy)]
struct Reassembly {
    target: Target,
    filled: usize,
    total: usize,
    /// A plugin is writing the next bytes, so no other connection may touch the message.
    is_placing: bool,
}

/// The messages of one peer that have come and are not done with.
#[derive(Default)]
pub(super) struct Inbox {
    /// Messages travel in order on one connection at a time, so one is enough.
    reassembly: Option<Reassembly>,
    /// The held messages that one of the peer's operations waits on, by that operation.
    awaited: FxHashMap<u64, MessageId>,
    /// The held active messages that the program may answer.
    answerable: usize,
}

impl Inbox {
    pub fn is_idle(&self) -> bool {
        self.reassembly.is_none() && self.awaited.is_empty() && self.answerable == 0
    }
}

/// Queues a message that could not end in its call.
pub(super) fn submit(
    tx: &mut Tx,
    (endpoint, peer): (EndpointId, PeerId),
    outgoing: Outgoing,
    (header, buffer): (&[u8], Buffer),
    cookie: u64,
) -> Started {
    let prefix = match tx.rx.ops.admit().and_then(|()| tx.rx.pool.copy(&[header])) {
        Ok(prefix) => prefix,
        Err(error) => return Started::failed(cookie, error),
    };
    let (owner, streamed) = (
        Owner::program(peer, endpoint, cookie),
        buffer.streamed_length(),
    );
    let id = tx.record(owner, State::Queued(outgoing), buffer);
    let op = &mut tx.rx.ops[id];
    op.prefix = prefix;
    if let Some(length) = streamed {
        pieces::attach(op, length, true);
    }
    tx.submit(peer, id)
}

/// Chooses the protocol of the message whose turn it is, and sends its first frame.
#[inline]
pub(super) fn start(
    tx: &mut Tx,
    lane: ConnectionId,
    id: OpId,
    outgoing: Outgoing,
    batching: Batching,
) -> Step {
    let op = &tx.rx.ops[id];
    let (peer, length) = (&tx.rx.peers[op.peer], op.transfer.length);
    if peer.order.is_writing() {
        return Step::Blocked;
    }
    let protocol = peer.protocols.choose(length, gpu::memory_of(tx.rx, id));
    let is_short_synchronous = outgoing.is_synchronous && length <= SHORT_SYNCHRONOUS;
    let needs_rails = outgoing.class != Class::Tagged && length >= peer.protocols.rendezvous_from;
    let is_eager = (matches!(protocol, Protocol::Eager | Protocol::Pipelined) && !needs_rails)
        || is_short_synchronous;
    let is_striped = outgoing.class == Class::Tagged
        && !peer.route.rails().is_empty()
        && length >= peer.protocols.striped_eager_from();
    if outgoing.waits.unwrap_or(!is_eager)
        || length > MAX_EAGER
        || op.pieces.is_some()
        || (is_striped && outgoing.is_synchronous)
    {
        return rndv::start(tx, id, outgoing);
    }
    match credit::request(tx.rx, op.peer, cost(op.prefix.len() + length)) {
        None => Step::Blocked,
        Some(false) => rndv::start(tx, id, outgoing),
        Some(true) if is_striped => rndv::start_unasked(tx, lane, id, outgoing),
        Some(true) => eager::start(tx, lane, id, outgoing, batching),
    }
}

/// Sends the next of a message's inline bytes: its prefix, then `payload` bytes of its buffer.
/// `frame` hears whether they all fit one frame. Gives whether all have left, unless it was blocked.
#[inline(always)]
pub(super) fn send_inline(
    tx: &mut Tx,
    (lane, batching): (ConnectionId, Batching),
    id: OpId,
    (payload, cost): (usize, u64),
    frame: impl FnOnce(bool) -> Frame,
) -> Option<bool> {
    let op = &tx.rx.ops[id];
    let (sent, total) = (op.transfer.issued, op.prefix.len() + payload);
    let mut room = tx.rx.connections[lane].max_payload();
    if batching == Batching::Now && total > room.min(tx.rx.peers[op.peer].protocols.overlap_piece) {
        room = room.min(tx.rx.peers[op.peer].protocols.lone_piece(payload));
    }
    let (mut parts, rest) = (Parts::new(), op.prefix.get(sent..).unwrap_or_default());
    parts.push(Bytes::of(&rest[..rest.len().min(room)]));
    if payload > 0 {
        (op.buffer).lend(
            sent.saturating_sub(op.prefix.len()),
            room - parts.len(),
            &mut parts,
        );
    }
    if !tx.post(
        lane,
        id,
        (frame(parts.len() == total), &parts),
        batching,
        cost,
    ) {
        return None;
    }
    tx.rx.ops[id].transfer.issued += parts.len();
    Some(sent + parts.len() == total)
}

/// Starts to take in a message, whose inline bytes [`fill`] or [`locate`] then places.
pub(super) fn begin(rx: &mut Rx, mut heading: Heading) -> Result<(), Fault> {
    let (peer, total) = (heading.peer, heading.inline_length());
    if rx.peers[peer].inbox.reassembly.is_some() {
        return Err("it began a message inside another".into());
    }
    if usize::from(heading.header_length) > MAX_ACTIVE_HEADER
        || (heading.class == Class::Tagged && heading.header_length > 0)
        || total > MAX_EAGER + MAX_ACTIVE_HEADER
    {
        return Err("it announced an oversized message".into());
    }
    if !heading.source.waits() {
        credit::charge(rx, peer, cost(total))?;
    }
    let target = match heading.class {
        Class::Active => Target::Held(hold(rx, heading, total, am::alignment(rx, heading.key))?),
        Class::Tagged => match rx.tags.match_arrival(&mut heading) {
            // One that does not fit is held whole, in case its receive is cancelled.
            Some(receive)
                if !heading.source.waits()
                    && receive.1.buffer.len() >= heading.length
                    && receive.1.is_in_memory() =>
            {
                Target::Receive(eager::receive_fragments(rx, &heading, receive))
            }
            receive => Target::Held(tag::hold(rx, heading, total, receive)?),
        },
    };
    rx.peers[peer].inbox.reassembly = Some(Reassembly {
        target,
        filled: 0,
        total,
        is_placing: false,
    });
    credit::replenish(rx, peer);
    Ok(())
}

/// Makes room for a message with `stored` inline bytes.
#[inline(always)]
pub(super) fn hold(
    rx: &mut Rx,
    heading: Heading,
    stored: usize,
    alignment: usize,
) -> Result<MessageId> {
    let (id, message) = rx
        .messages
        .insert(&mut rx.pool, heading, (stored, alignment))?;
    if !heading.source.waits() {
        message.cost = cost(stored);
        credit::hold(rx, heading.peer, cost(stored));
    }
    if let Some(op) = heading.source.sender_op() {
        rx.peers[heading.peer].inbox.awaited.insert(op, id);
    }
    if am::is_answerable(&heading) {
        rx.peers[heading.peer].inbox.answerable += 1;
    }
    Ok(id)
}

/// Frees a whole message, and returns its credit.
#[inline(always)]
pub(super) fn free(rx: &mut Rx, id: MessageId) {
    let Some(message) = rx.messages.remove_if(id, |_| true) else {
        return;
    };
    message.error = None;
    message.shed(&mut rx.pool);
    let (heading, cost, sender) = (&message.heading, message.cost, message.heading.peer);
    if (heading.source != Source::Inline || am::is_answerable(heading))
        && let Some(peer) = rx.peers.get_mut(sender)
    {
        heading
            .source
            .sender_op()
            .map(|op| peer.inbox.awaited.remove(&op));
        peer.inbox.answerable -= usize::from(am::is_answerable(heading));
    }
    credit::release(rx, sender, cost);
}

fn reassembly(rx: &Rx, peer: PeerId, length: usize) -> Result<Reassembly, Fault> {
    let found = rx.peers[peer].inbox.reassembly;
    (found.filter(|it| !it.is_placing && length <= it.total - it.filled))
        .ok_or_else(|| "it sent bytes that belong to no message".into())
}

/// Takes the next inline bytes of the peer's message.
pub(super) fn fill(rx: &mut Rx, peer: PeerId, bytes: &[u8]) -> Result<(), Fault> {
    let Reassembly { target, filled, .. } = reassembly(rx, peer, bytes.len())?;
    match target {
        Target::Receive(id) => {
            if let Some(op) = rx.ops.get_mut(id).filter(|op| !op.is_finished()) {
                op.buffer.write(filled, bytes);
                op.transfer.reach(filled + bytes.len());
            }
        }
        Target::Held(id) => copy::slice(
            &mut rx.messages[id].inline_mut()[filled..][..bytes.len()],
            bytes,
        ),
    }
    advance(rx, peer, bytes.len());
    Ok(())
}

/// Where a plugin may write the next inline bytes, if that is one place.
pub(super) fn locate(
    rx: &mut Rx,
    peer: PeerId,
    length: usize,
) -> Result<Option<(Span, Purpose)>, Fault> {
    let Reassembly { target, filled, .. } = reassembly(rx, peer, length)?;
    let (span, op) = match target {
        Target::Receive(id) => match rx.ops.get_mut(id).filter(|op| !op.is_finished()) {
            Some(op) => {
                op.transfer.reach(filled + length);
                (op.buffer.span(filled, length), Some(id))
            }
            None => (Some(Span::EMPTY), None),
        },
        Target::Held(id) => (Some(rx.messages[id].span(filled, length)), None),
    };
    set_placing(rx, peer, span.is_some());
    let offset = filled;
    Ok(span.map(|span| (span, Purpose::Fragment { op, offset, length })))
}

/// Notes that a plugin has begun or ceased to write a peer's message.
pub(super) fn set_placing(rx: &mut Rx, peer: PeerId, is_placing: bool) {
    if let Some(reassembly) = rx
        .peers
        .get_mut(peer)
        .and_then(|it| it.inbox.reassembly.as_mut())
    {
        reassembly.is_placing = is_placing;
    }
}

/// Counts inline bytes that are in place.
pub(super) fn advance(rx: &mut Rx, peer: PeerId, length: usize) {
    let slot = &mut rx.peers[peer].inbox.reassembly;
    slot.iter_mut().for_each(|it| it.filled += length);
    match slot.take_if(|it| it.filled >= it.total).map(|it| it.target) {
        Some(Target::Receive(id)) => eager::on_whole(rx, id),
        Some(Target::Held(id)) => on_whole(rx, id),
        None => {}
    }
}

/// Leaves the message that a broken plugin was writing to that plugin.
pub(super) fn leak_unfinished(rx: &mut Rx, peer: PeerId) {
    if let Some(Target::Held(id)) = rx.peers[peer].inbox.reassembly.map(|it| it.target) {
        rx.messages[id].leak();
    }
}

/// Ends the message that a peer was in the middle of. If it was `withdrawn`, no receive finds it.
pub(super) fn abandon_unfinished(rx: &mut Rx, peer: PeerId, error: Error, withdrawn: bool) {
    match rx.peers[peer].inbox.reassembly.take().map(|it| it.target) {
        Some(Target::Receive(id)) => rx.finish(id, Err(error)),
        Some(Target::Held(id)) => {
            rx.messages[id].error = Some(error);
            if withdrawn && tag::withdraw(rx, id) {
                rx.messages[id].claimant = Claimant::Nobody;
            }
            on_whole(rx, id);
        }
        None => {}
    }
}

/// The sender takes back a message that waits for a receive.
pub(super) fn on_withdraw(rx: &mut Rx, peer: PeerId, op: u64, forced: bool) -> Result<(), Fault> {
    if op == 0 {
        reassembly(rx, peer, 0)?;
        abandon_unfinished(rx, peer, Refusal::Abandoned.into(), true);
        return Ok(());
    }
    let awaited = rx.peers[peer].inbox.awaited.get(&op).copied();
    let Some(id) = awaited.filter(|&id| rx.messages[id].is_whole) else {
        return Ok(());
    };
    if (forced || !rx.messages[id].is_promised) && tag::withdraw(rx, id) {
        free(rx, id);
    } else if forced {
        rx.peers[peer].inbox.awaited.remove(&op);
        cut_off(rx, id, &Refusal::Abandoned.into());
    } else {
        return Ok(());
    }
    let reason = Refusal::Abandoned;
    rx.peers.tell(peer, Frame::Refused { op, reason });
    Ok(())
}

/// A held message's sender will not answer any more.
fn cut_off(rx: &mut Rx, id: MessageId, error: &Error) {
    let message = &mut rx.messages[id];
    match message.heading.source {
        Source::Sender(_, offer_length) => {
            message.heading.source = Source::Sender(0, offer_length);
            message.error = Some(error.clone());
        }
        _ => message.heading.source = Source::Inline,
    }
}

/// A peer's connections are gone. What it had wholly sent can still be received.
pub(super) fn on_peer_gone(rx: &mut Rx, peer: PeerId, error: &Error) {
    abandon_unfinished(rx, peer, error.clone(), false);
    for (_, id) in std::mem::take(&mut rx.peers[peer].inbox.awaited) {
        cut_off(rx, id, error);
    }
}

#[inline]
pub(super) fn on_whole(rx: &mut Rx, id: MessageId) {
    let message = &mut rx.messages[id];
    message.is_whole = true;
    match (message.claimant, message.heading.class) {
        (Claimant::Receive(op), _) => deliver(rx, id, op),
        (Claimant::Nobody, _) => discard(rx, id, Some(Refusal::Abandoned)),
        (_, Class::Active) if message.error.is_some() => free(rx, id),
        (_, Class::Active) => am::announce(rx, id),
        (_, Class::Tagged) => {}
    }
}

/// Drops a message. A send that waits for it fails with `refusal`, or else succeeds.
#[inline]
pub(super) fn discard(rx: &mut Rx, id: MessageId, refusal: Option<Refusal>) {
    let message = &mut rx.messages[id];
    if !message.is_whole {
        message.claimant = Claimant::Nobody;
        return;
    }
    if let Some(op @ 1..) = message.heading.source.sender_op() {
        let answer = refusal.map_or(Frame::Fin { op, value: 0 }, |reason| Frame::Refused {
            op,
            reason,
        });
        rx.peers.tell(message.heading.peer, answer);
    }
    free(rx, id);
}

/// Lets go of a message that the program was given, and tells a sender that waits of `refusal`.
#[inline]
pub(crate) fn release(rx: &mut Rx, id: MessageId, refusal: Option<i32>) {
    let Some(message) = rx
        .messages
        .get(id)
        .filter(|it| it.claimant == Claimant::Program)
    else {
        return;
    };
    if message.is_whole && message.heading.source == Source::Inline {
        return free(rx, id);
    }
    // An active message was delivered even if its payload was not wanted.
    let unwanted = (message.heading.class == Class::Tagged).then_some(Refusal::Abandoned);
    discard(rx, id, refusal.map(Refusal::ByHandler).or(unwanted));
}

/// Receives a waiting message if a copy is all that it takes. `remove` takes it off its list, unless
/// it is longer than the room that is given.
#[inline(always)]
pub(super) fn try_copy_out(
    rx: &mut Rx,
    buffer: &Buffer,
    remove: impl for<'a> FnOnce(&mut tag::Tags, &'a mut Messages, usize) -> Option<&'a mut Message>,
) -> Option<Outcome> {
    let buffer = buffer.copy_if_bare()?;
    require!(gpu::is_host(rx, &buffer));
    let message = usually!(remove(&mut rx.tags, &mut rx.messages, buffer.len()));
    let (outcome, peer) = (outcome(&message.heading), message.heading.peer);
    let is_grant_due = rx.lender.release(&mut rx.peers, peer, message.cost);
    buffer.fill(message.body());
    message.shed(&mut rx.pool);
    if is_grant_due {
        credit::grant_after_release(rx, peer);
    }
    Some(outcome)
}

/// Does a whole [`fetch`] if a copy is all that it takes.
#[inline(always)]
pub(crate) fn try_fetch(rx: &mut Rx, id: MessageId, buffer: &Buffer) -> Option<Outcome> {
    try_copy_out(
        rx,
        buffer,
        #[inline(always)]
        |_, messages, room| {
            messages.remove_if(id, |it| {
                it.is_copied_by(room) && it.claimant == Claimant::Program
            })
        },
    )
}

/// Receives the payload of a message that the program was given.
pub(crate) fn fetch(rx: &mut Rx, id: MessageId, mut buffer: Buffer, cookie: u64) -> Started {
    if rx
        .messages
        .get(id)
        .is_none_or(|it| it.claimant != Claimant::Program)
    {
        return Started::failed(
            cookie,
            Error::invalid("the message is not held for the program"),
        );
    }
    if let Err(error) = rx
        .ops
        .admit()
        .and_then(|()| gpu::admit_message(rx, &mut buffer))
    {
        release(rx, id, None);
        return Started::failed(cookie, error);
    }
    take(rx, id, Receive { buffer, cookie })
}

/// Receives a held message in a call of the program's.
#[inline(always)]
pub(super) fn take(rx: &mut Rx, id: MessageId, receive: Receive) -> Started {
    let message = &rx.messages[id];
    let heading = message.heading;
    if message.is_whole && !heading.source.waits() && message.error.is_none() && receive.is_plain()
    {
        let completion = receive.complete(&heading, message.body());
        discard(rx, id, None);
        return Started::Ended(completion);
    }
    take_by_record(rx, id, receive)
}

#[inline(never)]
fn take_by_record(rx: &mut Rx, id: MessageId, receive: Receive) -> Started {
    let heading = rx.messages[id].heading;
    let op = record_receive(rx, &heading, (0, receive), State::Claiming(id));
    let started = rx.ops.starting(op);
    assign(rx, id, op);
    started
}

/// Gives a held message to a receive that has a record.
pub(super) fn assign(rx: &mut Rx, id: MessageId, op: OpId) {
    rx.messages[id].claimant = Claimant::Receive(op);
    if rx.messages[id].is_whole {
        deliver(rx, id, op);
    }
}

/// Makes the record of a receive that has matched, after the number under which it was posted.
pub(super) fn record_receive(
    rx: &mut Rx,
    heading: &Heading,
    (posted, receive): (u64, Receive),
    state: State,
) -> OpId {
    let (room, streamed) = (receive.room(), receive.buffer.streamed_length());
    // A message can outlive its peer, whose lists must not come back to life.
    let peer = rx
        .peers
        .get(heading.peer)
        .map(|_| heading.peer)
        .unwrap_or_default();
    let (id, op) = rx.ops.insert(
        Owner::peer(peer, Some(receive.cookie)),
        state,
        receive.buffer,
    );
    op.transfer.length = room.min(heading.length);
    op.outcome = outcome(heading);
    op.doom((heading.length > room).then(|| Error::truncated(heading.length, room)));
    if streamed.is_some() {
        pieces::attach(op, op.transfer.length, false);
    }
    if posted != 0 {
        op.posted = posted;
        rx.tags.note_matched(posted, id);
    }
    id
}

#[inline(always)]
pub(super) fn outcome(heading: &Heading) -> Outcome {
    Outcome {
        length: heading.length,
        value: heading.key,
        sequence: heading.sequence,
    }
}

fn deliver(rx: &mut Rx, id: MessageId, op: OpId) {
    let message = &rx.messages[id];
    let error = message.error.clone();
    if let (Source::Sender(sender_op, _), None) = (message.heading.source, &error) {
        let offer = Offer::unpack(message.body());
        free(rx, id);
        return rndv::fetch(rx, op, sender_op, offer);
    }
    let body = if message.heading.source.waits() {
        &[]
    } else {
        message.body()
    };
    let written = match rx.ops[op].pieces {
        Some(_) => (rx
            .pool
            .copy(&[&body[..body.len().min(rx.ops[op].transfer.length)]]))
        .map(|block| pieces::hand_over(rx, op, block)),
        None => {
            rx.ops[op].buffer.write(0, body);
            Ok(())
        }
    };
    discard(rx, id, error.as_ref().map(|_| Refusal::Abandoned));
    rx.finish(op, error.map_or(written, Err));
}

/// Ends a receive with bytes that the program already has.
pub(crate) fn receive_bytes(rx: &mut Rx, bytes: &[u8], mut buffer: Buffer, cookie: u64) -> Started {
    let heading = tag::heading(PeerId::default(), 0, bytes.len());
    let held = gpu::admit_message(rx, &mut buffer).and_then(|()| {
        if buffer.is_bare() {
            return Ok(None);
        }
        let id = hold(rx, heading, bytes.len(), 1)?;
        rx.messages[id].complete(bytes);
        Ok(Some(id))
    });
    match (held, Receive { buffer, cookie }) {
        (Ok(Some(id)), receive) => take(rx, id, receive),
        (Ok(None), receive) => Started::Ended(receive.complete(&heading, bytes)),
        (Err(error), _) => Started::Ended(Completion::failed(cookie, error)),
    }
}
