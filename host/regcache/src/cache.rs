//! Deciding what to reuse, what to register and what to let go.
#![forbid(unsafe_code)]

use crate::table::Table;
use crate::vouched::{Keeper, Vouched};
use crate::watcher::Watcher;
use crate::{Span, fork, userfault};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

/// How many mappings that cannot be watched are remembered, and for how long. Nothing says when one
/// is replaced by another that can, but a refusal that is out of date costs only speed.
const REFUSALS: (usize, Duration) = (32, Duration::from_secs(1));

/// The most that a cache keeps, over all devices.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The sum of the registrations' lengths.
    pub bytes: usize,
    /// The number of registrations.
    pub regions: usize,
}

/// What the cache asks its user to register.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// Writable pages around the buffer. They will be kept, so must serve any later transfer.
    Lasting(Span),
    /// Just the buffer, for this transfer.
    Once,
}

/// Registrations of type `R`, each of which ends once both the cache and its users have dropped it.
pub struct Cache<R> {
    limits: Limits,
    ancestors: u32,
    /// The forks and losses that the tables reflect. They change only under the lock.
    children: AtomicU32,
    losses: AtomicU64,
    state: Mutex<State<R>>,
    /// Started by the first buffer, so that a program that registers nothing has no thread.
    watcher: OnceLock<Result<Arc<Watcher>, String>>,
}

struct State<R> {
    /// By device.
    tables: Vec<Table<R>>,
    now: u64,
    vouched: Vouched,
    refused: Vec<(Span, Instant)>,
}

impl<R> Cache<R> {
    /// An empty cache. A limit of 0 turns it off.
    pub fn new(limits: Limits) -> Self {
        fork::observe();
        Self {
            limits,
            ancestors: fork::ancestors(),
            children: fork::children().into(),
            losses: 0.into(),
            state: Mutex::new(State {
                tables: Vec::new(),
                now: 0,
                vouched: Vouched::default(),
                refused: Vec::new(),
            }),
            watcher: OnceLock::new(),
        }
    }

    /// Has the cache keep only memory that is vouched for, and give `cause` for that.
    pub fn without_watching(self, cause: String) -> Self {
        let _ = self.watcher.set(Err(cause));
        self
    }

    /// Takes the word of `keeper` that these bytes keep their pages until they are
    /// [withdrawn](Self::withdraw).
    pub fn vouch(&self, bytes: Span, keeper: Keeper) {
        self.change_vouched(bytes, keeper, Vouched::add);
    }

    /// Undoes one [`vouch`](Self::vouch).
    pub fn withdraw(&self, bytes: Span, keeper: Keeper) {
        self.change_vouched(bytes, keeper, Vouched::remove);
    }

    fn change_vouched(&self, bytes: Span, keeper: Keeper, change: fn(&mut Vouched, &Span, Keeper)) {
        if !bytes.is_empty() && !self.is_inherited() {
            let (pages, state) = (pages_of(&bytes), &mut *self.lock());
            change(&mut state.vouched, &pages, keeper);
            // Before, an entry may be of an earlier mapping whose loss is not known yet.
            (state.tables.iter_mut()).for_each(|table| table.remove_overlapping(&pages));
        }
    }

    /// Whether the system lets the cache watch memory; if not, the cause and its fix.
    pub fn availability(&self) -> Result<(), String> {
        match self.watcher.get() {
            Some(started) => started.as_ref().map(drop).map_err(String::clone),
            None => userfault::open().map(drop),
        }
    }

    /// A registration with `device` that covers `buffer`. If there is none, `register` makes it.
    pub fn get<E>(
        &self,
        device: usize,
        buffer: Span,
        mut register: impl FnMut(Wanted) -> Result<R, E>,
    ) -> Result<Arc<R>, E> {
        match self.get_lasting(device, &buffer, &mut register) {
            Some(found) => Ok(found),
            None => self.with_room(|| register(Wanted::Once)).map(Arc::new),
        }
    }

    /// Runs `pin`. If it fails, perhaps at the limit on locked memory, empties the cache and runs
    /// it again.
    pub fn with_room<T, E>(&self, mut pin: impl FnMut() -> Result<T, E>) -> Result<T, E> {
        pin().or_else(|error| {
            if !self.is_inherited() && self.lock().clear() {
                pin()
            } else {
                Err(error)
            }
        })
    }

    /// Lets go of memory that the program has freed. It costs a few loads if there is none.
    #[inline]
    pub fn tidy(&self) {
        let watcher = self.watcher.get().and_then(|it| it.as_deref().ok());
        if (watcher.is_some_and(|it| it.journal().count() != self.losses.load(Relaxed))
            || fork::children() != self.children.load(Relaxed))
            && !self.is_inherited()
            && let Ok(mut state) = self.state.try_lock()
        {
            self.catch_up(&mut state, watcher);
        }
    }

    fn is_inherited(&self) -> bool {
        self.ancestors != fork::ancestors()
    }

    fn lock(&self) -> MutexGuard<'_, State<R>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`get`](Self::get), unless the registration could not be kept.
    pub fn get_lasting<E>(
        &self,
        device: usize,
        buffer: &Span,
        register: &mut impl FnMut(Wanted) -> Result<R, E>,
    ) -> Option<Arc<R>> {
        let pages = &pages_of(buffer);
        let fits = self.limits.regions > 0 && (1..=self.limits.bytes).contains(&pages.len());
        if !fits || self.is_inherited() {
            return None;
        }
        // Held while registering too, so that no loss is read before the entry it concerns exists.
        let state = &mut *self.lock();
        let keeper = state.vouched.keeper_of(pages);
        let watcher = match keeper {
            Some(Keeper::Library) => None,
            None if state.is_refused(pages) => return None,
            _ => self.watcher.get_or_init(Watcher::get).as_deref().ok(),
        };
        if !watcher.map_or(keeper.is_some(), Watcher::is_current) {
            return None;
        }
        self.catch_up(state, watcher);
        state.now += 1;
        if state.tables.len() <= device {
            state.tables.resize_with(device + 1, Table::default);
        }
        if let Some(found) = state.tables[device].find(pages, state.now) {
            return Some(found);
        }
        if let (Some(Err(refused)), None) = (watcher.map(|it| it.watch_around(pages)), keeper) {
            state.refused.insert(0, (refused, Instant::now()));
            state.refused.truncate(REFUSALS.0);
            return None;
        }
        // Unless the journal has been read, a neighbour may be stale, but then its loss is to come.
        let span = state.tables[device].merged(pages, self.limits.bytes);
        state.tables[device].remove_within(&span);
        state.make_room(span.len(), self.limits);
        let registration = Arc::new(register(Wanted::Lasting(span.clone())).ok()?);
        state.tables[device].insert(&span, state.now, registration.clone());
        Some(registration)
    }

    fn catch_up(&self, state: &mut State<R>, watcher: Option<&Watcher>) {
        let children = fork::children();
        if self.children.load(Relaxed) != children {
            // Whoever writes to a page after a fork may be given a copy of it.
            self.children.store(children, Relaxed);
            state.clear();
        }
        let Some(watcher) = watcher else {
            return;
        };
        let seen = watcher.journal().read(self.losses.load(Relaxed), |lost| {
            for table in &mut state.tables {
                table.remove_overlapping(&lost);
            }
        });
        self.losses.store(seen, Relaxed);
    }
}

impl<R> Drop for Cache<R> {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The child shares the device's descriptor, so it would end the parent's registrations.
            let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
            std::mem::forget(std::mem::take(&mut state.tables));
        }
    }
}

fn pages_of(bytes: &Span) -> Span {
    let page = rustix::param::page_size();
    bytes.start & !(page - 1)..bytes.end.saturating_add(page - 1) & !(page - 1)
}

impl<R> State<R> {
    fn is_refused(&mut self, pages: &Span) -> bool {
        let overlaps = |it: &(Span, _)| it.0.start < pages.end && pages.start < it.0.end;
        let Some(place) = self.refused.iter().position(overlaps) else {
            return false;
        };
        let is_fresh = self.refused[place].1.elapsed() < REFUSALS.1;
        if !is_fresh {
            self.refused.remove(place);
        }
        is_fresh
    }

    /// Says whether there was anything.
    fn clear(&mut self) -> bool {
        let tables = std::mem::take(&mut self.tables);
        tables.iter().any(|table| table.len() > 0)
    }

    /// Drops the least recently used entries until one more of `length` bytes fits.
    fn make_room(&mut self, length: usize, limits: Limits) {
        let sum = |tables: &[Table<R>], of: fn(&Table<R>) -> usize| tables.iter().map(of).sum();
        while limits.regions <= sum(&self.tables, Table::len)
            || limits.bytes - length < sum(&self.tables, |table| table.bytes)
        {
            let tables = self.tables.iter_mut();
            let oldest = tables.filter_map(|table| Some((table.oldest()?, table)));
            match oldest.min_by_key(|&(entry, _)| entry) {
                Some(((_, start), table)) => table.remove(start),
                None => break,
            }
        }
    }
}
