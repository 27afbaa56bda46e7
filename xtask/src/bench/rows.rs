//! What is measured. The counts give UCX about a second on each run.

use Transport::{Shm, Tcp};
use Unit::{Bandwidth, Latency, Rate};

#[derive(Clone, Copy)]
pub enum Transport {
    Shm,
    Tcp,
}

enum Unit {
    Latency,
    Rate,
    Bandwidth,
}

pub struct Row {
    pub name: &'static str,
    pub transport: Transport,
    pub test: &'static str,
    pub size: u32,
    pub iterations: u32,
    /// Measured without `--all`.
    pub headline: bool,
    unit: Unit,
}

impl Row {
    const fn new(
        name: &'static str,
        transport: Transport,
        (test, size, iterations): (&'static str, u32, u32),
        unit: Unit,
    ) -> Self {
        Self {
            name,
            transport,
            test,
            size,
            iterations,
            headline: false,
            unit,
        }
    }

    const fn headline(self) -> Self {
        Self {
            headline: true,
            ..self
        }
    }

    /// A rate of messages a second, in this row's unit.
    pub fn show(&self, rate: f64) -> String {
        match self.unit {
            Latency => format!("{:.3} µs", 1e6 / rate),
            Rate => format!("{:.2} M/s", rate / 1e6),
            Bandwidth => format!("{:.2} GB/s", rate * f64::from(self.size) / 1e9),
        }
    }
}

const MIB: u32 = 1 << 20;

#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    Row::new("shm, 8 B latency", Shm, ("tag_lat", 8, 3_000_000), Latency).headline(),
    Row::new("shm, 8 B rate", Shm, ("tag_bw", 8, 15_000_000), Rate).headline(),
    Row::new("shm, 4 KiB latency", Shm, ("tag_lat", 4096, 800_000), Latency),
    Row::new("shm, 64 KiB latency", Shm, ("tag_lat", 65536, 60_000), Latency),
    Row::new("shm, 1 MiB bandwidth", Shm, ("tag_bw", MIB, 10_000), Bandwidth).headline(),
    Row::new("shm, 1 MiB put", Shm, ("ucp_put_bw", MIB, 10_000), Bandwidth),
    Row::new("shm, 8 B get", Shm, ("ucp_get", 8, 1_000_000), Latency),
    Row::new("shm, fetch-add", Shm, ("ucp_fadd", 8, 10_000_000), Latency),
    Row::new("tcp, 8 B latency", Tcp, ("tag_lat", 8, 80_000), Latency).headline(),
    Row::new("tcp, 8 B rate", Tcp, ("tag_bw", 8, 300_000), Rate).headline(),
    Row::new("tcp, 4 KiB bandwidth", Tcp, ("tag_bw", 4096, 150_000), Bandwidth),
    Row::new("tcp, 64 KiB latency", Tcp, ("tag_lat", 65536, 10_000), Latency),
    Row::new("tcp, 1 MiB bandwidth", Tcp, ("tag_bw", MIB, 1_500), Bandwidth).headline(),
    Row::new("tcp, 1 MiB put", Tcp, ("ucp_put_bw", MIB, 2_500), Bandwidth),
    Row::new("tcp, 8 B get", Tcp, ("ucp_get", 8, 80_000), Latency),
];
