//! Tests that make namespaces.

mod containers;
mod crowds;
mod devices;
mod encrypted;
mod flows;
mod links;
mod sites;

use polyrail_testkit::Host;

/// Two machines, joined by `eth0` and so on.
fn joined(links: u8) -> [Host; 2] {
    let hosts = [Host::machine(), Host::machine()];
    (0..links).for_each(|link| hosts[0].join(&hosts[1], link));
    hosts
}

/// Limits a link in both directions.
fn shape(hosts: &[Host; 2], link: u8, megabits: u32) {
    for host in hosts {
        host.sh(&format!(
            "tc qdisc replace dev eth{link} root tbf rate {megabits}mbit burst 512k latency 20ms"
        ));
    }
}
