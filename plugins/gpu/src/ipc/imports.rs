//! Which of other processes' allocations stay mapped here. It does no I/O, and time is in ticks.
//!
//! A mapping keeps memory from returning to its GPU. So each lasts only while its exporter says
//! that the allocation lives or, if the exporter cannot be asked, while it is in use.
#![forbid(unsafe_code)]

use super::handle::Handle;
use crate::{Form, Owner};
use polyrail_plugin_api::Result;
use std::collections::HashMap;
use std::ops::Range;

/// How long an unused mapping lasts when its exporter's socket is gone, or is in another network
/// namespace.
const UNREACHABLE_TICKS: u64 = 2;
/// The same when the exporter does not answer, and how long a refusal is remembered.
const SILENT_TICKS: u64 = 25;
const MOST_KEPT: usize = 1 << 16;

/// A ticket, and where it is mapped.
pub(super) type Key = (u64, Owner);

struct Entry<M> {
    handle: Handle,
    /// The bytes that it counts for.
    length: usize,
    mapping: Result<M>,
    /// The tick of its last use, and its place in the order of all uses.
    used: (u64, u64),
}

pub(super) struct Imports<M> {
    entries: HashMap<Key, Entry<M>>,
    /// The tick at which each exporter's socket last answered.
    heard: HashMap<u64, u64>,
    limit: usize,
    bytes: usize,
    now: (u64, u64),
}

impl<M: Clone> Imports<M> {
    pub fn new(limit: usize) -> Self {
        Self {
            entries: HashMap::new(),
            heard: HashMap::new(),
            limit,
            bytes: 0,
            now: (0, 0),
        }
    }

    pub fn find(&mut self, key: &Key) -> Option<Result<M>> {
        let entry = self.entries.get_mut(key)?;
        if entry.mapping.is_ok() {
            self.now.1 += 1;
            entry.used = self.now;
        }
        Some(entry.mapping.clone())
    }

    pub fn insert(&mut self, key: Key, handle: Handle, length: usize, mapping: Result<M>) {
        let length = mapping.as_ref().map_or(0, |_| length);
        self.now.1 += 1;
        let entry = Entry {
            handle,
            length,
            mapping,
            used: self.now,
        };
        self.bytes += length;
        self.bytes -= self.entries.insert(key, entry).map_or(0, |old| old.length);
        // One allocation above the limit stays, or each transfer from it would map it again.
        let least = usize::from(self.limit > 0);
        while self.entries.len() > MOST_KEPT
            || (self.bytes > self.limit && self.entries.len() > least)
        {
            let oldest = self.entries.values().map(|entry| entry.used).min();
            self.remove(|_, entry| Some(entry.used) == oldest);
        }
    }

    fn remove(&mut self, mut doomed: impl FnMut(&Key, &Entry<M>) -> bool) {
        for (_, entry) in self.entries.extract_if(|key, entry| doomed(key, entry)) {
            self.bytes -= entry.length;
        }
    }

    /// Forgets the other allocations that the process of `newer` had at any of these addresses.
    pub fn displace(&mut self, newer: &Handle, range: Range<u64>) {
        let name = |handle: &Handle| (handle.base, handle.identity);
        self.remove(|_, Entry { handle, .. }| {
            let old = handle.range();
            (handle.process == newer.process && handle.form != Form::Pooled)
                && name(handle) != name(newer)
                && (old.start < range.end && range.start < old.end)
        });
    }

    /// Takes an exporter's answer.
    pub fn hear(&mut self, socket: u64, mut gone: Vec<u64>) {
        if let Some(heard) = self.heard.get_mut(&socket) {
            *heard = self.now.0;
        }
        gone.sort_unstable();
        self.remove(|key, _| gone.binary_search(&key.0).is_ok());
    }

    /// Has `ask` send each exporter's socket its tickets, and say whether there is such a socket.
    pub fn tick(&mut self, mut ask: impl FnMut(u64, &[u64]) -> bool) {
        self.now.0 += 1;
        let (now, mut tickets) = (self.now.0, HashMap::<u64, Vec<u64>>::new());
        for (key, entry) in &self.entries {
            tickets.entry(entry.handle.socket).or_default().push(key.0);
        }
        self.heard.retain(|socket, _| tickets.contains_key(socket));
        // For each exporter, the ticks that an unused mapping lasts, if that is not for ever.
        let lives =
            HashMap::<u64, u64>::from_iter(tickets.iter().filter_map(|(&socket, tickets)| {
                let heard = *self.heard.entry(socket).or_insert(now);
                match ask(socket, tickets) {
                    true => (now - heard > SILENT_TICKS).then_some((socket, SILENT_TICKS)),
                    false => Some((socket, UNREACHABLE_TICKS)),
                }
            }));
        self.remove(|_, entry| {
            let refusal = entry.mapping.is_err().then_some(&SILENT_TICKS);
            let life = refusal.or(lives.get(&entry.handle.socket));
            life.is_some_and(|&life| now - entry.used.0 > life)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use polyrail_plugin_api::Error;

    const SOCKET: u64 = 9;

    fn key(ticket: u64) -> Key {
        (ticket, Owner::default())
    }

    /// Tickets 1 and 2 are mapped, and 3 was refused.
    fn imports() -> Imports<()> {
        let mut imports = Imports::new(usize::MAX);
        for (ticket, mapping) in [(1, Ok(())), (2, Ok(())), (3, Err(Error::failed("no")))] {
            let handle = Handle {
                process: 1,
                socket: SOCKET,
                ticket,
                pool: 0,
                base: ticket << 12,
                length: 1 << 12,
                identity: ticket,
                form: Form::Plain,
                vendor: [0; crate::IPC_HANDLE],
            };
            imports.insert(key(ticket), handle, 1 << 12, mapping);
        }
        imports
    }

    fn kept(imports: &Imports<()>) -> [bool; 3] {
        [1, 2, 3].map(|ticket| imports.entries.contains_key(&key(ticket)))
    }

    #[test]
    fn an_idle_mapping_lasts_while_its_exporter_vouches_for_it() {
        let mut imports = imports();
        for _ in 0..10 * SILENT_TICKS {
            imports.tick(|_, _| true);
            imports.hear(SOCKET, Vec::new());
            imports.find(&key(3));
        }
        assert_eq!(kept(&imports), [true, true, false]);
        imports.hear(SOCKET, vec![2]);
        assert_eq!(kept(&imports), [true, false, false]);
    }

    #[test]
    fn without_answers_only_a_mapping_in_use_lasts() {
        for (is_there, ticks) in [(false, UNREACHABLE_TICKS + 1), (true, SILENT_TICKS + 2)] {
            let mut imports = imports();
            for _ in 0..ticks {
                assert_eq!(kept(&imports)[..2], [true, true]);
                imports.tick(|_, _| is_there);
                imports.find(&key(1));
            }
            assert_eq!(kept(&imports)[..2], [true, false]);
        }
    }
}
