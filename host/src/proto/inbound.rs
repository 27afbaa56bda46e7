//! The way in for the frames of an open connection. Nothing in one is trusted.

use super::answers::Answer;
use super::held::{Heading, Source};
use super::op::State;
use super::{
    Deferred, Fault, Rx, am, atomic, bulk, credit, doubt, eager, flush, gpu, message, rma, rndv,
    stream, tag,
};
use crate::event::{Outcome, Taker};
use crate::hint::unlikely;
use crate::ids::{ConnectionId, PeerId};
use crate::iface::{Placing, Purpose};
use crate::memory::{Atomic, Span, Use};
use crate::wire::{Frame, Header, Refusal};

/// Handles a frame whose payload is all here.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn on_frame(
    rx: &mut Rx,
    peer: PeerId,
    frame: Frame,
    payload: &[u8],
    taker: &mut impl Taker,
) -> Result<(), Fault> {
    match frame {
        Frame::Tag { tag } => eager::on_tag(rx, peer, (tag, None), payload, taker)?,
        Frame::SyncTag { op, tag } => eager::on_tag(rx, peer, (tag, Some(op)), payload, taker)?,
        Frame::Active { label, channel } => {
            am::on_active(rx, peer, (label, channel), payload, taker)?
        }
        Frame::Rts { unasked: true, .. } => rndv::on_unasked(rx, heading(peer, frame, 0)?)?,
        Frame::Eager { .. } | Frame::Rts { .. } => {
            message::begin(rx, heading(peer, frame, 0)?)?;
            message::fill(rx, peer, payload)?;
        }
        Frame::Fragment {} => message::fill(rx, peer, payload)?,
        Frame::Cts {
            op,
            sender_op,
            offset,
            length,
            last,
        } => rndv::on_cts(rx, peer, (op, sender_op), (offset, length, last), payload)?,
        Frame::Data { op, offset } => on_data(rx, (peer, op), offset, payload, taker)?,
        Frame::Fin { op, value } => on_fin(rx, (peer, op), value, taker)?,
        Frame::Refused { op, reason } => on_refused(rx, peer, op, reason)?,
        Frame::Withdraw { op, forced } => message::on_withdraw(rx, peer, op, forced)?,
        Frame::Stream { channel } => stream::on_stream(rx, (peer, channel), payload, taker)?,
        Frame::StreamEnd { channel } => stream::on_end(rx, peer, channel)?,
        Frame::Put { address, region } => rma::on_put(rx, peer, (region, address), 0, payload),
        Frame::LongPut {
            op,
            region,
            address,
        } => rma::on_put(rx, peer, (region, address), op, payload),
        Frame::Get {
            op,
            region,
            address,
            length,
        } => rx.answer(
            peer,
            Answer::Read(rma::Read {
                op,
                region,
                address,
                length,
            }),
        ),
        Frame::Atomic {
            op,
            region,
            address,
            operand,
            compare,
            code,
            width,
        } => {
            atomic::on_atomic(
                rx,
                peer,
                (region, address),
                op,
                Atomic::from_wire(code, width, operand, compare),
            )?;
        }
        Frame::GpuCopy {
            op,
            region,
            address,
            length,
        } => gpu::on_copy(rx, peer, (region, address, length), op, payload)?,
        Frame::GpuGrant { op } => gpu::on_grant(rx, peer, op, payload)?,
        Frame::GpuRail { senders, receivers } => gpu::on_rail(rx, peer, senders, receivers),
        Frame::Inquiry {
            name,
            first,
            second,
            resource,
        } => (rx.deferred).push_back(Deferred::Inquiry(peer, (name, resource), [first, second])),
        Frame::Receipt {
            name,
            position,
            known,
        } => doubt::on_receipt(rx, peer, name, known.then_some(position)),
        Frame::Flush { writes } => rx.answer(peer, Answer::Flushed { writes }),
        Frame::Flushed { writes } => flush::on_flushed(rx, peer, writes, taker),
        Frame::WantCredit { need } => credit::on_want_credit(rx, peer, need),
        Frame::Credit { amount } => credit::on_credit(rx, peer, amount),
        Frame::RecallCredit {} => credit::on_recall(rx, peer),
        Frame::ReturnCredit { amount } => credit::on_return(rx, peer, amount),
        Frame::Unused {} => {
            rx.peers[peer].life.on_unused();
            rx.deferred.push_back(Deferred::Review(peer));
        }
        Frame::Release {} => rx.deferred.push_back(Deferred::Release(peer)),
        Frame::Released { agreed } => {
            rx.peers[peer].life.on_released(agreed, rx.now);
            rx.peers[peer].follow_life();
            rx.peers.wake(peer);
            rx.deferred.push_back(Deferred::Route(peer));
        }
    }
    Ok(())
}

/// What a frame that begins a message says, when `carried` bytes come with it.
fn heading(peer: PeerId, frame: Frame, carried: usize) -> Result<Heading, Fault> {
    let whole =
        |length: u64| usize::try_from(length).map_err(|_| "it announced an oversized message");
    let waiting = |op| {
        if op == 0 {
            Source::Inline
        } else {
            Source::Synchronous(op)
        }
    };
    let (key, channel, length, header_length, class, source) = match frame {
        Frame::Tag { tag } => return Ok(tag::heading(peer, tag, carried)),
        Frame::SyncTag { op, tag } => {
            return Ok(Heading {
                source: waiting(op),
                ..tag::heading(peer, tag, carried)
            });
        }
        Frame::Active { label, channel } => return am::heading(peer, label, channel, carried),
        Frame::Eager {
            op,
            key,
            channel,
            length,
            header_length,
            class,
        } => (
            key,
            channel,
            whole(length)?,
            header_length,
            class,
            waiting(op),
        ),
        Frame::Rts {
            op: op @ 1..,
            key,
            channel,
            length,
            header_length,
            offer_length,
            class,
            ..
        } => (
            key,
            channel,
            whole(length)?,
            header_length,
            class,
            Source::Sender(op, offer_length),
        ),
        _ => return Err("it announced a message that no send waits with".into()),
    };
    Ok(Heading {
        peer,
        class,
        key,
        channel,
        length,
        sequence: 0,
        source,
        header_length,
    })
}

#[inline(always)]
fn on_data(
    rx: &mut Rx,
    (peer, op): (PeerId, u64),
    offset: u64,
    payload: &[u8],
    taker: &mut impl Taker,
) -> Result<(), Fault> {
    let is_ended = rx.end_request(
        (peer, op),
        #[inline(always)]
        |op| matches!(op.state, State::Rma(_)) && offset == 0 && payload.len() == op.buffer.len(),
        #[inline(always)]
        |op| {
            op.buffer.fill(payload);
            Outcome::of(payload.len(), 0)
        },
        taker,
    );
    match is_ended {
        true => Ok(()),
        false => {
            unlikely();
            on_other_data(rx, peer, (op, offset), payload)
        }
    }
}

#[inline(never)]
fn on_other_data(
    rx: &mut Rx,
    peer: PeerId,
    (op, offset): (u64, u64),
    payload: &[u8],
) -> Result<(), Fault> {
    if let Some((id, offset)) = bulk::target(rx, peer, op, (offset, payload.len()))? {
        rx.ops[id].buffer.write(offset, payload);
        bulk::land(rx, id, payload.len());
    }
    Ok(())
}

#[inline(always)]
fn on_fin(
    rx: &mut Rx,
    (peer, op): (PeerId, u64),
    value: u64,
    taker: &mut impl Taker,
) -> Result<(), Fault> {
    let mut was_futile = false;
    let is_ended = rx.end_request(
        (peer, op),
        #[inline(always)]
        |op| match op.state {
            State::Atomic(atomic::State::Asked(atomic)) => {
                was_futile = atomic.was_futile(value);
                true
            }
            _ => matches!(op.state, State::Eager(_)),
        },
        #[inline(always)]
        |_| Outcome::of(0, value),
        taker,
    );
    match is_ended {
        true => {
            atomic::count_futile(rx, was_futile);
            Ok(())
        }
        false => {
            unlikely();
            on_other_fin(rx, peer, op, value)
        }
    }
}

#[inline(never)]
fn on_other_fin(rx: &mut Rx, peer: PeerId, op: u64, value: u64) -> Result<(), Fault> {
    let Some(id) = rx.ops.named_by(peer, op) else {
        return Ok(());
    };
    let op = &rx.ops[id];
    match &op.state {
        State::Eager(eager::State::Unmatched) => rx.finish(id, Ok(())),
        State::Atomic(atomic::State::Asked(_)) => atomic::on_result(rx, id, value),
        State::Rndv(state) if rndv::awaits_fin(state) => rndv::on_fin(rx, peer, id),
        State::Rma(rma::State::Moving(Use::Write)) => {
            bulk::land(rx, id, usize::try_from(value).unwrap_or(usize::MAX))
        }
        &State::Rma(rma::State::Copying(access)) => {
            gpu::on_copy_answered(rx, id, access, value != 0)
        }
        _ => return Err("it answered an operation that asked nothing".into()),
    }
    Ok(())
}

#[cold]
fn on_refused(rx: &mut Rx, peer: PeerId, op: u64, reason: Refusal) -> Result<(), Fault> {
    if op == 0 {
        rx.peers[peer].order.on_refused(reason.into());
    } else if let Some(id) = rx.ops.named_by(peer, op) {
        let awaits_peer = match &rx.ops[id].state {
            State::Eager(eager::State::Unmatched) | State::Atomic(atomic::State::Asked(_)) => true,
            State::Rndv(state) => !matches!(state, rndv::State::Announcing { .. }),
            State::Rma(state) => matches!(
                state,
                rma::State::Moving(_) | rma::State::Asked | rma::State::Copying(_)
            ),
            _ => false,
        };
        if !awaits_peer {
            return Err("it refused an operation that asked nothing".into());
        }
        rx.finish(id, Err(reason.into()));
    }
    Ok(())
}

/// Says where a plugin should write the `length` bytes after a header, and what their arrival will
/// mean. A payload with no place of its own is collected, and handled once it is whole.
pub(crate) fn locate(
    rx: &mut Rx,
    (connection, peer): (ConnectionId, PeerId),
    (frame, header): (Frame, &[u8]),
    length: usize,
) -> Result<(Span, Purpose), Fault> {
    let opened = matches!(
        frame,
        Frame::Tag { .. }
            | Frame::SyncTag { .. }
            | Frame::Active { .. }
            | Frame::Eager { .. }
            | Frame::Rts { unasked: false, .. }
    );
    if opened {
        message::begin(rx, heading(peer, frame, length)?)?;
    }
    let place_put = |rx: &mut Rx, region, address, answer| {
        let (span, backing) = rma::region(&mut rx.regions, &rx.context, region)
            .ok()?
            .place(address, length)?;
        Some((
            span,
            Purpose::Put {
                backing,
                answer,
                length,
            },
        ))
    };
    let direct = match frame {
        _ if opened => message::locate(rx, peer, length)?,
        Frame::Fragment {} => message::locate(rx, peer, length)?,
        Frame::Data { op, offset } => match bulk::target(rx, peer, op, (offset, length))? {
            Some((op, offset)) => (rx.ops[op].buffer.span(offset, length))
                .map(|span| (span, Purpose::Data { op, offset, length })),
            None => Some((Span::EMPTY, Purpose::Discard)),
        },
        // The whole of a frame that is cut short comes again, and no byte may be written twice.
        Frame::Put { .. } | Frame::LongPut { .. } if may_come_again(rx, connection, peer) => None,
        Frame::Put { address, region } => place_put(rx, region, address, 0),
        Frame::LongPut {
            op,
            region,
            address,
        } => place_put(rx, region, address, op),
        _ => None,
    };
    let wants_ack = Header::wants_ack(header);
    rx.connections[connection].set_placing(Some(Placing {
        is_counted: true,
        wants_ack,
        opened,
    }));
    match direct {
        Some(place) => Ok(place),
        None if opened => bounce(rx, Frame::Fragment {}.encode(false), length),
        None => bounce(rx, Header::copy(header), length),
    }
}

/// Whether the peer might send a frame of this connection by another, if this one were lost.
fn may_come_again(rx: &Rx, connection: ConnectionId, peer: PeerId) -> bool {
    rx.connections[connection].retransmit().is_some()
        || rx.peers[peer].route.connection(1).is_some()
}

pub(crate) fn bounce(rx: &mut Rx, header: Header, length: usize) -> Result<(Span, Purpose), Fault> {
    let mut bytes = rx.pool.take(length)?;
    Ok((
        Span::new(bytes.as_mut_ptr(), length),
        Purpose::Bounce(Box::new((header, bytes))),
    ))
}
