//! Checks of deaths, stops and cut links.

use crate::Fabric;
use crate::actor::{Actor, MIB};
use polyrail_testkit::{Host, eventually};
use rustix::process::{Pid, Signal, kill_process};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Shorter than the timeout, so the death itself was seen.
const PROMPT: Duration = Duration::from_secs(10);

/// Kills `victim` while `survivor` waits for its requests, and gives how those ended.
fn kill(what: &str, victim: &Actor, survivor: &Actor) -> String {
    survivor.tell("settle");
    let start = Instant::now();
    victim.signal(Signal::KILL);
    let ends = survivor.answer();
    println!(
        "killed {what}: every request ended after {:.1?}",
        start.elapsed()
    );
    assert!(start.elapsed() < PROMPT);
    ends
}

/// One process outlives peers that are killed at every stage, and keeps talking to another.
pub fn deaths(fabric: &Fabric) {
    let [survivor, other] = [(); 2].map(|()| Actor::on(fabric));
    survivor.meets("other", &other);
    other.connect("survivor", &survivor);
    let met = || {
        let victim = Actor::on(fabric);
        survivor.meets("victim", &victim);
        victim
    };

    let victim = met();
    let key = victim.ask(&format!("register {}", 32 * MIB));
    victim.connect("survivor", &survivor);
    victim.does("start-large-send survivor");
    victim.sends_to("survivor", &survivor);
    victim.stop();
    survivor.does("start-large-receive");
    survivor.does(&format!("start-each-kind victim {key}"));
    // Whoever else is in the middle of a transfer must not suffer.
    survivor.tell(&format!("receive 2 20 {MIB}"));
    other.does(&format!("send survivor 2 20 {MIB}"));
    assert_eq!(survivor.answer(), "ok");
    let ends = kill("mid-transfer", &victim, &survivor);
    let ends = Vec::from_iter(ends.split(' '));
    // A device, or the shm provider, needs no running peer for the large receive, the get and the put.
    let needs_peer = |index: &usize| ![0, 4, 6].contains(index) || ends[*index] != "succeeded";
    assert!(
        (0..8)
            .filter(needs_peer)
            .all(|index| ends[index] == "PeerFailed"),
        "{ends:?}"
    );
    assert!(survivor.ask("send victim 1 1 8").starts_with("error"));

    let victim = Actor::on(fabric);
    let address = victim.ask("address");
    victim.stop();
    survivor.does(&format!("connect victim {address}"));
    survivor.does("start-large-send victim");
    let end = kill("during wire-up", &victim, &survivor);
    assert!(["PeerFailed", "Unreachable"].contains(&&*end), "{end}");

    let victim = met();
    let child = Pid::from_raw(victim.ask("fork").parse().unwrap()).unwrap();
    survivor.sends_to("victim", &victim);
    survivor.does("start-large-send victim");
    // Lets the survivor fall asleep.
    sleep(Duration::from_millis(300));
    let end = kill("with a forked child alive", &victim, &survivor);
    kill_process(child, Signal::KILL).unwrap();
    assert_eq!(end, "PeerFailed");

    drop(met());
    let idle = eventually("the handler", || survivor.ask("handler-calls") == "4");
    println!("killed while idle: the handler ran after {idle:.1?}");
    assert!(idle < PROMPT);

    let victim = met();
    victim.stop();
    survivor.does("start-large-send victim");
    survivor.does("start-close victim");
    assert!(kill("during a close", &victim, &survivor).starts_with("PeerFailed"));
    survivor.sends_to("other", &other);
}

pub fn a_stopped_peer_is_not_dead(fabric: &Fabric) {
    let fabric = fabric.with("POLYRAIL_OFI_TIMEOUT", "3s");
    let [sender, receiver] = [(); 2].map(|()| Actor::on(&fabric));
    sender.meets("peer", &receiver);
    let key = receiver.ask(&format!("register {}", 8 * MIB));
    receiver.stop();
    sender.tell(&format!("put-and-get peer {key}"));
    sleep(Duration::from_secs(5));
    receiver.signal(Signal::CONT);
    assert_eq!(sender.answer(), "ok");
    assert_eq!(sender.ask("handler-calls"), "0");
}

/// For a provider that runs over IP, on the default timeout.
pub fn a_silent_machine_is_noticed(fabric: &Fabric) {
    let machines = [(); 2].map(|()| fabric.on(Host::machine()));
    let near = machines[0].host();
    near.join(machines[1].host(), 0);
    let [busy, its_peer, idle, other] = [0, 1, 0, 1].map(|side| Actor::on(&machines[side]));
    busy.meets("peer", &its_peer);
    idle.meets("peer", &other);
    its_peer.tell(&format!("receive 1 1000000 {MIB}"));
    busy.tell(&format!("send peer 1 1000000 {MIB}"));
    let before = near.sent(0);
    eventually("traffic", || near.sent(0) > before + 8 * MIB as u64);

    near.cut(0);
    let start = Instant::now();
    let error = busy.answer();
    println!("a busy link failed after {:.1?}: {error}", start.elapsed());
    assert!(error.contains("ofi.timeout"), "{error}");
    eventually("the handler", || idle.ask("handler-calls") == "1");
    println!("an idle link had failed after {:.1?}", start.elapsed());
    assert!(start.elapsed() < Duration::from_secs(40));
}

/// No signal handler is left and no library's code is changed, after all kinds of traffic.
pub fn the_process_is_left_as_it_was(fabric: &Fabric) {
    let [user, peer] = [(); 2].map(|()| Actor::on(fabric));
    user.meets("peer", &peer);
    peer.meets("user", &user);
    let plain = Actor::on(&fabric.with("POLYRAIL_TRANSPORTS", "shm"));
    let handlers = |actor: &Actor| {
        let status = actor.proc_file("status");
        let mask = status.lines().find_map(|it| it.strip_prefix("SigCgt:"));
        // The C library takes two real-time signals once there is a thread.
        u64::from_str_radix(mask.unwrap().trim(), 16).unwrap() & 0x7fff_ffff
    };
    assert_eq!(handlers(&user), handlers(&plain));

    // A page of a file's code that has been written to is counted as anonymous.
    let (maps, mut code) = (user.proc_file("smaps"), None);
    for line in maps.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["Anonymous:", size, _] => {
                assert!(code.is_none() || size == "0", "{code:?} is patched")
            }
            [range, rights, _, _, _, ref file @ ..] if range.contains('-') => {
                code = file.first().copied().filter(|_| rights.contains('x'));
            }
            _ => {}
        }
    }
    assert!(maps.contains("libfabric"));
}
