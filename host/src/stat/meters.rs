//! The rows that a context, its workers and their lanes keep up to date.

#![forbid(unsafe_code)]

use super::counters::CounterRows;
use super::figures::{IS_ENCRYPTED, Kind, MemoryUse, PeerLoad, Traffic, WorkerLoad};
use super::now;
use super::sheet::{Row, Sheet, Values};
use crate::Error;
use polyrail_loader::ModuleReport;
use polyrail_loader::driver::Interface;
use std::collections::VecDeque;
use std::mem::offset_of;

/// How many lost peers a worker remembers.
const FAILURES: usize = 16;

/// How far the search for a peer's lanes has come, in the order of `PEER_STATES`.
pub(crate) enum PeerState {
    Unused,
    Connecting,
    Connected,
    Failing,
}

/// What this worker uses a connection for, in the order of `ROLES`.
pub(crate) enum LaneRole {
    Handshake,
    Messages,
    Bulk,
    Inbound,
}

pub(crate) struct ContextMeter {
    sheet: Sheet,
    row: Row,
    _modules: Vec<Row>,
}

impl ContextMeter {
    pub fn new(modules: &[ModuleReport]) -> Self {
        let sheet = Sheet::new();
        let module = |report: &ModuleReport| {
            let path = report.path.clone().unwrap_or_default();
            let (name, state, reason) = (&report.name, report.state, &report.reason);
            let text = format!("{name}\0{state}\0{}\0{reason}\0", path.display());
            sheet.row(Kind::Module, None, &[]).labelled(&text)
        };
        Self {
            _modules: modules.iter().map(module).collect(),
            row: sheet
                .row(Kind::Context, None, &[])
                .labelled(env!("CARGO_PKG_VERSION")),
            sheet,
        }
    }

    /// Counts a region that has been opened to peers, or released.
    pub fn count_region(&self, region_bytes: u64, opened: bool) {
        let change = MemoryUse {
            regions: 1,
            region_bytes,
        };
        self.row.adjust(&change.words(), opened);
    }

    /// `interfaces` are named `transport/device`, and say whether they encrypt.
    pub fn worker(&self, id: u64, interfaces: impl Iterator<Item = (String, bool)>) -> WorkerMeter {
        let row = self.sheet.row(Kind::Worker, None, &[id, now()]);
        let interface = |(name, is_encrypted): (String, bool)| {
            let interface = self.sheet.row(Kind::Interface, Some(&row), &[]);
            interface.set(IS_ENCRYPTED, &[is_encrypted.into()]);
            interface.labelled(&name)
        };
        WorkerMeter {
            sheet: self.sheet.clone(),
            interfaces: interfaces.map(interface).collect(),
            counters: Vec::new(),
            row,
            failures: VecDeque::new(),
        }
    }
}

pub(crate) struct WorkerMeter {
    sheet: Sheet,
    row: Row,
    interfaces: Vec<Row>,
    counters: Vec<CounterRows>,
    failures: VecDeque<Row>,
}

impl WorkerMeter {
    #[inline(always)]
    pub fn count_direct(&self, length: usize) {
        (self.row.values_in_place())
            .add([(3 + offset_of!(WorkerLoad, direct_bytes) / 8, length as u64)]);
    }

    /// Sets all but `direct_bytes`, which comes first and is counted in place.
    pub fn update(&self, asleep: bool, load: WorkerLoad) {
        self.row.set(1, &[now(), asleep.into()]);
        self.row.set(4, &load.words()[1..]);
    }

    /// Copies the plugins' own counters from the worker's interfaces, which come in their order.
    pub fn read_counters<'a>(
        &mut self,
        interfaces: impl Iterator<Item = Option<&'a mut Interface>>,
    ) {
        for (index, interface) in interfaces.enumerate() {
            if let Some(interface) = interface.filter(|it| it.transport().has_counters()) {
                self.counters
                    .resize_with(self.interfaces.len(), CounterRows::default);
                self.counters[index].update(&self.sheet, &self.interfaces[index], interface);
            }
        }
    }

    pub fn peer(&self, worker: u64) -> PeerMeter {
        PeerMeter(self.sheet.row(Kind::Peer, Some(&self.row), &[worker]))
    }

    pub fn lane(&self, iface: usize) -> LaneMeter {
        LaneMeter(
            self.sheet
                .row(Kind::Lane, Some(&self.interfaces[iface]), &[]),
        )
    }

    /// Lists a lane under another interface, with its traffic so far.
    pub fn relocate(&self, iface: usize, lane: &mut LaneMeter) {
        let traffic = Traffic::from_words(lane.0.values(2));
        *lane = self.lane(iface);
        lane.0.set(2, &traffic.words());
    }

    /// Moves the traffic of a lane that has ended to its interface.
    pub fn retire(&self, iface: usize, lane: &LaneMeter) {
        let interface = &self.interfaces[iface];
        let total =
            Traffic::from_words(interface.values(0)) + Traffic::from_words(lane.0.values(2));
        self.sheet.change(|| {
            interface.set(0, &total.words());
            lane.0.set(2, &Traffic::default().words());
        });
    }

    /// The frames sent and received by an interface's lanes that have ended.
    pub fn frames(&self, iface: usize) -> (u64, u64) {
        let traffic = Traffic::from_words(self.interfaces[iface].values(0));
        (traffic.sent_frames, traffic.received_frames)
    }

    pub fn note_failure(&mut self, peer: u64, endpoints: usize, cause: &Error) {
        if self.failures.len() == FAILURES {
            self.failures.pop_front();
        }
        let row = self.sheet.row(
            Kind::Failure,
            Some(&self.row),
            &[peer, now(), endpoints as u64],
        );
        self.failures.push_back(row.labelled(&cause.to_string()));
    }
}

pub(crate) struct PeerMeter(Row);

impl PeerMeter {
    pub fn update(&self, worker: u64, state: PeerState, load: PeerLoad) {
        self.0.set(0, &[worker, state as u64]);
        self.0.set(2, &load.words());
    }
}

pub(crate) struct LaneMeter(Row);

macro_rules! count {
    ($tally:expr, $($field:ident += $amount:expr),*) => {
        $tally.0.add([$((2 + offset_of!(Traffic, $field) / 8, $amount as u64)),*])
    };
}

pub(crate) struct Tally<'a>(Values<'a>);

impl Tally<'_> {
    #[inline(always)]
    pub fn count_sent(self, length: usize) {
        count!(self, sent_frames += 1, sent_bytes += length);
    }
}

impl LaneMeter {
    pub fn update(&mut self, peer: &PeerMeter, role: LaneRole, remote_device: Option<&str>) {
        self.0.set(0, &[peer.0.serial(), role as u64]);
        if let Some(name) = remote_device {
            self.0.label(name);
        }
    }

    /// Its counts, to be found ahead of the work that they count.
    #[inline(always)]
    pub fn tally(&self) -> Tally<'_> {
        Tally(self.0.values_in_place())
    }

    #[inline(always)]
    pub fn count_received(&self, length: usize) {
        count!(self.tally(), received_frames += 1, received_bytes += length);
    }

    pub fn count_transfer(&self, is_put: bool, length: usize) {
        if is_put {
            count!(self.tally(), put_bytes += length);
        } else {
            count!(self.tally(), get_bytes += length);
        }
    }
}
