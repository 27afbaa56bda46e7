//! What the kernel says of a port outside verbs.

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{SockaddrIn6, SockaddrStorage};
use std::net::Ipv6Addr;
use std::{fs, path::Path};

/// What is assumed of a port that states no rate: 10 Gb/s.
const UNKNOWN_BANDWIDTH: u64 = 1_250_000_000;
const LOSSLESS_CLASS: u8 = 106;

/// The port's bytes each second. Sysfs knows of speeds, such as XDR, that older verbs do not.
pub fn bandwidth(device: &Path, port: u8, ethernet: bool) -> u64 {
    let rate = fs::read_to_string(device.join(format!("ports/{port}/rate")));
    parse_rate(&rate.unwrap_or_default(), ethernet).unwrap_or(UNKNOWN_BANDWIDTH)
}

/// Reads a rate such as `56 Gb/sec (4X FDR)`.
fn parse_rate(text: &str, ethernet: bool) -> Option<u64> {
    let mut words = text.split_whitespace();
    let gigabits: f64 = words.next()?.parse().ok()?;
    // The older generations are stated before their line code.
    let (data, line) = match words.next_back()? {
        _ if ethernet => (1., 1.),
        "SDR)" | "DDR)" | "QDR)" => (8., 10.),
        "FDR)" => (64., 66.),
        _ => (1., 1.),
    };
    Some((gigabits * 1e9 / 8. * data / line) as u64).filter(|&rate| rate > 0)
}

/// The traffic class for RoCE v2: the one that the site has set for the port, else the one that it
/// has set for the connection manager, else DSCP 26 with ECN, which switches usually make lossless.
pub fn traffic_class(device: &Path, port: u8) -> u8 {
    let read = |file: &Path| fs::read_to_string(file).unwrap_or_default();
    let of_port = read(&device.join(format!("tc/{port}/traffic_class")));
    let of_port =
        (of_port.lines()).find_map(|it| it.strip_prefix("Global tclass=")?.trim().parse().ok());
    let of_manager = || {
        let folder = device.ancestors().nth(3)?.join("kernel/config/rdma_cm");
        let folder = folder.join(device.file_name()?);
        let text = read(&folder.join(format!("ports/{port}/default_roce_tos")));
        // It is 0 where nobody has set it.
        text.trim().parse().ok().filter(|&class| class != 0)
    };
    of_port.or_else(of_manager).unwrap_or(LOSSLESS_CLASS)
}

/// A software device has no bus address of its own, so it takes its network interface's.
pub fn pci_bus_id(device: &Path) -> Option<String> {
    let hardware = match fs::read_to_string(device.join("parent")) {
        Ok(interface) => device
            .parent()?
            .with_file_name("net")
            .join(interface.trim()),
        Err(_) => device.into(),
    };
    let path = hardware.join("device").canonicalize().ok()?;
    let on_pci = |folder: &&Path| {
        fs::read_link(folder.join("subsystem")).is_ok_and(|bus| bus.ends_with("pci"))
    };
    Some(path.ancestors().find(on_pci)?.file_name()?.to_str()?.into())
}

/// Whether a GPU driver lets devices register its memory by address.
pub fn has_peer_memory() -> bool {
    let clients = fs::read_dir("/sys/kernel/mm/memory_peers");
    clients.is_ok_and(|mut clients| clients.next().is_some())
        || Path::new("/sys/module/nvidia_peermem").exists()
}

/// The length of a GID's subnet prefix: that of the IP address it stands for, or else 64.
pub fn subnet_bits(gid: Ipv6Addr) -> u32 {
    let ip = |address: SockaddrStorage| {
        let old = address.as_sockaddr_in().map(|it| it.ip().to_ipv6_mapped());
        old.or(address.as_sockaddr_in6().map(SockaddrIn6::ip))
    };
    let entries = getifaddrs().into_iter().flatten();
    let masks = entries.filter(|entry| entry.address.and_then(ip) == Some(gid));
    let mask = masks.filter_map(|entry| ip(entry.netmask?)).last();
    mask.map_or(64, |mask| 128 - mask.to_bits().trailing_zeros())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn rates_from_sdr_to_xdr_are_data_rates() {
        for (text, megabytes) in [
            ("2.5 Gb/sec (1X SDR)\n", 250),
            ("20 Gb/sec (4X DDR)\n", 2_000),
            ("40 Gb/sec (4X QDR)\n", 4_000),
            ("40 Gb/sec (4X FDR10)\n", 5_000),
            ("56 Gb/sec (4X FDR)\n", 6_787),
            ("100 Gb/sec (4X EDR)\n", 12_500),
            ("100 Gb/sec (2X HDR)\n", 12_500),
            ("400 Gb/sec (4X NDR)\n", 50_000),
            ("800 Gb/sec (4X XDR)\n", 100_000),
        ] {
            assert_eq!(
                parse_rate(text, false).unwrap() / 1_000_000,
                megabytes,
                "{text}"
            );
        }
        assert_eq!(parse_rate("40 Gb/sec (4X QDR)", true), Some(5_000_000_000));
        assert_eq!(parse_rate("0 GB/sec", false), None);
    }

    #[test]
    fn a_software_device_takes_its_interfaces_bus_address() {
        let root = tempfile::tempdir().unwrap();
        let folder = |path: &str| {
            fs::create_dir_all(root.path().join(path)).unwrap();
            root.path().join(path)
        };
        let card = folder("devices/0000:41:00.0");
        symlink(folder("bus/pci"), card.join("subsystem")).unwrap();
        let (hard, soft) = (
            folder("class/infiniband/mlx5_0"),
            folder("class/infiniband/rxe0"),
        );
        symlink(&card, hard.join("device")).unwrap();
        fs::write(soft.join("parent"), "eth0\n").unwrap();
        assert_eq!(pci_bus_id(&soft), None);
        let virtio = folder("devices/0000:41:00.0/virtio1");
        symlink(virtio, folder("class/net/eth0").join("device")).unwrap();
        for device in [hard, soft] {
            assert_eq!(pci_bus_id(&device).unwrap(), "0000:41:00.0");
        }
    }

    #[test]
    fn the_traffic_class_is_the_ports_then_the_managers_then_the_usual_one() {
        let root = tempfile::tempdir().unwrap();
        let class_after = |file: &str, text| {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
            traffic_class(&root.path().join("class/infiniband/mlx5_0"), 1)
        };
        let manager = "kernel/config/rdma_cm/mlx5_0/ports/1/default_roce_tos";
        let port = "class/infiniband/mlx5_0/tc/1/traffic_class";
        assert_eq!(class_after(manager, "0\n"), 106);
        assert_eq!(class_after(manager, "162\n"), 162);
        assert_eq!(class_after(port, "tclass=40,src_ip=192.0.2.1\n"), 162);
        assert_eq!(class_after(port, "Global tclass=0\n"), 0);
    }

    #[test]
    fn a_subnet_is_as_wide_as_the_interfaces_mask() {
        assert_eq!(
            subnet_bits(std::net::Ipv4Addr::LOCALHOST.to_ipv6_mapped()),
            96 + 8
        );
        assert_eq!(subnet_bits("2001:db8::7".parse().unwrap()), 64);
    }
}
