//! Counts of work, which mean the same under emulation as on hardware.

use super::rig::*;
use super::spy::{self, Count::*};
use super::traffic::window;
use polyrail::raw::Started;

#[test]
#[ignore = "runs in the VM"]
fn a_warm_small_send_is_one_inline_post_and_no_allocation() {
    const SENDS: u64 = 512;
    for transport in ["rc", "ud"] {
        let (mut pair, mut target) = (Pair::across(transport, UNCHECKED), Pages::zeroed(8));
        (0..200).for_each(|_| pair.deliver(lend(pattern(0, 8)), target.lend()));
        let (mut sum, mut done) = ([0; 4], 0);
        let [refills] = spy::during([ReceivePosts], || {
            while done < SENDS {
                let source = lend(pattern(done as usize, 8));
                pair.far.start(|it| it.receive(7, !0, target.lend(), 0));
                let mut started = None;
                let counts = spy::own_during([Posts, Inline, Signalled, Allocations], || {
                    started = Some(pair.near.engine.send(pair.to_far, 7, source, 0));
                });
                if let Some(Started::Ended(completion)) = started {
                    succeeded(completion);
                    sum = std::array::from_fn(|index| sum[index] + counts[index]);
                    done += 1;
                    pair.far_outcome();
                    target.assert_holds(pattern(done as usize - 1, 8));
                } else {
                    // It waited for credit, which is not the path being counted.
                    pair.far_outcome();
                    succeeded(pair.near.next_end());
                }
            }
        });
        let [posts, inline, signalled, allocations] = sum;
        eprintln!("{transport}: {sum:?}, {refills} refills");
        assert_eq!(
            [posts, inline, allocations],
            [SENDS, SENDS, 0],
            "{transport}"
        );
        if transport == "rc" {
            assert!(signalled <= SENDS / 16, "{signalled}");
            assert!((1..=SENDS / 8).contains(&refills), "{refills}");
        }
    }
}

#[test]
#[ignore = "runs in the VM"]
fn one_post_in_sixteen_is_signalled() {
    for transport in ["rc", "ud"] {
        let (mut pair, mut target) = (Pair::across(transport, UNCHECKED), Pages::zeroed(1000));
        let [sends, signalled] = spy::during([Sends, Signalled], || {
            for length in [8, 1000].repeat(250) {
                pair.deliver(lend(pattern(0, length)), target.lend());
            }
        });
        // Each side's count may have been just short of a signal at the start.
        assert!(
            sends >= 500 && signalled <= sends / 16 + 2,
            "{signalled} of {sends}"
        );
    }
}

#[test]
#[ignore = "runs in the VM"]
fn a_reused_buffer_is_registered_once() {
    for (regions, registrations) in [("4096", 2), ("0", 20)] {
        let mut pair = Pair::across("rc", &[("registration.cache_regions", regions)]);
        let cache = pair.near.engine.context().registration_cache();
        assert_eq!(cache.is_ok(), regions != "0", "{cache:?}");
        let [mut source, mut target] = [(); 2].map(|()| Pages::zeroed(MIB / 4));
        let counts = spy::during([Registrations, Relaxed, Reads], || {
            for round in 0..10 {
                source.bytes().copy_from_slice(pattern(round, MIB / 4));
                pair.deliver(source.lend(), target.lend());
                target.assert_holds(pattern(round, MIB / 4));
            }
        });
        assert_eq!(counts, [registrations, registrations, 10]);
    }
}

#[test]
#[ignore = "runs in the VM"]
fn memory_that_peers_write_keeps_strict_ordering() {
    let pair = Pair::across("rc", &[]);
    let counts = spy::during([Registrations, Relaxed], || drop(window(&pair, 64)));
    assert_eq!(counts, [1, 0]);
}

#[test]
#[ignore = "runs in the VM"]
fn a_buffer_mapped_again_at_the_same_address_moves_its_new_bytes() {
    let mut pair = Pair::across("rc", &[]);
    let (mut source, mut target) = (Pages::holding(pattern(0, MIB)), Pages::zeroed(MIB));
    pair.deliver(source.lend(), target.lend());
    for round in 1..4 {
        (source, target) = (source.remap(), target.remap());
        source.bytes().copy_from_slice(pattern(round, MIB));
        let counts = spy::during([Registrations, Reads], || {
            pair.deliver(source.lend(), target.lend());
        });
        target.assert_holds(pattern(round, MIB));
        assert_eq!(counts, [2, 1]);
    }
}
