//! Workers on one thread, joined by simulated NICs, on a machine with a NIC beside each GPU.

use crate::side::{Side, context};
use polyrail::raw::{Buffer, EndpointId};
use polyrail_sim::Network;

pub struct Group {
    pub sides: Vec<Side>,
    pub network: Network,
    nics: usize,
}

/// The doubles' three GPUs, each on a switch of its own. NIC n is on the switch of GPU `homes[n]`.
fn machine(homes: &[usize]) -> String {
    let link = r#"link_speed="32.0 GT/s PCIe" link_width="16""#;
    let switch = |gpu: usize| {
        let nics = (0..homes.len()).filter(|&nic| homes[nic] == gpu);
        let nics =
            nics.map(|nic| format!(r#"<pci busid="{}" class="0x020700" {link}/>"#, bus_id(nic)));
        let (bus, nics) = (0x3b + gpu, String::from_iter(nics));
        format!(
            r#"<pci busid="0000:1{gpu}:00.0" class="0x060400" {link}>
                 <pci busid="0000:{bus:x}:00.0" class="0x030200" {link}/>{nics}</pci>"#
        )
    };
    let switches = String::from_iter((0..3).map(switch));
    format!(r#"<system version="1"><cpu numaid="0">{switches}</cpu></system>"#)
}

fn bus_id(nic: usize) -> String {
    format!("0000:5{nic}:00.0")
}

impl Group {
    pub fn new(module: &str, count: usize, homes: &[usize], changes: &[(&str, &str)]) -> Self {
        let (network, file) = (Network::new(), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, machine(homes)).unwrap();
        let base = [
            (&*format!("{module}.ipc"), "false"),
            ("topology.file", file.path().to_str().unwrap()),
            ("simrdma.network", network.name()),
            ("simrdma.devices", &homes.len().to_string()),
            (
                "simrdma.bus_ids",
                &Vec::from_iter((0..homes.len()).map(bus_id)).join(","),
            ),
            ("simrdma.dmabuf", "true"),
            ("simrdma.switched", "true"),
            ("simrdma.max_payload", "16k"),
        ];
        let side = |_| Side::new(context(module, "simrdma", &[&base, changes].concat()), None);
        Self {
            sides: (0..count).map(side).collect(),
            network,
            nics: homes.len(),
        }
    }

    pub fn connect(&mut self, from: usize, to: usize) -> EndpointId {
        let address = self.sides[to].engine.address().clone();
        self.sides[from].engine.connect(&address).unwrap()
    }

    /// Progresses every side until an operation has succeeded.
    pub fn wait(&mut self, side: usize, cookie: u64) {
        while !self.sides[side].has_ended(cookie) {
            self.sides.iter_mut().for_each(Side::poll);
        }
        self.sides[side].wait(cookie).unwrap();
    }

    pub fn send(
        &mut self,
        (from, to): (usize, usize),
        by: EndpointId,
        source: Buffer,
        target: Buffer,
    ) {
        let receive = self.sides[to].receive(target);
        let send = self.sides[from].start(|engine, _, cookie| engine.send(by, 1, source, cookie));
        self.wait(from, send);
        self.wait(to, receive);
    }

    /// Lets connections that are being opened finish.
    pub fn settle(&mut self) {
        for _ in 0..20 {
            for side in &mut self.sides {
                // Arming makes the next call poll every interface.
                side.engine.arm().unwrap();
                side.poll();
            }
        }
    }

    /// The sum of one of the NICs' counters.
    pub fn total(&self, counter: impl Fn(polyrail_sim::Counters) -> u64) -> usize {
        (0..self.nics)
            .map(|nic| counter(self.network.counters(nic)) as usize)
            .sum()
    }

    /// The bytes that NICs move by themselves during `work`.
    pub fn moved_directly(&mut self, work: impl FnOnce(&mut Self)) -> usize {
        let before = self.total(|it| it.one_sided_bytes);
        work(self);
        assert_eq!(self.total(|it| it.violations), 0);
        self.total(|it| it.one_sided_bytes) - before
    }
}
