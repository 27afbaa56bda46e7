//! A site's files on machines with several networks.

use super::joined;
use crate::actor::{Actor, PROGRAM};
use polyrail_testkit::{Ended, Host, Limited, built, eventually, in_repository};
use std::process::Command;

/// Gives the host an `/etc` of its own, and runs `script` there.
fn configure(host: &Host, script: &str) {
    host.sh(&format!(
        "mount -t tmpfs none /mnt; mkdir /mnt/upper /mnt/work
        mount -t overlay none -o lowerdir=/etc,upperdir=/mnt/upper,workdir=/mnt/work /etc
        mkdir -p /etc/ucx /etc/polyrail/conf.d; cd /etc; {script}"
    ));
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn ucx_conf_keeps_workers_off_a_network() {
    let hosts = joined(2);
    let settings = "UCX_NET_DEVICES=eth1\\nUCX_TCP_PORT_RANGE=21000\\n";
    configure(&hosts[0], &format!("printf '{settings}' >ucx/ucx.conf"));
    let _worker = Actor::on(&hosts[0]);
    assert_eq!(
        hosts[0].sh("ss -ltnH | awk '{print $4}'"),
        "10.0.1.1:21000\n"
    );
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn the_policy_binds_listeners_and_clients() {
    let hosts = joined(2);
    configure(
        &hosts[0],
        "echo 'policy.devices = \"^eth0\"' >polyrail/polyrail.toml",
    );
    let [bound, free] = hosts.each_ref().map(Actor::on);
    for command in ["listen 10.0.0.1:7000", "dial peer 10.0.0.2:7000"] {
        let answer = bound.ask(command);
        assert!(
            answer.contains("eth0") && answer.contains("polyrail.toml:1"),
            "{answer}"
        );
    }
    assert_eq!(bound.ask("listen 0.0.0.0:7000"), "0.0.0.0:7000");
    let listening = hosts[0].sh("ss -ltnH sport = 7000 | awk '{print $4}' | sort");
    assert_eq!(listening, "10.0.1.1:7000\n127.0.0.1:7000\n");
    free.does("dial server 10.0.1.1:7000");
    bound.does("accept client");
    free.sends_to("server", &bound);
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn doctor_passes_the_example_site_file_and_names_its_slips() {
    let host = Host::machine();
    let example = in_repository("config/polyrail.toml");
    configure(
        &host,
        &format!("cp {example:?} polyrail; touch polyrail/conf.d/10-site.conf"),
    );
    let Ended { status, text } = host
        .command(built("polyrail"))
        .arg("doctor")
        .ends_within(300);
    let says = |part| text.contains(part);
    assert!(
        status.success()
            && says("\"mgmt*\" matches no device")
            && says("10-site.conf is passed over"),
        "{text}"
    );
}

/// Gives each host 40 interfaces that sort before `eth0` and end in a pod, where nobody answers.
fn crowd(hosts: &[Host; 2]) -> [Host; 2] {
    [0, 1].map(|index| {
        let (host, pod) = (&hosts[index], Host::container());
        let there = pod.entrance().pop().unwrap();
        host.sh(&format!(
            "for n in $(seq 40); do
                echo link add cali$n type veth peer name pod$n netns {there}
                echo address add 10.1{index}.$n.1/24 dev cali$n
                echo link set cali$n up
            done | ip -batch -"
        ));
        pod.sh("for n in $(seq 40); do echo link set pod$n up; done | ip -batch -");
        eventually("carriers", || {
            host.sh("ip -brief link | grep -c ' UP '") == "41\n"
        });
        pod
    })
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn the_interface_that_leads_to_the_peer_is_offered_among_dozens() {
    let hosts = joined(1);
    let _pods = crowd(&hosts);
    let meet = || {
        let [near, far] = hosts.each_ref().map(Actor::on);
        assert_eq!(near.meets("peer", &far), "tcp/eth0");
    };
    meet();
    // The same with a router's work to do: each host's address is in a subnet of its own.
    for (host, (own, other)) in hosts.iter().zip([(1, 2), (2, 1)]) {
        host.sh(&format!(
            "ip address flush dev eth0; ip address add 10.2.{own}.1/24 dev eth0
            ip route add default via 10.2.{other}.1 dev eth0 onlink"
        ));
    }
    meet();
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn the_ranks_of_a_machine_warn_once_between_them() {
    let host = Host::machine();
    let start = |command: &mut Command| {
        Actor::start(command.env("UCX_TLS", "rc,sm").env("MPI_LOCALRANKID", "1"))
    };
    let ranks = Vec::from_iter((0..4).map(|_| start(&mut host.command(PROGRAM))));
    let logs = String::from_iter(ranks.iter().map(Actor::log));
    assert!(
        logs.lines().count() == 1 && logs.contains("asks for rc"),
        "{logs}"
    );
}
