//! A link that limits each flow, as a cloud's network does.

use crate::Host;
use std::fmt::Write;

/// Each host dials from ports of its own, so that one port names a flow in both directions.
const FIRST_PORTS: [u32; 2] = [40_000, 41_000];
const PORTS: u32 = 64;

/// The limits of `eth0` between two hosts.
#[derive(Clone, Copy)]
pub struct Caps {
    /// Of each flow.
    pub megabits: u32,
    /// The link has room for so many.
    pub flows: u32,
    /// Whether connections made before [`open_more_ports`](Self::open_more_ports) get a tenth.
    pub is_first_slow: bool,
}

fn allow_ports(hosts: &[Host; 2], count: u32) {
    for (host, first) in hosts.iter().zip(FIRST_PORTS) {
        let last = first + count - 1;
        host.sh(&format!(
            "echo {first} {last} >/proc/sys/net/ipv4/ip_local_port_range"
        ));
    }
}

impl Caps {
    /// Where programs must listen, to stay clear of those ports.
    pub const LISTENING_PORTS: &str = "5000-5099";

    /// Shapes both directions.
    pub fn apply(self, hosts: &[Host; 2]) {
        // A bucket holds 2 ms or two large packets, so that a late timer costs nothing.
        let limit = |megabits: u32| {
            let burst = (megabits * 250).max(128 << 10);
            format!("ceil {megabits}mbit burst {burst} cburst {burst} quantum 65536")
        };
        let sum = self.megabits * self.flows;
        for (side, host) in hosts.iter().enumerate() {
            let mut lines = format!(
                "qdisc replace dev eth0 root handle 1: htb\n\
                 class add dev eth0 parent 1: classid 1:1 htb rate {sum}mbit {}\n",
                limit(sum)
            );
            for (end, first) in [
                ("sport", FIRST_PORTS[side]),
                ("dport", FIRST_PORTS[1 - side]),
            ] {
                for port in first..first + PORTS {
                    let is_slow = self.is_first_slow && port == first;
                    let limit = limit(self.megabits / if is_slow { 10 } else { 1 });
                    writeln!(
                        lines,
                        "class add dev eth0 parent 1:1 classid 1:{port:x} htb rate 8kbit {limit}\n\
                         filter add dev eth0 parent 1: prio 1 protocol ip u32 match ip {end} {port} 0xffff flowid 1:{port:x}"
                    )
                    .unwrap();
                }
            }
            // Closed connections must not hold the few ports.
            host.sh(&format!(
                "echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets; tc -batch - <<END\n{lines}END"
            ));
        }
        allow_ports(hosts, if self.is_first_slow { 1 } else { PORTS });
    }

    /// Lets later connections have the other ports.
    pub fn open_more_ports(hosts: &[Host; 2]) {
        allow_ports(hosts, PORTS);
    }
}
