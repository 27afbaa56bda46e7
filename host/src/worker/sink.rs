//! Hearing what one interface's plugin reports.

use super::handshake::Handshake;
use super::short;
use crate::ids::{ConnectionId, ListenerId};
use crate::iface::{NOWHERE, Placing, Purpose};
use crate::memory::Span;
use crate::proto::{Fault, Rx, failure, inbound, returned, tag};
use crate::wire::{Control, Frame, Header, MAX_FRAGMENT};
use crate::wireup::{Directory, Lobby};
use polyrail_loader::abi::{self, Flow, MIN_PAYLOAD, Placement, Token};
use polyrail_loader::driver::{self, Handler};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub(super) struct Sink<'a> {
    rx: &'a mut Rx,
    lobby: &'a mut Lobby,
    directory: &'a mut Directory,
    iface: usize,
    /// A panic may not unwind through the plugin, so it waits here until that has returned.
    panic: Option<Box<dyn Any + Send>>,
}

impl<'a> Sink<'a> {
    #[inline(always)]
    pub fn new(
        rx: &'a mut Rx,
        (lobby, directory): (&'a mut Lobby, &'a mut Directory),
        iface: usize,
    ) -> Self {
        Self {
            rx,
            lobby,
            directory,
            iface,
            panic: None,
        }
    }

    #[inline(always)]
    pub fn finish(self) {
        if let Some(panic) = self.panic {
            resume_unwind(panic);
        }
    }

    #[inline(always)]
    fn guard<R>(&mut self, otherwise: R, run: impl FnOnce(&mut Self) -> R) -> R {
        if self.panic.is_some() {
            return otherwise;
        }
        catch_unwind(AssertUnwindSafe(|| run(self))).unwrap_or_else(|panic| {
            self.panic = Some(panic);
            otherwise
        })
    }

    #[inline(always)]
    pub fn rx(&mut self) -> &mut Rx {
        self.rx
    }

    #[inline(always)]
    pub fn iface(&self) -> usize {
        self.iface
    }

    /// Handles any whole frame.
    #[inline(never)]
    pub fn deliver(&mut self, id: ConnectionId, header: &[u8], payload: &[u8]) {
        if let Err(fault) = self.deliver_any(id, header, payload) {
            failure::on_fault(self.rx, id, fault);
        }
    }

    #[inline(always)]
    fn deliver_any(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        mut payload: &[u8],
    ) -> Result<(), Fault> {
        let carried = if Frame::goes_on_in_payload(header) {
            0
        } else {
            payload.len()
        };
        let counted = (!Control::is_control(header))
            .then(|| self.rx.connections.count_traffic(self.iface, id, carried));
        let Some(peer) = counted.flatten() else {
            return self.deliver_control(id, header, payload);
        };
        if Header::wants_ack(header) {
            self.rx.connections.acknowledge(id);
        }
        match Frame::decode(header, &mut payload) {
            Some(frame) => inbound::on_frame(self.rx, peer, frame, payload, &mut ()),
            None => Err("it sent a header that cannot be read".into()),
        }
    }

    #[cold]
    fn deliver_control(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), Fault> {
        if !self.check(id)? {
            return Ok(());
        }
        let (rx, lobby, directory) = (&mut *self.rx, &mut *self.lobby, &mut *self.directory);
        Handshake {
            rx,
            lobby,
            directory,
            id,
        }
        .on_frame(header, payload)
    }

    /// Whether a connection is this interface's, and is still listened to.
    fn check(&self, id: ConnectionId) -> Result<bool, Fault> {
        let connection = self.rx.connections.get(id);
        match connection.filter(|it| it.iface() == self.iface && !it.is_broken()) {
            // Both frames would be written to the same bytes.
            Some(it) if it.placing().is_some() => {
                let text = "the plugin delivered a frame before it had finished the last";
                Err(crate::Error::new(crate::ErrorKind::System, text).into())
            }
            connection => Ok(connection.is_some()),
        }
    }

    fn locate(
        &mut self,
        id: ConnectionId,
        header: &[u8],
        length: usize,
    ) -> Result<Option<(Span, Purpose)>, Fault> {
        if !self.check(id)? {
            return Ok(None);
        }
        let connection = &mut self.rx.connections[id];
        connection.meter.count_received(length);
        let peer = connection.peer().filter(|_| connection.is_open());
        match (Frame::decode(header, &mut &[][..]), peer) {
            (Some(frame), Some(peer)) if length <= MAX_FRAGMENT => {
                inbound::locate(self.rx, (id, peer), (frame, header), length)
            }
            (None, _) if length <= MIN_PAYLOAD => {
                // A header that goes on in its payload is read once both are here.
                let (is_counted, wants_ack) =
                    (!Control::is_control(header), Header::wants_ack(header));
                connection.set_placing(Some(Placing {
                    is_counted,
                    wants_ack,
                    opened: false,
                }));
                inbound::bounce(self.rx, Header::copy(header), length)
            }
            _ => Err("it sent an oversized frame, or one out of turn".into()),
        }
        .map(Some)
    }

    /// Handles a frame that was collected, and has been counted.
    fn deliver_collected(&mut self, id: ConnectionId, header: &[u8], payload: &[u8]) {
        let (connection, mut rest) = (&self.rx.connections[id], payload);
        let handled = match (
            Frame::decode(header, &mut rest),
            connection.peer().filter(|_| connection.is_open()),
        ) {
            (Some(frame), Some(peer)) => inbound::on_frame(self.rx, peer, frame, rest, &mut ()),
            _ => self.deliver_control(id, header, payload),
        };
        if let Err(fault) = handled {
            failure::on_fault(self.rx, id, fault);
        }
    }
}

// SAFETY: each placement is recorded with its token, and the protocols neither free nor give back
// its memory while that is out. After a panic, the worker leaks all such memory.
unsafe impl Handler for Sink<'_> {
    fn accepted(&mut self, listener: abi::ListenerId) -> Option<ConnectionId> {
        self.guard(None, |sink| {
            sink.lobby
                .has_room(sink.rx.context.tuning().expected_peers)
                .then_some(())?;
            let id = sink.rx.add_connection(sink.iface).ok()?;
            let listener = (listener != abi::ListenerId::NONE).then_some(ListenerId(listener.0));
            sink.lobby.on_accepted(id, listener, sink.rx.now);
            Some(id)
        })
    }

    #[inline(always)]
    fn message(&mut self, id: ConnectionId, header: &[u8], payload: &[u8]) -> Flow {
        self.guard(Flow::ENOUGH, |sink| {
            if let Ok(header) = header.try_into()
                && short::deliver_tag(sink.rx, (sink.iface, id), header, payload)
            {
                return tag::appetite(sink.rx);
            }
            sink.deliver(id, header, payload);
            Flow::MORE
        })
    }

    fn place(&mut self, id: ConnectionId, header: &[u8], length: usize) -> Placement {
        self.guard(NOWHERE, |sink| match sink.locate(id, header, length) {
            Ok(Some((Span { data, length }, purpose))) => {
                let op = purpose.op();
                let token = sink.rx.in_flight.record(id, purpose);
                op.into_iter().for_each(|op| sink.rx.lend(op, token));
                Placement {
                    data,
                    length,
                    token,
                }
            }
            Ok(None) => NOWHERE,
            Err(fault) => {
                failure::on_fault(sink.rx, id, fault);
                NOWHERE
            }
        })
    }

    #[inline]
    fn completed(&mut self, token: Token, result: driver::Result<u64>) {
        self.guard((), |sink| {
            // Only the plugin that was given a token can say that it has let go.
            let is_own = |id| sink.rx.connections[id].iface() == sink.iface;
            if sink.rx.in_flight.connection_of(token).is_some_and(is_own)
                && let Some((id, whole)) = returned::on_token(sink.rx, token, result)
            {
                sink.deliver_collected(id, whole.0.as_bytes(), &whole.1);
                sink.rx.pool.give(whole.1);
            }
        });
    }

    fn lost(&mut self, id: ConnectionId, reason: String) {
        self.guard((), |sink| {
            if (sink.rx.connections.get(id)).is_some_and(|it| it.iface() == sink.iface) {
                failure::lose(sink.rx, id, &reason);
            }
        });
    }
}
