//! Matching tags: the oldest receive for a message, and the oldest message for a receive.
//!
//! Both queues keep their newest entries in a plain list, since most programs match at or near its
//! head. A search that runs long moves them into ordered maps, one for each mask in use, where any
//! match takes logarithmic time. Indexed entries are therefore always older than listed ones.

use super::queue::Queue;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// The most entries that a search walks past before it indexes them.
const SHORT_WALK: usize = 32;
/// The most masks that waiting messages are indexed by. Receives with others walk.
const MAX_INDEXES: usize = 8;

struct Pattern<T> {
    order: u64,
    /// Already masked.
    tag: u64,
    mask: u64,
    value: T,
}

/// Receives that wait for messages.
pub(crate) struct Posted<T> {
    listed: Queue<Pattern<T>>,
    /// For each mask, the receives by masked tag and order.
    indexed: BTreeMap<u64, BTreeMap<(u64, u64), T>>,
    next_order: u64,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self {
            listed: Queue::default(),
            indexed: BTreeMap::new(),
            next_order: 0,
        }
    }
}

impl<T> Posted<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.indexed.is_empty()
    }

    pub fn len(&self) -> usize {
        self.listed.len() + self.indexed.values().map(BTreeMap::len).sum::<usize>()
    }

    /// How many [`take_oldest`](Self::take_oldest) could give.
    #[inline(always)]
    pub fn listed(&self) -> usize {
        self.listed.len()
    }

    /// Whether [`push`](Self::push) would not allocate.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.listed.has_room()
    }

    /// Takes the oldest receive of all, if it matches and is `wanted`.
    #[inline(always)]
    pub fn take_oldest(&mut self, tag: u64, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let first = self.listed.front().filter(|_| self.indexed.is_empty())?;
        if tag & first.mask != first.tag || !wanted(&first.value) {
            return None;
        }
        self.listed.pop_front().map(|first| first.value)
    }

    /// Adds a receive, and gives the number that `remove` needs.
    #[inline(always)]
    pub fn push(&mut self, tag: u64, mask: u64, value: T) -> u64 {
        self.next_order += 1;
        self.listed.push_back(Pattern {
            order: self.next_order,
            tag: tag & mask,
            mask,
            value,
        });
        self.next_order
    }

    /// Takes the oldest receive that matches.
    #[inline]
    pub fn take(&mut self, tag: u64) -> Option<T> {
        self.take_oldest(tag, |_| true).or_else(|| self.search(tag))
    }

    fn search(&mut self, tag: u64) -> Option<T> {
        if let Some(value) = self.take_indexed(tag) {
            return Some(value);
        }
        let matches = |entry: &Pattern<T>| tag & entry.mask == entry.tag;
        let place = self.listed.iter().take(SHORT_WALK).position(matches);
        if let Some(place) = place {
            return self.listed.remove(place).map(|entry| entry.value);
        }
        if self.listed.len() <= SHORT_WALK {
            return None;
        }
        while let Some(entry) = self.listed.pop_front() {
            self.indexed
                .entry(entry.mask)
                .or_default()
                .insert((entry.tag, entry.order), entry.value);
        }
        self.take_indexed(tag)
    }

    fn take_indexed(&mut self, tag: u64) -> Option<T> {
        let oldest_of_each = self.indexed.iter().filter_map(|(&mask, receives)| {
            let (&(found, order), _) = receives.range((tag & mask, 0)..).next()?;
            (found == tag & mask).then_some((order, mask))
        });
        let (order, mask) = oldest_of_each.min()?;
        self.remove_indexed(order, tag, mask)
    }

    /// Takes a receive back, unless it has matched.
    pub fn remove(&mut self, order: u64, tag: u64, mask: u64) -> Option<T> {
        match self.listed.find_sorted(order, |entry| entry.order) {
            Some(place) => self.listed.remove(place).map(|entry| entry.value),
            None => self.remove_indexed(order, tag, mask),
        }
    }

    fn remove_indexed(&mut self, order: u64, tag: u64, mask: u64) -> Option<T> {
        let receives = self.indexed.get_mut(&mask)?;
        let value = receives.remove(&(tag & mask, order));
        if receives.is_empty() {
            self.indexed.remove(&mask);
        }
        value
    }

    pub fn into_values(mut self) -> impl Iterator<Item = T> {
        let indexed = self.indexed.into_values().flat_map(BTreeMap::into_values);
        indexed.chain(std::iter::from_fn(move || {
            Some(self.listed.pop_front()?.value)
        }))
    }
}

/// Where a waiting message is.
enum Place {
    Listed(usize),
    Indexed(u64),
}

/// Messages that wait for receives.
pub(crate) struct Unexpected<T> {
    listed: VecDeque<(u64, T)>,
    /// Tags and values by order.
    indexed: BTreeMap<u64, (u64, T)>,
    /// For some masks, every indexed message by masked tag and order.
    indexes: Vec<(u64, BTreeSet<(u64, u64)>)>,
    next_order: u64,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            listed: VecDeque::new(),
            indexed: BTreeMap::new(),
            indexes: Vec::new(),
            next_order: 0,
        }
    }
}

impl<T: Copy> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.indexed.is_empty()
    }

    pub fn len(&self) -> usize {
        self.listed.len() + self.indexed.len()
    }

    #[inline(always)]
    pub fn push(&mut self, tag: u64, value: T) {
        self.listed.push_back((tag, value));
    }

    /// The oldest message that matches.
    pub fn peek(&mut self, tag: u64, mask: u64) -> Option<T> {
        match self.find(tag & mask, mask)? {
            Place::Listed(place) => Some(self.listed[place].1),
            Place::Indexed(order) => Some(self.indexed[&order].1),
        }
    }

    /// Takes the oldest message that matches.
    pub fn take(&mut self, tag: u64, mask: u64) -> Option<T> {
        let order = match self.find(tag & mask, mask)? {
            Place::Listed(place) => return self.listed.remove(place).map(|entry| entry.1),
            Place::Indexed(order) => order,
        };
        let (tag, value) = self.indexed.remove(&order)?;
        for (mask, index) in &mut self.indexes {
            index.remove(&(tag & *mask, order));
        }
        if self.indexed.is_empty() {
            self.indexes.clear();
        }
        Some(value)
    }

    fn find(&mut self, masked: u64, mask: u64) -> Option<Place> {
        if let Some(order) = self.find_indexed(masked, mask) {
            return Some(Place::Indexed(order));
        }
        if let Some(place) = self
            .listed
            .iter()
            .take(SHORT_WALK)
            .position(|entry| entry.0 & mask == masked)
        {
            return Some(Place::Listed(place));
        }
        if self.listed.len() <= SHORT_WALK {
            return None;
        }
        for (tag, value) in std::mem::take(&mut self.listed) {
            self.next_order += 1;
            self.indexed.insert(self.next_order, (tag, value));
            for (mask, index) in &mut self.indexes {
                index.insert((tag & *mask, self.next_order));
            }
        }
        self.find_indexed(masked, mask).map(Place::Indexed)
    }

    fn find_indexed(&mut self, masked: u64, mask: u64) -> Option<u64> {
        if self.indexed.is_empty() {
            return None;
        }
        if self.indexes.len() < MAX_INDEXES && self.indexes.iter().all(|index| index.0 != mask) {
            let index = self
                .indexed
                .iter()
                .map(|(&order, &(tag, _))| (tag & mask, order))
                .collect();
            self.indexes.push((mask, index));
        }
        match self.indexes.iter().find(|index| index.0 == mask) {
            Some((_, index)) => index
                .range((masked, 0)..)
                .next()
                .filter(|found| found.0 == masked)
                .map(|found| found.1),
            None => self
                .indexed
                .iter()
                .find(|(_, entry)| entry.0 & mask == masked)
                .map(|(&order, _)| order),
        }
    }
}
