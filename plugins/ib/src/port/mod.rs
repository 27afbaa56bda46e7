//! Finding the ports of this machine, and choosing how to use each.

mod address;
mod system;

pub use address::{Address, Layer, Place};
pub use system::has_peer_memory;

use crate::options::Options;
use crate::verbs::Domain;
use ibverbs_sys::{ibv_port_state::*, *};
use polyrail_plugin_api::{Capabilities, Costs, Device, Error, Reach, Result};
use std::{net::Ipv6Addr, sync::Arc};

/// The bit of a partition key that means full membership.
const FULL_MEMBER: u16 = 0x8000;
/// `IBV_QPF_GRH_REQUIRED`, which virtual functions set.
const NEEDS_GLOBAL_HEADER: u8 = 1;

/// An active port.
pub struct Port {
    pub domain: Arc<Domain>,
    pub number: u8,
    pub place: Place,
    pub pkey_index: u16,
    pub max_transfer: usize,
    /// Bytes each second.
    pub bandwidth: u64,
    pub options: Options,
    gid_index: u8,
    traffic_class: u8,
    /// How many leading bits the GIDs of its neighbours share with its own.
    subnet_bits: u32,
}

/// Every port, under a name such as `mlx5_0:1`, or the reason that it cannot be used.
pub struct Ports(Vec<(String, Result<Arc<Port>>)>);

impl Ports {
    pub fn discover(options: Options) -> Result<Self> {
        let mut ports = Vec::new();
        for (name, domain) in Domain::open_all()? {
            match domain {
                Ok(domain) => ports.extend((1..=domain.limits.phys_port_cnt).map(|number| {
                    let port = Port::new(&domain, number, options).map(Arc::new);
                    (format!("{name}:{number}"), port)
                })),
                Err(error) => ports.push((name, Err(error))),
            }
        }
        ports.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(Self(ports))
    }

    pub fn get(&self, device: usize) -> Result<&Arc<Port>> {
        self.0[device].1.as_ref().map_err(Error::clone)
    }

    /// The ports as devices. `offer` gives one's longest payload and costs.
    pub fn devices(&self, offer: impl Fn(&Port) -> Result<(usize, Costs)>) -> Vec<Device> {
        let describe = |(index, (name, _)): (usize, &(String, _))| {
            let usable = self.get(index).and_then(|port| {
                let (max_payload, costs) = offer(port)?;
                let mut device = Device::new(name, max_payload, costs);
                device.pci_bus_id = system::pci_bus_id(&port.domain.path).unwrap_or_default();
                device.capabilities = Capabilities::COMMON_KEYS;
                Ok(device)
            });
            usable.unwrap_or_else(|error| Device::unusable(name, error.message()))
        };
        self.0.iter().enumerate().map(describe).collect()
    }
}

impl Port {
    fn new(domain: &Arc<Domain>, number: u8, options: Options) -> Result<Self> {
        let facts = domain.port(number)?;
        let ethernet = u32::from(facts.link_layer) == IBV_LINK_LAYER_ETHERNET;
        check_state(facts.state, ethernet)?;

        let gids = (0..=u8::MAX).take(facts.gid_tbl_len as usize);
        let gids = gids.filter_map(|index| {
            let (gid, kind) = domain.gid(number, index)?;
            let layer = match (ethernet, kind) {
                (false, _) => Layer::InfiniBand,
                (true, IBV_GID_TYPE_ROCE_V2) => Layer::RoceV2,
                (true, _) => Layer::RoceV1,
            };
            Some((index, layer, Ipv6Addr::from(gid)))
        });
        let (gid_index, layer, gid) = choose_gid(gids, options.gid_index)?;
        let pkeys = (0..facts.pkey_tbl_len).map(|index| domain.pkey(number, index).unwrap_or(0));
        let (pkey_index, pkey) = choose_pkey(pkeys, options.pkey)?;
        Ok(Self {
            domain: domain.clone(),
            number,
            place: Place {
                layer,
                gid,
                lid: facts.lid,
                pkey,
                mtu: facts.active_mtu as u8,
                global: ethernet || options.global || facts.flags & NEEDS_GLOBAL_HEADER != 0,
            },
            pkey_index,
            max_transfer: (facts.max_msg_sz as usize).min(1 << 30),
            bandwidth: system::bandwidth(&domain.path, number, ethernet),
            options,
            gid_index,
            traffic_class: options.traffic_class.unwrap_or_else(|| match layer {
                Layer::RoceV2 => system::traffic_class(&domain.path, number),
                Layer::RoceV1 | Layer::InfiniBand => 0,
            }),
            subnet_bits: system::subnet_bits(gid),
        })
    }

    /// Asks the device whether the port is still up.
    pub fn is_active(&self) -> bool {
        let facts = self.domain.port(self.number);
        facts.is_ok_and(|facts| check_state(facts.state, false).is_ok())
    }

    pub fn reach(&self, peer: &Place) -> Result<Reach> {
        self.place.reach(peer, self.subnet_bits)
    }

    /// How packets get from here to `peer`.
    pub fn path(&self, peer: &Place) -> ibv_ah_attr {
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid {
                    raw: peer.gid.octets(),
                },
                flow_label: 0,
                sgid_index: self.gid_index,
                hop_limit: u8::MAX,
                traffic_class: self.traffic_class,
            },
            dlid: peer.lid,
            sl: self.options.service_level,
            is_global: self.place.needs_global_header(peer).into(),
            port_num: self.number,
            ..Default::default()
        }
    }
}

fn check_state(state: ibv_port_state::Type, ethernet: bool) -> Result<()> {
    Err(Error::unavailable(match state {
        IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => return Ok(()),
        _ if ethernet => "the port is down; check its cable, and run `ip link set NETDEV up`",
        IBV_PORT_INIT | IBV_PORT_ARMED => {
            "the port has a link but is not active; start a subnet manager, such as opensm"
        }
        _ => "the port is down; check its cable and switch with `ibstat`",
    }))
}

type Gid = (u8, Layer, Ipv6Addr);

fn choose_gid(gids: impl Iterator<Item = Gid>, wanted: Option<u8>) -> Result<Gid> {
    let allowed = gids.filter(|gid| wanted.is_none_or(|index| gid.0 == index));
    let best = allowed.min_by_key(|&(index, layer, gid)| {
        let scope = match gid.to_ipv4_mapped() {
            _ if layer == Layer::InfiniBand => 0,
            Some(v4) if !v4.is_link_local() => 0,
            None if !gid.is_unicast_link_local() => 1,
            _ => 2,
        };
        (layer == Layer::RoceV1, scope, index)
    });
    best.ok_or_else(|| {
        Error::unavailable(match wanted {
            Some(index) => format!(
                "the port has no GID at index {index}; set ib.gid_index to `auto`, or to one that \
                 `ibv_devinfo -v` lists"
            ),
            None => "the port has no GID; give its network interface an IP address".into(),
        })
    })
}

fn choose_pkey(pkeys: impl Iterator<Item = u16>, wanted: Option<u16>) -> Result<(u16, u16)> {
    let partition = |key: u16| key & !FULL_MEMBER;
    let allowed =
        |key| partition(key) != 0 && wanted.is_none_or(|w| partition(w) == partition(key));
    let found = (0..=u16::MAX).zip(pkeys).filter(|&(_, key)| allowed(key));
    let best = found.min_by_key(|&(index, key)| (key & FULL_MEMBER == 0, index));
    best.ok_or_else(|| {
        let which = wanted.map_or("any".into(), |key| format!("the {key:#06x}"));
        Error::unavailable(format!(
            "the port is not in {which} partition; change ib.pkey, or add it in the subnet manager"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roce_v2_over_ipv4_is_chosen_unless_an_index_is_set() {
        let table = [
            (0, Layer::RoceV1, "fe80::1"),
            (1, Layer::RoceV2, "fe80::1"),
            (2, Layer::RoceV2, "2001:db8::1"),
            (3, Layer::RoceV1, "::ffff:192.0.2.1"),
            (4, Layer::RoceV2, "::ffff:192.0.2.1"),
        ];
        let table = table.map(|(index, layer, gid)| (index, layer, gid.parse().unwrap()));
        let chosen = |count, wanted| choose_gid(table[..count].iter().copied(), wanted);
        let firsts = [1, 2, 4, 5].map(|count| chosen(count, None).unwrap().0);
        assert_eq!(firsts, [0, 1, 2, 4]);
        assert_eq!(chosen(5, Some(3)).unwrap().0, 3);
        assert!(
            chosen(5, Some(9))
                .unwrap_err()
                .message()
                .contains("index 9")
        );
    }

    #[test]
    fn full_membership_is_preferred_and_either_form_names_a_partition() {
        let chosen = |wanted| choose_pkey([0x7fff, 0x8000, 0x8002, 0x8003].into_iter(), wanted);
        assert_eq!(chosen(None), Ok((2, 0x8002)));
        assert_eq!(chosen(Some(3)), Ok((3, 0x8003)));
        assert_eq!(chosen(Some(0xffff)), Ok((0, 0x7fff)));
        assert!(chosen(Some(9)).unwrap_err().message().contains("0x0009"));
    }

    #[test]
    fn a_port_without_a_subnet_manager_says_so() {
        let reason = check_state(IBV_PORT_INIT, false).unwrap_err();
        assert!(reason.message().contains("opensm"));
        assert_eq!(check_state(IBV_PORT_ACTIVE, false), Ok(()));
    }
}
