//! The `rdmacm` transport: connections by IP address and port, on whichever device leads there.

mod ffi;
mod id;
mod interface;

use crate::options::Options;
use crate::reliable::{MAX_PAYLOAD, PINNED_BYTES};
use crate::verbs::{Domain, check_memlock};
use interface::CmInterface;
use polyrail_plugin_api::{Costs, Device, DeviceFlags, Result, Settings, Transport};

/// These connections carry only the host's greetings.
const RECEIVE_BUFFERS: usize = 128;

pub struct Cm(Options);

impl Transport for Cm {
    type Interface = CmInterface;

    fn start(settings: &Settings) -> Result<Self> {
        let options = Options {
            receive_buffers: RECEIVE_BUFFERS,
            ..Options::read(settings)?
        };
        // Without a device, this gives the better reason.
        Domain::open_all()?;
        id::Channel::new()?;
        Ok(Self(options))
    }

    fn devices(&self) -> Vec<Device> {
        let costs = Costs {
            latency_ns: crate::rdma::LATENCY_NS,
            overhead_ns: 100,
            bandwidth: 1_000_000_000,
            poll_ns: 20,
            peer_latency_ps: 0,
        };
        let mut device = Device::new("rdmacm", MAX_PAYLOAD, costs);
        device.flags = DeviceFlags::MANAGER_ONLY;
        device.unusable = check_memlock(PINNED_BYTES).err().map(|it| it.to_string());
        vec![device]
    }

    fn open(&self, _: usize) -> Result<CmInterface> {
        CmInterface::new(self.0)
    }
}
