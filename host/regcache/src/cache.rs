//! Deciding what to reuse, what to register and what to let go.
#![forbid(unsafe_code)]

use crate::table::Table;
use crate::watcher::Watcher;
use crate::{Span, fork, userfault};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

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
            }),
            watcher: OnceLock::new(),
        }
    }

    /// Whether the system lets the cache work; if not, the cause and its fix.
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
        let page = rustix::param::page_size();
        let pages = buffer.start & !(page - 1)..buffer.end.saturating_add(page - 1) & !(page - 1);
        match self.lasting(device, &pages, &mut register) {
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
        if let Some(Ok(watcher)) = self.watcher.get()
            && (watcher.journal().count() != self.losses.load(Relaxed)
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

    fn lasting<E>(
        &self,
        device: usize,
        pages: &Span,
        register: &mut impl FnMut(Wanted) -> Result<R, E>,
    ) -> Option<Arc<R>> {
        let fits = self.limits.regions > 0 && (1..=self.limits.bytes).contains(&pages.len());
        if !fits || self.is_inherited() {
            return None;
        }
        let watcher = self.watcher.get_or_init(Watcher::get).as_ref().ok()?;
        if !watcher.is_current() {
            return None;
        }
        // Held while registering too, so that no loss is read before the entry it concerns exists.
        let state = &mut *self.lock();
        self.catch_up(state, watcher);
        state.now += 1;
        if state.tables.len() <= device {
            state.tables.resize_with(device + 1, Table::default);
        }
        if let Some(found) = state.tables[device].find(pages, state.now) {
            return Some(found);
        }
        if !watcher.watch(pages) {
            return None;
        }
        let span = state.tables[device].merged(pages, self.limits.bytes);
        state.tables[device].remove_within(&span);
        state.make_room(span.len(), self.limits);
        let registration = Arc::new(register(Wanted::Lasting(span.clone())).ok()?);
        state.tables[device].insert(&span, state.now, registration.clone());
        Some(registration)
    }

    fn catch_up(&self, state: &mut State<R>, watcher: &Watcher) {
        let children = fork::children();
        if self.children.load(Relaxed) != children {
            // Whoever writes to a page after a fork may be given a copy of it.
            self.children.store(children, Relaxed);
            state.clear();
        }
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

impl<R> State<R> {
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
