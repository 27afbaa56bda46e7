//! Saying what was chosen, and why the rest was not.

use super::{Local, Protocols, Selection, Tuning};
use crate::wire::{Address, AddressEntry};
use std::fmt;

/// What a lane carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Whatever is matched or ordered.
    Messages,
    /// Pieces of large payloads.
    Bulk,
    /// Puts and gets.
    OneSided,
    /// Atomics.
    Atomics,
}

/// How a message moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// At once, in one piece.
    Eager,
    /// At once, in several pieces.
    Pipelined,
    /// In pieces, once the receiver asks.
    RendezvousStream,
    /// Read by the receiver.
    RendezvousGet,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Messages => "messages",
            Self::Bulk => "bulk",
            Self::OneSided => "one-sided",
            Self::Atomics => "atomics",
        })
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Eager => "eager",
            Self::Pipelined => "pipelined",
            Self::RendezvousStream => "rendezvous-stream",
            Self::RendezvousGet => "rendezvous-get",
        })
    }
}

/// A connection that an endpoint sends on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lane {
    /// What it carries.
    pub roles: Vec<Role>,
    /// Its transport; `self` for a worker's lane to itself.
    pub transport: String,
    /// The device here.
    pub device: String,
    /// The peer's device, if its address is known.
    pub remote_device: Option<String>,
    /// The estimated time of a small message, in nanoseconds.
    pub latency_ns: u64,
    /// The estimated bytes each second.
    pub bandwidth: u64,
}

/// The protocol for sizes from `from` up to the next range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProtocolRange {
    /// The least payload, in bytes.
    pub from: usize,
    /// How it moves.
    pub protocol: Protocol,
}

/// A way to the peer that is not used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// The transport.
    pub transport: String,
    /// The device here, unless there is none.
    pub device: Option<String>,
    /// The peer's device, unless there is none.
    pub remote_device: Option<String>,
    /// Why it lost.
    pub reason: String,
}

impl Rejection {
    pub(crate) fn new(
        local: Option<&Local>,
        remote: Option<&AddressEntry>,
        reason: String,
    ) -> Self {
        let transport = local
            .map(|local| &local.transport)
            .or(remote.map(|remote| &remote.transport));
        Self {
            transport: transport.cloned().unwrap_or_default(),
            device: local.map(|local| local.device.name.clone()),
            remote_device: remote.map(|remote| remote.device.clone()),
            reason,
        }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.transport)?;
        if let Some(device) = &self.device {
            write!(formatter, " from {device}")?;
        }
        if let Some(device) = &self.remote_device {
            write!(formatter, " to {device}")?;
        }
        write!(formatter, ": {}", self.reason)
    }
}

/// An endpoint's lanes and protocols, and why each other candidate lost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lanes {
    /// Whether the lanes are open. Until their first use they are only the plan.
    pub connected: bool,
    /// The lanes, with the one for messages first.
    pub lanes: Vec<Lane>,
    /// The protocols, by rising size.
    pub protocols: Vec<ProtocolRange>,
    /// What is not used.
    pub rejected: Vec<Rejection>,
}

impl Lanes {
    /// Adds a lane. The first carries messages and sets the protocols.
    pub(crate) fn push(&mut self, local: &Local, remote: Option<&AddressEntry>, tuning: &Tuning) {
        let mut roles = vec![Role::Bulk, Role::OneSided];
        if self.lanes.is_empty() {
            roles = vec![Role::Messages, Role::Bulk, Role::OneSided, Role::Atomics];
            self.protocols = ranges(local, Protocols::new(local, tuning));
        }
        let costs = local.device.costs;
        self.lanes.push(Lane {
            roles,
            transport: local.transport.clone(),
            device: local.device.name.clone(),
            remote_device: remote.map(|remote| remote.device.clone()),
            latency_ns: costs.latency_ns.saturating_add(costs.overhead_ns),
            bandwidth: remote.map_or(costs.bandwidth, |remote| {
                remote.bandwidth.min(costs.bandwidth)
            }),
        });
    }
}

fn ranges(lane: &Local, protocols: Protocols) -> Vec<ProtocolRange> {
    let threshold = protocols.rendezvous_from;
    let get_from = protocols
        .get_from
        .map_or(usize::MAX, |from| from.max(threshold));
    let starts = [
        (0, Protocol::Eager),
        (
            lane.device.max_payload.saturating_add(1).min(threshold),
            Protocol::Pipelined,
        ),
        (threshold, Protocol::RendezvousStream),
        (get_from, Protocol::RendezvousGet),
    ];
    let ends = starts
        .iter()
        .skip(1)
        .map(|start| start.0)
        .chain([usize::MAX]);
    let used = starts
        .iter()
        .zip(ends)
        .filter(|((from, _), end)| from < end);
    used.map(|(&(from, protocol), _)| ProtocolRange { from, protocol })
        .collect()
}

impl Selection {
    /// Describes the choice of the candidate `lane`, or of none. `failures` are the candidates that
    /// were tried in vain, with the cause.
    pub fn explain(
        &self,
        lane: Option<usize>,
        failures: &[(usize, String)],
        locals: &[Local],
        peer: &Address,
        tuning: &Tuning,
    ) -> Lanes {
        let ends = |index: usize| {
            (
                &locals[self.candidates[index].local],
                &peer.entries()[self.candidates[index].remote],
            )
        };
        let lost = |index, reason| Rejection::new(Some(ends(index).0), Some(ends(index).1), reason);
        let mut report = Lanes::default();
        report.rejected.extend(
            failures
                .iter()
                .map(|(index, cause)| lost(*index, cause.clone())),
        );
        if let Some(lane) = lane {
            report.push(ends(lane).0, Some(ends(lane).1), tuning);
            for (index, verdict) in self.rails(lane, locals, tuning) {
                let (score, best) = (
                    self.candidates[index].score(),
                    self.candidates[lane].score(),
                );
                match verdict {
                    _ if failures.iter().any(|failure| failure.0 == index) => {}
                    Ok(()) => report.push(ends(index).0, Some(ends(index).1), tuning),
                    Err(why) if score > best => {
                        report.rejected.push(lost(
                            index,
                            format!("slower ({score} ns against {best} ns), and {why}"),
                        ));
                    }
                    Err(why) => report
                        .rejected
                        .push(lost(index, format!("another lane serves, and {why}"))),
                }
            }
        }
        report.rejected.extend(self.rejections.iter().cloned());
        report
    }
}
