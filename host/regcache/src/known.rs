//! Remembering which pages are ordinary memory, so that no GPU's driver need be asked again.
//!
//! An address that was the host's can be a GPU's once it has been unmapped. The program's image,
//! its main stack and its heap up to the break never are. Any other page is remembered only while
//! the kernel would report its loss.

use crate::watcher::Watcher;
use crate::{Span, fork, mappings};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

const SLOTS: usize = 4096;
/// How often a page is seen before its mapping is watched. Watching costs hundreds of questions to
/// a driver, so the count doubles, up to the second, each time that it turns out to be in vain.
const WARM: (u32, u32) = (16, 1 << 16);

/// Pages that are known to be no GPU's.
pub struct KnownPages {
    lasting: mappings::Lasting,
    may_watch: bool,
    page_shift: u32,
    ancestors: u32,
    watcher: OnceLock<Option<Arc<Watcher>>>,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    page: usize,
    sightings: u32,
    known: bool,
}

struct State {
    slots: Vec<Slot>,
    /// Whole mappings. A GPU's managed memory can share one, so each page is still asked about once.
    watched: Vec<Span>,
    warm: u32,
    losses: u64,
}

impl KnownPages {
    /// Without `may_watch`, it uses no userfaultfd and knows only what lasts.
    pub fn new(may_watch: bool) -> Self {
        fork::observe();
        Self {
            lasting: mappings::lasting(),
            may_watch,
            page_shift: rustix::param::page_size().trailing_zeros(),
            ancestors: fork::ancestors(),
            watcher: OnceLock::new(),
            state: Mutex::new(State {
                slots: vec![Slot::default(); SLOTS],
                watched: Vec::new(),
                warm: WARM.0,
                losses: 0,
            }),
        }
    }

    /// Whether an address is known to be ordinary memory.
    pub fn contains(&self, address: usize) -> bool {
        let mappings::Lasting { image, stack, heap } = &self.lasting;
        // SAFETY: with 0, it only reads the break.
        let heap_end = unsafe { libc::sbrk(0) }.addr();
        let on_heap = heap.is_some_and(|start| (start..heap_end).contains(&address));
        if on_heap || stack.contains(&address) || image.iter().any(|it| it.contains(&address)) {
            return true;
        }
        let Some(Some(watcher)) = self.watcher.get().filter(|_| !self.is_inherited()) else {
            return false;
        };
        let (mut state, page) = (self.lock(), address >> self.page_shift);
        let is_known = |state: &State| {
            state.slots[page % SLOTS].page == page && state.slots[page % SLOTS].known
        };
        is_known(&state) && watcher.is_current() && {
            state.catch_up(watcher, self.page_shift);
            is_known(&state)
        }
    }

    /// Takes the drivers' word that an address is none of theirs. It must stay mapped during the call.
    pub fn note(&self, address: usize) {
        if !self.may_watch || self.is_inherited() {
            return;
        }
        let (state, page) = (&mut *self.lock(), address >> self.page_shift);
        let slot = &mut state.slots[page % SLOTS];
        if slot.page != page {
            *slot = Slot {
                page,
                ..Slot::default()
            };
        }
        slot.sightings += 1;
        let is_warm = slot.sightings >= state.warm;
        let is_watched = |state: &State| state.watched.iter().any(|it| it.contains(&address));
        if !is_warm && !is_watched(state) {
            return;
        }
        slot_of(state, page).sightings = 0;
        let watcher = self.watcher.get_or_init(|| Watcher::get().ok());
        let Some(watcher) = watcher.as_ref().filter(|watcher| watcher.is_current()) else {
            return;
        };
        state.catch_up(watcher, self.page_shift);
        if is_warm && !is_watched(state) {
            let pages = page << self.page_shift..(page + 1) << self.page_shift;
            match watcher.watch_around(&pages) {
                Ok(mapping) => state.watched.push(mapping),
                Err(_) => state.cool(),
            }
        }
        slot_of(state, page).known = is_watched(state);
    }

    fn is_inherited(&self) -> bool {
        self.ancestors != fork::ancestors()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn slot_of(state: &mut State, page: usize) -> &mut Slot {
    &mut state.slots[page % SLOTS]
}

impl State {
    fn cool(&mut self) {
        self.warm = (2 * self.warm).min(WARM.1);
    }

    fn catch_up(&mut self, watcher: &Watcher, page_shift: u32) {
        self.losses = watcher.journal().read(self.losses, |lost| {
            let overlaps = |it: &mut Span| it.start < lost.end && lost.start < it.end;
            for mapping in Vec::from_iter(self.watched.extract_if(.., overlaps)) {
                for slot in &mut self.slots {
                    slot.known &= !mapping.contains(&(slot.page << page_shift));
                }
                self.cool();
            }
        });
    }
}
