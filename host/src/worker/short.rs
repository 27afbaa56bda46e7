//! Taking messages by the primary interface's table for short ones.
//!
//! Each common kind of frame gets its own copy of the way in, from which the compiler drops all that
//! serves the others.

use super::{Sink, Worker};
use crate::event::Taker;
use crate::hint::{unlikely, usually};
use crate::ids::ConnectionId;
use crate::iface::Schedule;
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
    most: RunLength,
    lone_messages: u8,
}

impl Appetite {
    /// While messages come alone, one look in so many goes further, in case a burst has begun.
    const PROBE_EVERY: u8 = 8;

    pub const fn new() -> Self {
        Self {
            most: RunLength::ONE,
            lone_messages: 0,
        }
    }

    /// Follows a run whose last frame was of this kind.
    #[inline(always)]
    fn adapt(&mut self, last: Option<Kind>, was_alone: bool, rx: &Rx, schedule: &Schedule) {
        self.most = match last {
            // One for each receive, since a message with none costs a second copy.
            Some(Kind::Tag) if tag::ready_receives(rx) <= 1 => RunLength::ONE,
            Some(Kind::Tag) => {
                unlikely();
                RunLength::nearest(tag::ready_receives(rx))
            }
            // The program has room for one. Any others would have to be held, which costs far more
            // than the calls that take them, unless it is slow to make those.
            Some(Kind::Active | Kind::Stream) if schedule.is_called_often() => RunLength::ONE,
            _ if was_alone && !self.is_probe_due() => RunLength::ONE,
            _ => {
                unlikely();
                RunLength::MAX
            }
        };
    }

    #[inline(always)]
    fn is_probe_due(&mut self) -> bool {
        self.lone_messages = self.lone_messages.wrapping_add(1);
        self.lone_messages.is_multiple_of(Self::PROBE_EVERY)
    }
}

impl Worker {
    /// Says whether there were any. `None` if the interface has something else, for a poll.
    #[inline(always)]
    pub(super) fn take_short(&mut self, taker: &mut impl Taker) -> Option<bool> {
        let mut room = MaybeUninit::uninit();
        let (run, primary, schedule) = match self.ifaces.take_short(&mut room, self.appetite.most) {
            Ok(taken) => taken,
            Err(none) if none.is_idle() => {
                self.appetite.most = RunLength::ONE;
                return Some(false);
            }
            Err(_) => return None,
        };
        schedule.note_movement();
        let (rx, appetite) = (&mut self.rx, (&mut self.appetite, &*schedule));
        if let Some(header) = run.only().map(Arrival::header) {
            if Kind::is_plain_tag(header) {
                if deliver_lone(Kind::Tag, rx, (primary, run), appetite, taker).is_some() {
                    return Some(true);
                }
            } else if Kind::if_plain(header) == Some(Kind::Active) {
                if deliver_lone(Kind::Active, rx, (primary, run), appetite, taker).is_some() {
                    return Some(true);
                }
            } else if deliver_other(rx, (primary, run), appetite, taker).is_some() {
                answers::send(&mut self.rx, &mut self.ifaces);
                return Some(true);
            }
        }
        unlikely();
        let mut sink = Sink::new(rx, (&mut self.lobby, &mut self.directory), primary);
        let last = deliver_run(&mut sink, run, taker);
        (self.appetite).adapt(last, run.only().is_some(), &self.rx, schedule);
        self.finish_run();
        Some(true)
    }

    #[inline(never)]
    fn finish_run(&mut self) {
        answers::send(&mut self.rx, &mut self.ifaces);
        // A run can be very short, and each batch of GPU copies costs calls to the driver.
        if gpu::has_open_batch(&self.rx) {
            self.poll_primary();
        }
    }
}

/// Handles a run of one common frame of an open connection, or does nothing.
#[inline(always)]
fn deliver_lone(
    kind: Kind,
    rx: &mut Rx,
    (iface, run): (usize, Run),
    (appetite, schedule): (&mut Appetite, &Schedule),
    taker: &mut impl Taker,
) -> Option<()> {
    deliver(kind, rx, (iface, run.connection()), run.first(), taker)?;
    appetite.adapt(Some(kind), true, rx, schedule);
    Some(())
}

/// The same for any kind. With it in line, the worker's guard against panics would become a call.
#[inline(never)]
fn deliver_other(
    rx: &mut Rx,
    (iface, run): (usize, Run),
    (appetite, schedule): (&mut Appetite, &Schedule),
    taker: &mut impl Taker,
) -> Option<()> {
    by_kind(
        run.first().header(),
        #[inline(always)]
        |kind| deliver_lone(kind, rx, (iface, run), (appetite, schedule), taker),
    )
}

/// Handles any messages, and gives the kind of the last if that is a common one.
#[inline(never)]
fn deliver_run(sink: &mut Sink, run: Run, taker: &mut impl Taker) -> Option<Kind> {
    let (origin, mut last) = ((sink.iface(), run.connection()), None);
    for message in run.messages() {
        last = by_kind(
            message.header(),
            #[inline(always)]
            |kind| deliver(kind, sink.rx(), origin, message, taker).map(|()| kind),
        );
        if last.is_none() {
            sink.deliver(origin.1, message.header(), message.payload());
        }
    }
    last
}

/// Has `handle` take the kind of a common frame. Each call of it sees a constant.
#[inline(always)]
fn by_kind<R>(header: &[u8; SHORT_HEADER], mut handle: impl FnMut(Kind) -> Option<R>) -> Option<R> {
    macro_rules! one_of {
        ($($kind:ident),*) => {
            match Kind::if_plain(header) {
                $(Some(Kind::$kind) => handle(Kind::$kind),)*
                _ => None,
            }
        };
    }
    one_of!(
        Tag, Active, SyncTag, Stream, Put, Get, Data, Atomic, Fin, Flush, Flushed
    )
}

/// Whether a common frame's answer can leave with the run's.
#[inline(always)]
fn is_request(kind: Kind) -> bool {
    matches!(kind, Kind::SyncTag | Kind::Get | Kind::Atomic | Kind::Flush)
}

/// Handles a `Tag` of an open connection, or does nothing and gives `false`.
#[inline(always)]
pub(super) fn deliver_tag(
    rx: &mut Rx,
    origin: Origin,
    header: &[u8; SHORT_HEADER],
    payload: &[u8],
) -> bool {
    Kind::is_plain_tag(header)
        && deliver_as(Kind::Tag, rx, origin, (header, payload), &mut ()).is_some()
}

/// Handles a common frame of an open connection, or does nothing.
#[inline(always)]
fn deliver(
    kind: Kind,
    rx: &mut Rx,
    origin: Origin,
    message: Arrival,
    taker: &mut impl Taker,
) -> Option<()> {
    if is_request(kind) {
        rx.answers.is_open = true;
    }
    let handled = deliver_as(
        kind,
        rx,
        origin,
        (message.header(), message.payload()),
        taker,
    );
    if is_request(kind) {
        rx.answers.is_open = false;
    }
    handled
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
