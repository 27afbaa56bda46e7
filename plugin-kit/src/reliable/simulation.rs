//! Two protocols on a seeded network that loses, repeats and reorders packets.

use super::link::WINDOW;
use super::protocol::{Event, Name, Protocol, Wire};
use polyrail_plugin_api::{Flow, Result, Sent};

const PATIENCE: u32 = 10;
const TICKS_PER_SWEEP: u32 = 500;
const BUFFERS: usize = 100;

/// Its address is its index, which is also its nonce.
struct Cable {
    index: u8,
    outbox: Vec<Vec<u8>>,
    buffers_out: usize,
}

impl Wire for Cable {
    type Route = ();
    type Packet = Vec<u8>;
    const TIMEOUT_SETTING: &str = "cable.timeout";

    fn address(&self) -> Vec<u8> {
        vec![self.index]
    }

    fn route(&mut self, address: &[u8]) -> Result<((), u64)> {
        Ok(((), address[0].into()))
    }

    fn compose(
        &mut self,
        urgent: bool,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Option<Vec<u8>> {
        (urgent || self.buffers_out < BUFFERS).then(|| {
            let mut packet = vec![0; length];
            write(&mut packet);
            self.buffers_out += 1;
            packet
        })
    }

    fn transmit(&mut self, (): &(), packet: &mut Vec<u8>) {
        self.outbox.push(packet.clone());
    }

    fn recycle(&mut self, _: Vec<u8>) {
        self.buffers_out -= 1;
    }
}

#[derive(Debug, PartialEq)]
enum Heard {
    Opened,
    Number(u32),
    Lost(String),
}

struct Side {
    protocol: Protocol<Cable>,
    heard: Vec<Heard>,
    /// Its application makes calls. Its helper runs either way.
    attentive: bool,
    sent: u32,
}

impl Side {
    fn send_up_to(&mut self, name: Name, count: u32) {
        while self.sent < count {
            let number = self.sent.to_le_bytes();
            let fill = |target: &mut [u8]| target.copy_from_slice(&number);
            match self.protocol.send(name, b"h", 4, fill) {
                Ok(Sent::Taken) => self.sent += 1,
                _ => break,
            }
        }
    }

    fn take_in(&mut self, packets: Vec<Vec<u8>>) {
        let mut hear = |_, event: Event<'_>| {
            self.heard.push(match event {
                Event::Opened => Heard::Opened,
                Event::Lost(reason, _) => Heard::Lost(reason.into()),
                Event::Message(header, payload) => {
                    assert_eq!(header, b"h");
                    Heard::Number(u32::from_le_bytes(payload.try_into().unwrap()))
                }
            });
            Flow::MORE
        };
        for packet in packets {
            if let Some((name, header, payload)) = self.protocol.receive(&packet, self.attentive) {
                hear(name, Event::Message(header, payload));
            }
        }
        while self.attentive && self.protocol.deliver(&mut hear).is_some() {}
    }

    fn numbers(&self) -> Vec<u32> {
        let number = |heard: &Heard| match heard {
            Heard::Number(number) => Some(*number),
            _ => None,
        };
        self.heard.iter().filter_map(number).collect()
    }

    fn loss(&self) -> Option<&str> {
        match self.heard.last()? {
            Heard::Lost(reason) => Some(reason),
            _ => None,
        }
    }
}

struct Network {
    sides: [Side; 2],
    name: Name,
    random: fastrand::Rng,
    loss: f64,
    /// The chance that a packet is repeated, and that a burst is shuffled.
    disorder: f64,
    ticks: u32,
    packets: Vec<Vec<u8>>,
}

impl Network {
    /// Side 0 opens a link to the interface whose nonce is `target`.
    fn new(seed: u64, loss: f64, disorder: f64, target: u8) -> Self {
        let mut sides = [0, 1].map(|index| {
            let cable = Cable {
                index,
                outbox: Vec::new(),
                buffers_out: 0,
            };
            Side {
                protocol: Protocol::new(cable, index.into(), PATIENCE),
                heard: Vec::new(),
                attentive: true,
                sent: 0,
            }
        });
        Self {
            name: sides[0].protocol.open(&[target]).unwrap(),
            sides,
            random: fastrand::Rng::with_seed(seed),
            loss,
            disorder,
            ticks: 0,
            packets: Vec::new(),
        }
    }

    fn step(&mut self) {
        self.ticks += 1;
        for from in [0, 1] {
            let mut burst = Vec::new();
            for packet in std::mem::take(&mut self.sides[from].protocol.wire.outbox) {
                let copies = 1 + usize::from(self.random.f64() < self.disorder);
                let copies = (0..copies).filter(|_| self.random.f64() >= self.loss);
                burst.extend(copies.map(|_| packet.clone()));
                self.packets.push(packet);
            }
            if self.random.f64() < self.disorder {
                self.random.shuffle(&mut burst);
            }
            let to = &mut self.sides[1 - from];
            to.take_in(burst);
            to.protocol.tick();
            if self.ticks.is_multiple_of(TICKS_PER_SWEEP) {
                to.protocol.sweep();
            }
        }
    }

    /// Runs for longer than any timeout, with side 0 sending up to `count` messages.
    fn run(&mut self, count: u32) {
        for _ in 0..TICKS_PER_SWEEP * (PATIENCE + 3) {
            self.sides[0].send_up_to(self.name, count);
            self.step();
        }
    }
}

#[test]
fn both_directions_arrive_once_and_in_order_on_a_bad_network() {
    for (seed, loss) in (0..12).zip([0., 0.05, 0.2].into_iter().cycle()) {
        let mut network = Network::new(seed, loss, 0.1, 1);
        while network.sides.iter().any(|side| side.numbers().len() < 1000) {
            network.sides[0].send_up_to(network.name, 1000);
            network.sides[1].send_up_to(network.name ^ 1, 1000);
            network.sides[1].attentive = network.random.bool();
            network.step();
            assert!(network.ticks < 20_000, "seed {seed} stalled");
        }
        for side in &network.sides {
            assert_eq!(side.numbers(), Vec::from_iter(0..1000), "seed {seed}");
        }
    }
}

#[test]
fn a_loss_costs_about_one_packet() {
    let data_packets = |loss| {
        let mut network = Network::new(1, loss, 0., 1);
        network.run(4000);
        assert_eq!(network.sides[1].numbers().len(), 4000);
        network
            .packets
            .iter()
            .filter(|packet| packet[0] == 1)
            .count()
    };
    assert_eq!(data_packets(0.), 4000);
    assert!((4150..4400).contains(&data_packets(0.05)));
}

#[test]
fn an_absent_application_is_neither_dead_nor_flooded() {
    let mut network = Network::new(2, 0.05, 0., 1);
    network.sides[1].attentive = false;
    network.run(500);
    assert_eq!(u64::from(network.sides[0].sent), WINDOW);
    assert_eq!(network.sides[0].heard, []);
    network.sides[1].attentive = true;
    network.run(500);
    assert_eq!(network.sides[1].numbers(), Vec::from_iter(0..500));
}

#[test]
fn what_was_sent_arrives_before_the_close_and_nothing_is_left() {
    for seed in 0..8 {
        let mut network = Network::new(seed, 0.2, 0.1, 1);
        while network.sides[0].sent < 50 {
            network.step();
            network.sides[0].send_up_to(network.name, 50);
        }
        network.sides[0].protocol.close(network.name);
        network.run(0);
        assert_eq!(network.sides[1].numbers(), Vec::from_iter(0..50));
        assert!(network.sides[1].loss().is_some());
        network.run(0);
        for side in &network.sides {
            assert!(!side.protocol.needs_sweeps() && !side.protocol.needs_ticks());
            assert_eq!(side.protocol.wire.buffers_out, 0);
        }
    }
}

#[test]
fn delivery_is_confirmed_with_no_call_by_the_peer_and_never_too_soon() {
    for seed in 0..8 {
        let mut network = Network::new(seed, 0.2, 0.1, 1);
        network.sides[1].attentive = false;
        let delivered = |network: &mut Network| {
            let position = network.sides[0].protocol.delivery(network.name).unwrap();
            assert_eq!(position.sent, network.sides[0].sent.into());
            position.delivered
        };
        while delivered(&mut network) < 30 {
            network.sides[0].send_up_to(network.name, 30);
            network.step();
            assert!(network.ticks < 20_000, "seed {seed} stalled");
        }
        network.loss = 1.;
        network.sides[1].attentive = true;
        network.run(40);
        assert!(network.sides[0].loss().is_some());
        assert_eq!(delivered(&mut network), 30);
        assert_eq!(network.sides[1].numbers(), Vec::from_iter(0..30));
    }
}

#[test]
fn a_peer_that_closes_confirms_what_it_had() {
    let mut network = Network::new(6, 0., 0., 1);
    network.run(1);
    network.sides[0].send_up_to(network.name, 3);
    let [near, far] = &mut network.sides;
    far.take_in(std::mem::take(&mut near.protocol.wire.outbox));
    far.protocol.close(network.name ^ 1);
    near.take_in(std::mem::take(&mut far.protocol.wire.outbox));
    assert!(near.loss().is_some());
    assert_eq!(near.protocol.delivery(network.name).unwrap().delivered, 3);
}

#[test]
fn a_silent_peer_is_lost() {
    let mut network = Network::new(3, 0., 0., 1);
    network.run(1);
    network.loss = 1.;
    network.run(2);
    for side in &network.sides {
        assert!(side.loss().unwrap().contains("cable.timeout"));
    }
}

#[test]
fn an_abandoned_link_ends_with_no_timeout_and_tells_a_peer_that_hears() {
    for is_heard in [false, true] {
        let mut network = Network::new(3, 0., 0., 1);
        network.run(1);
        network.loss = 1.;
        network.sides[0].send_up_to(network.name, 5);
        network.step();
        network.loss = f64::from(!is_heard);
        network.sides[0].protocol.abandon(network.name);
        assert_eq!(network.sides[0].protocol.wire.buffers_out, 0);
        let late = (network.sides[0].protocol).send(network.name, b"late", 0, |_| {});
        assert!(late.is_err() && network.sides[0].protocol.route(network.name).is_none());
        // Timeouts are counted in sweeps.
        (0..400).for_each(|_| network.sides[0].protocol.tick());
        assert!(!network.sides[0].protocol.has_live_links());
        network.step();
        assert_eq!(network.sides[1].numbers(), [0]);
        assert_eq!(network.sides[1].loss(), is_heard.then_some(super::CLOSED));
    }
}

#[test]
fn sleeping_through_idle_ticks_changes_no_retry() {
    let [awake, asleep] = [false, true].map(|sleeps| {
        let mut network = Network::new(3, 0., 0., 1);
        network.run(1);
        let side = &mut network.sides[0];
        side.send_up_to(network.name, 2);
        let (mut retries, mut wakings, mut now) = (Vec::new(), 0, 0);
        while retries.len() < 12 {
            let idle = if sleeps {
                side.protocol.idle_ticks()
            } else {
                0
            };
            side.protocol.skip_ticks(idle);
            side.protocol.wire.outbox.clear();
            side.protocol.tick();
            (now, wakings) = (now + idle + 1, wakings + 1);
            retries.extend(side.protocol.wire.outbox.iter().map(|_| now));
        }
        (retries, wakings)
    });
    assert_eq!(awake.0, asleep.0);
    assert!(awake.1 > 1000 && asleep.1 < 20, "{awake:?}, {asleep:?}");
}

#[test]
fn an_open_meant_for_an_earlier_interface_is_ignored() {
    let mut network = Network::new(4, 0., 0., 7);
    network.run(1);
    assert_eq!(network.sides[1].heard, []);
    assert!(network.sides[0].loss().is_some());
}

#[test]
fn damaged_packets_cause_no_panic() {
    let mut network = Network::new(5, 0.05, 0., 1);
    network.run(300);
    for _ in 0..50_000 {
        let mut packet = network.random.choice(&network.packets).unwrap().clone();
        let place = network.random.usize(..packet.len());
        match network.random.u8(..4) {
            0 => packet.truncate(place),
            // Another kind would soon close the link, and leave nothing to test.
            _ => packet[place.max(1)] = network.random.u8(..),
        }
        for side in &mut network.sides {
            side.protocol.receive(&packet, false);
            side.protocol.deliver(&mut |_, _| Flow::MORE);
        }
    }
    assert!(network.sides[1].protocol.has_live_links());
}
