//! What sysfs knows of a network interface.

use std::{fs, path::Path};

#[derive(Debug, Default, PartialEq)]
pub struct Facts {
    pub pci_bus_id: Option<String>,
    /// It is a bridge, and none of its ports leads to hardware.
    pub is_inner_bridge: bool,
}

/// Gives `None` if `net` lacks the interface, or shows its namesake in another network namespace.
pub fn read(net: &Path, name: &str, hardware_address: &[u8]) -> Option<Facts> {
    let folder = net.join(name);
    let listed = fs::read_to_string(folder.join("address")).ok()?;
    let mut listed = listed
        .trim()
        .split(':')
        .map(|byte| u8::from_str_radix(byte, 16));
    if !hardware_address
        .iter()
        .all(|&byte| listed.next() == Some(Ok(byte)))
    {
        return None;
    }
    let place = fs::read_link(&folder).unwrap_or_default();
    let mut parents = place.iter().rev().filter_map(|part| part.to_str());
    Some(Facts {
        pci_bus_id: parents.find(|part| is_bus_id(part)).map(str::to_owned),
        is_inner_bridge: folder.join("bridge").exists() && !leads_to_hardware(&folder, 4),
    })
}

/// Follows bridge ports, bonds and VLANs downwards.
fn leads_to_hardware(folder: &Path, depth: u8) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| match entry.file_name().as_encoded_bytes() {
        b"device" => true,
        name => {
            depth > 0 && name.starts_with(b"lower_") && leads_to_hardware(&entry.path(), depth - 1)
        }
    })
}

/// As in `0000:3b:00.0`; the domain may be longer.
fn is_bus_id(text: &str) -> bool {
    let fields = || text.split([':', '.']);
    fields().count() == 4 && fields().all(|field| u32::from_str_radix(field, 16).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    fn add(root: &Path, parent: &str, name: &str) {
        let folder = root.join(parent).join("net").join(name);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("address"), "02:ab\n").unwrap();
        symlink(folder, root.join(name)).unwrap();
    }

    #[test]
    fn facts_come_only_from_the_same_interface() {
        let root = tempfile::tempdir().unwrap();
        let net = root.path();
        let card = "pci0000:00/0000:00:01.0/10000:3b:00.1/virtio2";
        add(net, card, "eth0");
        add(net, "virtual", "tap0");
        let facts = read(net, "eth0", &[2, 0xab]).unwrap();
        assert_eq!(facts.pci_bus_id.unwrap(), "10000:3b:00.1");
        assert_eq!(read(net, "tap0", &[2, 0xab]), Some(Facts::default()));
        assert_eq!(read(net, "eth0", &[2, 0xac]), None);
        assert_eq!(read(net, "eth1", &[]), None);
    }

    #[test]
    fn a_bridge_is_inner_until_a_port_leads_to_hardware() {
        let root = tempfile::tempdir().unwrap();
        let net = root.path();
        for name in ["br0", "bond0", "eth0"] {
            add(net, "virtual", name);
        }
        fs::create_dir(net.join("br0/bridge")).unwrap();
        fs::create_dir(net.join("eth0/device")).unwrap();
        symlink(net.join("bond0"), net.join("br0/lower_bond0")).unwrap();
        assert!(read(net, "br0", &[]).unwrap().is_inner_bridge);
        symlink(net.join("eth0"), net.join("bond0/lower_eth0")).unwrap();
        assert!(!read(net, "br0", &[]).unwrap().is_inner_bridge);
    }
}
