//! The cache on this kernel, with registrations that only record what they cover.

use polyrail_regcache::{Cache, Keeper, Limits, Span, Wanted};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{ptr::null_mut, thread};

const ROOMY: Limits = Limits {
    bytes: 1 << 30,
    regions: 1000,
};
const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Forks and unmappings affect the whole process, so the tests take turns.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fresh pages, which are never given back unless a test unmaps them.
#[derive(Clone, Copy)]
struct Pages(usize);

impl Pages {
    fn new(count: usize) -> Self {
        Self::with(count, WRITABLE, MapFlags::PRIVATE)
    }

    fn with(count: usize, protection: ProtFlags, flags: MapFlags) -> Self {
        let length = count * rustix::param::page_size();
        // SAFETY: a new mapping.
        Self(unsafe { mm::mmap_anonymous(null_mut(), length, protection, flags) }.unwrap() as usize)
    }

    fn at(self, pages: Span) -> Span {
        let size = rustix::param::page_size();
        self.0 + pages.start * size..self.0 + pages.end * size
    }
}

fn replace(span: Span) {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the pages are the test's own, and nothing refers to them.
    unsafe { mm::mmap_anonymous(span.start as _, span.len(), WRITABLE, flags) }.unwrap();
}

fn unmap(span: Span) {
    // SAFETY: as for `replace`.
    unsafe { mm::munmap(span.start as _, span.len()) }.unwrap();
}

/// The buffer's registration, which lives only as long as the cache keeps it.
fn get(cache: &Cache<Wanted>, device: usize, buffer: Span) -> Weak<Wanted> {
    Arc::downgrade(&cache.get(device, buffer, Ok::<_, ()>).unwrap())
}

fn kept(registration: &Weak<Wanted>) -> Option<Span> {
    match &*registration.upgrade()? {
        Wanted::Lasting(span) => Some(span.clone()),
        Wanted::Once => None,
    }
}

/// Runs `child` in a forked process, and says whether it returned true.
fn forked(child: impl FnOnce() -> bool) -> bool {
    let mut status = 0;
    // SAFETY: the child runs only this crate's code, which no other thread is in, and then exits.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(120);
                let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
                libc::_exit(!passed.unwrap_or(false) as _)
            }
            child => libc::waitpid(child, &raw mut status, 0) == child && status == 0,
        }
    }
}

#[test]
fn a_reused_buffer_is_registered_once_for_each_device() {
    let (_turn, cache, pages) = (turn(), Cache::new(ROOMY), Pages::new(8));
    assert_eq!(cache.availability(), Ok(()));
    let Span { start, end } = pages.at(1..5);
    let first = get(&cache, 0, start + 9..end - 9);
    assert_eq!(kept(&first), Some(start..end));
    assert!(get(&cache, 0, start..end).ptr_eq(&first));
    assert!(get(&cache, 0, pages.at(2..3)).ptr_eq(&first));
    assert!(!get(&cache, 3, start..end).ptr_eq(&first));
    drop(cache);
    assert_eq!(kept(&first), None);
}

#[test]
fn overlapping_buffers_merge_but_slices_of_an_array_cost_linear_work() {
    let (_turn, cache, pages) = (turn(), Cache::new(ROOMY), Pages::new(4001));
    let first = get(&cache, 0, pages.at(0..4));
    assert_eq!(kept(&get(&cache, 0, pages.at(3..6))), Some(pages.at(0..6)));
    assert_eq!(kept(&first), None);

    let slices = || (0..1000).map(|index| pages.at(4 * index..4 * index + 5));
    let pinned = slices().map(|slice| kept(&get(&cache, 1, slice)).unwrap().len());
    assert!(pinned.sum::<usize>() < 4 * pages.at(0..4001).len());
    slices().for_each(|slice| drop(cache.get(1, slice, |_| Err("registered again")).unwrap()));
}

#[test]
fn the_least_recently_used_goes_at_either_limit() {
    let (_turn, pages) = (turn(), Pages::new(16));
    let bytes = pages.at(0..5).len();
    for limits in [
        Limits { bytes, ..ROOMY },
        Limits {
            regions: 2,
            ..ROOMY
        },
    ] {
        let cache = Cache::new(limits);
        let [a, b] = [0, 1].map(|device| get(&cache, device, pages.at(0..2)));
        get(&cache, 0, pages.at(0..1));
        let c = get(&cache, 0, pages.at(8..10));
        assert_eq!([a, b, c].map(|it| kept(&it).is_some()), [true, false, true]);
    }
    for limits in [
        Limits { bytes, ..ROOMY },
        Limits {
            regions: 0,
            ..ROOMY
        },
    ] {
        let found = Cache::new(limits).get(0, pages.at(0..6), Ok::<_, ()>);
        assert_eq!(*found.unwrap(), Wanted::Once);
    }
}

#[test]
fn a_refusal_empties_the_cache_to_make_room() {
    let (_turn, cache, pages) = (turn(), Cache::new(ROOMY), Pages::new(4));
    let hog = get(&cache, 0, pages.at(0..1));
    let unless_full = |wanted| kept(&hog).map_or(Ok(wanted), Err);
    assert!(cache.get(0, pages.at(2..3), unless_full).is_ok());
    assert_eq!(cache.get(0, pages.at(2..3), |_| Err("never")), Err("never"));
}

#[test]
fn every_way_of_losing_a_page_ends_its_registration() {
    let _turn = turn();
    let discard: fn(Span) = |span| {
        // SAFETY: as for `replace`.
        unsafe { mm::madvise(span.start as _, span.len(), Advice::LinuxDontNeed) }.unwrap()
    };
    let move_away: fn(Span) = |span| {
        let (length, target) = (span.len(), Pages::new(1).0 as _);
        // SAFETY: as for `replace`.
        unsafe {
            mm::mremap_fixed(
                span.start as _,
                length,
                length,
                MremapFlags::MAYMOVE,
                target,
            )
        }
        .unwrap();
    };
    for lose in [unmap, replace, discard, move_away] {
        // Both share the process's one watcher.
        let (caches, pages) = ([Cache::new(ROOMY), Cache::new(ROOMY)], Pages::new(8));
        let both = |cache| [0..3, 4..8].map(|part| get(cache, 0, pages.at(part)));
        let before = caches.each_ref().map(both);
        assert!(before.iter().flatten().all(|it| kept(it).is_some()));
        lose(pages.at(2..3));
        for (cache, [hit, spared]) in caches.iter().zip(before) {
            assert!(get(cache, 0, pages.at(4..8)).ptr_eq(&spared));
            assert_eq!(kept(&hit), None);
        }
    }
}

#[test]
fn a_shrinking_heap_ends_its_registration() {
    let _turn = turn();
    // Where no other thread can move the break.
    assert!(forked(|| {
        let (cache, size) = (Cache::new(ROOMY), 1 << 20);
        get(&cache, 0, Pages::new(1).at(0..1));
        // SAFETY: the allocator copes with a break that others move, and the memory is unused.
        let start = unsafe { libc::sbrk(size as _) } as usize;
        let heap = get(&cache, 0, start..start + size);
        assert!(kept(&heap).is_some());
        // SAFETY: as above.
        unsafe { libc::sbrk(-(size as isize)) };
        get(&cache, 0, Pages::new(1).at(0..1));
        kept(&heap).is_none()
    }));
}

#[test]
fn freed_memory_is_let_go_without_another_transfer() {
    let (_turn, cache, pages) = (turn(), Cache::new(ROOMY), Pages::new(2));
    let freed = get(&cache, 0, pages.at(0..2));
    unmap(pages.at(0..2));
    let start = std::time::Instant::now();
    while kept(&freed).is_some() {
        assert!(start.elapsed().as_secs() < 60);
        cache.tidy();
    }
}

#[test]
fn a_partly_registered_mapping_can_still_grow() {
    let (_turn, cache, pages) = (turn(), Cache::new(ROOMY), Pages::new(8));
    assert!(kept(&get(&cache, 0, pages.at(2..4))).is_some());
    let length = pages.at(0..8).len();
    // SAFETY: as for `replace`.
    unsafe { mm::mremap(pages.0 as _, length, 2 * length, MremapFlags::MAYMOVE) }.unwrap();
}

#[test]
fn shared_and_read_only_memory_is_registered_each_time() {
    let (_turn, cache) = (turn(), Cache::new(ROOMY));
    for pages in [
        Pages::with(1, WRITABLE, MapFlags::SHARED),
        Pages::with(1, ProtFlags::READ, MapFlags::PRIVATE),
    ] {
        let found = cache.get(0, pages.at(0..1), Ok::<_, ()>);
        assert_eq!(*found.unwrap(), Wanted::Once);
    }
}

#[test]
fn a_fork_purges_the_parent_and_the_child_ends_nothing() {
    let (_turn, mut cache, pages) = (turn(), Some(Cache::new(ROOMY)), Pages::new(1));
    let before = get(cache.as_ref().unwrap(), 0, pages.at(0..1));
    assert!(forked(|| {
        let inherited = cache.take().unwrap();
        let unused = kept(&get(&inherited, 0, pages.at(0..1))).is_none();
        drop(inherited);
        let own = Cache::new(ROOMY);
        unused && kept(&before).is_some() && kept(&get(&own, 0, pages.at(0..1))).is_some()
    }));
    assert!(!get(cache.as_ref().unwrap(), 0, pages.at(0..1)).ptr_eq(&before));
}

#[test]
fn a_living_child_does_not_hold_up_unmapping_after_the_cache_is_gone() {
    let _turn = turn();
    assert!(forked(|| {
        let (cache, pages) = (Cache::new(ROOMY), Pages::new(1));
        assert!(kept(&get(&cache, 0, pages.at(0..1))).is_some());
        let (mut reader, writer) = std::io::pipe().unwrap();
        // SAFETY: the child only waits for its parent to end.
        if unsafe { libc::fork() } == 0 {
            drop(writer);
            return std::io::copy(&mut reader, &mut std::io::sink()).is_ok();
        }
        drop(cache);
        unmap(pages.at(0..1));
        true
    }));
}

#[test]
fn a_forbidden_userfaultfd_turns_the_cache_off_and_says_so() {
    let _turn = turn();
    assert!(forked(|| {
        use libc::*;
        let step = |code: u32, jf, k| sock_filter {
            code: code as u16,
            jt: 0,
            jf,
            k,
        };
        let mut steps = [
            step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_userfaultfd as u32),
            step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | EPERM as u32),
            step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
        ];
        let filter = sock_fprog {
            len: steps.len() as u16,
            filter: steps.as_mut_ptr(),
        };
        rustix::thread::set_no_new_privs(true).unwrap();
        // SAFETY: the filter outlives the call.
        let filtered = unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER as c_ulong, &filter) };
        assert_eq!(filtered, 0);
        let cache = Cache::new(ROOMY);
        assert!(cache.availability().unwrap_err().contains("seccomp"));
        *cache.get(0, Pages::new(1).at(0..1), Ok::<_, ()>).unwrap() == Wanted::Once
    }));
}

#[test]
fn threads_that_trade_addresses_never_get_a_stale_registration() {
    let (_turn, cache) = (turn(), Cache::new(ROOMY));
    thread::scope(|scope| {
        for seed in 0..4 {
            let (cache, mut random) = (&cache, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for round in 0..300 {
                    let count = random.usize(1..4);
                    let buffer = Pages::new(count).at(0..count);
                    let found = cache.get(0, buffer.clone(), |_| Ok::<_, ()>((seed, round)));
                    assert_eq!(*found.unwrap(), (seed, round));
                    unmap(buffer);
                }
            });
        }
    });
}

#[test]
fn memory_that_is_vouched_for_is_kept_unwatched_until_it_is_withdrawn() {
    let _turn = turn();
    let caches = [
        Cache::new(ROOMY),
        Cache::new(ROOMY).without_watching("no".into()),
    ];
    for (cache, keeper) in caches
        .iter()
        .flat_map(|it| [(it, Keeper::Library), (it, Keeper::Program)])
    {
        let shared = Pages::with(8, WRITABLE, MapFlags::SHARED);
        assert_eq!(kept(&get(cache, 0, shared.at(1..3))), None);
        cache.vouch(shared.at(0..6), keeper);
        let first = get(cache, 0, shared.at(1..3));
        assert!(kept(&first).is_some() && first.ptr_eq(&get(cache, 0, shared.at(2..3))));
        assert_eq!(kept(&get(cache, 0, shared.at(5..7))), None);
        cache.withdraw(shared.at(0..6), keeper);
        assert_eq!(
            [kept(&first), kept(&get(cache, 0, shared.at(1..3)))],
            [None, None]
        );
    }
    assert_eq!(kept(&get(&caches[1], 0, Pages::new(1).at(0..1))), None);
}

#[test]
fn the_kernels_word_goes_before_the_programs() {
    let (_turn, cache, pages) = (turn(), Cache::new(ROOMY), Pages::new(2));
    cache.vouch(pages.at(0..2), Keeper::Program);
    let first = get(&cache, 0, pages.at(0..2));
    replace(pages.at(0..2));
    assert!(kept(&get(&cache, 0, pages.at(0..2))).is_some() && kept(&first).is_none());
}
