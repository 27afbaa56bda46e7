//! Taking messages by the primary interface's table for short ones.
//!
//! Each common kind of frame gets its own copy of the way in, from which the compiler drops all that
//! serves the others.

use super::{Sink, Worker};
use crate::event::Taker;
use crate::hint::{unlikely, usually};
use crate::ids::ConnectionId;
use crate::proto::{Rx, answers, failure, gpu, inbound, tag};
use crate::wire::{Frame, Kind};
use polyrail_loader::abi::SHORT_HEADER;
use polyrail_loader::driver::{Arrival, Run, RunLength};
use std::mem::MaybeUninit;

/// An interface, and one of its connections.
type Origin = (usize, ConnectionId);

impl Worker {
    /// Says whether there were any. `None` if the interface has something else, for a poll.
    #[inline(always)]
    pub(super) fn take_short(&mut self, taker: &mut impl Taker) -> Option<bool> {
        let (primary, mut room) = (self.ifaces.primary(), MaybeUninit::uninit());
        // After a look that found nothing, only one is asked for: a look beyond it can miss the
        // cache, and so delay a lone message. A tagged message with no receive costs a second copy.
        let most = match self.appetite {
            Some(appetite) => appetite,
            None if tag::ready_receives(&self.rx) <= 1 => RunLength::ONE,
            None => {
                unlikely();
                RunLength::nearest(tag::ready_receives(&self.rx))
            }
        };
        let run = match self.ifaces.take_short(&mut room, most) {
            Ok(run) => run,
            Err(none) if none.is_idle() => {
                self.appetite = Some(RunLength::ONE);
                return Some(false);
            }
            Err(_) => return None,
        };
        let (rx, origin) = (&mut self.rx, (primary, run.connection()));
        let lone = run.only();
        if lone.is_some_and(
            #[inline(always)]
            |it| deliver_tag(rx, origin, it.header(), it.payload(), taker),
        ) {
            self.appetite = None;
        } else if lone.is_some_and(
            #[inline(always)]
            |it| deliver_active(rx, origin, it, taker),
        ) {
            self.appetite = Some(RunLength::MAX);
        } else {
            self.appetite = Some(RunLength::MAX);
            let mut wants_more = false;
            if !lone.is_some_and(
                #[inline(always)]
                |it| deliver_other(rx, (primary, run.connection()), it, taker),
            ) {
                let mut sink = Sink::new(rx, (&mut self.lobby, &mut self.directory), primary);
                if deliver_run(&mut sink, run, taker) {
                    self.appetite = None;
                }
                // A run can be very short, and each batch of GPU copies costs calls to the driver.
                wants_more = gpu::has_open_batch(&self.rx);
            }
            if !self.rx.answers.is_empty() {
                answers::send(&mut self.rx, &mut self.ifaces);
            }
            if wants_more {
                self.poll_primary();
            }
        }
        self.ifaces.schedule.note_movement();
        Some(true)
    }
}

/// Handles any messages, and says whether the last was a `Tag`.
#[inline(never)]
fn deliver_run(sink: &mut Sink, run: Run, taker: &mut impl Taker) -> bool {
    let (origin, mut was_tag) = ((sink.iface(), run.connection()), false);
    for message in run.messages() {
        was_tag = deliver_tag(
            sink.rx(),
            origin,
            message.header(),
            message.payload(),
            taker,
        );
        if !(was_tag
            || deliver_active(sink.rx(), origin, message, taker)
            || deliver_other(sink.rx(), origin, message, taker))
        {
            sink.deliver(origin.1, message.header(), message.payload());
        }
    }
    was_tag
}

/// Handles a `Tag` of an open connection, or does nothing and gives `false`.
#[inline(always)]
pub(super) fn deliver_tag(
    rx: &mut Rx,
    origin: Origin,
    header: &[u8; SHORT_HEADER],
    payload: &[u8],
    taker: &mut impl Taker,
) -> bool {
    Kind::is_plain_tag(header)
        && deliver_as(Kind::Tag, rx, origin, (header, payload), taker).is_some()
}

/// The same for an `Active`.
#[inline(always)]
fn deliver_active(rx: &mut Rx, origin: Origin, message: Arrival, taker: &mut impl Taker) -> bool {
    let parts = (message.header(), message.payload());
    Kind::if_plain(parts.0) == Some(Kind::Active)
        && deliver_as(Kind::Active, rx, origin, parts, taker).is_some()
}

/// The same for the other common kinds, which may leave answers.
#[inline(always)]
fn deliver_other(rx: &mut Rx, origin: Origin, message: Arrival, taker: &mut impl Taker) -> bool {
    macro_rules! apart {
        ($($kind:ident),*) => {
            match Kind::if_plain(message.header()) {
                $(Some(Kind::$kind) => deliver_apart::<{ Kind::$kind as u16 }>(rx, origin, message, taker),)*
                _ => false,
            }
        };
    }
    apart!(SyncTag, Stream, Put, Get, Data, Atomic, Fin, Flush, Flushed)
}

#[inline(never)]
fn deliver_apart<const CODE: u16>(
    rx: &mut Rx,
    origin: Origin,
    message: Arrival,
    taker: &mut impl Taker,
) -> bool {
    let Some(kind) = Kind::of(CODE) else {
        return false;
    };
    rx.answers.is_open = true;
    let handled = deliver_as(
        kind,
        rx,
        origin,
        (message.header(), message.payload()),
        taker,
    );
    rx.answers.is_open = false;
    handled.is_some()
}

#[inline(always)]
fn deliver_as(
    kind: Kind,
    rx: &mut Rx,
    (iface, id): Origin,
    (header, mut payload): (&[u8; SHORT_HEADER], &[u8]),
    taker: &mut impl Taker,
) -> Option<()> {
    let frame = usually!(Frame::decode_as(kind, header, &mut payload));
    let peer = rx.connections.count_traffic(iface, id, payload.len())?;
    if let Err(fault) = inbound::on_frame(rx, peer, frame, payload, taker) {
        unlikely();
        failure::on_fault(rx, id, fault);
    }
    Some(())
}
