//! The memory that frameworks use, between the processes of one machine.

use crate::application::{Application, Kind};
use crate::cuda::{self, GRANULE, Handle, cu};
use crate::double::Counter;
use crate::gpu::pattern;
use crate::partner::Partner;
use crate::side::{Side, at, context};
use crate::warnings::{STAGED, warnings_of};
use crate::{Check, Needs};
use polyrail::Permissions;

pub const CHECKS: &[Check] = &[
    ("pools.every_kind", Needs::Nothing, every_kind),
    ("pools.remapped", Needs::Cuda, remapped),
    ("pools.stream_ordered", Needs::Cuda, stream_ordered),
    ("pools.large", Needs::Nothing, |module| large(module, false)),
    ("pools.large_virtual", Needs::Cuda, |module| {
        large(module, true)
    }),
    ("pools.freed", Needs::Nothing, freed),
    ("pools.exporter_ended", Needs::Double, exporter_ended),
];

/// Messages, puts and gets across several mappings go from GPU to GPU if the memory allows it.
fn every_kind(module: &str) {
    const LENGTH: usize = 2 * GRANULE;
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    for kind in application.kinds() {
        let address = application.allocate(kind, LENGTH + GRANULE) + 777;
        // SAFETY: the memory is never freed.
        let region =
            unsafe { (side.context).register_raw(address as _, LENGTH, Permissions::READ_WRITE) };
        let region = region.unwrap();
        let key = side.swap_keys(&region);
        for (seed, way) in ["send", "put", "get"].into_iter().enumerate() {
            let is_source = side.leads() != (way == "get");
            application.write(
                address,
                &pattern(seed + 9 * usize::from(!is_source), LENGTH),
            );
            side.meet();
            let before = application
                .double
                .as_ref()
                .map(|it| it.count(Counter::BytesOnDevice));
            let (buffer, there) = (at(address, LENGTH), key.address());
            let warnings = warnings_of(|| {
                match way {
                    "send" => _ = side.transfer(buffer).unwrap(),
                    _ if side.serves() => {}
                    "put" => {
                        side.call(|it, to, cookie| it.put(to, buffer, there, &key, cookie))
                            .unwrap();
                        side.flush().unwrap();
                    }
                    _ => {
                        _ = side
                            .call(|it, to, cookie| it.get(to, buffer, there, &key, cookie))
                            .unwrap()
                    }
                }
                side.meet();
            });
            // A real driver has no counters, but staging is reported.
            assert!(
                !kind.is_shareable() || !warnings.contains(STAGED),
                "{warnings}"
            );
            if let Some((double, before)) = application.double.as_ref().zip(before) {
                let direct = (double.count(Counter::BytesOnDevice) - before) as usize;
                let expected = usize::from(kind.is_shareable() && !is_source) * LENGTH;
                assert_eq!(direct, expected, "{way} of {kind:?}");
            }
            assert!(
                application.read(address, LENGTH) == pattern(seed, LENGTH),
                "{way} of {kind:?}"
            );
        }
    }
}

/// A buffer starts in a mapping that stays, and ends in one that gets other pages.
fn remapped(module: &str) {
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    let second = cuda::allocate_virtual(2, GRANULE, Handle::File) + GRANULE;
    let start = second - GRANULE / 2;
    for round in 0..4 {
        application.write(
            start,
            &pattern(round + 9 * usize::from(side.serves()), GRANULE),
        );
        side.transfer(at(start, GRANULE)).unwrap();
        assert!(
            application.read(start, GRANULE) == pattern(round, GRANULE),
            "old pages in round {round}"
        );
        cuda::unmap(second, GRANULE);
        cuda::map(second, GRANULE, Handle::File);
    }
    if let Some(double) = application.double.filter(|_| side.serves()) {
        assert_eq!(double.count(Counter::Imports), 1 + 4);
    }
    side.meet();
}

/// Each buffer is freed as soon as it is sent, and each pool takes the place of a destroyed one.
fn stream_ordered(module: &str) {
    const LENGTH: usize = 100_000;
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    for pools in 1..=3 {
        let pool = cuda::create_pool(Handle::File);
        let lasting = cuda::allocate_pooled(Some(pool), LENGTH);
        side.transfer(at(lasting, LENGTH)).unwrap();
        for round in 0..100 {
            let block = cuda::allocate_pooled(Some(pool), LENGTH);
            application.write(block, &pattern(round + usize::from(side.serves()), LENGTH));
            side.transfer(at(block, LENGTH)).unwrap();
            assert!(application.read(block, LENGTH) == pattern(round, LENGTH));
            cuda::free(block);
        }
        cuda::free(lasting);
        cu!(cuMemPoolDestroy(pool));
        if let Some(double) = application.double.as_ref().filter(|_| side.serves()) {
            assert_eq!(double.count(Counter::Imports), pools);
            assert_eq!(
                double.count(Counter::BytesOnDevice),
                pools * 101 * LENGTH as u64
            );
        }
    }
    side.meet();
}

/// Eight processes have a pool each, of 70 GB where a double gives each a GPU of its own. The first
/// exchanges 10,000 messages with the others, and after the first round nothing is mapped again.
fn large(module: &str, is_virtual: bool) {
    const PEERS: usize = 7;
    const SLOTS: usize = 10;
    const MESSAGE: usize = 20_000;
    let application = Application::start(module);
    let each = application
        .double
        .as_ref()
        .map_or(16 << 20, |_| 3340 * GRANULE);
    let pool = match is_virtual {
        true => cuda::allocate_virtual(SLOTS, each, Handle::File),
        false => application.allocate(Kind::Plain, SLOTS * each),
    };
    let context = context(module, "shm", &[]);
    let mut sides = vec![Side::new(context.clone(), Some(Partner::meet()))];
    while sides[0].leads() && sides.len() < PEERS {
        sides.push(Side::new(context.clone(), Some(Partner::meet())));
    }
    let places = Vec::from_iter((0..SLOTS).map(|slot| pool + slot * each + each / 2));
    for (slot, &place) in places.iter().enumerate() {
        application.write(
            place,
            &pattern(slot + usize::from(sides[0].serves()), MESSAGE),
        );
    }
    // Every slot goes to the peer, and comes back.
    let mut exchange = |rounds| {
        for side in &mut sides {
            for sends in (0..2 * rounds)
                .map(|turn| turn % 2 == usize::from(side.serves()))
                .collect::<Vec<_>>()
            {
                let start = |&place: &usize| match sends {
                    true => side.send(at(place, MESSAGE)),
                    false => side.receive(at(place, MESSAGE)),
                };
                for cookie in Vec::from_iter(places.iter().map(start)) {
                    side.wait(cookie).unwrap();
                }
            }
            side.meet();
        }
    };
    exchange(1);
    let rounds = 10_000usize.div_ceil(PEERS * SLOTS * 2);
    let warnings = warnings_of(|| match &application.double {
        Some(double) => {
            let counters = [Counter::SharingCalls, Counter::BytesToHost];
            assert_eq!(double.during(counters, || exchange(rounds)), [0, 0]);
        }
        None => exchange(rounds),
    });
    assert_eq!(warnings, "");
    if let Some(double) = &application.double {
        let mappings = sides.len() * if is_virtual { SLOTS } else { 1 };
        assert_eq!(double.count(Counter::Imports), mappings as u64);
    }
    for (slot, &place) in places.iter().enumerate() {
        assert!(application.read(place, MESSAGE) == pattern(slot, MESSAGE));
    }
}

/// Memory that a peer has mapped returns to the GPU, though neither process calls Polyrail.
fn freed(module: &str) {
    const LENGTH: usize = 64 << 20;
    let (application, mut partner) = (Application::start(module), Partner::meet());
    let mut side = Side::new(context(module, "shm", &[]), None);
    let address = polyrail::Address::from_bytes(&partner.swap(side.engine.address().as_bytes()));
    side.endpoint = side.engine.connect(&address.unwrap()).unwrap();
    let kinds = application.kinds().into_iter();
    for kind in kinds.filter(|kind| matches!(kind, Kind::Plain | Kind::Virtual(Handle::File))) {
        let block = application.allocate(kind, LENGTH);
        let cookie = match partner.is_first() {
            true => side.send(at(block, LENGTH)),
            false => side.receive(at(block, LENGTH)),
        };
        side.wait(cookie).unwrap();
        partner.swap_while(&[], || side.progress());
        if partner.is_first() {
            application.expect_back(kind, block, LENGTH);
        }
        partner.swap(&[]);
    }
}

/// What an ended process exported is unmapped.
fn exporter_ended(module: &str) {
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    let block = at(application.allocate(Kind::Plain, GRANULE), GRANULE);
    let cookie = if side.leads() {
        side.receive(block)
    } else {
        side.send(block)
    };
    side.wait(cookie).unwrap();
    let double = application.double.unwrap();
    let held = double.count(Counter::LiveObjects);
    side.meet();
    while side.leads() && double.count(Counter::LiveObjects) == held {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}
