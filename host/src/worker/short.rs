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

/// How many messages to ask for. A look beyond one that is alone takes the next line of a ring from
/// its sender and can miss the cache, which delays both.
pub(super) struct Appetite {
    /// `None` is one for each receive, since a tagged message with none costs a second copy.
    most: Option<RunLength>,
    lone_messages: u8,
}

impl Appetite {
    /// While messages come alone, one look in so many goes further, in case a burst has begun.
    const PROBE_EVERY: u8 = 8;

    pub const fn new() -> Self {
        Self {
            most: Some(RunLength::ONE),
            lone_messages: 0,
        }
    }

    #[inline(always)]
    fn after_lone_message(&mut self) {
        self.lone_messages = self.lone_messages.wrapping_add(1);
        self.most = Some(match self.lone_messages % Self::PROBE_EVERY {
            0 => RunLength::MAX,
            _ => RunLength::ONE,
        });
    }
}

impl Worker {
    /// Says whether there were any. `None` if the interface has something else, for a poll.
    #[inline(always)]
    pub(super) fn take_short(&mut self, taker: &mut impl Taker) -> Option<bool> {
        let (primary, mut room) = (self.ifaces.primary(), MaybeUninit::uninit());
        let most = match self.appetite.most {
            Some(most) => most,
            None if tag::ready_receives(&self.rx) <= 1 => RunLength::ONE,
            None => {
                unlikely();
                RunLength::nearest(tag::ready_receives(&self.rx))
            }
        };
        let run = match self.ifaces.take_short(&mut room, most) {
            Ok(run) => run,
            Err(none) if none.is_idle() => {
                self.appetite.most = Some(RunLength::ONE);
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
            self.appetite.most = None;
        } else if lone.is_some_and(
            #[inline(always)]
            |it| deliver_active(rx, origin, it, taker),
        ) {
            // The taker has room for one. Any others would have to be held, which costs far more than
            // the calls that take them, unless the program is slow to make those.
            match rx.events.is_empty() && self.ifaces.schedule.is_called_often() {
                true => self.appetite.most = Some(RunLength::ONE),
                false => self.appetite.after_lone_message(),
            }
        } else {
            match lone {
                Some(_) => self.appetite.after_lone_message(),
                None => self.appetite.most = Some(RunLength::MAX),
            }
            let is_stream =
                lone.is_some_and(|it| Kind::if_plain(it.header()) == Some(Kind::Stream));
            let mut wants_more = false;
            if !lone.is_some_and(
                #[inline(always)]
                |it| deliver_other(rx, (primary, run.connection()), it, taker),
            ) {
                let mut sink = Sink::new(rx, (&mut self.lobby, &mut self.directory), primary);
                match deliver_run(&mut sink, run, taker) {
                    Some(Kind::Tag) => self.appetite.most = None,
                    Some(Kind::Active) if self.ifaces.schedule.is_called_often() => {
                        self.appetite.most = Some(RunLength::ONE)
                    }
                    _ => {}
                }
                // A run can be very short, and each batch of GPU copies costs calls to the driver.
                wants_more = gpu::has_open_batch(&self.rx);
            }
            // Likewise, bytes beyond those of the next receive would have to be held.
            if is_stream && self.ifaces.schedule.is_called_often() {
                self.appetite.most = Some(RunLength::ONE);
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

/// Handles any messages, and gives the kind of the last if that was a `Tag` or an `Active`.
#[inline(never)]
fn deliver_run(sink: &mut Sink, run: Run, taker: &mut impl Taker) -> Option<Kind> {
    let (origin, mut last) = ((sink.iface(), run.connection()), None);
    for message in run.messages() {
        let (header, payload) = (message.header(), message.payload());
        last = if deliver_tag(sink.rx(), origin, header, payload, taker) {
            Some(Kind::Tag)
        } else if deliver_active(sink.rx(), origin, message, taker) {
            Some(Kind::Active)
        } else {
            if !deliver_other(sink.rx(), origin, message, taker) {
                sink.deliver(origin.1, header, payload);
            }
            None
        };
    }
    last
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
