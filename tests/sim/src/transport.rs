//! A started transport and its settings.

use crate::interface::SimInterface;
use crate::network::{self, Shared};
use polyrail_plugin_api::optional::{
    AtomicInfo, AtomicOps, BufferedInfo, OneSidedFlags, OneSidedInfo,
};
use polyrail_plugin_api::{Costs, Device, Result, Settings, Transport};

/// How an interface behaves. Chances are percentages.
#[derive(Clone, Copy)]
pub(crate) struct Behaviour {
    pub seed: u64,
    pub max_payload: usize,
    pub window: usize,
    pub would_block: u64,
    pub defer: u64,
    pub place: u64,
    pub delay: u64,
    pub switched: bool,
    pub is_local: bool,
    pub one_sided: OneSidedInfo,
    pub atomics: AtomicInfo,
    pub buffered: BufferedInfo,
    pub decline: u64,
    pub tells_stalls: bool,
    pub gives_receipts: bool,
}

pub(crate) struct Sim<const ONE_SIDED: bool> {
    pub network: Shared,
    pub behaviour: Behaviour,
    /// The longest dma-buf that it registers; 0 if it takes none.
    pub dmabuf: usize,
    bus_ids: Vec<String>,
    devices: u64,
    costs: Costs,
}

impl<const ONE_SIDED: bool> Transport for Sim<ONE_SIDED> {
    type Interface = SimInterface;

    fn start(settings: &Settings) -> Result<Self> {
        let chaos = u64::from(settings.bool("chaos"));
        let costs = Costs {
            latency_ns: settings.integer("latency"),
            overhead_ns: 50,
            bandwidth: settings.integer("bandwidth"),
            poll_ns: 10,
            peer_latency_ps: 0,
        };
        let mut behaviour = Behaviour {
            seed: settings.integer("seed"),
            max_payload: settings.size("max_payload"),
            window: settings.size("window"),
            would_block: settings.integer("would_block").max(30 * chaos),
            defer: settings.integer("defer").max(30 * chaos),
            place: settings.integer("place").max(30 * chaos),
            delay: settings.integer("delay").max(3 * chaos),
            switched: settings.bool("switched"),
            is_local: ONE_SIDED && settings.bool("local"),
            one_sided: OneSidedInfo::default(),
            atomics: AtomicInfo::default(),
            buffered: BufferedInfo::default(),
            decline: 0,
            tells_stalls: false,
            gives_receipts: ONE_SIDED && settings.bool("gives_receipts"),
        };
        if ONE_SIDED {
            behaviour.buffered = BufferedInfo {
                max_length: settings.size("max_buffered"),
                orders_messages: settings.bool("orders_messages").into(),
            };
            behaviour.decline = settings.integer("decline");
            behaviour.tells_stalls = settings.bool("tells_stalls");
            behaviour.one_sided = OneSidedInfo {
                max_put: settings.size("max_put"),
                max_get: settings.size("max_get"),
                latency_ns: 2 * costs.latency_ns,
                bandwidth: costs.bandwidth,
                ..OneSidedInfo::default()
            };
        }
        let (mut dmabuf, mut bus_ids) = (0, Vec::new());
        if ONE_SIDED {
            bus_ids.extend(settings.text("bus_ids").split(',').map(str::to_owned));
            if settings.bool("dmabuf") {
                dmabuf = settings.size("dmabuf_limit");
                behaviour.one_sided.flags = OneSidedFlags::DMABUF;
            }
        }
        if ONE_SIDED && settings.bool("atomics") {
            let bitwise = AtomicOps::AND | AtomicOps::OR | AtomicOps::XOR;
            let all = bitwise | AtomicOps::ADD | AtomicOps::SWAP | AtomicOps::COMPARE_SWAP;
            behaviour.atomics = AtomicInfo {
                ops32: all,
                ops64: all,
                coherent: settings.bool("coherent").into(),
            };
        }
        Ok(Self {
            network: network::join(settings.text("network"))?,
            behaviour,
            dmabuf,
            bus_ids,
            devices: settings.integer("devices"),
            costs,
        })
    }

    fn devices(&self) -> Vec<Device> {
        let stem = if ONE_SIDED { "simrdma" } else { "sim" };
        let device = |index: usize| {
            let name = format!("{stem}{index}");
            let mut device = Device::new(name, self.behaviour.max_payload, self.costs);
            device.pci_bus_id = self.bus_ids.get(index).cloned().unwrap_or_default();
            if self.behaviour.is_local {
                use polyrail_plugin_api::Capabilities as Can;
                device.capabilities =
                    Can::CPU_GET | Can::CPU_PUT | Can::NEVER_CUT | Can::FREE_REGISTRATION;
            }
            device
        };
        (0..self.devices as usize).map(device).collect()
    }

    fn open(&self, device: usize) -> Result<SimInterface> {
        Ok(SimInterface::open(&self.network, device, self.behaviour))
    }
}
