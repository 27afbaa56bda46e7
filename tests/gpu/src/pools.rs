//! The memory that frameworks use, between the processes of one machine.

use crate::application::{Application, Kind};
use crate::cuda::{self, GRANULE, Handle, cu};
use crate::double::Counter;
use crate::gpu::{Gpu, pattern};
use crate::partner::Partner;
use crate::side::{Side, at, context};
use crate::warnings::{STAGED, warnings_of};
use crate::{Check, Needs};
use polyrail::Permissions;

pub const CHECKS: &[Check] = &[
    ("pools.every_kind", Needs::Nothing, every_kind),
    ("pools.remapped", Needs::Cuda, remapped),
    ("pools.identities", Needs::Cuda, identities),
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
    let mut kinds = application.kinds();
    // Staging is reported only once, so the kinds that must be staged come last.
    kinds.sort_by_key(|kind| !kind.is_shareable());
    for kind in kinds {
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
            // The other side may start as soon as this one has arrived.
            let before = application
                .double
                .as_ref()
                .map(|it| it.count(Counter::BytesOnDevice));
            side.meet();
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

/// What a NIC's registrations rest on, which a machine without a NIC can check too.
fn identities(module: &str) {
    let (_application, gpu) = (Application::start(module), Gpu::start(module, &[]));
    let first = cuda::allocate_virtual(2, GRANULE, Handle::None);
    let (second, stays) = (first + GRANULE, gpu.extent(first));
    let mut earlier = Vec::new();
    for _ in 0..4 {
        let now = gpu.extent(second + 5);
        assert_eq!((now.base, now.length), (second, GRANULE));
        assert!(gpu.memory.is_live(&stays) && gpu.memory.is_live(&now));
        assert!(
            !earlier
                .iter()
                .any(|old| *old == now || gpu.memory.is_live(old))
        );
        // A GPU or a kernel may lack dma-bufs, but then it lacks them for one mapping too.
        let across = gpu.memory.open_dmabuf_range(&stays, first + 5..second + 5);
        assert_eq!(
            across.is_ok(),
            gpu.memory.open_dmabuf(&stays).is_ok(),
            "{across:?}"
        );
        earlier.push(now);
        cuda::unmap(second, GRANULE);
        assert!(!gpu.memory.is_live(&now));
        cuda::map(second, GRANULE, Handle::None);
    }
}

/// Each buffer is freed as soon as it is sent, and each pool takes the place of a destroyed one.
fn stream_ordered(module: &str) {
    const LENGTH: usize = 100_000;
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    for pools in 1..=3 {
        let pool = cuda::create_pool(Handle::File);
        let lasting = cuda::allocate_pooled(Some(pool), LENGTH);
        let warnings = warnings_of(|| _ = side.transfer(at(lasting, LENGTH)).unwrap());
        assert!(!warnings.contains(STAGED), "{warnings}");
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

/// Eight processes have a pool each. The first exchanges 10,000 messages with the others, and after
/// the first round nothing is mapped again. A double gives each process 70 GB. On a real GPU, which
/// they share, the first takes that much if it can.
fn large(module: &str, is_virtual: bool) {
    const PEERS: usize = 7;
    const SLOTS: usize = 10;
    const MESSAGE: usize = 20_000;
    let application = Application::start(module);
    let mut partners = vec![Partner::meet()];
    let is_first = partners[0].is_first();
    let each = match application.double {
        Some(_) => 3340 * GRANULE,
        None if is_first => {
            (application.free_bytes().saturating_sub(8 << 30) / SLOTS / GRANULE).clamp(1, 3340)
                * GRANULE
        }
        None => GRANULE,
    };
    let pool = match is_virtual {
        true => cuda::allocate_virtual(SLOTS, each, Handle::File),
        false => application.allocate(Kind::Plain, SLOTS * each),
    };
    partners.extend((1..if is_first { PEERS } else { 1 }).map(|_| Partner::meet()));
    let mut sides = Vec::new();
    // A real driver has no counters, but the module logs each mapping.
    warnings_of(|| {
        let context = context(module, "shm", &[("log", "debug")]);
        sides.extend(
            partners
                .into_iter()
                .map(|it| Side::new(context.clone(), Some(it))),
        );
    });
    let mapped = |log: String| log.matches("mapped another process's").count();
    let mappings = sides.len() * if is_virtual { SLOTS } else { 1 };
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
    assert_eq!(mapped(warnings_of(|| exchange(1))), mappings);
    let rounds = 10_000usize.div_ceil(PEERS * SLOTS * 2);
    let warnings = warnings_of(|| match &application.double {
        Some(double) => {
            let counters = [Counter::SharingCalls, Counter::BytesToHost];
            assert_eq!(double.during(counters, || exchange(rounds)), [0, 0]);
        }
        None => exchange(rounds),
    });
    assert!(!warnings.contains(STAGED) && mapped(warnings) == 0);
    if let Some(double) = &application.double {
        assert_eq!(double.count(Counter::Imports), mappings as u64);
    }
    for (slot, &place) in places.iter().enumerate() {
        assert!(application.read(place, MESSAGE) == pattern(slot, MESSAGE));
    }
    warnings_of(|| drop(sides));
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
