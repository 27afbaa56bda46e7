//! Short fixed stories, each for one promise about rails.

use super::messages::Style;
use super::setup::Setup;
use super::world::{Pair, World};
use std::time::Duration;

const OUT: Pair = (0, 1);
const LONG: usize = 600_000;
const MOMENT: Duration = Duration::from_millis(50);

fn two_rails(transport: &'static str, threshold: &'static str) -> World {
    let mut setup = Setup::calm(transport, 2);
    setup.network = vec![("max_payload", "8k"), ("place", "50"), ("defer", "50")];
    setup.host = vec![("rendezvous.threshold", threshold)];
    let mut world = World::new(setup);
    world.open_rails();
    assert_eq!(world.devices_of(OUT).len(), 2);
    world
}

fn bytes_by_device(world: &World) -> [u64; 2] {
    [0, 1].map(|device| {
        let counters = world.network.counters(device);
        counters.message_bytes + counters.one_sided_bytes
    })
}

#[track_caller]
fn assert_shared(world: &mut World, start: impl Fn(&mut World)) {
    let before = bytes_by_device(world);
    for _ in 0..4 {
        start(world);
        world.settle(MOMENT);
        world.fence(0);
    }
    let after = bytes_by_device(world);
    let shares = [0, 1].map(|device| after[device] - before[device]);
    assert!(
        shares.iter().all(|&share| share > LONG as u64 / 2),
        "{shares:?}"
    );
}

fn send_and_receive(world: &mut World) {
    world.receive_any(1, LONG);
    world.send(world.first_end(OUT), Style::Plain, LONG);
}

#[test]
fn every_long_transfer_uses_both_rails() {
    for transport in ["sim", "simrdma"] {
        let mut world = two_rails(transport, "auto");
        assert_shared(&mut world, send_and_receive);
        assert_shared(&mut world, |world| _ = world.put(OUT, 4, LONG));
        assert_shared(&mut world, |world| _ = world.get(OUT, 4, LONG));
        world.finish();
    }
}

#[test]
fn a_long_eager_message_uses_both_rails_and_needs_no_receive() {
    let mut world = two_rails("sim", "1m");
    assert_shared(&mut world, |world| {
        _ = world.send(world.first_end(OUT), Style::Plain, LONG)
    });
    assert!(world.pending.is_empty());
    world.finish();
}

#[test]
fn either_rail_can_be_cut_at_any_moment() {
    for (transport, rail) in [("sim", 0), ("sim", 1), ("simrdma", 0), ("simrdma", 1)] {
        for moment in 0..24 {
            let mut world = two_rails(transport, "auto");
            for pair in [OUT, (1, 0)] {
                for length in [8, 30_000, LONG, 0, 20_000] {
                    world.receive_any(pair.1, length);
                    world.send(world.first_end(pair), Style::Plain, length);
                    world.count(pair, length == 8);
                }
                world.send_stream(pair, 100_000);
                world.put(pair, 4, LONG);
            }
            (0..moment).for_each(|step| _ = world.progress(step % 2));
            world.cut(world.devices_of(OUT)[rail]);
            assert!(!world.is_broken(OUT));
            world.settle(MOMENT);
            assert!(world.pending.is_empty());
            world.finish();
        }
    }
}

/// Loses a rail at some moment amid puts of every kind, whose target clears what it sees.
fn lose_a_rail_amid_puts(
    (transport, network): (&'static str, &[(&'static str, &'static str)]),
    (rail, moment): (usize, usize),
    lose: fn(&mut World, usize),
) -> World {
    let mut setup = Setup::calm(transport, 2);
    setup.seed = moment as u64;
    setup.network = [
        &[("max_payload", "8k"), ("place", "50"), ("defer", "100")],
        network,
    ]
    .concat();
    let (mut world, mut seen) = (World::new(setup), Vec::new());
    world.open_rails();
    for (slot, length) in [8, 8, 4096, 40_000, LONG].into_iter().enumerate() {
        world.put(OUT, slot, length);
    }
    world.consume_puts(1, moment, &mut seen);
    let device = world.devices_of(OUT)[rail];
    lose(&mut world, device);
    world.consume_puts(1, 300, &mut seen);
    assert!(world.pending.is_empty());
    world.restore_puts(1, &seen);
    world
}

#[test]
fn no_byte_of_a_put_is_written_twice_when_its_rail_is_lost() {
    let buffered = [("max_buffered", "8k"), ("tells_stalls", "true")];
    for when in (0..2).flat_map(|rail| (0..8).map(move |moment| (rail, moment))) {
        for (network, lose) in [
            (("sim", &[][..]), World::cut as fn(&mut World, usize)),
            (("simrdma", &[]), World::cut),
            (("simrdma", &buffered), World::cut),
            (("simrdma", &buffered), World::stall),
        ] {
            let world = lose_a_rail_amid_puts(network, when, lose);
            assert!(!world.is_broken(OUT));
            world.finish();
        }
    }
}

#[test]
fn with_no_receipt_a_put_in_doubt_fails_and_is_not_repeated() {
    for (longest, endpoint_fails) in [("0", false), ("8k", true)] {
        let network = [("max_buffered", longest), ("gives_receipts", "false")];
        let mut world = lose_a_rail_amid_puts(("simrdma", &network), (0, 0), |world, device| {
            world.cut(device);
            world.sever(OUT);
        });
        world.settle(Duration::from_secs(1));
        assert!(world.has_failed_access(OUT));
        assert_eq!(world.ends[world.first_end(OUT)].failed, endpoint_fails);
        world.heal();
        world.finish();
    }
}

#[test]
fn a_rail_that_returns_is_used_again_and_can_then_stand_alone() {
    for transport in ["sim", "simrdma"] {
        let mut world = two_rails(transport, "auto");
        for _ in 0..3 {
            world.cut(world.devices_of(OUT)[0]);
            for _ in 0..3 {
                send_and_receive(&mut world);
                world.settle(Duration::from_secs(1));
                assert_eq!(world.devices_of(OUT).len(), 1);
            }
            world.heal();
            send_and_receive(&mut world);
            world.settle(Duration::from_secs(1));
            assert_shared(&mut world, send_and_receive);
        }
        assert!(!world.is_broken(OUT));
        world.finish();
    }
}

#[test]
fn the_loss_of_the_last_rail_fails_the_endpoint() {
    let mut world = two_rails("sim", "auto");
    world.send(world.first_end(OUT), Style::Synchronous, LONG);
    [0, 1].into_iter().for_each(|device| world.cut(device));
    world.settle(Duration::from_secs(1));
    assert!(world.ends[world.first_end(OUT)].failed && world.pending.is_empty());
    world.finish();
}

#[test]
fn a_put_to_a_closed_peer_loses_none_of_its_last_messages() {
    let mut setup = Setup::calm("simrdma", 2);
    // One message arrives in each progress call, so the put fails long before the last.
    setup.network = vec![("place", "100")];
    let mut world = World::new(setup);
    world.open_rails();
    for _ in 0..40 {
        world.send(world.first_end((1, 0)), Style::Plain, 30);
        world.progress(1);
    }
    world.stop(1);
    world.put(OUT, 4, LONG);
    world.finish();
}
