//! Counts of work, which mean the same under emulation as on hardware.

use super::rig::*;
use super::spy::{self, Count::*};
use super::traffic::window;
use super::until;
use polyrail::Permissions;
use polyrail::raw::{Buffer, Started};

const SENDS: u64 = 512;

/// A link's pools grow with the number of its messages in flight, which depends on how soon they are
/// confirmed. So `rc`'s are first grown to their limit, and on `ud` a reply confirms each.
#[test]
#[ignore = "runs in the VM"]
fn a_warm_small_send_is_one_inline_post_and_no_allocation() {
    let settings = [UNCHECKED, &[("progress.background", "false")]].concat();
    // New buffers are posted too, at times that vary. These cannot outnumber the messages.
    let few_buffers = [&settings[..], &[("ib.receive_buffers", "512")]].concat();
    let mut pair = Pair::across("rc", &few_buffers);
    fill_the_send_queue(&mut pair);
    let mut sum = [0; 4];
    let [refills] = spy::during([ReceivePosts], || {
        sum = small_sends(&mut pair, SENDS, |_| ())
    });
    let [posts, inline, signalled, allocations] = sum;
    assert_eq!([posts, inline, allocations], [SENDS, SENDS, 0], "rc");
    assert!(signalled <= SENDS / 63 + 1, "{signalled}");
    assert!((1..=SENDS / 8).contains(&refills), "{refills}");

    let mut pair = Pair::across("ud", &settings);
    let to_near = pair.far.engine.connect(&pair.near.address()).unwrap();
    let reply = |pair: &mut Pair| {
        pair.far.start(|it| it.send(to_near, 8, Buffer::empty(), 0));
        pair.complete(|it, _| it.receive(8, !0, Buffer::empty(), 0));
        pair.far_outcome();
    };
    small_sends(&mut pair, 8, reply);
    let [posts, inline, _, allocations] = small_sends(&mut pair, SENDS, reply);
    assert_eq!([posts, inline, allocations], [SENDS, SENDS, 0], "ud");
}

/// With no progress call, no work request is known to have finished.
fn fill_the_send_queue(pair: &mut Pair) {
    pair.complete(|it, far| it.flush(far, 0));
    let mut sent = 1;
    while let Started::Ended(completion) =
        (pair.near.engine).send(pair.to_far, 7, lend(pattern(0, 8)), 0)
    {
        succeeded(completion);
        sent += 1;
    }
    assert!(sent > 200, "only {sent} were taken");
    let mut target = Pages::zeroed(8);
    for _ in 0..sent {
        pair.far.start(|it| it.receive(7, !0, target.lend(), 0));
        pair.far_outcome();
    }
    succeeded(pair.near.next_end());
}

/// The posts, inline posts, signalled posts and allocations within so many sends of 8 bytes.
fn small_sends(pair: &mut Pair, count: u64, after_each: impl Fn(&mut Pair)) -> [u64; 4] {
    let (mut sum, mut done, mut target) = ([0; 4], 0, Pages::zeroed(8));
    until("the sends", || {
        let (bytes, mut started) = (pattern(done as usize, 8), None);
        pair.far.start(|it| it.receive(7, !0, target.lend(), 0));
        let counts = spy::own_during([Posts, Inline, Signalled, Allocations], || {
            started = Some(pair.near.engine.send(pair.to_far, 7, lend(bytes), 0));
        });
        pair.far_outcome();
        if let Some(Started::Ended(completion)) = started {
            succeeded(completion);
            sum = std::array::from_fn(|index| sum[index] + counts[index]);
            done += 1;
        } else {
            // It waited for credit or room, which is not the path being counted.
            succeeded(pair.near.next_end());
        }
        target.assert_holds(bytes);
        after_each(pair);
        done == count
    });
    sum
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
        let [mut source, mut target] = [(); 2].map(|()| Pages::zeroed(MIB / 2));
        let counts = spy::during([Registrations, Relaxed, Reads], || {
            for round in 0..10 {
                source.bytes().copy_from_slice(pattern(round, MIB / 2));
                pair.deliver(source.lend(), target.lend());
                target.assert_holds(pattern(round, MIB / 2));
            }
        });
        assert_eq!(counts, [registrations, registrations, 10]);
    }
}

#[test]
#[ignore = "runs in the VM"]
fn short_puts_and_gets_register_nothing_and_puts_end_in_their_calls() {
    const PUTS: u64 = 128;
    for transport in ["rc", "ud"] {
        let mut pair = Pair::across(transport, UNCHECKED);
        let (memory, key) = window(&pair, 1024);
        let mut local = Pages::zeroed(1024);
        pair.complete(|it, far| it.get(far, local.lend(), key.address(), &key, 0));
        let counts = spy::during([Registrations, Writes, SignalledWrites, Reads], || {
            for round in 0..PUTS as usize / 32 {
                for (seed, length) in (round..).zip([1000, 8].repeat(16)) {
                    let source = lend(pattern(seed, length));
                    let put = (pair.near.engine).put(pair.to_far, source, key.address(), &key, 0);
                    assert!(matches!(put, polyrail::raw::Started::Ended(it) if it.error.is_none()));
                }
                pair.complete(|it, far| it.flush(far, 0));
                memory.read(0, &mut local.bytes()[..8]).unwrap();
                assert_eq!(&local.bytes()[..8], pattern(round + 31, 8));
            }
            pair.complete(|it, far| it.get(far, local.lend(), key.address(), &key, 0));
        });
        let [registrations, writes, signalled, reads] = counts;
        assert_eq!([registrations, writes, reads], [0, PUTS, PUTS / 32 + 1]);
        assert!(signalled <= PUTS / 15, "{signalled}");
    }
}

#[test]
#[ignore = "runs in the VM"]
fn memory_that_cannot_be_watched_is_copied_or_registered_unless_it_is_a_memory() {
    let mut pair = Pair::across("rc", &[("registration.watch", "never")]);
    let (memory, key) = window(&pair, MIB);
    let own = (pair.near.engine.context())
        .allocate(MIB, Permissions::READ_WRITE)
        .unwrap();
    let mut plain = Pages::zeroed(MIB);
    let mut registrations = |start: *mut u8, length| {
        // SAFETY: both buffers are that long, and outlive the operations.
        let buffer = || unsafe { Buffer::new(start, length) };
        let mut target = Pages::zeroed(length);
        memory.write(0, pattern(length, length)).unwrap();
        let [count] = spy::during([Registrations], || {
            pair.complete(|it, far| it.get(far, buffer(), key.address(), &key, 0));
            memory.write(0, target.bytes()).unwrap();
            pair.complete(|it, far| it.put(far, buffer(), key.address(), &key, 0));
            pair.complete(|it, far| it.flush(far, 0));
        });
        memory.read(0, target.bytes()).unwrap();
        target.assert_holds(pattern(length, length));
        count
    };
    let plain = plain.bytes().as_mut_ptr();
    assert_eq!(
        [100_000, MIB].map(|length| registrations(plain, length)),
        [0, 2]
    );
    assert_eq!(
        [MIB, MIB, 100_000].map(|length| registrations(own.as_ptr(), length)),
        [1, 0, 0]
    );
    let counts = spy::during([Registrations, Reads], || pair.check(100_000));
    assert_eq!(counts, [0, 0]);
}

#[test]
#[ignore = "runs in the VM"]
fn memory_that_peers_write_is_registered_once_for_both_transports_with_strict_ordering() {
    let pair = Pair::across("rc,ud", &[]);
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
