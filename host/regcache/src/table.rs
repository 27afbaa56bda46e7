//! One device's registrations, by address.
#![forbid(unsafe_code)]

use crate::Span;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A merge pins the whole union again. Without this limit, sending a large array slice by slice
/// would take quadratic time.
const MOST_GROWTH: usize = 4;

struct Entry<R> {
    end: usize,
    used: u64,
    registration: Arc<R>,
}

/// Entries may overlap, but none contains another. So they end in the order that they start.
pub struct Table<R> {
    entries: BTreeMap<usize, Entry<R>>,
    pub bytes: usize,
}

impl<R> Default for Table<R> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            bytes: 0,
        }
    }
}

impl<R> Table<R> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// A registration that covers `span`, which counts as used at `now`.
    pub fn find(&mut self, span: &Span, now: u64) -> Option<Arc<R>> {
        let (_, entry) = self.entries.range_mut(..=span.start).next_back()?;
        (entry.end >= span.end).then(|| {
            entry.used = now;
            entry.registration.clone()
        })
    }

    /// The entries that overlap `span`, last first.
    fn overlapping(&self, span: &Span) -> impl Iterator<Item = Span> {
        let earlier = self.entries.range(..span.end).rev();
        let spans = earlier.map(|(&start, entry)| start..entry.end);
        spans.take_while(|entry| entry.end > span.start)
    }

    /// `span` with the entries that it overlaps, unless that is much longer or over `longest`.
    pub fn merged(&self, span: &Span, longest: usize) -> Span {
        let join = |a: Span, b: Span| a.start.min(b.start)..a.end.max(b.end);
        let union = self.overlapping(span).fold(span.clone(), join);
        let worthwhile = union.len() <= longest.min(span.len().saturating_mul(MOST_GROWTH));
        if worthwhile { union } else { span.clone() }
    }

    /// Adds an entry that no other contains or is contained in.
    pub fn insert(&mut self, span: &Span, used: u64, registration: Arc<R>) {
        let entry = Entry {
            end: span.end,
            used,
            registration,
        };
        self.entries.insert(span.start, entry);
        self.bytes += span.len();
    }

    pub fn remove(&mut self, start: usize) {
        if let Some(entry) = self.entries.remove(&start) {
            self.bytes -= entry.end - start;
        }
    }

    pub fn remove_overlapping(&mut self, span: &Span) {
        for entry in Vec::from_iter(self.overlapping(span)) {
            self.remove(entry.start);
        }
    }

    pub fn remove_within(&mut self, span: &Span) {
        let within = |entry: &Span| span.start <= entry.start && entry.end <= span.end;
        for entry in Vec::from_iter(self.overlapping(span).filter(within)) {
            self.remove(entry.start);
        }
    }

    /// When the least recently used entry was used, and its start.
    pub fn oldest(&self) -> Option<(u64, usize)> {
        let entries = self.entries.iter();
        entries.map(|(&start, entry)| (entry.used, start)).min()
    }
}
