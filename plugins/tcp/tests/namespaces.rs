//! Real links, between network namespaces that each test makes for its own thread.

use crate::node::{IN, MIB, NOW, Node, OUT, start, until};
use polyrail_loader::abi::{DeviceFlags, ListenerId, Reach, Status};
use polyrail_loader::driver::Posted;
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::time::{Duration, Instant};

const IMPATIENT: &[(&str, &str)] = &[("timeout", "3 s")];

struct Machine(File);

impl Machine {
    fn new() -> Self {
        // SAFETY: the descriptor table stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        let machine = Self(File::open("/proc/thread-self/ns/net").unwrap());
        machine.ip("link set lo up");
        machine
    }

    /// The thread's new sockets belong to this machine from now on.
    fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), None).unwrap();
    }

    fn ip(&self, arguments: &str) {
        self.enter();
        let status = Command::new("ip").args(arguments.split(' ')).status();
        assert!(status.unwrap().success(), "ip {arguments}");
    }

    /// Joins two machines by a link that has the same name on both.
    fn wire(&self, other: &Self, name: &str, addresses: [&str; 2]) {
        let far = format!("/proc/{}/fd/{}", std::process::id(), other.0.as_raw_fd());
        self.ip(&format!(
            "link add {name} type veth peer name {name} netns {far}"
        ));
        for (machine, address) in [self, other].into_iter().zip(addresses) {
            let at_once = if address.contains(':') { " nodad" } else { "" };
            machine.ip(&format!("address add {address} dev {name}{at_once}"));
            machine.ip(&format!("link set {name} up"));
        }
    }

    fn open(&self, device: &str, settings: &[(&str, &str)]) -> Node {
        self.enter();
        Node::open(device, settings).unwrap()
    }

    fn connect(&self, other: &Self, device: &str, settings: &[(&str, &str)]) -> (Node, Node) {
        let (mut b, mut a) = (other.open(device, settings), self.open(device, settings));
        let address = b.interface.address().unwrap();
        assert_eq!(a.interface.reach(address), Ok(Reach::DIRECT));
        a.connect(&mut b);
        (a, b)
    }

    fn bytes_sent(&self, device: &str) -> usize {
        self.enter();
        let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
        let (_, row) = table.split_once(&format!("{device}:")).unwrap();
        row.split_whitespace().nth(8).unwrap().parse().unwrap()
    }
}

fn wired() -> (Machine, Machine) {
    let (near, far) = (Machine::new(), Machine::new());
    near.wire(&far, "rail0", ["10.1.0.1/24", "10.1.0.2/24"]);
    (near, far)
}

#[test]
#[ignore = "needs root"]
fn a_cut_link_is_lost_whether_idle_sending_or_full() {
    let (near, far) = wired();
    let mut pairs = [(); 3].map(|()| near.connect(&far, "rail0", IMPATIENT));
    pairs[2].0.fill(OUT);
    far.ip("link set rail0 down");
    pairs[1].0.send(OUT, 100, NOW);
    for (mut a, _) in pairs {
        until(|| !a.sleep_and_progress().lost.is_empty());
        assert_eq!(a.record.lost[0].0, OUT);
    }
}

#[test]
#[ignore = "needs root"]
fn a_stopped_peer_with_a_full_socket_is_not_dead() {
    let (near, far) = wired();
    let (mut a, mut b) = near.connect(&far, "rail0", IMPATIENT);
    let (done, pending) = a.fill(OUT);
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(14) {
        assert_eq!(a.sleep_and_progress().lost, []);
    }
    until(|| {
        a.progress();
        b.progress().messages.len() == done + pending
    });
    b.record.messages.clear();
    a.pass(&mut b, MIB);
}

#[test]
#[ignore = "needs root"]
fn a_cut_link_confirms_nothing_more_and_ends_the_wait_of_a_close() {
    let (near, far) = wired();
    far.enter();
    let server = std::net::TcpListener::bind("10.1.0.2:0").unwrap();
    let mut node = near.open("rail0", IMPATIENT);
    (node.interface.dial(OUT, server.local_addr().unwrap(), None)).unwrap();
    until(|| {
        node.progress();
        node.send(OUT, 100, NOW) == Posted::Done
    });
    let arrived = node.interface.delivery(OUT).unwrap().sent;
    until(|| node.interface.delivery(OUT).unwrap().delivered == arrived);
    far.ip("link set rail0 down");
    assert_eq!(node.send(OUT, 100, NOW), Posted::Done);
    assert_eq!(node.interface.delivery(OUT).unwrap().delivered, arrived);
    let closing = std::thread::spawn(|| node.close());
    until(|| closing.is_finished());
}

#[test]
#[ignore = "needs root"]
fn each_device_carries_its_own_connections_both_ways() {
    let (near, far) = wired();
    near.wire(&far, "rail1", ["10.1.0.3/24", "10.1.0.4/24"]);
    near.wire(&far, "rail2", ["10.2.0.1/24", "10.2.0.2/24"]);
    near.wire(&far, "rail3", ["fd00::1/64", "fd00::2/64"]);
    for rail in ["rail0", "rail1", "rail2", "rail3"] {
        let (mut a, mut b) = near.connect(&far, rail, &[]);
        a.pass(&mut b, MIB);
        b.send(IN, MIB, NOW);
        until(|| {
            b.progress();
            !a.progress().messages.is_empty()
        });
        for machine in [&near, &far] {
            assert_eq!(machine.bytes_sent(rail) / MIB, 1, "{rail}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn devices_of_one_machine_reach_each_other() {
    let (near, far) = wired();
    near.wire(&far, "rail1", ["10.1.0.3/24", "10.1.0.4/24"]);
    for device in ["rail0", "rail1"] {
        let (mut a, mut b) = (near.open("rail0", &[]), near.open(device, &[]));
        a.connect(&mut b);
        a.pass(&mut b, MIB);
    }
}

#[test]
#[ignore = "needs root"]
fn wildcard_listeners_take_both_ip_versions() {
    let (near, far) = wired();
    near.wire(&far, "rail1", ["fd00::1/64", "fd00::2/64"]);
    for (wildcard, ip) in [
        ("0.0.0.0:0", "10.1.0.2"),
        ("[::]:0", "10.1.0.2"),
        ("[::]:0", "fd00::2"),
    ] {
        let mut b = far.open("lo", &[]);
        let bound = b.interface.listen(ListenerId(0), wildcard.parse().unwrap());
        let server = std::net::SocketAddr::new(ip.parse().unwrap(), bound.unwrap().port());
        let mut a = near.open("lo", &[]);
        a.interface.dial(OUT, server, None).unwrap();
        a.pass(&mut b, 10);
        let client = a.interface.ends(OUT).unwrap().0;
        assert_eq!(b.interface.ends(IN).unwrap(), (server, client));
    }
}

#[test]
#[ignore = "needs root"]
fn the_port_range_is_kept_and_named_when_it_runs_out() {
    let (near, far) = wired();
    near.wire(&far, "rail1", ["10.1.0.3/24", "10.1.0.4/24"]);
    let range = [("port_range", "7000-7001")];
    let nodes = [(); 2].map(|()| near.open("rail1", &range));
    let [first, second] = nodes.each_ref().map(|it| it.interface.address().unwrap());
    assert_ne!(first, second);
    let error = Node::open("rail1", &range).err().unwrap();
    assert_eq!(error.status(), Status::ADDRESS_IN_USE);
    assert!(error.message().contains("7000 to 7001") && error.message().contains("port_range"));
}

#[test]
#[ignore = "needs root"]
fn each_interface_is_ranked_or_has_a_reason() {
    let (near, far) = wired();
    near.wire(&far, "docker0", ["172.17.0.1/16", "172.17.0.2/16"]);
    near.wire(&far, "scoped", ["fe80::1/64", "fe80::2/64"]);
    near.wire(&far, "unplugged", ["10.3.0.1/24", "10.3.0.2/24"]);
    far.ip("link set unplugged down");
    near.ip("link add off type veth peer name other");
    near.ip("address add 10.4.0.1/24 dev rail0 label rail0:1");
    let mut listed = String::new();
    until(|| {
        listed.clear();
        for device in start(&[]).unwrap().devices() {
            listed += &match device {
                Ok(it) => format!(
                    "{} {}\n",
                    it.name,
                    it.flags.contains(DeviceFlags::LAST_RESORT)
                ),
                Err(it) => format!("{}: {}\n", it.name, it.reason),
            };
        }
        listed.contains("unplugged: it has no carrier")
    });
    for line in [
        "docker0 true",
        "rail0 false",
        "off: it is down",
        "scoped: it has only a link-local",
    ] {
        assert!(listed.contains(line), "{listed}");
    }
    assert!(!listed.contains("rail0:1"));
    let mut devices = start(&[]).unwrap().devices().into_iter().flatten();
    let veth = devices.find(|device| device.name == "rail0").unwrap();
    assert_eq!(veth.costs.bandwidth, 1_175_000_000, "94% of 10 Gbit/s");
}
