//! Memory that needs no watching, since its holder has promised to keep it mapped.
#![forbid(unsafe_code)]

use crate::Span;
use std::collections::BTreeMap;

/// Spans may overlap, so the one that holds an address need not be the last to start before it.
/// A search gives up after so many, which costs only speed.
const MOST_SEARCHED: usize = 16;

/// Who keeps memory mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keeper {
    /// The program has said that it will. Its word is taken only where the kernel's is not to be had.
    Program,
    /// The cache's user, who allocated it.
    Library,
}

/// How often each span is vouched for.
#[derive(Default)]
pub struct Vouched(BTreeMap<(usize, usize, Keeper), usize>);

impl Vouched {
    pub fn add(&mut self, span: &Span, keeper: Keeper) {
        *self.0.entry((span.start, span.end, keeper)).or_default() += 1;
    }

    pub fn remove(&mut self, span: &Span, keeper: Keeper) {
        let key = (span.start, span.end, keeper);
        match self.0.get_mut(&key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.0.remove(&key)),
        }
    }

    pub fn keeper_of(&self, pages: &Span) -> Option<Keeper> {
        let earlier = self
            .0
            .range(..=(pages.start, usize::MAX, Keeper::Library))
            .rev();
        let around = earlier
            .take(MOST_SEARCHED)
            .filter(|(key, _)| key.1 >= pages.end);
        around.map(|(key, _)| key.2).max()
    }
}
