//! The eager protocol: the payload leaves at once, paid for with credit.
//!
//! ```text
//! Tag, Active ───────────────►      or      Eager ──► Fragment ──► … ──►
//! SyncTag ───────────────────►              ◄── Fin, once a receive has it
//! ```

use super::answers::Answer;
use super::held::{Heading, Source};
use super::message::{self, Outgoing};
use super::op::State as Any;
use super::tag::{self, Receive};
use super::{Fault, Rx, Step, Tx, credit, flush, gpu};
use crate::event::{Event, Taker};
use crate::flow::cost;
use crate::hint::unlikely;
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::iface::Batching;
use crate::wire::{Class, Frame, Refusal};
use polyrail_plugin_api::copy;

#[derive(Clone, Copy)]
pub(super) enum State {
    /// Its first frame has left, and more follow.
    Sending { is_synchronous: bool },
    /// A synchronous send has wholly left, and waits for its `Fin`.
    Unmatched,
    /// A receive that fragments are filling. A synchronous sender waits to hear when it is whole.
    Receiving { sender_op: Option<u64> },
}

/// Sends the first frame of a message whose credit is covered.
#[inline]
pub(super) fn start(
    tx: &mut Tx,
    lane: ConnectionId,
    id: OpId,
    outgoing: Outgoing,
    batching: Batching,
) -> Step {
    if let Some(step) = gpu::stage_whole(tx.rx, id) {
        return step;
    }
    let Outgoing {
        class,
        key,
        channel,
        is_synchronous,
        ..
    } = outgoing;
    let record = &tx.rx.ops[id];
    let (length, header_length) = (record.transfer.length, record.prefix.len());
    let op = if is_synchronous { id.to_wire() } else { 0 };
    let frame = |is_whole| match class {
        Class::Tagged if is_whole && is_synchronous => Frame::SyncTag { op, tag: key },
        Class::Tagged if is_whole => Frame::Tag { tag: key },
        Class::Active if is_whole => super::am::frame(key as u32, header_length, channel),
        _ => Frame::Eager {
            op,
            key,
            channel,
            length: length as u64,
            header_length: header_length as u16,
            class,
        },
    };
    let paid = (length, cost(header_length + length));
    let sent = message::send_inline(tx, (lane, batching), id, paid, frame);
    after_frame(tx.rx, id, is_synchronous, sent)
}

pub(super) fn step(tx: &mut Tx, lane: ConnectionId, id: OpId, batching: Batching) -> Step {
    let op = &tx.rx.ops[id];
    let Any::Eager(State::Sending { is_synchronous }) = op.state else {
        return Step::Left;
    };
    let unpaid = (op.transfer.length, 0);
    let sent = message::send_inline(tx, (lane, batching), id, unpaid, |_| Frame::Fragment {});
    after_frame(tx.rx, id, is_synchronous, sent)
}

#[inline(always)]
fn after_frame(rx: &mut Rx, id: OpId, is_synchronous: bool, all_sent: Option<bool>) -> Step {
    match all_sent {
        None => return Step::Blocked,
        Some(false) => {
            rx.ops[id].state = Any::Eager(State::Sending { is_synchronous });
            return Step::Advanced;
        }
        Some(true) if is_synchronous => {
            rx.ops[id].state = Any::Eager(State::Unmatched);
            flush::excuse(rx, id);
        }
        Some(true) => {
            rx.ops[id].state = Any::Eager(State::Unmatched);
            rx.finish(id, Ok(()));
        }
    }
    Step::Left
}

/// A whole tagged message, whose send waits as `sender_op` if it is synchronous.
#[inline(always)]
pub(crate) fn on_tag(
    rx: &mut Rx,
    id: PeerId,
    (tag, sender_op): (u64, Option<u64>),
    payload: &[u8],
    taker: &mut impl Taker,
) -> Result<(), Fault> {
    let (account, length) = (&mut rx.peers[id].receive_credit, payload.len());
    let is_charged = account.charge_if_ample(cost(length));
    if is_charged && let Some((cookie, outcome)) = rx.tags.fill_oldest(tag, payload) {
        rx.succeed(cookie, outcome, taker);
        confirm_match(rx, id, sender_op);
        return Ok(());
    }
    if is_charged
        && sender_op.is_none()
        && let Some(room) = (rx.tags).try_hold(&mut rx.messages, tag::heading(id, tag, length))
    {
        rx.lender.hold(account, cost(length));
        copy::slice(room, payload);
        return Ok(());
    }
    unlikely();
    if !is_charged {
        credit::charge(rx, id, cost(length))?;
    }
    let source = sender_op.map_or(Source::Inline, Source::Synchronous);
    let heading = Heading {
        source,
        ..tag::heading(id, tag, length)
    };
    on_other_tag(rx, heading, payload)
}

/// Any whole tagged message whose credit has been charged.
#[inline(never)]
fn on_other_tag(rx: &mut Rx, mut heading: Heading, payload: &[u8]) -> Result<(), Fault> {
    match rx.tags.match_arrival(&mut heading) {
        Some((_, receive)) if receive.is_plain() => {
            (rx.events).push_back(Event::Completed(receive.complete(&heading, payload)));
            confirm_match(rx, heading.peer, heading.source.sender_op());
        }
        receive => {
            let is_matched = receive.is_some();
            let id = tag::hold(rx, heading, payload.len(), receive)?;
            rx.messages[id].complete(payload);
            if is_matched {
                message::on_whole(rx, id);
            }
        }
    }
    credit::replenish(rx, heading.peer);
    Ok(())
}

#[inline(always)]
fn confirm_match(rx: &mut Rx, peer: PeerId, sender_op: Option<u64>) {
    if let Some(op) = sender_op {
        rx.answer(peer, Answer::Fin { op, value: 0 });
    }
}

/// Has the fragments of a message go straight into the receive that it matched.
pub(super) fn receive_fragments(rx: &mut Rx, heading: &Heading, receive: (u64, Receive)) -> OpId {
    let sender_op = heading.source.sender_op();
    message::record_receive(
        rx,
        heading,
        receive,
        Any::Eager(State::Receiving { sender_op }),
    )
}

/// The last fragment for a receive has come.
pub(super) fn on_whole(rx: &mut Rx, id: OpId) {
    if let Some(op) = rx.ops.live(id)
        && let Any::Eager(State::Receiving { sender_op }) = op.state
    {
        confirm_match(rx, op.peer, sender_op);
        rx.finish(id, Ok(()));
    }
}

/// What the peer must be told if an operation in this state is given up.
pub(super) fn farewell(state: State, id: OpId) -> Option<Frame> {
    let (forced, reason) = (true, Refusal::Abandoned);
    match state {
        State::Sending { .. } => Some(Frame::Withdraw { op: 0, forced }),
        State::Unmatched => Some(Frame::Withdraw {
            op: id.to_wire(),
            forced,
        }),
        State::Receiving { sender_op } => sender_op.map(|op| Frame::Refused { op, reason }),
    }
}
