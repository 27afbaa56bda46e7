//! Active messages: a user header and a payload, for the receiver's handler of an id.

use super::held::{Heading, Source};
use super::message::{self, MAX_ACTIVE_HEADER, Outgoing};
use super::tx::Shot;
use super::{Fault, Peer, Rx, Tx, credit, gpu};
use crate::event::{Event, Offered, Started, Taker};
use crate::flow::cost;
use crate::hint::{require, unlikely, usually};
use crate::ids::{EndpointId, MessageId, PeerId};
use crate::memory::Buffer;
use crate::wire::{Class, Frame, NO_REPLY};
use crate::wireup::Holder;
use crate::{Error, Result};
use rustc_hash::FxHashMap;
use slotmap::Key;

/// An active message that the engine holds. Its bytes stay in place until it is fetched or released.
#[derive(Debug)]
#[non_exhaustive]
pub struct Held<'a> {
    /// The id it was sent to.
    pub id: u32,
    /// The same for all messages that came by one peer's connections, which keep their order.
    pub sender: u64,
    /// Whether its sender asked for replies.
    pub wants_reply: bool,
    /// The user header.
    pub header: &'a [u8],
    /// The payload's length.
    pub length: usize,
    /// Whether the payload waits at the sender, for [`Engine::fetch`](crate::raw::Engine::fetch).
    pub waits: bool,
    /// The payload, unless it waits. Even when empty, its address is no other held message's.
    pub data: &'a mut [u8],
}

/// How to send an active message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ActiveOptions {
    reply: bool,
    waits: Option<bool>,
}

impl ActiveOptions {
    /// Gives the receiver an endpoint to reply on.
    pub fn with_reply(self) -> Self {
        Self {
            reply: true,
            ..self
        }
    }

    /// Sends the payload at once, as long as the receiver has room for it.
    pub fn eager(self) -> Self {
        Self {
            waits: Some(false),
            ..self
        }
    }

    /// Keeps the payload here until the receiver fetches it.
    pub fn rendezvous(self) -> Self {
        Self {
            waits: Some(true),
            ..self
        }
    }

    #[inline(always)]
    fn channel(self, of_endpoint: u64) -> u64 {
        if self.reply { of_endpoint } else { NO_REPLY }
    }
}

/// The ids that have a handler, each with the alignment that it wants for its data.
#[derive(Default)]
pub(super) struct Handlers(FxHashMap<u32, usize>);

pub(crate) fn accept(rx: &mut Rx, id: u32, alignment: usize) -> Result<()> {
    if !alignment.is_power_of_two() || alignment > 1 << 16 {
        return Err(Error::invalid(format!(
            "the alignment {alignment} is not a power of two up to 65536"
        )));
    }
    rx.handlers.0.insert(id, alignment);
    Ok(())
}

pub(crate) fn ignore(rx: &mut Rx, id: u32) {
    rx.handlers.0.remove(&id);
}

pub(super) fn alignment(rx: &Rx, id: u64) -> usize {
    rx.handlers.0.get(&(id as u32)).copied().unwrap_or(1)
}

#[inline(always)]
pub(super) fn is_answerable(heading: &Heading) -> bool {
    heading.channel != NO_REPLY
}

#[inline(always)]
pub(super) fn frame(id: u32, header_length: usize, channel: u64) -> Frame {
    let label = u64::from(id) | (header_length as u64) << 32;
    Frame::Active { label, channel }
}

/// What an `Active` frame with `total` bytes says.
#[inline(always)]
pub(super) fn heading(
    peer: PeerId,
    label: u64,
    channel: u64,
    total: usize,
) -> Result<Heading, Fault> {
    let header_length = (label >> 32) as u16;
    Ok(Heading {
        peer,
        class: Class::Active,
        key: label & u64::from(u32::MAX),
        channel,
        length: (total.checked_sub(header_length.into()))
            .ok_or("its header is longer than its message")?,
        sequence: 0,
        source: Source::Inline,
        header_length,
    })
}

#[inline(always)]
fn shot(
    (peer, channel): (PeerId, u64),
    id: u32,
    (header_length, length): (usize, usize),
    options: ActiveOptions,
) -> Shot<impl FnOnce(&mut Peer) -> bool> {
    let frame = frame(id, header_length, options.channel(channel));
    Shot::new(
        peer,
        frame,
        cost(header_length + length),
        #[inline(always)]
        move |peer| match length < peer.protocols.rendezvous_from {
            true => options.waits != Some(true),
            false => {
                unlikely();
                options.waits == Some(false)
            }
        },
    )
}

/// Does a whole [`send`] if the message can go as a short one.
#[inline(always)]
pub(crate) fn try_send(
    tx: &mut Tx,
    endpoint: EndpointId,
    (id, options): (u32, ActiveOptions),
    (header, buffer): (&[u8], &Buffer),
) -> Option<()> {
    let place = tx.rx.if_usual(endpoint, buffer)?;
    let payload = tx.join(place.0, header, buffer)?;
    tx.inject(
        shot(place, id, (header.len(), buffer.len()), options),
        payload,
    )
    .map(drop)
}

pub(crate) fn send(
    tx: &mut Tx,
    endpoint: EndpointId,
    (id, options): (u32, ActiveOptions),
    (header, mut buffer): (&[u8], Buffer),
    cookie: u64,
) -> Started {
    if header.len() > MAX_ACTIVE_HEADER {
        let text = format!(
            "the header has {} bytes; the most is {MAX_ACTIVE_HEADER}",
            header.len()
        );
        return Started::failed(cookie, Error::invalid(text));
    }
    let place = match gpu::admit_message(tx.rx, &mut buffer)
        .and_then(|()| tx.rx.endpoints.require_open(endpoint))
    {
        Ok(place) => place,
        Err(error) => return Started::failed(cookie, error),
    };
    let shot = shot(place, id, (header.len(), buffer.len()), options);
    if let Some(started) = tx.attempt(shot, (header, &buffer), (endpoint, cookie)) {
        return started;
    }
    let outgoing = Outgoing {
        class: Class::Active,
        key: id.into(),
        channel: options.channel(place.1),
        is_synchronous: false,
        waits: options.waits,
    };
    message::submit(tx, (endpoint, place.0), outgoing, (header, buffer), cookie)
}

/// A whole active message. If no older event waits, `taker` may have it in place of an event.
#[inline(always)]
pub(crate) fn on_active(
    rx: &mut Rx,
    peer: PeerId,
    (label, channel): (u64, u64),
    payload: &[u8],
    taker: &mut impl Taker,
) -> Result<(), Fault> {
    let is_charged = (rx.peers[peer].receive_credit).charge_if_ample(cost(payload.len()));
    if is_charged
        && let Some(offered) = offer(rx, peer, (label, channel), payload)
        && taker.active(offered)
    {
        return Ok(());
    }
    unlikely();
    hold(rx, (peer, is_charged), (label, channel), payload)
}

/// The message as a taker gets it, unless that needs more than a look.
#[inline(always)]
fn offer<'a>(
    rx: &Rx,
    peer: PeerId,
    (label, channel): (u64, u64),
    payload: &'a [u8],
) -> Option<Offered<'a>> {
    require!(rx.events.is_empty());
    let (header, data) = usually!(payload.split_at_checked((label >> 32) as usize));
    let reply = match channel {
        NO_REPLY => None,
        _ => {
            let (endpoint, is_known) = usually!(rx.endpoints.find(peer, channel));
            require!(is_known);
            Some(endpoint)
        }
    };
    Some(Offered {
        id: label as u32,
        header,
        data,
        reply,
    })
}

#[inline(never)]
fn hold(
    rx: &mut Rx,
    (peer, is_charged): (PeerId, bool),
    (label, channel): (u64, u64),
    payload: &[u8],
) -> Result<(), Fault> {
    if !is_charged {
        credit::charge(rx, peer, cost(payload.len()))?;
    }
    let heading = heading(peer, label, channel, payload.len())?;
    let id = message::hold(rx, heading, payload.len(), alignment(rx, heading.key))?;
    rx.messages[id].complete(payload);
    announce(rx, id);
    if !is_charged {
        credit::replenish(rx, peer);
    }
    Ok(())
}

/// Tells the program of a message that is whole.
#[inline(always)]
pub(super) fn announce(rx: &mut Rx, id: MessageId) {
    rx.events.push_with(|| Event::Message(id));
}

/// Says whether a message that the program is about to hear of has a handler, and drops it if not.
/// Its arrival is too early to ask, since the background thread may bring it before the program has
/// set its handlers.
#[inline]
pub(crate) fn admit(rx: &mut Rx, id: MessageId) -> bool {
    let Some(message) = rx.messages.get_mut(id) else {
        return false;
    };
    let alignment = rx.handlers.0.get(&(message.heading.key as u32));
    let is_ready = alignment.is_some_and(|&it| message.align(&mut rx.pool, it).is_ok());
    if !is_ready {
        drop_unhandled(rx, id);
    }
    is_ready
}

pub(crate) fn lacks_handler(rx: &Rx, id: MessageId) -> bool {
    (rx.messages.get(id)).is_some_and(|it| !rx.handlers.0.contains_key(&(it.heading.key as u32)))
}

pub(crate) fn drop_unhandled(rx: &mut Rx, id: MessageId) {
    if let Some(message) = rx.messages.get(id) {
        rx.report.count_unhandled(message.heading.key as u32);
        message::release(rx, id, None);
    }
}

#[inline(always)]
pub(crate) fn held(rx: &mut Rx, id: MessageId) -> Option<Held<'_>> {
    let message = rx
        .messages
        .get_mut(id)
        .filter(|it| it.is_whole && it.claimant == super::held::Claimant::Program)?;
    let heading = message.heading;
    let (header, data) = message
        .inline_mut()
        .split_at_mut(heading.header_length.into());
    let waits = heading.source.waits();
    Some(Held {
        id: heading.key as u32,
        sender: heading.peer.data().as_ffi(),
        wants_reply: is_answerable(&heading),
        header,
        length: heading.length,
        waits,
        data: if waits { &mut data[..0] } else { data },
    })
}

/// The endpoint that pairs with the sender's, if that asked for replies.
#[inline]
pub(crate) fn reply_endpoint(rx: &mut Rx, id: MessageId) -> Option<EndpointId> {
    let heading = &rx
        .messages
        .get(id)
        .filter(|it| is_answerable(&it.heading))?
        .heading;
    let (peer, channel) = (heading.peer, heading.channel);
    // The sender may have gone before the program heard of its message.
    match rx.peers.get(peer) {
        Some(_) => Some(rx.endpoints.on_channel(peer, channel, Holder::Borrower)),
        None => rx.endpoints.find_failed(peer, channel),
    }
}
