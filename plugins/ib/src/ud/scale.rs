//! The datagram protocol and the sharing of queue pairs, between one rank and 4,096 peers on a
//! simulated fabric. `cargo test -p polyrail-ib --lib scale -- --nocapture` prints the figures.

use super::seats::Seats;
use crate::datagram::{Event, Name, Sizes};
use polyrail_plugin_api::{Flow, Result, Sent};
use polyrail_plugin_kit::reliable::{Protocol, Wire};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};

const PEERS: usize = 4096;
const PAIRS: usize = 512;
/// A step is 10 µs, in which the rank takes this many packets. The fabric brings them at once.
const RATE: usize = 40;
const STEPS_PER_TICK: usize = 400;
const TICKS_PER_SWEEP: usize = 500;

struct Counting;

thread_local!(static FREED: Cell<usize> = const { Cell::new(0) });

// SAFETY: it passes each call on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn sizes() -> Sizes {
    super::sizes(4096, 4096)
}

/// Its address is its index. Routes and packets are as large as a device's.
struct Cable {
    index: usize,
    outbox: Vec<(usize, Vec<u8>)>,
    held: usize,
    most_held: usize,
}

fn nonce(index: usize) -> u64 {
    (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Wire for Cable {
    type Route = [usize; 3];
    type Packet = Vec<u8>;
    const TIMEOUT_SETTING: &str = "ib.timeout";

    fn address(&self) -> Vec<u8> {
        self.index.to_le_bytes().into()
    }

    fn route(&mut self, address: &[u8]) -> Result<([usize; 3], u64)> {
        let index = usize::from_le_bytes(address.try_into().unwrap());
        Ok(([index; 3], nonce(index)))
    }

    fn spare(&self) -> usize {
        sizes().sends.saturating_sub(self.held)
    }

    fn compose(
        &mut self,
        urgent: bool,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Option<Vec<u8>> {
        (urgent || self.spare() > 0).then(|| {
            self.held += 1;
            self.most_held = self.most_held.max(self.held);
            let mut packet = vec![0; length];
            write(&mut packet);
            packet
        })
    }

    fn transmit(&mut self, route: &[usize; 3], packet: &mut Vec<u8>) {
        self.outbox.push((route[0], packet.clone()));
    }

    fn recycle(&mut self, _: Vec<u8>) {
        self.held -= 1;
    }
}

struct Node {
    protocol: Protocol<Cable>,
    inbox: VecDeque<Vec<u8>>,
    /// The links that it has messages for, each with its next number and its last.
    wishes: VecDeque<(Name, u32, u32)>,
    received: usize,
    is_stopped: bool,
}

/// Node 0 is the rank.
struct Fabric {
    nodes: Vec<Node>,
    /// The nodes that have something to do.
    awake: BTreeSet<usize>,
    /// The rank's link to each peer.
    links: Vec<Name>,
    /// The number of the next message on each link, by its receiver's name.
    expected: rustc_hash::FxHashMap<Name, u32>,
    seats: Seats<Name>,
    most_seats: usize,
    steps: usize,
    packets: usize,
    dropped: usize,
}

impl Fabric {
    /// The rank has opened a link to each peer, as fast as it takes their answers.
    fn new() -> Self {
        let node = |index| {
            let cable = Cable {
                index,
                outbox: Vec::new(),
                held: 0,
                most_held: 0,
            };
            Node {
                protocol: Protocol::new(cable, nonce(index), 15),
                inbox: VecDeque::new(),
                wishes: VecDeque::new(),
                received: 0,
                is_stopped: false,
            }
        };
        let mut fabric = Self {
            nodes: (0..=PEERS).map(node).collect(),
            awake: BTreeSet::new(),
            links: vec![0],
            expected: Default::default(),
            seats: Seats::new(PAIRS),
            most_seats: 0,
            steps: 0,
            packets: 0,
            dropped: 0,
        };
        for peer in 1..=PEERS {
            let link = fabric.nodes[0].protocol.open(&peer.to_le_bytes()).unwrap();
            fabric.links.push(link);
            (peer % RATE == 0).then(|| fabric.step());
        }
        (0..4).for_each(|_| fabric.step());
        (fabric.steps, fabric.packets) = (0, 0);
        fabric
    }

    fn wish(&mut self, from: usize, name: Name, count: u32) {
        self.nodes[from].wishes.push_back((name, 0, count));
        self.awake.insert(from);
    }

    fn step(&mut self) {
        self.steps += 1;
        self.awake.insert(0);
        let mut sent = Vec::new();
        for index in std::mem::take(&mut self.awake) {
            if !self.nodes[index].is_stopped {
                self.take_in(index);
                self.nodes[index].send();
                sent.append(&mut self.nodes[index].protocol.wire.outbox);
            }
        }
        for (to, packet) in sent {
            self.packets += 1;
            match self.nodes[to].inbox.len() < sizes().receives.most {
                true => self.nodes[to].inbox.push_back(packet),
                false => self.dropped += 1,
            }
            self.awake.insert(to);
        }
    }

    /// A peer that is granted a queue pair uses it until that is recalled.
    fn take_in(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        for packet in node.inbox.drain(..RATE.min(node.inbox.len())) {
            node.protocol.receive(&packet, false);
        }
        if !node.inbox.is_empty() {
            self.awake.insert(index);
        }
        let mut recalled = Vec::new();
        let mut hear = |name, event: Event<'_>| {
            if let Event::Message(_, payload) = event {
                let expected = self.expected.entry(name).or_default();
                assert_eq!(payload, expected.to_le_bytes());
                recalled
                    .extend((crate::datagram::is_aside(name) && *expected == 1).then_some(name));
                (*expected, node.received) = (*expected + 1, node.received + 1);
            }
            Flow::MORE
        };
        while node.protocol.deliver(&mut hear).is_some() {}
        recalled
            .into_iter()
            .for_each(|name| node.protocol.close(name));
        let mut serve = |name, event: Event<'_>| match event {
            Event::Message(..) => self.seats.request(name).then_some(name),
            Event::Lost(..) => self.seats.release(name),
            Event::Opened => None,
        };
        while let Some(granted) = node.protocol.deliver_aside(&mut serve) {
            node.wishes.extend(granted.map(|name| (name, 0, 1)));
        }
        while let Some(name) = self.seats.next_to_leave() {
            node.wishes.push_back((name, 1, 2));
        }
        self.most_seats = self.most_seats.max(self.seats.taken());
    }

    fn tick(&mut self) {
        for (index, node) in self.nodes.iter_mut().enumerate() {
            if node.protocol.needs_ticks() && !node.is_stopped {
                node.protocol.tick();
                self.awake.insert(index);
            }
        }
    }

    fn run(&mut self, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) {
            assert!(self.steps < STEPS_PER_TICK * TICKS_PER_SWEEP, "it stalled");
            self.step();
            self.steps
                .is_multiple_of(STEPS_PER_TICK)
                .then(|| self.tick());
        }
    }

    fn received_by_peers(&self) -> usize {
        self.expected.values().sum::<u32>() as usize - self.nodes[0].received
    }

    fn resent(&self) -> u64 {
        self.nodes.iter().map(|it| it.protocol.resent()).sum()
    }

    /// Prints the figures, and gives the bytes that the rank's protocol had for each peer.
    fn report(mut self, what: &str) -> usize {
        let (resent, rank) = (self.resent(), self.nodes.swap_remove(0).protocol);
        let (buffers, before) = (rank.wire.most_held, FREED.get());
        drop(rank);
        let bytes = (FREED.get() - before) / PEERS;
        println!(
            "{what}: {:.1} ms, {} packets, {} dropped, {resent} resent; the rank had {buffers} send \
            buffers, {} queue pairs, and {bytes} B for each peer",
            self.steps as f64 / 100.,
            self.packets,
            self.dropped,
            self.most_seats
        );
        bytes
    }
}

impl Node {
    fn send(&mut self) {
        let mut left = RATE;
        for _ in 0..self.wishes.len().min(4 * RATE) {
            let Some((name, mut next, end)) = self.wishes.pop_front() else {
                break;
            };
            while next < end && left > 0 {
                let fill = |room: &mut [u8]| room.copy_from_slice(&next.to_le_bytes());
                if self.protocol.send(name, b"h", 4, fill).unwrap() != Sent::Taken {
                    break;
                }
                (next, left) = (next + 1, left - 1);
            }
            self.wishes
                .extend((next < end).then_some((name, next, end)));
            if left == 0 {
                break;
            }
        }
    }
}

#[test]
fn a_fan_out_of_more_messages_than_buffers_waits_for_no_timer() {
    let mut fabric = Fabric::new();
    (1..=PEERS).for_each(|peer| fabric.wish(0, fabric.links[peer], 4));
    while fabric.received_by_peers() < 4 * PEERS {
        fabric.step();
        assert!(fabric.steps < 20_000, "it waits for a tick");
    }
    assert_eq!(fabric.resent(), 0);
    assert!(fabric.report("4 messages to each") < 700);
}

#[test]
fn a_fan_in_sends_each_message_about_once_more_at_most() {
    const EACH: usize = 16;
    let mut fabric = Fabric::new();
    (1..=PEERS).for_each(|peer| fabric.wish(peer, fabric.links[peer] ^ 1, EACH as u32));
    fabric.run(|it| it.nodes[0].received == EACH * PEERS);
    assert!(fabric.dropped > 0 && fabric.resent() < (EACH * PEERS) as u64);
    assert!(fabric.report("16 messages from each") < 700);
}

#[test]
fn every_peer_gets_a_queue_pair_in_turn() {
    let mut fabric = Fabric::new();
    for peer in 1..=PEERS {
        let aside = fabric.nodes[peer]
            .protocol
            .open_aside(&0_usize.to_le_bytes());
        fabric.wish(peer, aside.unwrap(), 1);
    }
    fabric.run(|it| it.expected.len() == PEERS);
    assert_eq!(fabric.most_seats, PAIRS);
    fabric.report("a queue pair for each");
}

#[test]
fn stopped_peers_do_not_hold_every_buffer() {
    let mut fabric = Fabric::new();
    for peer in 1..=400 {
        fabric.nodes[peer].is_stopped = true;
        fabric.wish(0, fabric.links[peer], 64);
    }
    (0..200).for_each(|_| fabric.step());
    fabric.wish(0, fabric.links[PEERS], 1000);
    fabric.run(|it| it.received_by_peers() == 1000);
    assert!(fabric.nodes[0].protocol.wire.spare() > 0);
}

#[test]
fn an_idle_rank_checks_few_peers_at_a_time_and_each_in_the_end() {
    let mut fabric = Fabric::new();
    fabric.nodes[7].is_stopped = true;
    let mut lost = Vec::new();
    for _ in 0..PEERS / 128 + 20 {
        let rank = &mut fabric.nodes[0].protocol;
        rank.sweep();
        assert!(rank.wire.outbox.len() <= 130);
        rank.deliver(&mut |name, _| (lost.push(name), Flow::MORE).1);
        (0..8).for_each(|_| fabric.step());
    }
    assert_eq!(lost, [fabric.links[7]]);
}
