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

/// The port that the connection in a line of `ss` was dialled from.
fn dialled_from(line: &str) -> Option<u16> {
    let port = |word: &str| word.rsplit_once(':')?.1.parse().ok();
    line.split_whitespace().take(4).filter_map(port).max()
}

fn ports(host: &Host) -> Vec<u16> {
    let list = host.sh("ss -Htn state established");
    list.lines().filter_map(dialled_from).collect()
}

/// Has a host answer one connection's packets with a verdict of nftables.
fn refuse(host: &Host, port: u16, verdict: &str) {
    host.sh(&format!(
        "nft 'table inet refuse{port} {{
            chain arriving {{ type filter hook input priority 0; tcp sport {port} {verdict}; }}
        }}'"
    ));
}

/// The ports of the flows that have carried more than they would in a trial, and so were kept.
fn kept_flows(host: &Host, lane: u16) -> Vec<u16> {
    let list = host.sh("ss -HtniO state established");
    let kept = |line: &str| {
        let (_, rest) = line.split_once(" bytes_acked:")?;
        let bytes: usize = rest.split(' ').next()?.parse().ok()?;
        dialled_from(line).filter(|&port| port != lane && bytes > 3 * MIB)
    };
    list.lines().filter_map(kept).collect()
}

fn lose_a_flow_and_then_the_lane(hosts: &[Host; 2], lane: u16) {
    let three_flows = |lost| {
        let mut flows = Vec::new();
        eventually("busy flows", || {
            flows = kept_flows(&hosts[0], lane);
            flows.len() >= 3 && !flows.contains(&lost)
        });
        flows[0]
    };
    let flow = three_flows(lane);
    refuse(&hosts[1], flow, "reject with tcp reset");
    three_flows(flow);
    // The lane falls silent for longer than idle flows are kept.
    refuse(&hosts[1], lane, "drop");
}

fn loses_flows(transport: &str) {
    const BATCH: usize = 16;
    let (hosts, [sender, receiver]) = capped(transport);
    sender.connect("peer", &receiver);
    receiver.tell("receive 1 2000 1000");
    sender.does("send peer 1 2000 1000");
    receiver.succeeds();
    let [lane] = ports(&hosts[0])[..] else {
        panic!("small messages took more than one socket");
    };

    let key = receiver.ask("register 8");
    let start_batch = || {
        receiver.tell(&format!("receive 0 {BATCH} {MIB}"));
        sender.tell(&format!("send-and-count peer {key} {BATCH} {MIB}"));
    };
    let end_batch = || [&sender, &receiver].map(Actor::succeeds);
    // The traffic never pauses, and outlasts the faults however long they take to make.
    let mut batches = 1;
    start_batch();
    std::thread::scope(|scope| {
        let faults = scope.spawn(|| lose_a_flow_and_then_the_lane(&hosts, lane));
        let mut is_last = false;
        while !is_last {
            is_last = faults.is_finished();
            start_batch();
            end_batch();
            batches += 1;
        }
    });
    end_batch();
    assert_eq!(receiver.ask("first-word"), (batches * BATCH).to_string());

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
