//! How many calls to the driver a transfer takes.

use crate::application::{Application, Kind};
use crate::double::Counter;
use crate::gpu::pattern;
use crate::side::{Side, at};
use crate::{Check, Needs};
use polyrail::Permissions;
use polyrail::raw::Buffer;

pub const CHECKS: &[Check] = &[
    ("batches.short_message", Needs::Double, short_message),
    ("batches.list", Needs::Nothing, |module| {
        list(module, "true")
    }),
    ("batches.staged_list", Needs::Nothing, |module| {
        list(module, "false")
    }),
    ("batches.gets_and_puts", Needs::Nothing, gets_and_puts),
    ("batches.one_bad_piece", Needs::Double, one_bad_piece),
];

const PAGES: usize = 256;

/// The copy calls and the events of `work`, if a double counts them.
fn cost(application: &Application, work: impl FnOnce()) -> Option<[usize; 2]> {
    let Some(double) = &application.double else {
        work();
        return None;
    };
    Some(double.during([Counter::CopyCalls, Counter::Events], work))
}

/// Whether the double has a call for a batch of copies.
fn has_batch_call(module: &str) -> bool {
    let version = std::env::var("POLYRAIL_TEST_GPU_VERSION");
    module == "cuda" && version.map_or(true, |it| it.parse::<u32>().unwrap() >= 12080)
}

/// A paged cache: every other page of a pool, in an order that depends on `seed`.
fn pages(application: &Application, page: usize, seed: usize) -> Vec<usize> {
    let pool = application.allocate(Kind::Plain, 2 * PAGES * page);
    let mut pages = Vec::from_iter((0..PAGES).map(|index| pool + 2 * index * page));
    fastrand::Rng::with_seed(seed as u64).shuffle(&mut pages);
    for (index, &address) in pages.iter().enumerate() {
        application.write(address, &pattern(index + seed, page));
    }
    pages
}

fn holds_first_pattern(application: &Application, pages: &[usize], page: usize) -> bool {
    let mut pages = pages.iter().enumerate();
    pages.all(|(index, &address)| application.read(address, page) == pattern(index, page))
}

fn short_message(module: &str) {
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    let block = application.allocate(Kind::Plain, 8 << 10);
    for length in [8, 1000, 4096, 8 << 10] {
        let cost = cost(&application, || {
            _ = side.transfer(at(block, length)).unwrap()
        });
        assert_eq!(cost, Some([1, 1]), "{length} bytes");
        side.meet();
    }
}

fn list(module: &str, ipc: &str) {
    const PAGE: usize = 1024;
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[(&format!("{module}.ipc"), ipc)]);
    let pages = pages(&application, PAGE, side.serves().into());
    // SAFETY: the pool is never freed.
    let buffer = unsafe { Buffer::gather(pages.iter().map(|&it| (it as *const u8, PAGE))) };
    if let Some(cost) = cost(&application, || _ = side.transfer(buffer).unwrap()) {
        let calls = if has_batch_call(module) { 1 } else { PAGES };
        let copies_here = side.serves() || ipc == "false";
        assert_eq!(cost, if copies_here { [calls, 1] } else { [0, 0] });
    }
    assert!(holds_first_pattern(&application, &pages, PAGE));
    side.meet();
}

/// One operation for each page, as NIXL moves a cache.
fn gets_and_puts(module: &str) {
    const PAGE: usize = 32 << 10;
    let application = Application::start(module);
    // A background thread would take puts as they come, in batches that depend on timing.
    let mut side = Side::in_process(module, "shm", &[("progress.background", "false")]);
    for is_put in [false, true] {
        let is_source = side.leads() == is_put;
        let ours = pages(&application, PAGE, (!is_source).into());
        let start = *ours.iter().min().unwrap();
        // SAFETY: the pool is never freed.
        let region = unsafe {
            (side.context).register_raw(start as _, 2 * PAGES * PAGE, Permissions::READ_WRITE)
        };
        let region = region.unwrap();
        let key = side.swap_keys(&region);
        let theirs = side.swap(&Vec::from_iter(ours.iter().flat_map(|it| it.to_ne_bytes())));
        let theirs = theirs
            .as_chunks()
            .0
            .iter()
            .map(|&it| usize::from_ne_bytes(it) as u64);
        let cost = cost(&application, || {
            // Each side acts while the other does not, so that what one call finds is certain.
            let mut cookies = Vec::new();
            side.in_turn(true, |side| {
                for (&page, there) in ours.iter().zip(theirs) {
                    cookies.push(side.start(|engine, to, cookie| match is_put {
                        true => engine.put(to, at(page, PAGE), there, &key, cookie),
                        false => engine.get(to, at(page, PAGE), there, &key, cookie),
                    }));
                }
            });
            for leader in [false, true].repeat(PAGES / 8) {
                side.in_turn(leader, |side| (0..50).for_each(|_| side.poll()));
            }
            cookies
                .into_iter()
                .for_each(|it| _ = side.wait(it).unwrap());
            side.meet();
        });
        if let Some([calls, events]) = cost {
            eprintln!("      {PAGES} pages took {calls} copy calls and {events} events");
            assert!(events <= PAGES / 8 && (calls == events || !has_batch_call(module)));
        }
        assert!(holds_first_pattern(&application, &ours, PAGE));
    }
}

/// A copy that the driver refuses fails alone, and not with its batch.
fn one_bad_piece(module: &str) {
    use polyrail_loader::abi::{DeviceCopy, Direction, Token};
    let gpu = crate::gpu::Gpu::start(module, &[]);
    let (block, mut queue) = (gpu.allocate(4096), gpu.memory.open_queue().unwrap());
    for (index, length) in [100, 5000, 100].into_iter().enumerate() {
        let copy = DeviceCopy {
            destination: block.address + 1000 * (index + 1),
            source: block.address,
            length,
            direction: Direction::ON_DEVICE,
            extent: gpu.extent(block.address),
            token: Token(index as u64),
        };
        // SAFETY: the block outlives the queue, and the double checks each range.
        unsafe { queue.copy(&copy) }.unwrap();
    }
    let ended = std::iter::repeat_with(|| queue.poll().unwrap()).flatten();
    let ended = Vec::from_iter(
        ended
            .take(3)
            .map(|(token, outcome)| (token.0, outcome.is_ok())),
    );
    assert_eq!(ended, [(0, true), (1, false), (2, true)]);
}
