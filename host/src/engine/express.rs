//! Short tagged messages on the first port that has a table for them.

use super::Engine;
use super::port::{Ear, Port};
use crate::memory::{Buffer, Span};
use crate::protocol::{EndpointId, Outcome, PeerId, cost};
use crate::wire::Frame;
use polyrail_loader::abi::{Bytes, ConnectionId, Flow};
use polyrail_loader::driver::{Handler, Next, ShortCalls};
use std::mem::MaybeUninit;

/// The longest payload that is offered. Beyond it the copy outweighs the steps saved.
const LONGEST: usize = 2 << 10;

/// An endpoint's peer, for [`Engine::try_send`]. It is harmless once the peer has gone.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Addressee(PeerId);

pub(super) struct Express {
    /// An index past all ports, if there is none.
    port: usize,
    /// Those of that port while it is open.
    calls: ShortCalls,
    /// Whether the last look found a message. Only then is there a look beyond the first, which can
    /// miss the cache and so delay a lone message.
    streak: bool,
}

impl Express {
    pub fn among(ports: &[Port]) -> Self {
        let calls =
            |(index, port): (usize, &Port)| Some((index, port.interface.as_ref()?.short_calls()?));
        let found = ports.iter().enumerate().find_map(calls);
        let (port, calls) = found.unwrap_or((usize::MAX, ShortCalls::default()));
        Self {
            port,
            calls,
            streak: false,
        }
    }

    pub fn port(&self) -> Option<usize> {
        (self.port != usize::MAX).then_some(self.port)
    }

    /// Before a port's interface closes.
    pub fn forget(&mut self, port: usize) {
        if port == self.port {
            *self = Self::among(&[]);
        }
    }
}

#[doc(hidden)]
impl Engine {
    /// What stands for an endpoint until that is closed.
    #[inline(always)]
    pub fn addressee(&self, endpoint: EndpointId) -> Addressee {
        Addressee(self.state.live_peer_of(endpoint).unwrap_or_default())
    }

    /// Does a whole [`send`](Self::send) if the message is short, and says whether it did.
    #[inline(always)]
    pub fn try_send(&mut self, Addressee(peer): Addressee, tag: u64, buffer: &Buffer) -> bool {
        let span = buffer.contiguous().filter(|_| self.state.is_plain(buffer));
        span.is_some_and(|span| self.send_short(peer, tag, span).is_some())
    }

    #[inline(always)]
    fn send_short(&mut self, peer: PeerId, tag: u64, span: Span) -> Option<()> {
        let (state, Span { data, length }) = (&mut self.state, span);
        if length > LONGEST || data.is_null() {
            return None;
        }
        let peer = state.peers.get_mut(peer)?;
        if peer.busy || length >= peer.protocols.rendezvous_from {
            return None;
        }
        let (lane, credit) = (peer.lane?, peer.credit.available.checked_sub(cost(length))?);
        let link = &mut state.links[lane];
        if link.protected || link.port != self.express.port || length > link.max_payload {
            return None;
        }
        let (connection, payload) = (ConnectionId(lane as u32), Bytes { data, length });
        // SAFETY: the port is open until `forget`, and the buffer's maker keeps it during the call.
        if !unsafe { (self.express.calls).send(connection, Frame::encode_tag(tag), payload) } {
            return None;
        }
        peer.credit.available = credit;
        link.sent += 1;
        link.meter.count_sent(length);
        self.schedule.note_movement();
        Some(())
    }

    /// Takes short messages. With [`finish_progress`](Self::finish_progress) it makes a progress call.
    ///
    /// A receive that a lone message ends is returned, and gets no event. Nor do those of a burst
    /// whose cookies and outcomes `settle` takes.
    #[inline(always)]
    pub fn start_progress(&mut self, settle: impl FnMut(u64, Outcome) -> bool) -> Found {
        if self.express.streak && self.state.posted.listed() > 1 {
            return Found::from(self.receive_run(settle));
        }
        let (port, mut run) = (self.express.port, MaybeUninit::uninit());
        // SAFETY: the port is open until `forget`, and the protocols call no interface.
        let (connection, (header, payload)) = match unsafe { self.express.calls.take(&mut run, 1) }
        {
            Next::Messages(connection, message, _) => (connection, message),
            Next::Nothing => {
                self.express.streak = false;
                return Found::Nothing;
            }
            _ => return Found::from(self.poll_express()),
        };
        // Ends are reported in order.
        if self.state.events.is_empty()
            && let Some(mut inlet) = self.state.inlet(port, connection.0 as usize)
            && let Some((cookie, outcome)) = inlet.receive_unreported(header, payload)
        {
            self.express.streak = true;
            self.schedule.note_movement();
            return Found::Received(cookie, outcome);
        }
        let state = &mut self.state;
        let flow = Ear { state, port }.any_message(connection, header, payload);
        self.schedule.note_movement();
        if std::mem::replace(&mut self.express.streak, true) && flow == Flow::MORE {
            self.poll_express();
        }
        Found::Other
    }

    /// Takes as many short messages as there are receives, and says whether anything moved.
    #[inline(never)]
    fn receive_run(&mut self, mut settle: impl FnMut(u64, Outcome) -> bool) -> bool {
        let (port, state, mut run) = (self.express.port, &mut self.state, MaybeUninit::uninit());
        // SAFETY: as in `start_progress`.
        let (connection, mut next, mut rest) =
            match unsafe { self.express.calls.take(&mut run, state.posted.listed()) } {
                Next::Messages(connection, first, rest) => (connection, Some(first), rest),
                Next::Nothing => {
                    self.express.streak = false;
                    return false;
                }
                _ => return self.poll_express(),
            };
        if let Some(mut inlet) = state.inlet(port, connection.0 as usize) {
            while let Some((header, payload)) = next
                && inlet.receive(header, payload, &mut settle)
            {
                next = rest.next();
            }
        }
        for (header, payload) in next.into_iter().chain(rest) {
            Ear { state, port }.message(connection, header, payload);
        }
        self.schedule.note_movement();
        true
    }
}

/// What [`Engine::start_progress`] found.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum Found {
    Nothing,
    Received(u64, Outcome),
    Other,
}

impl From<bool> for Found {
    #[inline(always)]
    fn from(moved: bool) -> Self {
        if moved { Self::Other } else { Self::Nothing }
    }
}
