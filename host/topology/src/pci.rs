//! Facts about PCI that all sources share: device classes, link rates, and the roles of bridges.

use crate::{BusId, DeviceKind, Fabric, Hop};

const AMAZON: u16 = 0x1d0f;
const AMD: u16 = 0x1002;
const CRAY: u16 = 0x17db;
const MELLANOX: u16 = 0x15b3;
const NEC: u16 = 0x1bcf;
const NVIDIA: u16 = 0x10de;

/// Makers of the display adapters of management controllers and hypervisors: Cirrus, Matrox, QEMU,
/// Silicon Motion, Microsoft, VMware, XGI, Huawei, ASPEED, virtio, Red Hat and Amazon.
const CONSOLE_VENDORS: &[u16] = &[
    0x1013, 0x102b, 0x1234, 0x126f, 0x1414, 0x15ad, 0x18ca, 0x19e5, 0x1a03, 0x1af4, 0x1b36, AMAZON,
];

/// The class and subclass of a PCI-to-PCI bridge.
pub(crate) const BRIDGE_CLASS: u16 = 0x0604;

/// Parses `0x10de` or `10de`.
pub(crate) fn hex<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let digits = text
        .trim()
        .trim_start_matches("0x")
        .trim_start_matches("0X");
    u32::from_str_radix(digits, 16).ok()?.try_into().ok()
}

/// Class and subclass from a class code like `0x030200`, whose last byte is the interface.
pub(crate) fn class_of(code: &str) -> Option<u16> {
    (hex::<u32>(code)? >> 8).try_into().ok()
}

/// Whether the class is any kind of bridge, host bridges included.
pub(crate) fn is_bridge(class: u16) -> bool {
    class >> 8 == 0x06
}

/// What a device is for. The ids are asked for only when the class does not settle it.
pub(crate) fn kind_of(
    class: u16,
    vendor: impl Fn() -> Option<u16>,
    product: impl Fn() -> Option<u16>,
) -> DeviceKind {
    match class {
        0x0300 | 0x0380 if is_console(vendor(), &product) => DeviceKind::Other,
        0x0302 | 0x0380 | 0x1200 => DeviceKind::Gpu,
        0x0300 if matches!(vendor(), Some(AMD | NVIDIA)) => DeviceKind::Gpu,
        // Co-processors: most are cryptography engines, NEC's are vector cards.
        0x0b40 if vendor() == Some(NEC) => DeviceKind::Gpu,
        0x0207 | 0x0208 | 0x0c06 => DeviceKind::FabricNic,
        0x0200..=0x02ff => match vendor() {
            Some(MELLANOX) => DeviceKind::FabricNic,
            vendor if fabric_of(vendor, &product).is_some() => DeviceKind::FabricNic,
            _ => DeviceKind::Nic,
        },
        _ => DeviceKind::Other,
    }
}

/// Whether a display adapter only drives a server's console.
pub(crate) fn is_console(vendor: Option<u16>, product: impl Fn() -> Option<u16>) -> bool {
    match vendor {
        // ATI's chips from before GPUs could compute, such as the Rage XL and the ES1000.
        Some(AMD) => matches!(product(), Some(0x4100..=0x5fff)),
        vendor => vendor.is_some_and(|vendor| CONSOLE_VENDORS.contains(&vendor)),
    }
}

/// The fabric of a NIC that is not a plain verbs device.
pub(crate) fn fabric_of(vendor: Option<u16>, product: impl Fn() -> Option<u16>) -> Option<Fabric> {
    match vendor? {
        CRAY => Some(Fabric::Slingshot),
        AMAZON if matches!(product(), Some(0xefa0..=0xefaf)) => Some(Fabric::Efa),
        _ => None,
    }
}

/// Bytes per second of one lane, from text like `8 GT/s` or `32.0 GT/s PCIe`.
pub(crate) fn lane_bandwidth(speed: &str) -> Option<u64> {
    let number = speed
        .trim()
        .split(|c: char| !c.is_ascii_digit() && c != '.')
        .next()?;
    let gigatransfers: f64 = number
        .parse()
        .ok()
        .filter(|rate| (2.5..=1024.0).contains(rate))?;
    let payload_share = match gigatransfers {
        ..8.0 => 8.0 / 10.0,
        ..64.0 => 128.0 / 130.0,
        _ => 242.0 / 256.0,
    };
    Some((gigatransfers * 1e9 * payload_share / 8.0) as u64)
}

/// A link's lane count. Virtual functions report 0, and devices that do not answer 63 or 255.
pub(crate) fn lane_count(width: &str) -> Option<u64> {
    let lanes = width.trim().trim_start_matches(['x', 'X']).parse().ok()?;
    (1..=32).contains(&lanes).then_some(lanes)
}

/// The smaller of two rates, or the one that is known.
pub(crate) fn narrower(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}

/// The route along `chain`: the bridges from a host bridge down, then the device.
///
/// The bridges alternate between the two ends of a link: a root port, a switch's upstream port, one
/// of its downstream ports, and so on. `bandwidth` gets the indices of a link's upper and lower end.
pub(crate) fn route(
    chain: &[BusId],
    mut bandwidth: impl FnMut(Option<usize>, usize) -> Option<u64>,
) -> Vec<Hop> {
    let hop = |first: usize| {
        let (upper, lower) = if first + 1 < chain.len() {
            (Some(first), first + 1)
        } else {
            (None, first)
        };
        Hop {
            port: upper.map(|index| chain[index]),
            to: chain[lower],
            bandwidth: bandwidth(upper, lower),
        }
    };
    (0..chain.len()).step_by(2).map(hop).collect()
}
