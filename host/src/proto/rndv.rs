//! Rendezvous: the payload waits at its sender until a receive has matched it.
//!
//! ```text
//! by get       Rts, with an offer ──►   the receiver's device reads   ◄── Fin
//! by stream    Rts ──►   ◄── Cts   Data ──► Data ──► …
//! by put       Rts ──►   ◄── Cts, with an offer   the sender's device writes   Fin ──►
//! ```
//!
//! The receiver chooses, and either side falls back to a stream where its device cannot help. A
//! receiver that has asked for a stream may still read the rest, and its `Fin` then ends the send.

pub(crate) mod adaptive;

use super::bulk::{self, Method, Remote};
use super::held::{Heading, Source};
use super::message::{self, Outgoing};
use super::op::{Op, Owner, State as Any};
use super::{Fault, Rx, Step, Tx, credit, flush, gpu, pieces, tag};
use crate::flow::cost;
use crate::ids::{ConnectionId, OpId, PeerId};
use crate::iface::Batching;
use crate::memory::{Block, Buffer, Lease};
use crate::select::{MAX_EAGER, Protocol, Way};
use crate::wire::{Class, DeviceKey, Frame, Offer, Refusal, Share};
use polyrail_loader::abi::{Access, Capabilities};

#[derive(Clone, Copy)]
pub(super) enum State {
    /// A send whose `Rts` is made. Once that has left, the rest of its prefix follows.
    Announcing {
        outgoing: Outgoing,
        header_length: u16,
        is_exposed: bool,
    },
    /// A send that waits for a `Cts` or a `Fin`. If it is exposed, the peer can read its buffer
    /// whatever this side does, until the peer has answered.
    Offered { is_exposed: bool },
    /// A send whose payload is on its way. After the `last` part it ends.
    Sending { receiver_op: u64, last: bool },
    /// A receive whose device or GPU reads the payload.
    Reading { sender_op: u64 },
    /// A receive that has sent its `Cts`. If it is exposed, the peer's device may write its buffer.
    Awaiting {
        sender_op: u64,
        is_exposed: bool,
        was_denied: bool,
    },
}

/// Whether the peer's device may still touch an operation's buffer.
pub(super) fn is_exposed(op: &Op) -> bool {
    use State::*;
    match op.state {
        Any::Rndv(Offered { is_exposed } | Awaiting { is_exposed, .. }) => is_exposed,
        _ => false,
    }
}

/// Whether an operation is a receive whose payload this process would now copy from its sender.
pub(super) fn is_read_by_cpu(rx: &Rx, lane: ConnectionId, id: OpId) -> bool {
    let is_reading = |op: &Op| matches!(op.state, Any::Rndv(State::Reading { .. }));
    rx.ops.live(id).is_some_and(is_reading) && rx.local_of(lane).can(Capabilities::CPU_GET)
}

/// Whether the peer knows nothing of a send yet.
pub(super) fn is_unannounced(op: &Op) -> bool {
    matches!(op.state, Any::Rndv(State::Announcing { .. })) && op.transfer.issued == 0
}

/// Makes the offer of a send whose payload is to wait.
pub(super) fn start(tx: &mut Tx, id: OpId, outgoing: Outgoing) -> Step {
    let rx = &mut *tx.rx;
    let (op, gpu) = (&rx.ops[id], gpu::share(rx, id));
    let peer = &rx.peers[op.peer];
    let is_read = match peer.protocols.rendezvous(op.transfer.length) {
        Protocol::RendezvousAdaptive => op.buffer.staged().is_none(),
        protocol => protocol == Protocol::RendezvousGet,
    };
    let offer = offer(rx, id, is_read.then_some(Access::REMOTE_READ), gpu);
    let op = &mut rx.ops[id];
    let header_length = op.prefix.len() as u16;
    let mut is_exposed = false;
    // With no memory for the offer, the payload is streamed.
    if let Some((offer, exposes)) = offer
        && let Ok(prefix) = rx.pool.copy(&[&op.prefix, &offer])
    {
        rx.pool.give(std::mem::replace(&mut op.prefix, prefix));
        is_exposed = exposes;
    }
    op.state = Any::Rndv(State::Announcing {
        outgoing,
        header_length,
        is_exposed,
    });
    Step::Advanced
}

/// Registers a buffer for `access` with each device by which the peer might come. Gives the packed
/// offer, and whether the peer's access would outlast the leases.
fn offer(
    rx: &mut Rx,
    id: OpId,
    access: Option<Access>,
    gpu: Option<Share>,
) -> Option<(Vec<u8>, bool)> {
    let op = rx
        .ops
        .get(id)
        .filter(|op| op.pieces.is_none() && op.transfer.length > 0)?;
    let span = op.buffer.own_span(0, op.transfer.length);
    if let Some(access) = access.filter(|_| span.is_some()) {
        // All the connections, since the peer chooses its own and rails may still be opening.
        let ifaces = (rx.peers[op.peer].route.connections()).map(|it| rx.connections[it].iface());
        let locals = ifaces
            .chain(gpu::near_ifaces(rx, id))
            .map(|it| &rx.locals[it]);
        let able = locals.filter(|local| match access == Access::REMOTE_READ {
            true => local.device.one_sided.max_get > 0,
            false => local.device.one_sided.max_put > 0,
        });
        let mut resources = Vec::from_iter(able.map(|local| local.resource));
        resources.sort_unstable();
        resources.dedup();
        bulk::lease(rx, id, resources, access);
    }
    let leases = &rx.ops[id].leases;
    let key = |lease: &Lease| DeviceKey {
        resource: lease.resource,
        key: lease.remote_key.as_bytes().to_vec(),
    };
    let is_shared = gpu.as_ref().is_some_and(|share| !share.pieces.is_empty());
    let is_exposed = is_shared || !leases.iter().all(Lease::is_revocable);
    let offer = Offer {
        address: span.map_or(0, |span| span.data.addr() as u64),
        devices: leases.iter().map(key).collect(),
        gpu,
    };
    (offer.gpu.is_some() || !offer.devices.is_empty()).then(|| (offer.pack(), is_exposed))
}

fn rts(op: &Op, id: OpId, outgoing: Outgoing, header_length: u16, unasked: bool) -> Frame {
    Frame::Rts {
        op: id.to_wire(),
        key: outgoing.key,
        channel: outgoing.channel,
        length: op.transfer.length as u64,
        header_length,
        offer_length: (op.prefix.len() - usize::from(header_length)) as u16,
        class: outgoing.class,
        unasked,
    }
}

/// Sends the `Rts`, or the next bytes after it.
pub(super) fn step(tx: &mut Tx, lane: ConnectionId, id: OpId, batching: Batching) -> Step {
    let op = &tx.rx.ops[id];
    let Any::Rndv(State::Announcing {
        outgoing,
        header_length,
        is_exposed,
    }) = op.state
    else {
        return Step::Left;
    };
    let frame = match op.transfer.issued {
        0 => rts(op, id, outgoing, header_length, false),
        _ => Frame::Fragment {},
    };
    match message::send_inline(tx, (lane, batching), id, (0, 0), |_| frame) {
        None => Step::Blocked,
        Some(false) => Step::Advanced,
        Some(true) => {
            await_answer(tx.rx, id, is_exposed);
            // A flush must not wait for the peer's program to post a receive.
            flush::excuse(tx.rx, id);
            Step::Left
        }
    }
}

/// Announces a message that is eager by its size, but long enough to gain from the rails. Its credit
/// is covered, so the receiver asks for it at once.
pub(super) fn start_unasked(tx: &mut Tx, lane: ConnectionId, id: OpId, outgoing: Outgoing) -> Step {
    let op = &tx.rx.ops[id];
    let (frame, cost) = (rts(op, id, outgoing, 0, true), cost(op.transfer.length));
    if message::send_inline(tx, (lane, Batching::Now), id, (0, cost), |_| frame).is_none() {
        return Step::Blocked;
    }
    await_answer(tx.rx, id, false);
    Step::Left
}

fn await_answer(rx: &mut Rx, id: OpId, is_exposed: bool) {
    let op = &mut rx.ops[id];
    op.state = Any::Rndv(State::Offered { is_exposed });
    op.transfer.issued = 0;
}

/// Fetches an unasked message, into its receive or else into memory of its own.
pub(super) fn on_unasked(rx: &mut Rx, mut heading: Heading) -> Result<(), Fault> {
    let (Source::Sender(sender_op @ 1.., 0), Class::Tagged, 0, ..=MAX_EAGER) = (
        heading.source,
        heading.class,
        heading.header_length,
        heading.length,
    ) else {
        return Err("it announced an oversized message".into());
    };
    credit::charge(rx, heading.peer, cost(heading.length))?;
    heading.source = Source::Inline;
    let state = Any::Rndv(State::Reading { sender_op });
    let id = match rx.tags.match_arrival(&mut heading) {
        Some(receive) => message::record_receive(rx, &heading, receive, state),
        None => {
            let message = tag::hold(rx, heading, heading.length, None)?;
            // A message keeps its bytes until it is whole, which the operation's end makes it.
            let buffer = Buffer::of_span(rx.messages[message].span(0, heading.length));
            let (id, op) = rx
                .ops
                .insert(Owner::peer(heading.peer, None), state, buffer);
            op.fills = Some(tag::refill(message));
            id
        }
    };
    ask(rx, id, sender_op, false);
    credit::replenish(rx, heading.peer);
    Ok(())
}

/// Starts to move the payload of a receive that has matched.
pub(super) fn fetch(rx: &mut Rx, id: OpId, sender_op: u64, offer: Option<Offer>) {
    let op = &mut rx.ops[id];
    op.state = Any::Rndv(State::Reading { sender_op });
    let (peer, length) = (op.peer, op.transfer.length);
    let mut offer = offer.filter(|_| op.pieces.is_none()).unwrap_or_default();
    if length == 0 {
        return on_landed(rx, id);
    }
    if (offer.gpu.as_mut().map(Share::take)).is_some_and(|share| gpu::copy_payload(rx, id, &share))
    {
        return;
    }
    let (protocol, buffer) = (
        rx.peers[peer].protocols.rendezvous(length),
        &rx.ops[id].buffer,
    );
    let is_adaptive = protocol == Protocol::RendezvousAdaptive;
    let is_able = !is_adaptive || (buffer.staged().is_none() && buffer.contiguous().is_some());
    if is_able && !offer.devices.is_empty() && !rx.peers[peer].order.is_get_denied() {
        rx.ops[id].transfer.remote = Some(Remote::Offer(Box::new(offer)));
        return match is_adaptive {
            true => adaptive::admit(rx, peer, id),
            false => bulk::start(rx, id, Method::Read),
        };
    }
    match protocol {
        // A plugin may not be asked to register while it is delivering.
        Protocol::RendezvousPut => bulk::start(rx, id, Method::Expose),
        _ => ask(rx, id, sender_op, false),
    }
}

/// Asks the sender's device to write a receive's buffer.
pub(super) fn expose(rx: &mut Rx, id: OpId) -> Step {
    let Any::Rndv(State::Reading { sender_op }) = rx.ops[id].state else {
        return Step::Left;
    };
    rx.ops[id].transfer.restart();
    let own = offer(
        rx,
        id,
        Some(Access::REMOTE_WRITE | Access::LOCAL_WRITE),
        None,
    );
    let fits = |bytes: &[u8]| bytes.len() <= polyrail_loader::abi::MIN_PAYLOAD;
    match own
        .filter(|it| fits(&it.0))
        .and_then(|it| rx.pool.copy(&[&it.0]).ok())
    {
        Some(own) => {
            // Bytes that a device writes arrive unseen.
            rx.ops[id].transfer.reach(usize::MAX);
            send_cts(
                rx,
                id,
                State::Awaiting {
                    sender_op,
                    is_exposed: true,
                    was_denied: false,
                },
                own,
            );
        }
        None => ask(rx, id, sender_op, false),
    }
    Step::Left
}

/// Asks for the payload, or for its next part if it is unpacked in pieces, as a stream.
pub(super) fn ask(rx: &mut Rx, id: OpId, sender_op: u64, was_denied: bool) {
    if let Err(error) = pieces::open_window(rx, id) {
        let (op, reason) = (sender_op, Refusal::OutOfMemory);
        rx.peers
            .tell(rx.ops[id].peer, Frame::Refused { op, reason });
        return rx.finish(id, Err(error));
    }
    if rx.ops[id].transfer.length == 0 {
        rx.ops[id].state = Any::Rndv(State::Reading { sender_op });
        return on_landed(rx, id);
    }
    rx.ops[id].transfer.restart();
    send_cts(
        rx,
        id,
        State::Awaiting {
            sender_op,
            is_exposed: false,
            was_denied,
        },
        Block::default(),
    );
}

fn send_cts(rx: &mut Rx, id: OpId, state: State, offer: Block) {
    let (State::Awaiting { sender_op, .. }, op) = (state, &mut rx.ops[id]) else {
        return;
    };
    op.state = Any::Rndv(state);
    let (offset, last) = pieces::window(op);
    let (offset, length) = (offset as u64, op.transfer.length as u64);
    let cts = Frame::Cts {
        op: id.to_wire(),
        sender_op,
        offset,
        length,
        last,
    };
    rx.peers.tell_with(op.peer, cts, offer);
}

pub(super) fn on_cts(
    rx: &mut Rx,
    peer: PeerId,
    (receiver_op, sender_op): (u64, u64),
    (offset, length, last): (u64, u64, bool),
    offer: &[u8],
) -> Result<(), Fault> {
    let refusal = Frame::Refused {
        op: receiver_op,
        reason: Refusal::Abandoned,
    };
    let Some(id) = rx.ops.named_by(peer, sender_op) else {
        rx.peers.tell(peer, refusal);
        return Ok(());
    };
    let op = &mut rx.ops[id];
    let total = pieces::total(op) as u64;
    let is_offered = matches!(op.state, Any::Rndv(State::Offered { .. }));
    if !is_offered || length == 0 || offset != op.transfer.issued as u64 || length > total - offset
    {
        return Err("it asked for a payload that was not offered".into());
    }
    // It was closed by force, and waited only to hear that its buffer is not being read.
    if op.is_doomed() {
        rx.peers.tell(peer, refusal);
        rx.finish(id, Ok(()));
        return Ok(());
    }
    op.state = Any::Rndv(State::Sending { receiver_op, last });
    op.transfer.length = (offset + length) as usize;
    // The receiver may yet read what a stream has not brought.
    op.leases
        .retain(|lease| offer.is_empty() && lease.is_revocable());
    let could_read = !op.leases.is_empty();
    let method = match Offer::unpack(offer) {
        _ if op.pieces.is_some() => Method::Packed(receiver_op),
        Some(offer) if offset == 0 && last => {
            op.transfer.remote = Some(Remote::Offer(Box::new(offer)));
            Method::Write
        }
        _ => Method::Data(receiver_op),
    };
    if could_read {
        adaptive::on_peers_choice(rx, peer, Way::Stream);
    }
    bulk::start(rx, id, method);
    Ok(())
}

/// The peer says that a payload is in place.
pub(super) fn on_fin(rx: &mut Rx, peer: PeerId, id: OpId) {
    if let Any::Rndv(State::Offered { .. }) = rx.ops[id].state {
        adaptive::on_peers_choice(rx, peer, Way::Read);
    }
    rx.finish(id, Ok(()));
}

/// Whether `Data` frames may come for an operation.
#[inline]
pub(super) fn awaits_data(state: &State) -> bool {
    matches!(state, State::Awaiting { .. })
}

/// All that a `Cts` asked for has left as frames.
pub(super) fn on_sent(rx: &mut Rx, id: OpId) {
    match rx.ops[id].state {
        Any::Rndv(State::Sending { last: false, .. }) => {
            rx.ops[id].state = Any::Rndv(State::Offered { is_exposed: false });
        }
        _ => rx.finish(id, Ok(())),
    }
}

/// All the bytes that a device or the peer was to move are in place.
pub(super) fn on_landed(rx: &mut Rx, id: OpId) {
    let op = &rx.ops[id];
    match op.state {
        Any::Rndv(
            State::Reading { sender_op: theirs }
            | State::Sending {
                receiver_op: theirs,
                ..
            },
        ) => {
            rx.peers.tell(
                op.peer,
                Frame::Fin {
                    op: theirs,
                    value: 0,
                },
            );
        }
        Any::Rndv(State::Awaiting {
            sender_op,
            was_denied,
            ..
        }) => {
            // The sender was still there, so it is the system that forbids reading it.
            if was_denied {
                rx.peers[op.peer].order.deny_get();
            }
            if !pieces::close_window(rx, id, sender_op) {
                return;
            }
        }
        _ => {}
    }
    rx.finish(id, Ok(()));
}

/// No device can move the payload, or one was `denied` access to it.
pub(super) fn fall_back(rx: &mut Rx, id: OpId, state: State, denied: bool) {
    match state {
        State::Reading { sender_op } => ask(rx, id, sender_op, denied),
        State::Sending { receiver_op, .. } => bulk::restart(rx, id, Method::Data(receiver_op)),
        _ => {}
    }
}

/// Whether a `Fin` may end an operation in this state.
pub(super) fn awaits_fin(state: &State) -> bool {
    matches!(
        state,
        State::Offered { .. }
            | State::Sending { .. }
            | State::Awaiting {
                is_exposed: true,
                ..
            }
    )
}

/// What the peer must be told if an operation fails here for `reason`.
pub(super) fn farewell(op: &Op, id: OpId, reason: Refusal) -> Option<Frame> {
    let Any::Rndv(state) = op.state else {
        return None;
    };
    let forced = true;
    match state {
        State::Announcing { .. } => {
            (op.transfer.issued > 0).then_some(Frame::Withdraw { op: 0, forced })
        }
        State::Offered { .. } => Some(Frame::Withdraw {
            op: id.to_wire(),
            forced,
        }),
        // The sender's device may be writing, so the transfer runs to its end.
        State::Awaiting {
            is_exposed: true, ..
        } => None,
        State::Sending {
            receiver_op: op, ..
        }
        | State::Reading { sender_op: op }
        | State::Awaiting { sender_op: op, .. } => Some(Frame::Refused { op, reason }),
    }
}
