//! A link that limits each flow. `cargo xtask bench flows` has the speeds.

use super::joined;
use crate::actor::{Actor, MIB};
use polyrail_testkit::{Caps, Host, eventually};

const CAPS: Caps = Caps {
    megabits: 40,
    flows: 8,
    is_first_slow: false,
};

fn capped(transport: &str) -> ([Host; 2], [Actor; 2]) {
    let hosts = joined(1);
    CAPS.apply(&hosts);
    let settings = [
        ("TRANSPORTS", transport),
        ("TCP_TIMEOUT", "6s"),
        ("TCP_PORT_RANGE", Caps::LISTENING_PORTS),
    ];
    let actors = hosts.each_ref().map(|host| Actor::with(host, &settings));
    (hosts, actors)
}

/// The port that each open connection was dialled from.
fn ports(host: &Host) -> Vec<u16> {
    let list = host.sh("ss -Htn state established");
    let port = |word: &str| word.rsplit_once(':')?.1.parse().ok();
    let dialled = |line: &str| line.split_whitespace().filter_map(port).max();
    list.lines().filter_map(dialled).collect()
}

/// Has a host answer one connection's packets with a verdict of nftables.
fn refuse(host: &Host, port: u16, verdict: &str) {
    host.sh(&format!(
        "nft 'table inet refuse{port} {{
            chain arriving {{ type filter hook input priority 0; tcp sport {port} {verdict}; }}
        }}'"
    ));
}

fn loses_flows(transport: &str) {
    const COUNT: usize = 96;
    let (hosts, [sender, receiver]) = capped(transport);
    sender.connect("peer", &receiver);
    receiver.tell("receive 1 2000 1000");
    sender.does("send peer 1 2000 1000");
    receiver.succeeds();
    let [lane] = ports(&hosts[0])[..] else {
        panic!("small messages took more than one socket");
    };

    let key = receiver.ask("register 8");
    receiver.tell(&format!("receive 0 {COUNT} {MIB}"));
    sender.tell(&format!("send-and-count peer {key} {COUNT} {MIB}"));
    for is_lane in [false, true] {
        let before = hosts[0].sent(0);
        eventually("busy flows", || {
            ports(&hosts[0]).len() >= 4 && hosts[0].sent(0) > before + 12 * MIB as u64
        });
        // The lane falls silent for longer than idle flows are kept.
        match ports(&hosts[0]).into_iter().find(|&port| port != lane) {
            Some(flow) if !is_lane => refuse(&hosts[1], flow, "reject with tcp reset"),
            _ => refuse(&hosts[1], lane, "drop"),
        }
    }
    sender.succeeds();
    receiver.succeeds();
    assert_eq!(receiver.ask("first-word"), COUNT.to_string());

    eventually("the idle flows' end", || {
        hosts.iter().all(|it| ports(it).len() == 1)
    });
    assert_eq!(sender.ask("flows peer"), "1");
    sender.sends_to("peer", &receiver);
    assert_eq!(sender.ask("handler-calls"), "0");
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn bulk_data_opens_flows_which_may_be_lost_and_are_given_up_when_idle() {
    std::thread::scope(|scope| {
        for transport in ["tcp", "tls"] {
            scope.spawn(move || loses_flows(transport));
        }
    });
}

/// The owner of the memory has no address of the peer that it answers, and nor has a client.
#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn one_put_and_the_answer_to_one_get_have_flows_whichever_end_can_dial() {
    let (hosts, [near, far]) = capped("tcp");
    let key = far.ask(&format!("register {}", 32 * MIB));
    let server = near.ask("listen 10.0.0.1:4000");
    near.tell("accept peer");
    far.does(&format!("dial peer {server}"));
    near.succeeds();
    near.does(&format!("put-and-get peer {key}"));
    for host in &hosts {
        let classes = host.sh("tc -s class show dev eth0");
        let sent = |line: &str| line.strip_prefix(" Sent ")?.split(' ').next()?.parse().ok();
        let busy = classes
            .lines()
            .filter_map(sent)
            .filter(|&bytes: &usize| bytes > MIB);
        // One of the classes is the whole link.
        assert!(busy.count() > 3, "{classes}");
    }
    eventually("the idle flows' end", || {
        hosts.iter().all(|it| ports(it).len() <= 1)
    });
    near.sends_to("peer", &far);
    assert_eq!([&near, &far].map(|it| it.ask("handler-calls")), ["0"; 2]);
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn a_peer_that_dies_with_flows_open_fails_once() {
    let (hosts, [sender, receiver]) = capped("tls");
    sender.connect("peer", &receiver);
    receiver.tell(&format!("receive 1 1000000 {MIB}"));
    sender.tell(&format!("send peer 1 1000000 {MIB}"));
    eventually("flows", || ports(&hosts[0]).len() >= 4);
    drop(receiver);
    assert!(sender.answer().contains("lost the peer"));
    eventually("the handler", || sender.ask("handler-calls") == "1");
    assert_eq!(sender.ask("failed-peers"), "1");
}
