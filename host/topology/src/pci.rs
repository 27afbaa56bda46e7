//! Facts about PCI that all sources share: device classes, link rates, and the roles of bridges.

use crate::{BusId, DeviceKind, Hop};

const AMAZON: u16 = 0x1d0f;
const AMD: u16 = 0x1002;
const CRAY: u16 = 0x17db;
const MELLANOX: u16 = 0x15b3;
const NEC: u16 = 0x1bcf;
const NVIDIA: u16 = 0x10de;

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
        0x0302 | 0x0380 | 0x1200 => DeviceKind::Gpu,
        0x0300 if matches!(vendor(), Some(AMD | NVIDIA)) => DeviceKind::Gpu,
        // Co-processors: most are cryptography engines, NEC's are vector cards.
        0x0b40 if vendor() == Some(NEC) => DeviceKind::Gpu,
        0x0207 | 0x0208 | 0x0c06 => DeviceKind::FabricNic,
        0x0200..=0x02ff => match vendor() {
            Some(CRAY | MELLANOX) => DeviceKind::FabricNic,
            Some(AMAZON) if matches!(product(), Some(0xefa0..=0xefaf)) => DeviceKind::FabricNic,
            _ => DeviceKind::Nic,
        },
        _ => DeviceKind::Other,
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
