//! What a program is told of an endpoint's lanes.

use super::Local;
use crate::wire::AddressEntry;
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
    /// Written by the sender, once the receiver says where.
    RendezvousPut,
    /// The receiver reads the payload or has it streamed, whichever it has found faster.
    RendezvousAdaptive,
    /// In pieces through host memory, from or into a GPU's.
    RendezvousStaged,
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
            Self::RendezvousPut => "rendezvous-put",
            Self::RendezvousAdaptive => "rendezvous-adaptive",
            Self::RendezvousStaged => "rendezvous-staged",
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
    /// The class of the path to the device from the CPUs, or from the GPU that was asked about, as
    /// `polyrail topo` names it. A lane within the machine has none.
    pub distance: Option<&'static str>,
    /// The estimated time of a small message, in nanoseconds.
    pub latency_ns: u64,
    /// The estimated bytes each second that it adds to the lanes before it.
    pub bandwidth: u64,
    /// Whether all that it carries is encrypted.
    pub encrypted: bool,
    /// The connections between its two devices that bulk data is striped over now.
    pub flows: usize,
}

/// The protocol for sizes from `from` up to the next range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProtocolRange {
    /// The least payload, in bytes.
    pub from: usize,
    /// How it moves.
    pub protocol: Protocol,
    /// Whether it is shared out over several lanes.
    pub striped: bool,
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
    pub(crate) fn of_skipped(skipped: &polyrail_loader::Skipped) -> Self {
        Self {
            transport: skipped.transport.clone(),
            device: Some(skipped.device.clone()).filter(|name| !name.is_empty()),
            remote_device: None,
            reason: skipped.reason.clone(),
        }
    }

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
