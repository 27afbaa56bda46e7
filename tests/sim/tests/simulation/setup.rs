//! The settings of one run, and the workers made from them.

use fastrand::Rng;
use polyrail::raw::Engine;
use polyrail::{Config, Context};
use polyrail_plugin_api::entry;
use polyrail_sim::{Network, module, one_sided_module};
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub workers: usize,
    pub devices: usize,
    /// `sim` or `simrdma`.
    pub transport: &'static str,
    /// The transport's own settings.
    pub network: Vec<(&'static str, &'static str)>,
    pub host: Vec<(&'static str, &'static str)>,
    pub cuts: bool,
    pub deaths: bool,
    pub reconnects: bool,
    /// Whether the background thread visits among the programs' acts.
    pub background: bool,
    /// Whether the programs leave all progress to that thread while the workers settle.
    pub unattended: bool,
    /// Whether the workers find that other threads want their core.
    pub crowded: bool,
}

impl Setup {
    /// Two workers on a network that does nothing odd.
    pub fn calm(transport: &'static str, devices: usize) -> Self {
        Self {
            seed: 0,
            workers: 2,
            devices,
            transport,
            network: Vec::new(),
            host: Vec::new(),
            cuts: false,
            deaths: false,
            reconnects: false,
            background: false,
            unattended: false,
            crowded: false,
        }
    }

    pub fn random(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let transport = ["sim", "simrdma"][rng.usize(..2)];
        let mut pick = |choices: &[(&'static str, &[&'static str])]| {
            let picked = choices.iter();
            Vec::from_iter(picked.map(|(key, values)| (*key, values[rng.usize(..values.len())])))
        };
        let mut network = pick(&[
            ("max_payload", &["512", "1k", "8k", "64k"]),
            ("window", &["1", "4", "64"]),
            ("would_block", &["0", "30"]),
            ("defer", &["0", "30", "100"]),
            ("place", &["0", "30", "100"]),
            ("delay", &["0", "3"]),
        ]);
        if transport == "simrdma" {
            network.extend(pick(&[
                ("max_put", &["0", "2k", "64k"]),
                ("max_get", &["0", "2k", "64k"]),
                ("atomics", &["true", "false"]),
                ("coherent", &["true", "false"]),
                ("max_buffered", &["0", "64", "8k", "8k"]),
                ("orders_messages", &["true", "false"]),
                ("decline", &["0", "20"]),
            ]));
        }
        let mut host = pick(&[
            ("rendezvous.threshold", &["auto", "300", "4k", "1m"]),
            ("rendezvous.scheme", &["auto", "get", "put", "stream"]),
            ("unexpected.budget", &["128m", "128m", "600k", "64k", "1"]),
            ("peers.idle", &["0", "8"]),
            ("registration.watch", &["auto", "never"]),
            ("rails.max", &["1", "2", "2", "2", "3"]),
        ]);
        let (workers, mut devices) = (rng.usize(2..=4), [1, 2, 2, 3][rng.usize(..4)]);
        if transport == "simrdma" && seed % 4 == 3 {
            network.push(("local", "true"));
            host.push(("rendezvous.scheme", "auto"));
            devices = 1;
        }
        Self {
            seed,
            workers,
            devices,
            transport,
            network,
            host,
            cuts: rng.bool(),
            deaths: rng.u8(..3) == 0,
            reconnects: rng.bool(),
            background: rng.bool(),
            crowded: rng.u8(..4) == 0,
            unattended: rng.u8(..3) == 0,
        }
    }

    /// Makes a worker, and gives the network's indexes of its interfaces.
    pub fn worker(&self, network: &Network, index: usize) -> (Engine, Range<usize>) {
        let mut config = Config::defaults();
        config.note_module("sim");
        config.note_module("simrdma");
        let mut set = |key: &str, value: &str| config.set(key, value).unwrap();
        set("modules", self.transport);
        // The simulation plays that thread itself, so that a seed repeats.
        set("progress.background", "false");
        set(
            "log",
            &std::env::var("POLYRAIL_LOG").unwrap_or("error".to_owned()),
        );
        self.host.iter().for_each(|(key, value)| set(key, value));
        let mut set = |key: &str, value: &str| set(&format!("{}.{key}", self.transport), value);
        set("network", network.name());
        set("devices", &self.devices.to_string());
        set("seed", &(self.seed * 8 + index as u64).to_string());
        self.network.iter().for_each(|(key, value)| set(key, value));
        let modules = [
            ("sim", entry!(module)),
            ("simrdma", entry!(one_sided_module)),
        ];
        let context = Context::with_modules(config, &modules).unwrap();
        // Ids are random, and their order decides who dials, so only those in order are kept.
        loop {
            let first = network.interfaces();
            let engine = Engine::new(&context).unwrap();
            if engine.address().worker_id() / (u64::MAX / self.workers as u64) == index as u64 {
                return (engine, first..network.interfaces());
            }
        }
    }
}
