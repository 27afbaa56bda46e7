//! Links that are cut, and a peer that only seems gone.

use super::{joined, shape};
use crate::actor::{Actor, MIB};
use polyrail_testkit::eventually;
use rustix::process::Signal;
use std::time::{Duration, Instant};

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn a_cut_link_is_an_error_whether_busy_or_idle() {
    on_each_transport(cut_for_good);
}

fn on_each_transport(test: fn(&str)) {
    std::thread::scope(|scope| {
        for transport in ["tcp", "tls"] {
            scope.spawn(move || test(transport));
        }
    });
}

fn cut_for_good(transport: &str) {
    let hosts = joined(1);
    let start = |side: usize| Actor::with(&hosts[side], &[("TRANSPORTS", transport)]);
    let [busy, its_peer, idle, other] = [0, 1, 0, 1].map(start);
    busy.meets("peer", &its_peer);
    idle.meets("peer", &other);
    its_peer.tell(&format!("receive 1 1000000 {MIB}"));
    busy.tell(&format!("send peer 1 1000000 {MIB}"));
    let before = hosts[0].sent(0);
    eventually("traffic", || hosts[0].sent(0) > before + 8 * MIB as u64);

    hosts[0].cut(0);
    let start = Instant::now();
    let error = busy.answer();
    println!("a busy link failed after {:.1?}: {error}", start.elapsed());
    assert!(error.contains(&format!("{transport}.timeout")), "{error}");
    eventually("the handler", || idle.ask("handler-calls") == "1");
    println!("an idle link had failed after {:.1?}", start.elapsed());
    assert!(start.elapsed() < Duration::from_secs(40));
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn a_peer_stopped_for_a_minute_behind_a_full_socket_is_not_dead() {
    on_each_transport(stop_for_a_minute);
}

fn stop_for_a_minute(transport: &str) {
    let hosts = joined(1);
    let start = |host| Actor::with(host, &[("TRANSPORTS", transport)]);
    let [sender, receiver] = hosts.each_ref().map(start);
    sender.meets("peer", &receiver);
    let key = receiver.ask(&format!("register {}", 64 * MIB));
    receiver.stop();
    let before = hosts[0].sent(0);
    sender.tell(&format!("put-and-get peer {key}"));
    std::thread::sleep(Duration::from_secs(60));
    assert!(
        hosts[0].sent(0) - before < 32 * MIB as u64,
        "the socket never filled"
    );
    receiver.signal(Signal::CONT);
    sender.succeeds();
    assert_eq!(sender.ask("handler-calls"), "0");
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn either_of_two_rails_may_be_cut_and_is_used_again() {
    std::thread::scope(|scope| {
        for rail in [0, 1] {
            scope.spawn(move || cut_and_mend(rail));
        }
    });
}

fn cut_and_mend(rail: u8) {
    const COUNT: usize = 200;
    let hosts = joined(2);
    (0..2).for_each(|link| shape(&hosts, link, 200));
    let [sender, receiver] = hosts.each_ref().map(Actor::on);
    assert_eq!(sender.meets("peer", &receiver), "tcp/eth0 tcp/eth1");
    let key = receiver.ask("register 8");

    let before = hosts[0].sent(rail);
    receiver.tell(&format!("receive 0 {COUNT} {MIB}"));
    sender.tell(&format!("send-and-count peer {key} {COUNT} {MIB}"));
    eventually("traffic", || hosts[0].sent(rail) > before + 4 * MIB as u64);
    hosts[0].cut(rail);
    sender.succeeds();
    receiver.succeeds();
    assert_eq!(receiver.ask("first-word"), COUNT.to_string());
    assert_eq!(sender.ask("lanes peer"), format!("tcp/eth{}", 1 - rail));

    hosts[0].mend(rail);
    let before = hosts[0].sent(rail);
    eventually("the rail's return", || {
        sender.sends_to("peer", &receiver);
        hosts[0].sent(rail) > before + 4 * MIB as u64
    });
    assert_eq!(sender.ask("handler-calls"), "0");
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn what_a_cut_rail_held_is_sent_again_while_both_programs_compute() {
    std::thread::scope(|scope| {
        for rail in [0, 1] {
            scope.spawn(move || cut_while_computing(rail));
        }
    });
}

fn cut_while_computing(rail: u8) {
    let hosts = joined(2);
    (0..2).for_each(|link| shape(&hosts, link, 200));
    let [sender, receiver] = hosts.each_ref().map(Actor::on);
    assert_eq!(sender.meets("peer", &receiver), "tcp/eth0 tcp/eth1");
    let key = receiver.ask(&format!("register {}", 128 * MIB));
    sender.does("compute");
    receiver.does("compute");

    let before = hosts[0].sent(rail);
    sender.does(&format!("start-filling peer {key}"));
    eventually("traffic", || hosts[0].sent(rail) > before + 4 * MIB as u64);
    hosts[0].cut(rail);
    eventually("the last put", || receiver.ask("first-word") == "1");
    receiver.does("check-filled");
    assert_eq!(sender.ask("settle"), "succeeded succeeded");
    assert_eq!(sender.ask("handler-calls"), "0");
}
