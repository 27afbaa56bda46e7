//! One measurement, as the client describes it to the server.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use polyrail::MemoryType;
use serde::{Deserialize, Serialize};

use crate::output;

pub const MAX_PIECES: usize = 4096;
const MAX_WINDOW: usize = 1 << 16;
pub const MAX_THREADS: usize = 256;

/// The UCP tests of `ucx_perftest`.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Test {
    /// Tagged ping-pong
    TagLat,
    /// Tagged bandwidth and rate
    TagBw,
    /// Ping-pong of synchronous sends
    TagSyncLat,
    /// Bandwidth and rate of synchronous sends
    TagSyncBw,
    /// Put ping-pong
    UcpPutLat,
    /// Put bandwidth and rate
    UcpPutBw,
    /// Get latency, bandwidth and rate
    UcpGet,
    /// Atomic add rate
    UcpAdd,
    /// Atomic fetch-and-add latency and rate
    UcpFadd,
    /// Atomic swap latency and rate
    UcpSwap,
    /// Atomic compare-and-swap latency and rate
    UcpCswap,
    /// Stream bandwidth
    StreamBw,
    /// Stream ping-pong
    StreamLat,
    /// Active-message ping-pong
    UcpAmLat,
    /// Active-message bandwidth and rate
    UcpAmBw,
}

impl Test {
    pub fn name(self) -> String {
        let value = self.to_possible_value();
        value.map_or_else(String::new, |value| value.get_name().to_owned())
    }

    /// Whether an iteration is a message each way.
    pub fn is_ping_pong(self) -> bool {
        use Test::*;
        matches!(self, TagLat | TagSyncLat | UcpPutLat | StreamLat | UcpAmLat)
    }

    pub fn is_atomic(self) -> bool {
        matches!(
            self,
            Self::UcpAdd | Self::UcpFadd | Self::UcpSwap | Self::UcpCswap
        )
    }

    pub fn is_stream(self) -> bool {
        matches!(self, Self::StreamBw | Self::StreamLat)
    }

    pub fn is_one_sided(self) -> bool {
        self.is_atomic() || matches!(self, Self::UcpPutLat | Self::UcpPutBw | Self::UcpGet)
    }

    /// The same as `ucx_perftest`'s, so that figures compare.
    pub fn default_window(self) -> usize {
        match self {
            Self::TagBw | Self::TagSyncBw | Self::UcpPutBw | Self::UcpAmBw => 32,
            _ => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Layout {
    Contig,
    Iov,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Placement {
    Host,
    Cuda,
    CudaManaged,
    Rocm,
    RocmManaged,
}

impl Placement {
    pub fn memory_type(self) -> MemoryType {
        match self {
            Self::Host => MemoryType::Host,
            Self::Cuda => MemoryType::Device("cuda"),
            Self::CudaManaged => MemoryType::Managed("cuda"),
            Self::Rocm => MemoryType::Device("rocm"),
            Self::RocmManaged => MemoryType::Managed("rocm"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
pub enum StreamReceive {
    Recv,
    RecvData,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum WaitMode {
    Poll,
    Sleep,
}

/// The options that reach the measuring loops as they were typed.
#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
pub struct Style {
    /// Check every byte. The figures then include filling and checking
    #[arg(short = 'V', long)]
    pub verify: bool,
    /// Threads on each side, each with a worker of its own
    #[arg(short = 'T', long, default_value_t = 1, value_name = "N")]
    pub threads: usize,
    /// The distance between the starts of gather-list pieces [default: adjacent]
    #[arg(short = 'i', long, value_parser = super::options::size, value_name = "SIZE")]
    pub stride: Option<usize>,
    /// Receive with a wildcard tag
    #[arg(short = 'C', long)]
    pub wildcard: bool,
    /// Probe before each tagged receive, so that every message is unexpected
    #[arg(short = 'U', long)]
    pub unexpected: bool,
    /// With `recv_data`, stream data is read in place
    #[arg(short = 'r', long, default_value = "recv", value_name = "MODE")]
    pub stream_receive: StreamReceive,
    /// How to wait
    #[arg(short = 'E', long, default_value = "poll", value_name = "MODE")]
    pub wait: WaitMode,
    /// The size of an active message's header, which is not counted in the figures
    #[arg(short = 'H', long, default_value = "0", value_parser = super::options::size, value_name = "SIZE")]
    pub header: usize,
    /// Copy each eager active message to the user's buffer
    #[arg(short = 'y', long)]
    pub copy: bool,
    /// Pass the memory's handle with each operation
    #[arg(short = 'z', long)]
    pub registered: bool,
    /// In one-sided tests, the target makes no progress
    #[arg(short = 'o', long)]
    pub idle_target: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Case {
    /// The names of the batch lines that it came from.
    pub names: Vec<String>,
    pub test: Test,
    /// The lengths that add up to a message.
    pub pieces: Vec<usize>,
    /// `None` stands for about a second's worth.
    pub iterations: Option<u64>,
    pub warmup: u64,
    pub window: usize,
    /// For sending, then receiving.
    pub layouts: [Layout; 2],
    /// For sending, then receiving.
    pub placements: [Placement; 2],
    pub style: Style,
}

impl Case {
    pub fn size(&self) -> usize {
        self.pieces.iter().sum()
    }

    /// Buffers for each direction. Like `ucx_perftest`, an unchecked run uses one for a whole window.
    pub fn slots(&self) -> usize {
        if self.style.verify { self.window } else { 1 }
    }

    /// Refuses what cannot run. The server calls it too, as the case comes from the network.
    pub fn check(&self) -> Result<()> {
        let (style, name) = (&self.style, self.test.name());
        let within = |what, value, most| {
            ensure!(
                (1..=most).contains(&value),
                "{what} must be from 1 to {most}, not {value}"
            );
            Ok(())
        };
        within("the number of pieces (-s)", self.pieces.len(), MAX_PIECES)?;
        within("the window (-O)", self.window, MAX_WINDOW)?;
        within("the number of threads (-T)", style.threads, MAX_THREADS)?;
        ensure!(self.iterations != Some(0), "-n must be at least 1");
        let most = polyrail::MAX_ACTIVE_HEADER;
        ensure!(
            style.header <= most,
            "a header (-H) has at most {most} bytes"
        );

        let longest = self.pieces.iter().copied().max().unwrap_or(0);
        let stride = style.stride.unwrap_or(longest);
        ensure!(
            stride >= longest,
            "the stride (-i) is shorter than a piece of {longest} bytes"
        );
        let pieces = self
            .pieces
            .iter()
            .map(|&piece| style.stride.unwrap_or(piece) as u128);
        // A checked run also keeps what it expected, and what it found.
        let buffers = (2 * (self.slots() + usize::from(style.verify)) * style.threads) as u128;
        let needed = (pieces.sum::<u128>() + style.header as u128) * buffers;
        let system = rustix::system::sysinfo();
        let memory = u128::from(system.totalram) * u128::from(system.mem_unit);
        // Both sides may be on this machine.
        ensure!(
            needed <= memory * 2 / 5,
            "each side's buffers would take {} MiB, over 40% of this machine's memory; \
             lower -s or -T, or -O when verifying",
            needed >> 20
        );

        let size = self.size();
        if self.test.is_atomic() {
            let shown = output::size(size);
            ensure!(
                matches!(size, 4 | 8),
                "{name} needs -s 4 or -s 8, not {shown}"
            );
        }
        if self.test.is_one_sided() || self.test.is_stream() {
            ensure!(size > 0, "{name} needs a size of at least 1");
        }
        if self.test.is_one_sided() {
            ensure!(
                self.layouts == [Layout::Contig; 2],
                "{name} takes only -D contig"
            );
        }
        Ok(())
    }
}
