//! Tagged messages: the program's calls, and giving a message back to matching.

use super::held::{Claimant, Heading, Messages, Source};
use super::message::{self, Outgoing};
use super::op::{Owner, State};
use super::tx::Shot;
use super::{Fault, Peer, Rx, Tx, abort, eager, gpu, rndv};
use crate::event::{Completion, Event, Operation, Outcome, Started, Waiting};
use crate::flow::cost;
use crate::hint::{require, usually};
use crate::ids::{EndpointId, MessageId, OpId, PeerId};
use crate::iface::Purpose;
use crate::matching::{Posted, Unexpected};
use crate::memory::{Buffer, Headroom};
use crate::wire::{Class, Frame, NO_REPLY};
use crate::{Error, ErrorKind, Result};
use polyrail_loader::abi::Flow;
use rustc_hash::FxHashMap;

/// A receive that waits for a message.
pub(super) struct Receive {
    pub buffer: Buffer,
    pub cookie: u64,
}

impl Receive {
    pub fn room(&self) -> usize {
        self.buffer.streamed_length().unwrap_or(self.buffer.len())
    }

    /// Whether its bytes have a place, which a buffer that is unpacked in pieces has not.
    #[inline(always)]
    pub fn is_in_memory(&self) -> bool {
        self.buffer.streamed_length().is_none()
    }

    /// Whether a copy by the CPU is all that it takes to fill it.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.buffer.is_bare() || (self.is_in_memory() && self.buffer.staged().is_none())
    }

    /// Ends a plain one with a payload that is all here.
    #[inline(always)]
    pub fn complete(self, heading: &Heading, payload: &[u8]) -> Completion {
        self.buffer.fill(payload);
        let (length, room) = (payload.len(), self.buffer.len());
        let error = (length > room).then(|| Error::truncated(length, room));
        Completion::new(self.cookie, message::outcome(heading), error)
    }
}

/// A tagged message that has arrived and is not yet received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probed {
    /// For [`Engine::fetch`](crate::raw::Engine::fetch), if the probe removed it.
    pub message: MessageId,
    /// Its tag.
    pub tag: u64,
    /// Its length.
    pub length: usize,
}

/// The held message that an operation fetches into.
pub(super) struct Refill {
    message: MessageId,
    /// The operation was a receive that is cancelled, and still uses the program's buffer.
    has_programs_buffer: bool,
}

#[derive(Default)]
pub(super) struct Tags {
    posted: Posted<Receive>,
    unexpected: Unexpected<MessageId>,
    /// Counts the tagged messages that have come.
    arrivals: u64,
    /// Why no more receives are taken.
    closed: Option<Error>,
    /// The records of posted receives that have matched, by the number that the program knows.
    matched: FxHashMap<u64, OpId>,
    headroom: Headroom,
}

impl Tags {
    /// How many receives and how many messages wait.
    pub fn waiting(&self) -> (usize, usize) {
        (self.posted.len(), self.unexpected.len())
    }

    /// Ends the oldest receive with a whole message, if that takes no more than a copy.
    #[inline(always)]
    pub fn fill_oldest(&mut self, tag: u64, payload: &[u8]) -> Option<(u64, Outcome)> {
        let (length, sequence) = (payload.len(), self.arrivals + 1);
        let (buffer, cookie) = self.posted.take_oldest(
            tag,
            #[inline(always)]
            |receive| {
                let buffer = receive.buffer.copy_if_bare()?;
                require!(buffer.len() >= length);
                Some((buffer, receive.cookie))
            },
        )?;
        self.arrivals = sequence;
        buffer.fill(payload);
        let outcome = Outcome {
            sequence,
            ..Outcome::of(length, tag)
        };
        Some((cookie, outcome))
    }

    /// Lists a whole message that no receive waits for, unless that would allocate. Gives the room
    /// for its bytes.
    #[inline(always)]
    pub fn try_hold<'a>(
        &mut self,
        messages: &'a mut Messages,
        heading: Heading,
    ) -> Option<&'a mut [u8]> {
        require!(self.posted.is_empty());
        let sequence = self.arrivals + 1;
        let room = self.unexpected.try_push(
            sequence,
            heading.key,
            #[inline(always)]
            || {
                messages.try_insert_whole(Heading {
                    sequence,
                    ..heading
                })
            },
        )?;
        self.arrivals = sequence;
        Some(room)
    }

    /// Gives a message its place in the order of arrival, and takes the receive that it matches.
    #[inline(always)]
    pub fn match_arrival(&mut self, heading: &mut Heading) -> Option<(u64, Receive)> {
        self.arrivals += 1;
        heading.sequence = self.arrivals;
        self.posted.take(heading.key)
    }

    #[inline(always)]
    pub fn add_unexpected(&mut self, heading: &Heading, id: MessageId) {
        self.unexpected.push(heading.sequence, heading.key, id);
    }

    pub fn matched(&self, posted: u64) -> Option<OpId> {
        self.matched.get(&posted).copied()
    }

    pub fn note_matched(&mut self, posted: u64, id: OpId) {
        self.matched.insert(posted, id);
    }

    pub fn forget_matched(&mut self, posted: u64) {
        self.matched.remove(&posted);
    }
}

#[inline(always)]
pub(super) fn heading(peer: PeerId, tag: u64, length: usize) -> Heading {
    Heading {
        peer,
        class: Class::Tagged,
        key: tag,
        channel: NO_REPLY,
        length,
        sequence: 0,
        source: Source::Inline,
        header_length: 0,
    }
}

/// Whether a plugin should deliver more now. A message with no receive would cost a second copy.
#[inline(always)]
pub(crate) fn appetite(rx: &Rx) -> Flow {
    if rx.tags.posted.is_empty() {
        Flow::ENOUGH
    } else {
        Flow::MORE
    }
}

/// How many short messages could each end a receive with a copy.
#[inline(always)]
pub(crate) fn ready_receives(rx: &Rx) -> usize {
    rx.tags.posted.listed()
}

#[inline(always)]
fn shot(peer: PeerId, frame: Frame, length: usize) -> Shot<impl FnOnce(&mut Peer) -> bool> {
    Shot::new(
        peer,
        frame,
        cost(length),
        #[inline(always)]
        move |peer| length < peer.protocols.rendezvous_from,
    )
}

/// Does a whole [`send`] if the message can go as a short one.
#[inline(always)]
pub(crate) fn try_send(tx: &mut Tx, endpoint: EndpointId, tag: u64, buffer: &Buffer) -> Option<()> {
    let (peer, _) = tx.rx.if_usual(endpoint, buffer)?;
    let payload = tx.join(peer, &[], buffer)?;
    tx.inject(shot(peer, Frame::Tag { tag }, payload.length), payload)
        .map(drop)
}

/// Starts a synchronous [`send`] if the message can go as a short one.
#[inline(always)]
pub(crate) fn try_send_sync(
    tx: &mut Tx,
    endpoint: EndpointId,
    tag: u64,
    buffer: &Buffer,
    cookie: u64,
) -> Option<Started> {
    let (peer, _) = tx.rx.if_usual(endpoint, buffer)?;
    let payload = tx.join(peer, &[], buffer)?;
    tx.ask(
        |op| shot(peer, Frame::SyncTag { op, tag }, payload.length),
        payload,
        Owner::program(peer, endpoint, cookie),
        None,
        #[inline(always)]
        || (State::Eager(eager::State::Unmatched), Buffer::empty()),
    )
}

#[inline(always)]
pub(crate) fn send(
    tx: &mut Tx,
    endpoint: EndpointId,
    (tag, is_synchronous): (u64, bool),
    mut buffer: Buffer,
    cookie: u64,
) -> Started {
    let peer = match gpu::admit_message(tx.rx, &mut buffer)
        .and_then(|()| tx.rx.endpoints.require_open(endpoint))
    {
        Ok((peer, _)) => peer,
        Err(error) => return Started::failed(cookie, error),
    };
    if !is_synchronous
        && let Some(started) = tx.attempt(
            shot(peer, Frame::Tag { tag }, buffer.len()),
            (&[], &buffer),
            (endpoint, cookie),
        )
    {
        return started;
    }
    let outgoing = Outgoing {
        class: Class::Tagged,
        key: tag,
        channel: NO_REPLY,
        is_synchronous,
        waits: None,
    };
    message::submit(tx, (endpoint, peer), outgoing, (&[], buffer), cookie)
}

/// Posts a receive if no message is waiting, and gives its place in the order of posting.
#[inline(always)]
pub(crate) fn try_post(
    rx: &mut Rx,
    [tag, mask]: [u64; 2],
    buffer: &Buffer,
    cookie: u64,
) -> Option<u64> {
    let buffer = buffer.copy_if_bare()?;
    require!(gpu::is_host(rx, &buffer));
    let tags = &mut rx.tags;
    tags.unexpected.is_empty().then_some(())?;
    require!(tags.closed.is_none());
    (tags.posted).try_push(tag, mask, || Receive { buffer, cookie })
}

/// Does a whole [`receive`] if the oldest message matches, and a copy is all that it takes.
#[inline(always)]
pub(crate) fn try_take(rx: &mut Rx, pattern: [u64; 2], buffer: &Buffer) -> Option<Outcome> {
    message::try_copy_out(
        rx,
        buffer,
        #[inline(always)]
        |tags, messages, room| {
            tags.unexpected.take_oldest(
                pattern,
                #[inline(always)]
                |id| messages.remove_if(id, |it| it.is_copied_by(room)),
            )
        },
    )
}

#[inline]
pub(crate) fn receive(
    rx: &mut Rx,
    [tag, mask]: [u64; 2],
    mut buffer: Buffer,
    cookie: u64,
) -> Started {
    if let Err(error) = gpu::admit_message(rx, &mut buffer) {
        return Started::failed(cookie, error);
    }
    let (tags, receive) = (&mut rx.tags, Receive { buffer, cookie });
    if let Some(id) = tags.unexpected.take(tag, mask) {
        return message::take(rx, id, receive);
    }
    // The queue doubles when it is full, and is filled with no further check.
    let admitted = tags.headroom.admit(2 * tags.posted.len());
    if let Some(error) = tags.closed.clone().or(admitted.err()) {
        return Started::failed(cookie, error);
    }
    let order = tags.posted.push(tag, mask, receive);
    Started::Pending(Operation(Waiting::Receive { order, tag, mask }))
}

/// Does a whole [`probe`] if no message waits, or the oldest matches.
#[inline(always)]
pub(crate) fn try_probe(rx: &mut Rx, tag: u64, mask: u64, remove: bool) -> Option<Option<Probed>> {
    let unexpected = &mut rx.tags.unexpected;
    let oldest = match remove {
        true => unexpected.take_oldest([tag, mask], Some),
        false => unexpected.oldest(tag, mask),
    };
    let Some(id) = oldest else {
        return unexpected.is_empty().then_some(None);
    };
    Some(promise(rx, id, remove))
}

pub(crate) fn probe(rx: &mut Rx, tag: u64, mask: u64, remove: bool) -> Option<Probed> {
    let unexpected = &mut rx.tags.unexpected;
    let id = match remove {
        true => unexpected.take(tag, mask),
        false => unexpected.peek(tag, mask),
    }?;
    promise(rx, id, remove)
}

#[inline(always)]
fn promise(rx: &mut Rx, id: MessageId, remove: bool) -> Option<Probed> {
    let message = usually!(rx.messages.get_mut(id));
    message.is_promised = true;
    if remove {
        message.claimant = Claimant::Program;
    }
    Some(Probed {
        message: id,
        tag: message.heading.key,
        length: message.heading.length,
    })
}

/// Holds a new message with `stored` inline bytes, for the receive that it matched or for any.
#[inline(always)]
pub(super) fn hold(
    rx: &mut Rx,
    heading: Heading,
    stored: usize,
    receive: Option<(u64, Receive)>,
) -> Result<MessageId, Fault> {
    match (message::hold(rx, heading, stored, 1), receive) {
        (Ok(id), None) => {
            rx.tags.add_unexpected(&heading, id);
            Ok(id)
        }
        (Ok(id), Some(receive)) => {
            claim(rx, id, receive);
            Ok(id)
        }
        (Err(error), receive) => {
            if let Some((_, Receive { cookie, .. })) = receive {
                (rx.events).push_back(Event::Completed(Completion::failed(cookie, error.clone())));
            }
            Err(error.into())
        }
    }
}

#[inline(never)]
fn claim(rx: &mut Rx, id: MessageId, receive: (u64, Receive)) {
    let heading = rx.messages[id].heading;
    let op = message::record_receive(rx, &heading, receive, State::Claiming(id));
    message::assign(rx, id, op);
}

/// Takes a message out of matching, unless something has taken it already.
pub(super) fn withdraw(rx: &mut Rx, id: MessageId) -> bool {
    let message = &rx.messages[id];
    message.claimant == Claimant::Matching
        && rx
            .tags
            .unexpected
            .remove(message.heading.sequence)
            .is_some()
}

/// Has an operation of the engine's own fetch the payload of a held message.
pub(super) fn refill(message: MessageId) -> Refill {
    Refill {
        message,
        has_programs_buffer: false,
    }
}

pub(super) fn on_refilled(rx: &mut Rx, refill: Refill, error: Option<Error>, is_buffer_lost: bool) {
    let message = &mut rx.messages[refill.message];
    message.error = error;
    if is_buffer_lost {
        message.leak();
    }
    message::on_whole(rx, refill.message);
}

/// Lets a message match again, in its old place.
fn rematch(rx: &mut Rx, id: MessageId) {
    let message = &mut rx.messages[id];
    message.claimant = Claimant::Matching;
    let Heading { key, sequence, .. } = message.heading;
    match rx.tags.posted.take(key) {
        Some(receive) => claim(rx, id, receive),
        None => rx.tags.unexpected.insert(sequence, key, id),
    }
}

/// Room for a message that a receive had, of which `stored` bytes fitted.
fn hold_again(rx: &mut Rx, peer: PeerId, outcome: Outcome, stored: usize) -> Result<MessageId> {
    let heading = Heading {
        sequence: outcome.sequence,
        ..heading(peer, outcome.value, outcome.length)
    };
    message::hold(rx, heading, stored, 1)
}

/// Returns what a receive that has ended put into `buffer`, for the next receive to find.
pub(crate) fn give_back(rx: &mut Rx, ended: &Completion, mut buffer: Buffer) -> Result<()> {
    let is_truncated = (ended.error.as_ref()).map(|error| error.kind() == ErrorKind::Truncated);
    // Only a tagged message has a place in the order of arrival.
    if ended.outcome.sequence == 0 || is_truncated == Some(false) {
        return Ok(());
    }
    gpu::admit(rx, &mut buffer)?;
    let id = hold_again(
        rx,
        PeerId::default(),
        ended.outcome,
        ended.outcome.length.min(buffer.len()),
    )?;
    let message = &mut rx.messages[id];
    buffer.read(message.inline_mut());
    (message.is_whole, message.error) = (true, ended.error.clone());
    rematch(rx, id);
    Ok(())
}

/// Cancels a receive that has not matched, and says whether there was one.
pub(super) fn cancel_posted(rx: &mut Rx, order: u64, [tag, mask]: [u64; 2]) -> bool {
    let receive = rx.tags.posted.remove(order, tag, mask);
    let completion = receive.map(|it| Completion::failed(it.cookie, Error::cancelled()));
    completion
        .map(|it| rx.events.push_back(Event::Completed(it)))
        .is_some()
}

/// Cancels a receive whose message has begun to arrive. A tagged message goes on arriving in memory
/// of the engine's, and matches again.
pub(super) fn cancel_matched(tx: &mut Tx, id: OpId) {
    let Some(op) = tx.rx.ops.live(id).filter(|op| op.fills.is_none()) else {
        return;
    };
    let (peer, outcome, stored) = (op.peer, op.outcome, op.transfer.length);
    if let (State::Claiming(message), 1..) = (&op.state, outcome.sequence) {
        let message = *message;
        tx.rx.ops[id].outcome = Outcome::default();
        tx.rx.finish(id, Err(Error::cancelled()));
        return rematch(tx.rx, message);
    }
    // Nothing could receive an active message again, nor bytes that were unpacked already.
    if outcome.sequence == 0 || op.pieces.is_some() {
        return abort::abandon(tx, &[id], &Error::cancelled());
    }
    // The sender was asked only for the bytes that fit, so the rest could not be given back.
    if stored < outcome.length {
        return;
    }
    // With no memory to keep the message in, the receive goes on too.
    let Ok(message) = hold_again(tx.rx, peer, outcome, stored) else {
        return;
    };
    tx.rx.ops[id].fills = Some(Refill {
        message,
        has_programs_buffer: true,
    });
    redirect_placements(tx, id, message);
    tx.rx.report_if_free(id);
    rematch(tx.rx, message);
}

/// Has plugins write on into a held message, in place of a receive's buffer, if they all can.
fn redirect_placements(tx: &mut Tx, id: OpId, message: MessageId) {
    let tokens = tx.rx.in_flight.find(|purpose| purpose.op() == Some(id));
    let places =
        Option::<Vec<_>>::from_iter(
            tokens.into_iter().map(|token| {
                let (&Purpose::Fragment { offset, length, .. }
                | &Purpose::Data { offset, length, .. }) = tx.rx.in_flight.purpose(token)?
                else {
                    return None;
                };
                tx.wire()
                    .can_recall(token)
                    .then_some((token, offset, length))
            }),
        );
    let is_free_to_move =
        tx.rx.ops[id].buffer.staged().is_none() && !rndv::is_exposed(&tx.rx.ops[id]);
    let Some(places) = places.filter(|_| is_free_to_move) else {
        return;
    };
    let ended = take_over_buffer(tx.rx, id);
    let stored = tx.rx.ops[id].transfer.length;
    let mut is_lost = false;
    for (token, offset, length) in places {
        let offset = offset.min(stored);
        let target = tx.rx.messages[message].span(offset, length.min(stored - offset));
        is_lost |= !tx.wire().recall(token, Some(target));
    }
    if is_lost {
        // The plugin has broken its promise, so neither buffer can be trusted.
        let error = Error::new(
            ErrorKind::System,
            "a plugin did not let go of a cancelled receive",
        );
        tx.rx.ops[id].doom(Some(error));
    }
    tx.rx.events.extend(ended.map(|it| {
        Event::Completed(Completion {
            buffer_lost: is_lost,
            ..it
        })
    }));
}

/// Ends a cancelled receive once nothing uses the program's buffer any more.
pub(super) fn free_buffer_if_due(rx: &mut Rx, id: OpId) {
    let op = &rx.ops[id];
    let is_due = op.fills.as_ref().is_some_and(|it| it.has_programs_buffer);
    if is_due && (op.is_finished() || !rndv::is_exposed(op)) && gpu::copies_have_ended(rx, id) {
        let ended = take_over_buffer(rx, id);
        rx.events.extend(ended.map(Event::Completed));
    }
}

/// Copies what has come of a cancelled receive's message, and has the rest go where the copy is.
fn take_over_buffer(rx: &mut Rx, id: OpId) -> Option<Completion> {
    let op = &mut rx.ops[id];
    let refill = op.fills.as_mut()?;
    refill.has_programs_buffer = false;
    let message = &mut rx.messages[refill.message];
    let (stored, touched) = (op.transfer.length, op.transfer.touched());
    let buffer_lost = op.is_buffer_lost();
    if !buffer_lost {
        op.buffer.read(&mut message.inline_mut()[..touched]);
    }
    let former = (
        std::mem::take(&mut op.leases),
        std::mem::replace(&mut op.buffer, Buffer::of_span(message.span(0, stored))),
    );
    if buffer_lost {
        std::mem::forget(former);
    }
    Some(Completion {
        buffer_lost,
        ..Completion::failed(op.take_cookie()?, Error::cancelled())
    })
}

/// Fails every posted receive, and every later one that finds no message.
pub(crate) fn close(rx: &mut Rx, error: &Error) {
    rx.tags.closed.get_or_insert_with(|| error.clone());
    for receive in std::mem::take(&mut rx.tags.posted).into_values() {
        (rx.events).push_back(Event::Completed(Completion::failed(
            receive.cookie,
            error.clone(),
        )));
    }
}
