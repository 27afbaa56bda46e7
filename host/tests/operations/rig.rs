//! Two workers on one thread, joined by a chosen transport.

use polyrail::{Config, Context, Done, Endpoint, ErrorKind, Failed, Request, Worker};
use polyrail_plugin_api::entry;
use polyrail_sim::Network;
use std::time::{Duration, Instant};

/// How long anything may take before its test fails.
pub const LIMIT: Duration = Duration::from_secs(60);
pub const EXACT: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    Shm,
    Tcp,
    /// A plugin with only the required table, which delays, defers and refuses at random.
    Minimal,
    /// The same, with registration, put, get and atomics.
    Rdma,
    /// A worker and itself.
    Loopback,
}

/// Makes a test of each function on each fabric.
macro_rules! on_fabrics {
    ($($test:ident),* $(,)?) => {
        on_fabrics!([shm Shm, tcp Tcp, minimal Minimal, rdma Rdma, loopback Loopback] $($test),*);
    };
    ([$($module:ident $fabric:ident),*] $($test:ident),* $(,)?) => {
        on_fabrics!(@each [$($module $fabric),*] [$($test),*]);
    };
    (@each [$($module:ident $fabric:ident),*] $tests:tt) => {
        $(on_fabrics!(@one $module $fabric $tests);)*
    };
    (@one $module:ident $fabric:ident [$($test:ident),*]) => {
        mod $module {
            $(#[test]
            fn $test() {
                super::$test(crate::rig::Fabric::$fabric)
            })*
        }
    };
}

/// The settings that several contexts need to meet.
pub struct Site {
    network: Network,
    settings: Vec<(String, String)>,
}

impl Site {
    pub fn new(fabric: Fabric, extra: &[(&str, &str)]) -> Self {
        let network = Network::new();
        let own: &[(&str, &str)] = match fabric {
            Fabric::Shm | Fabric::Loopback => &[("transports", "shm")],
            Fabric::Tcp => &[("transports", "tcp"), ("devices", "lo")],
            Fabric::Minimal => &[("transports", "sim"), ("sim.chaos", "true")],
            Fabric::Rdma => &[("transports", "simrdma"), ("simrdma.chaos", "true")],
        };
        let settings = own.iter().chain(extra);
        Self {
            settings: Vec::from_iter(settings.map(|&(key, value)| (key.into(), value.into()))),
            network,
        }
    }

    pub fn context(&self) -> Context {
        self.context_with(&[])
    }

    pub fn context_with(&self, extra: &[(&str, &str)]) -> Context {
        let mut config = Config::defaults();
        let networks = ["sim.network", "simrdma.network"].map(|key| (key, self.network.name()));
        let own = self.settings.iter().map(|(key, value)| (&**key, &**value));
        for (key, value) in networks.into_iter().chain(own).chain(extra.iter().copied()) {
            config.set(key, value).unwrap();
        }
        let simulated = [
            ("sim", entry!(polyrail_sim::module)),
            ("simrdma", entry!(polyrail_sim::one_sided_module)),
        ];
        Context::with_modules(config, &simulated).unwrap()
    }

    pub fn worker(&self) -> Worker {
        Worker::new(&self.context()).unwrap()
    }
}

/// Progresses the workers until `done` says so.
#[track_caller]
pub fn progress_until(workers: &[&Worker], mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < LIMIT, "it never happened");
        for worker in workers {
            worker.progress();
        }
    }
}

#[track_caller]
pub fn finish<B: Send>(workers: &[&Worker], mut request: Request<B>) -> Result<Done<B>, Failed<B>> {
    progress_until(workers, || request.is_done());
    request.wait()
}

/// An initiator and a target, with an endpoint each way.
pub struct Rig {
    pub out: Endpoint,
    pub back: Endpoint,
    pub near: Worker,
    other: Option<Worker>,
    pub site: Site,
}

impl Rig {
    pub fn new(fabric: Fabric) -> Self {
        Self::with(fabric, &[])
    }

    pub fn with(fabric: Fabric, settings: &[(&str, &str)]) -> Self {
        let site = Site::new(fabric, settings);
        let near = site.worker();
        let other = (fabric != Fabric::Loopback).then(|| site.worker());
        let far = other.as_ref().unwrap_or(&near);
        Self {
            out: near.connect(far.address()).unwrap(),
            back: far.connect(near.address()).unwrap(),
            near,
            other,
            site,
        }
    }

    pub fn far(&self) -> &Worker {
        self.other.as_ref().unwrap_or(&self.near)
    }

    #[track_caller]
    pub fn until(&self, done: impl FnMut() -> bool) {
        progress_until(&[&self.near, self.far()], done);
    }

    #[track_caller]
    pub fn end<B: Send>(&self, request: Request<B>) -> Result<Done<B>, Failed<B>> {
        finish(&[&self.near, self.far()], request)
    }

    #[track_caller]
    pub fn ok<B: Send>(&self, request: Request<B>) -> Done<B> {
        self.end(request).unwrap()
    }

    #[track_caller]
    pub fn failure<B: Send>(&self, request: Request<B>) -> ErrorKind {
        match self.end(request) {
            Ok(_) => panic!("it succeeded"),
            Err(failed) => failed.error.kind(),
        }
    }

    /// Sends a message each way, after which all that was sent before has arrived.
    pub fn round_trip(&self) {
        const TAG: u64 = 0xfeed_0000_0000_0000;
        for (endpoint, receiver) in [(&self.out, self.far()), (&self.back, &self.near)] {
            let send = endpoint.send(TAG, "");
            self.ok(receiver.receive(TAG, EXACT, vec![0; 0]));
            self.ok(send);
        }
    }

    /// Sizes on both sides of each protocol's threshold and of each transport's piece.
    pub fn sizes(&self) -> Vec<usize> {
        self.round_trip();
        let protocols = self.out.lanes().unwrap().protocols;
        let pieces = [8, 40, 64, 1 << 10, 32 << 10, 64 << 10, 256 << 10];
        let edges = protocols.iter().map(|range| range.from).chain(pieces);
        let mut sizes = Vec::from_iter(
            edges
                .filter(|&edge| edge < 1 << 20)
                .flat_map(|edge| [edge.saturating_sub(1), edge, edge + 1])
                .chain([(1 << 20) + 3]),
        );
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }
}

/// Bytes that differ by place and by seed.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// As `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let place = found.iter().zip(expected).position(|(a, b)| a != b);
        panic!("byte {place:?} of {} differs", found.len());
    }
}
