//! One interface, driven as a worker would drive it.

use super::ledger::{Ledger, Purpose, UNTOUCHED};
use super::pattern::{Letter, Shape};
use super::short;
use crate::case::{Must, Step, Stop, ensure};
use polyrail_loader::abi::{Bytes, ConnectionId, MAX_RUN, Message, SendFlags};
use polyrail_loader::driver::{Device, Interface, Posted, Result, ShortCalls, Transport};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::sync::Arc;

/// How an end's worker behaves while the rig waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Spinning,
    /// It arms the interface when idle, and makes no call until the descriptor is readable.
    Sleeping,
    /// It computes, and makes no call.
    Away,
}

pub(crate) struct End {
    pub transport: Arc<Transport>,
    pub device: Device,
    pub ledger: Ledger,
    pub mode: Mode,
    pub asleep: bool,
    /// Whether it tries the table for short messages first.
    pub uses_short: bool,
    /// Whether some of its progress calls ask for housekeeping.
    pub keeps_house: bool,
    interface: Option<Interface>,
    idle: bool,
    calls: usize,
}

impl End {
    pub fn open(transport: Arc<Transport>, device: Device) -> Step<Self> {
        Ok(Self {
            interface: Some(Interface::open(&transport, &device).must("open")?),
            transport,
            device,
            ledger: Ledger::default(),
            mode: Mode::Spinning,
            asleep: false,
            uses_short: false,
            keeps_house: true,
            idle: false,
            calls: 0,
        })
    }

    pub fn interface(&mut self) -> &mut Interface {
        self.interface.as_mut().expect("the case closed this end")
    }

    pub fn address(&mut self) -> Step<Vec<u8>> {
        self.interface().address().map(Vec::from).must("address")
    }

    /// Takes one turn, and says whether anything moved.
    pub fn turn(&mut self) -> Step<bool> {
        if self.mode == Mode::Away || self.interface.is_none() {
            return Ok(false);
        }
        if self.asleep {
            if self.mode == Mode::Sleeping && !self.readable()? {
                return Ok(false);
            }
            self.asleep = false;
        } else if self.mode == Mode::Sleeping && self.idle && self.arm()? {
            return Ok(false);
        }
        self.progress()
    }

    pub fn progress(&mut self) -> Step<bool> {
        let housekeeping =
            self.keeps_house && (self.mode == Mode::Sleeping || self.calls.is_multiple_of(4));
        self.calls += 1;
        if let Some(moved) = self.take_short()?
            && !housekeeping
        {
            return Ok(moved);
        }
        let interface = self.interface.as_mut().expect("the case closed this end");
        let before = self.ledger.events;
        let moved = interface.progress(&mut self.ledger, housekeeping);
        let moved = moved.must("progress")?;
        self.idle = !moved;
        self.audit()?;
        ensure!(
            moved || self.ledger.events == before,
            "progress reported an event, but returned that nothing moved"
        );
        Ok(moved)
    }

    fn short_calls(&mut self) -> Option<ShortCalls> {
        self.uses_short.then(|| self.interface().short_calls())?
    }

    /// Says whether anything came, unless a progress call is needed.
    fn take_short(&mut self) -> Step<Option<bool>> {
        let Some(calls) = self.short_calls() else {
            return Ok(None);
        };
        let most = [1, MAX_RUN, 3][self.calls % 3];
        // SAFETY: the interface is open.
        let taken = unsafe { short::take(&calls, &mut self.ledger, most) }?;
        self.audit().map(|()| taken)
    }

    pub fn arm(&mut self) -> Step<bool> {
        self.calls = 0;
        self.asleep = self.interface().arm().must("arm")?;
        Ok(self.asleep)
    }

    pub fn readable(&mut self) -> Step<bool> {
        let descriptor = self.interface().descriptor();
        let descriptor = descriptor.ok_or("it is negative").must("descriptor")?;
        let mut polled = [PollFd::new(&descriptor, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default()))).must("poll")?;
        let found = polled[0].revents();
        ensure!(!found.contains(PollFlags::NVAL), "its descriptor is closed");
        Ok(!found.is_empty())
    }

    /// Offers a message once, and says whether it was taken.
    pub fn offer(&mut self, id: ConnectionId, shape: &Shape, seed: usize) -> Result<bool> {
        let letter = Letter {
            seed,
            header_len: shape.header,
            payload_len: shape.parts.iter().sum(),
            operation: self.ledger.operations.len(),
        };
        let (mut header, whole) = (letter.header(), letter.payload());
        // A byte between the parts catches a plugin that takes them to be adjacent.
        let mut payload = Vec::with_capacity(whole.len() + shape.parts.len());
        let (mut parts, mut rest) = (Vec::new(), &whole[..]);
        for &length in &shape.parts {
            payload.push(UNTOUCHED);
            let start = payload.len();
            payload.extend_from_slice(&rest[..length]);
            rest = &rest[length..];
            parts.push(Bytes::of(&payload[start..]));
        }
        let message = Message {
            header: Bytes::of(&header),
            parts: parts.as_ptr(),
            part_count: parts.len(),
            payload_length: letter.payload_len,
            token: self.ledger.next_token(),
            flags: SendFlags(if shape.may_batch {
                SendFlags::MAY_BATCH.0
            } else {
                0
            }),
        };
        let posted = match (self.short_calls(), header[..].try_into(), &parts[..]) {
            (Some(calls), Ok(header), &[only])
                if !shape.may_batch
                    // SAFETY: the interface is open, and the part lies in the payload.
                    && unsafe { short::send(&calls, &mut self.ledger, id, header, only) } =>
            {
                Posted::Done
            }
            // SAFETY: the payload moves into the ledger, which outlives every token.
            _ => unsafe { self.interface().send(id, &message) }?,
        };
        // Neither of these may be used after the call.
        header.fill(UNTOUCHED);
        parts.fill(Bytes::of(&[]));
        let taken = self.record(id, posted, Purpose::Send(payload)).is_some();
        if taken {
            self.ledger.connection(id).sent.push(letter);
        }
        Ok(taken)
    }

    /// Records an operation if it was taken, and gives its index.
    pub fn record(&mut self, id: ConnectionId, posted: Posted, purpose: Purpose) -> Option<usize> {
        let index = (posted != Posted::WouldBlock).then(|| self.ledger.begin(id, purpose))?;
        if posted == Posted::Done {
            self.ledger.finish(index, Ok(0));
        }
        Some(index)
    }

    pub fn disconnect(&mut self, id: ConnectionId) -> Step {
        let interface = self.interface.as_mut().expect("the case closed this end");
        interface.disconnect(id, &mut self.ledger);
        self.ledger.connection(id).open = false;
        self.audit()?;
        let kept = self.ledger.pending(Some(id));
        ensure!(
            kept == 0,
            "disconnect returned with {kept} tokens still out"
        );
        Ok(())
    }

    pub fn close(&mut self) -> Step {
        if let Some(interface) = self.interface.take() {
            interface.close(&mut self.ledger);
        }
        self.audit()?;
        let kept = self.ledger.pending(None);
        ensure!(kept == 0, "close returned with {kept} tokens still out");
        Ok(())
    }

    fn audit(&mut self) -> Step {
        self.ledger
            .fault
            .take()
            .map(Stop::Failed)
            .map_or(Ok(()), Err)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        if self.ledger.pending(None) > 0 {
            // The plugin may still touch these buffers.
            std::mem::forget(std::mem::take(&mut self.ledger));
        }
    }
}
