//! Choosing among a machine's network devices.

use super::{joined, shape};
use crate::actor::{Actor, MIB};
use polyrail_testkit::Host;
use std::time::{Duration, Instant};

/// Moves large messages over links of these speeds. Gives the Mbit/s, and each link's share.
fn stripe(megabits: &[u32]) -> (f64, Vec<f64>) {
    const COUNT: usize = 64;
    let links = 0..megabits.len() as u8;
    let hosts = joined(links.end);
    (0..)
        .zip(megabits)
        .for_each(|(link, &rate)| shape(&hosts, link, rate));
    let [sender, receiver] = hosts.each_ref().map(Actor::on);
    sender.meets("peer", &receiver);

    let before = Vec::from_iter(links.clone().map(|link| hosts[0].sent(link)));
    let start = Instant::now();
    sender.tell(&format!("send peer 1 {COUNT} {}", 4 * MIB));
    receiver.does(&format!("receive 1 {COUNT} {}", 4 * MIB));
    let (bytes, time) = ((COUNT * 4 * MIB) as f64, start.elapsed());
    sender.succeeds();
    let share = |(link, before)| (hosts[0].sent(link) - before) as f64 / bytes;
    let rate = bytes * 8e-6 / time.as_secs_f64();
    (rate, links.zip(before).map(share).collect())
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn two_equal_links_share_large_messages() {
    let ((one, _), (two, shares)) = (stripe(&[1000]), stripe(&[1000, 1000]));
    println!(
        "one link: {one:.0} Mbit/s; two: {two:.0} Mbit/s, {:.2} times",
        two / one
    );
    assert!(shares.iter().all(|&share| share > 0.1), "{shares:?}");
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn the_faster_link_takes_more_though_both_claim_one_speed() {
    let (both, shares) = stripe(&[100, 1000]);
    let sum = stripe(&[1000]).0 * 1.1;
    println!(
        "links of 100 and 1000 Mbit/s: {:.0}% of their sum",
        both / sum * 100.0
    );
    assert!(shares[0] > 0.01 && shares[1] > shares[0], "{shares:?}");
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn a_bridge_with_the_same_address_on_both_hosts_is_passed_over() {
    let hosts = joined(1);
    for host in &hosts {
        host.sh("ip link add docker0 type bridge
            ip link add inside type veth peer name outside
            ip link set outside master docker0
            ip address add 172.17.0.1/16 dev docker0
            for device in inside outside docker0; do ip link set $device up; done");
        polyrail_testkit::eventually("a carrier", || {
            host.sh("cat /sys/class/net/docker0/operstate") == "up\n"
        });
    }
    let [near, far] = hosts.each_ref().map(Actor::on);
    let start = Instant::now();
    near.connect("peer", &far);
    near.tell("send peer 1 1 8");
    far.does("receive 1 1 8");
    println!(
        "beside docker0, the first message took {:.1?}",
        start.elapsed()
    );
    assert!(start.elapsed() < Duration::from_secs(10));
    near.succeeds();
    near.sends_to("peer", &far);
    assert_eq!(near.ask("lanes peer"), "tcp/eth0");
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn three_hundred_interfaces_leave_the_address_short() {
    let hosts = joined(1);
    hosts[0].sh("for n in $(seq 150); do
            echo link add a$n type veth peer name b$n
            echo address add 10.1.$n.1/24 dev a$n
            echo address add 10.2.$n.1/24 dev b$n
            echo link set a$n up
            echo link set b$n up
        done | ip -batch -");
    polyrail_testkit::eventually("carriers", || {
        hosts[0].sh("ip -brief link | grep -c ' UP '") == "301\n"
    });
    let [crowded, plain] = hosts.each_ref().map(Actor::on);
    let length = crowded.address.len() / 2;
    println!(
        "300 interfaces: start in {:.1?}, address of {length} B",
        crowded.start_up
    );
    assert!(length < 4096);
    assert_eq!(plain.meets("peer", &crowded), "tcp/eth0");
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn a_device_that_fails_to_open_is_skipped_with_the_reason() {
    let hosts = joined(2);
    let start = |host: &Host, devices| {
        let settings = [
            ("POLYRAIL_TCP_PORT_RANGE", "5000-5000"),
            ("POLYRAIL_DEVICES", devices),
        ];
        Actor::start(host.command(crate::actor::PROGRAM).envs(settings))
    };
    let _holder = start(&hosts[0], "eth0");
    let (near, far) = (start(&hosts[0], "all"), Actor::on(&hosts[1]));
    assert_eq!(far.meets("peer", &near), "tcp/eth1");
    let log = near.log();
    assert!(
        log.contains("tcp/eth0 is skipped") && log.contains("tcp.port_range"),
        "{log}"
    );
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn a_connection_by_socket_address_counts_under_the_device_that_it_crosses() {
    let hosts = joined(2);
    let [server, client] = hosts.each_ref().map(Actor::on);
    assert_eq!(server.ask("listen 0.0.0.0:4000"), "0.0.0.0:4000");
    for link in 0..2 {
        server.tell(&format!("accept {link}"));
        client.does(&format!("dial {link} 10.0.{link}.1:4000"));
        server.succeeds();
        client.sends_to(&link.to_string(), &server);
        for end in [&server, &client] {
            let lanes = end.ask(&format!("lanes {link}"));
            assert!(lanes.starts_with(&format!("tcp/eth{link}")), "{lanes}");
        }
    }
}
