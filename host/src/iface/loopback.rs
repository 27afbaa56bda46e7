//! A worker's lane to itself, which needs no module and cannot be switched off.

use polyrail_plugin_api::optional::Wakeup;
use polyrail_plugin_api::{
    ConnectionId, Context, Costs, Device, DeviceFlags, Error, Events, Held, Interface, Message,
    Module, Offer, Reach, Result, Sent, Settings, Transport,
};
use rustix::event::{EventfdFlags, eventfd};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Payloads up to this size are copied, so that their sends complete at once.
const COPIED: usize = 8 << 10;
const MAX_QUEUED: usize = 1 << 20;

pub(super) fn module() -> Module {
    Module::new("self", "").transport(Offer::<Loopback>::new("self").wakeup())
}

struct Loopback;

impl Transport for Loopback {
    type Interface = Queue;

    fn start(_: &Settings) -> Result<Self> {
        Ok(Self)
    }

    fn devices(&self) -> Vec<Device> {
        let costs = Costs {
            latency_ns: 10,
            overhead_ns: 10,
            bandwidth: 20_000_000_000,
            poll_ns: 2,
            peer_latency_ps: 0,
        };
        let mut device = Device::new("memory", 1 << 20, costs);
        device.flags = DeviceFlags::INTRA_NODE | DeviceFlags::CONNECT_PROVES;
        vec![device]
    }

    fn open(&self, _: usize) -> Result<Queue> {
        let never_ready = eventfd(0, EventfdFlags::CLOEXEC).context("cannot make an eventfd")?;
        Ok(Queue {
            never_ready,
            pairs: Vec::new(),
            steps: VecDeque::new(),
            bytes: Vec::new(),
        })
    }
}

enum Step {
    Accept(ConnectionId),
    /// The header and a copied payload are next in `bytes`.
    Deliver {
        from: ConnectionId,
        header: usize,
        copied: usize,
        held: Option<Held>,
    },
    Lose(ConnectionId),
}

struct Queue {
    /// Only this worker's own calls make work, and `arm` sees it.
    never_ready: OwnedFd,
    pairs: Vec<[ConnectionId; 2]>,
    steps: VecDeque<Step>,
    bytes: Vec<u8>,
}

impl Queue {
    fn other_end(&self, end: ConnectionId) -> Option<ConnectionId> {
        self.pairs.iter().find_map(|&[a, b]| {
            if a == end {
                Some(b)
            } else {
                (b == end).then_some(a)
            }
        })
    }
}

impl Interface for Queue {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, _: &[u8]) -> Result<Reach> {
        Ok(Reach::DIRECT)
    }

    fn connect(&mut self, connection: ConnectionId, _: &[u8]) -> Result<()> {
        self.steps.push_back(Step::Accept(connection));
        Ok(())
    }

    fn disconnect(&mut self, connection: ConnectionId, events: &mut Events<'_>) {
        self.steps
            .retain(|step| !matches!(step, Step::Lose(end) if *end == connection));
        // What the closing end has sent still arrives; what was sent to it does not.
        self.deliver(events, Some(connection));
        self.steps
            .extend(self.other_end(connection).map(Step::Lose));
        self.pairs.retain(|pair| !pair.contains(&connection));
    }

    fn send(&mut self, from: ConnectionId, message: Message<'_>) -> Result<Sent> {
        if self.bytes.len() > MAX_QUEUED {
            return Ok(Sent::WouldBlock);
        }
        let (header, length) = (message.header().len(), message.payload_len());
        self.bytes.extend_from_slice(message.header());
        let in_place = length > COPIED && message.parts().count() == 1;
        if !in_place {
            (message.parts()).for_each(|part| self.bytes.extend_from_slice(part));
        }
        self.steps.push_back(Step::Deliver {
            from,
            header,
            copied: if in_place { 0 } else { length },
            held: in_place.then(|| message.hold()),
        });
        Ok(Sent::Taken)
    }

    #[inline]
    fn progress(&mut self, events: &mut Events<'_>, _: bool) -> Result<bool> {
        let busy = !self.steps.is_empty();
        if busy {
            self.deliver(events, None);
        }
        Ok(busy)
    }

    fn close(mut self, events: &mut Events<'_>) {
        self.pairs.clear();
        self.steps
            .retain(|step| matches!(step, Step::Deliver { .. }));
        self.deliver(events, None);
    }
}

impl Queue {
    /// Takes every step, except deliveries to `closing`.
    fn deliver(&mut self, events: &mut Events<'_>, closing: Option<ConnectionId>) {
        let mut offset = 0;
        while let Some(step) = self.steps.pop_front() {
            match step {
                Step::Accept(dialled) => match events.accepted() {
                    Some(accepted) => self.pairs.push([dialled, accepted]),
                    None => events.lost(dialled, "the worker refused its own connection"),
                },
                Step::Lose(end) => events.lost(end, "the other end closed"),
                Step::Deliver {
                    from,
                    header,
                    copied,
                    held,
                } => {
                    let (header, copy) = self.bytes[offset..][..header + copied].split_at(header);
                    offset += header.len() + copied;
                    let to = self.other_end(from).filter(|&to| Some(to) != closing);
                    if let Some(to) = to {
                        let in_place = held.as_ref().filter(|_| copied == 0);
                        let payload = in_place.and_then(|held| held.parts(events.call()).next());
                        events.message(to, header, payload.unwrap_or(copy));
                    }
                    match (held, to) {
                        (Some(held), Some(_)) => events.complete(held),
                        (Some(held), None) => events.fail(held, &Error::cancelled()),
                        (None, _) => {}
                    }
                }
            }
        }
        self.bytes.clear();
    }
}

impl Wakeup for Queue {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.never_ready.as_fd()
    }

    fn arm(&mut self) -> Result<bool> {
        Ok(self.steps.is_empty())
    }
}
