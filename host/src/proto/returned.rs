//! What it means when a plugin hands a token back, or never does.

use super::{Rx, atomic, bulk, failure, flush, landing, message, rma};
use crate::event::{Completion, Event, Outcome};
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::iface::{Purpose, Unrecorded};
use crate::memory::Block;
use crate::wire::Header;
use polyrail_loader::abi::{Status, Token};
use polyrail_loader::driver;

impl Rx {
    /// A plugin has a token for bytes of an operation.
    #[inline(always)]
    pub fn lend(&mut self, id: OpId, token: Token) {
        let op = &mut self.ops[id];
        op.hold();
        if let Some(staged) = op.buffer.staged() {
            staged.lend(token);
        }
    }
}

/// Gives a collected frame that is now whole, for the caller to handle.
#[inline]
pub(crate) fn on_token(
    rx: &mut Rx,
    token: Token,
    result: driver::Result<u64>,
) -> Option<(ConnectionId, Box<(Header, Block)>)> {
    let (id, purpose) = rx.in_flight.take(token)?;
    let (op, mut whole) = (purpose.op(), None);
    if let Some(op) = op.map(|op| &mut rx.ops[op]) {
        op.unhold();
        if let Some(staged) = op.buffer.staged() {
            staged.take_back(token, result.is_ok());
        }
    }
    if let Purpose::Fragment { .. } = purpose {
        message::set_placing(rx, rx.connections[id].peer().unwrap_or_default(), false);
    }
    match result {
        // The program may have seen these bytes, so the peer must hear that they came.
        Ok(value) if matches!(purpose, Purpose::Put { .. }) => {
            _ = on_success(rx, id, purpose, value)
        }
        // The peer hears what the connection got, and this is not among it.
        Ok(_) if purpose.is_placement() && rx.connections[id].is_broken() => recycle(rx, purpose),
        Ok(value) => whole = on_success(rx, id, purpose, value),
        Err(cause) => on_failure(rx, id, purpose, &cause),
    }
    if let Some(op) = op {
        bulk::retry_if_due(rx, op);
        rx.report_if_free(op);
    }
    whole.map(|whole| (id, whole))
}

#[inline]
fn on_success(
    rx: &mut Rx,
    id: ConnectionId,
    purpose: Purpose,
    value: u64,
) -> Option<Box<(Header, Block)>> {
    let connection = &mut rx.connections[id];
    let peer = connection.peer().unwrap_or_default();
    if let Some(placing) = connection.placing().filter(|_| purpose.is_placement()) {
        connection.set_placing(None);
        if placing.is_counted {
            connection.ledger.count_received();
        }
        if placing.wants_ack {
            rx.connections.acknowledge(id);
        }
    }
    match purpose {
        Purpose::Unrecorded(send, header) => {
            rx.pool.give(header);
            let completion = Completion::new(send.cookie, Outcome::default(), None);
            end_unrecorded(rx, peer, send, completion);
        }
        Purpose::Transfer { op, length, .. } => bulk::on_transferred(rx, id, op, length),
        Purpose::Data { op, length, .. } => bulk::land(rx, op, length),
        Purpose::Landing => landing::on_flushed(rx, id),
        Purpose::Atomic(op) => atomic::on_result(rx, op, value),
        Purpose::Fragment { length, .. } => message::advance(rx, peer, length),
        Purpose::Put {
            backing,
            answer,
            length,
        } => {
            drop(backing);
            rma::answer(rx, peer, answer, Ok(length as u64));
        }
        Purpose::Bounce(whole) => return Some(whole),
        purpose => recycle(rx, purpose),
    }
    None
}

#[inline]
fn recycle(rx: &mut Rx, purpose: Purpose) {
    match purpose {
        Purpose::Frame(bytes) | Purpose::Packed(_, bytes) | Purpose::Unrecorded(_, bytes) => {
            rx.pool.give(bytes)
        }
        Purpose::Bounce(whole) => rx.pool.give(whole.1),
        _ => {}
    }
}

#[cold]
fn on_failure(rx: &mut Rx, id: ConnectionId, purpose: Purpose, cause: &driver::Error) {
    let is_survivable = cause.status() != Status::DENIED && failure::may_fail_over(rx, id);
    match purpose {
        Purpose::Transfer {
            op,
            address,
            length,
        } => bulk::on_device_failed(rx, id, op, Some((address, length)), cause),
        Purpose::Landing => failure::lose_unless_reported(rx, id, cause),
        // Nobody can tell whether it was applied.
        Purpose::Atomic(op) => {
            if is_survivable {
                failure::lose_unless_reported(rx, id, cause);
            }
            rx.finish(op, Err(failure::error_of(rx, id, cause)));
        }
        // Another rail will bring the bytes, or else the peer's end fails their receive.
        _ if purpose.is_placement() => {
            failure::lose(rx, id, &cause.to_string());
            recycle(rx, purpose);
        }
        // The retransmit queue has the frame.
        _ if is_survivable => drop(on_success(rx, id, purpose, 0)),
        _ => {
            rx.connections[id].ledger.on_failed_send();
            fail_send(rx, id, &purpose, cause, false);
            recycle(rx, purpose);
        }
    }
}

fn fail_send(
    rx: &mut Rx,
    id: ConnectionId,
    purpose: &Purpose,
    cause: &driver::Error,
    buffer_lost: bool,
) {
    let (error, peer) = (
        failure::error_of(rx, id, cause),
        rx.connections[id].peer().unwrap_or_default(),
    );
    if let &Purpose::Unrecorded(send, _) = purpose {
        end_unrecorded(
            rx,
            peer,
            send,
            Completion {
                buffer_lost,
                ..Completion::failed(send.cookie, error)
            },
        );
    } else if let Some(op) = purpose.op() {
        rx.finish(op, Err(error));
    }
}

#[inline]
pub(super) fn end_unrecorded(rx: &mut Rx, peer: PeerId, send: Unrecorded, completion: Completion) {
    rx.events.push_with(|| Event::Completed(completion));
    flush::untrack(rx, peer, send.segment);
    if let Some(closer) = rx.ops.remove_unrecorded(send.endpoint) {
        flush::confirm_close(rx, closer);
    }
}

/// Gives up on the tokens that a plugin kept when it disconnected. A device may still touch their
/// memory, so that is leaked.
pub(crate) fn write_off(rx: &mut Rx, id: ConnectionId) {
    let cause = driver::Error::failed("the plugin did not hand the buffer back");
    for purpose in rx.in_flight.write_off(id) {
        if let Some(peer) = rx.connections[id].peer() {
            if rx.connections[id].retransmit().is_some() {
                failure::fail_peer(rx, peer, cause.message());
            }
            if let Purpose::Fragment { op: None, .. } = purpose {
                message::leak_unfinished(rx, peer);
            }
        }
        if let Some(op) = purpose.op() {
            rx.ops[op].unhold();
            rx.ops[op].lose_buffer();
        }
        fail_send(rx, id, &purpose, &cause, true);
        std::mem::forget(purpose);
    }
}
