//! A peer is killed.

use crate::actor::{Actor, MIB};
use polyrail_testkit::eventually;
use rustix::process::{Pid, Signal, kill_process};
use std::time::{Duration, Instant};

const TRANSPORTS: [&str; 3] = ["shm", "tcp", "tls"];
/// Shorter than any timeout, so the death itself was seen.
const PROMPT: Duration = Duration::from_secs(10);

/// Kills `victim` while `survivor` waits for its requests, and gives how those ended.
fn kill(what: &str, victim: &Actor, survivor: &Actor) -> String {
    survivor.tell("settle");
    let start = Instant::now();
    victim.signal(Signal::KILL);
    let ends = survivor.answer();
    println!("{what}: every request ended after {:.1?}", start.elapsed());
    assert!(start.elapsed() < PROMPT);
    ends
}

fn assert_goes_on(survivor: &Actor, transport: &str) {
    let lanes = survivor.meets("newcomer", &Actor::local(transport));
    assert!(lanes.starts_with(transport), "{lanes}");
}

#[test]
fn mid_transfer_every_request_fails_and_other_peers_go_on() {
    for transport in TRANSPORTS {
        let [survivor, victim, other] = [(); 3].map(|()| Actor::local(transport));
        survivor.meets("victim", &victim);
        survivor.meets("other", &other);
        let key = victim.ask(&format!("register {}", 32 * MIB));
        victim.connect("survivor", &survivor);
        victim.does("start-large-send survivor");
        victim.sends_to("survivor", &survivor);
        victim.stop();

        survivor.does("start-large-receive");
        survivor.does(&format!("start-each-kind victim {key}"));
        let ends = kill(transport, &victim, &survivor);
        let (receive, rest) = ends.split_once(' ').unwrap();
        // On shm a receiver can read the whole message from a stopped sender before it dies.
        let was_read = transport == "shm" && receive == "succeeded";
        assert!(was_read || receive == "PeerFailed", "{transport}: {ends}");
        assert_eq!(rest, ["PeerFailed"; 7].join(" "), "{transport}");
        assert!(survivor.ask("send victim 1 1 8").starts_with("error"));
        survivor.sends_to("other", &other);
        assert_eq!(survivor.ask("handler-calls"), "1");
        assert_goes_on(&survivor, transport);
    }
}

#[test]
fn during_wire_up() {
    for transport in TRANSPORTS {
        let [survivor, victim] = [(); 2].map(|()| Actor::local(transport));
        victim.stop();
        survivor.connect("victim", &victim);
        survivor.does("start-large-send victim");
        let end = kill(transport, &victim, &survivor);
        assert!(["PeerFailed", "Unreachable"].contains(&&*end), "{end}");
        assert_eq!(survivor.ask("handler-calls"), "1");
        assert_goes_on(&survivor, transport);
    }
}

#[test]
fn during_a_close() {
    for transport in TRANSPORTS {
        let [survivor, victim] = [(); 2].map(|()| Actor::local(transport));
        survivor.meets("victim", &victim);
        let key = victim.ask(&format!("register {}", 32 * MIB));
        victim.stop();
        survivor.does(&format!("start-each-kind victim {key}"));
        survivor.does("start-close victim");
        let ends = kill(transport, &victim, &survivor);
        let ends = Vec::from_iter(ends.split(' '));
        assert!(
            ends.len() == 8 && !ends[..7].contains(&"succeeded"),
            "{ends:?}"
        );
        assert_goes_on(&survivor, transport);
    }
}

#[test]
fn while_we_sleep() {
    for transport in TRANSPORTS {
        let [survivor, victim] = [(); 2].map(|()| Actor::local(transport));
        survivor.meets("victim", &victim);
        survivor.does("start-large-send victim");
        survivor.tell("settle");
        survivor.sleeps();
        // Lets timers from the traffic run out, so that only the death can wake it.
        std::thread::sleep(Duration::from_millis(600));
        assert_eq!(kill(transport, &victim, &survivor), "PeerFailed");
    }
}

#[test]
fn a_forked_child_neither_harms_its_parent_nor_hides_its_death() {
    struct Orphan(Pid);
    impl Drop for Orphan {
        fn drop(&mut self) {
            kill_process(self.0, Signal::KILL).unwrap();
        }
    }
    for transport in TRANSPORTS {
        let [survivor, parent] = [(); 2].map(|()| Actor::local(transport));
        survivor.meets("parent", &parent);
        let _child = Orphan(Pid::from_raw(parent.ask("fork").parse().unwrap()).unwrap());
        survivor.sends_to("parent", &parent);
        parent.meets("survivor", &survivor);
        survivor.does("start-large-send parent");
        assert_eq!(kill(transport, &parent, &survivor), "PeerFailed");
    }
}

#[test]
fn an_idle_endpoint_hears_of_it() {
    for transport in TRANSPORTS {
        let [survivor, victim] = [(); 2].map(|()| Actor::local(transport));
        survivor.meets("victim", &victim);
        drop(victim);
        assert!(eventually("the handler", || survivor.ask("handler-calls") == "1") < PROMPT);
        assert_eq!(survivor.ask("failed-peers"), "1");
    }
}
