//! Matching tags: the oldest receive for a message, and the oldest message for a receive.
//!
//! Both queues keep their newest entries in a plain list, since most programs match at or near its
//! head. A search that runs long moves them into ordered maps, one for each mask in use, where any
//! match takes logarithmic time. Indexed entries are therefore always older than listed ones.

#![forbid(unsafe_code)]

use crate::hint::require;
use crate::queue::Queue;
use std::collections::{BTreeMap, BTreeSet};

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

    /// Removes the oldest receive of all, if it matches and `wanted` makes something of it. It must
    /// then own nothing.
    #[inline(always)]
    pub fn take_oldest<R>(&mut self, tag: u64, wanted: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        require!(self.indexed.is_empty());
        self.listed.take_front(
            #[inline(always)]
            |first| {
                require!(tag & first.mask == first.tag);
                wanted(&first.value)
            },
        )
    }

    /// As [`push`](Self::push), unless that would allocate.
    #[inline(always)]
    pub fn try_push(&mut self, tag: u64, mask: u64, value: impl FnOnce() -> T) -> Option<u64> {
        let (back, order) = (self.listed.back()?, self.next_order + 1);
        self.next_order = order;
        back.push(Pattern {
            order,
            tag: tag & mask,
            mask,
            value: value(),
        });
        Some(order)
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

    /// Takes the oldest receive that matches, with the number that [`push`](Self::push) gave.
    #[inline(always)]
    pub fn take(&mut self, tag: u64) -> Option<(u64, T)> {
        if self.is_empty() {
            return None;
        }
        self.search(tag)
    }

    fn search(&mut self, tag: u64) -> Option<(u64, T)> {
        if let Some(value) = self.take_indexed(tag) {
            return Some(value);
        }
        let matches = |entry: &Pattern<T>| tag & entry.mask == entry.tag;
        let place = self.listed.iter().take(SHORT_WALK).position(matches);
        if let Some(place) = place {
            return self.listed.remove(place).map(|it| (it.order, it.value));
        }
        if self.listed.len() <= SHORT_WALK {
            return None;
        }
        self.index_all();
        self.take_indexed(tag)
    }

    fn index_all(&mut self) {
        while let Some(entry) = self.listed.pop_front() {
            self.indexed
                .entry(entry.mask)
                .or_default()
                .insert((entry.tag, entry.order), entry.value);
        }
    }

    fn take_indexed(&mut self, tag: u64) -> Option<(u64, T)> {
        let oldest_of_each = self.indexed.iter().filter_map(|(&mask, receives)| {
            let (&(found, order), _) = receives.range((tag & mask, 0)..).next()?;
            (found == tag & mask).then_some((order, mask))
        });
        let (order, mask) = oldest_of_each.min()?;
        Some((order, self.remove_indexed(order, tag, mask)?))
    }

    /// Takes a receive back, unless it has matched.
    pub fn remove(&mut self, order: u64, tag: u64, mask: u64) -> Option<T> {
        match self.listed.find_sorted(order, |entry| entry.order) {
            Some(place) if place.min(self.listed.len() - place) <= SHORT_WALK => {
                self.listed.remove(place).map(|entry| entry.value)
            }
            Some(_) => {
                self.index_all();
                self.remove_indexed(order, tag, mask)
            }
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

struct Waiting<T> {
    /// Its place in the order of arrival.
    sequence: u64,
    tag: u64,
    value: T,
}

/// Messages that wait for receives.
pub(crate) struct Unexpected<T> {
    listed: Queue<Waiting<T>>,
    /// Tags and values by sequence.
    indexed: BTreeMap<u64, (u64, T)>,
    /// For some masks, every indexed message by masked tag and sequence.
    indexes: Vec<(u64, BTreeSet<(u64, u64)>)>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            listed: Queue::default(),
            indexed: BTreeMap::new(),
            indexes: Vec::new(),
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

    /// Adds the latest message.
    #[inline(always)]
    pub fn push(&mut self, sequence: u64, tag: u64, value: T) {
        self.listed.push_back(Waiting {
            sequence,
            tag,
            value,
        });
    }

    /// The same for the message that `make` holds, unless that fails or this would allocate.
    #[inline(always)]
    pub fn try_push<R>(
        &mut self,
        sequence: u64,
        tag: u64,
        make: impl FnOnce() -> Option<(T, R)>,
    ) -> Option<R> {
        let back = self.listed.back()?;
        let (value, made) = make()?;
        back.push(Waiting {
            sequence,
            tag,
            value,
        });
        Some(made)
    }

    /// Adds an earlier message, in the place that it would have had.
    pub fn insert(&mut self, sequence: u64, tag: u64, value: T) {
        if self.indexed.range(sequence..).next().is_some() {
            return self.index(sequence, tag, value);
        }
        let place = self.listed.count_below(&sequence, |it| it.sequence);
        let waiting = Waiting {
            sequence,
            tag,
            value,
        };
        self.listed.insert(place, waiting);
    }

    /// The oldest message that matches.
    pub fn peek(&mut self, tag: u64, mask: u64) -> Option<T> {
        match self.find(tag & mask, mask)? {
            Place::Listed(place) => Some(self.listed.get(place)?.value),
            Place::Indexed(sequence) => Some(self.indexed[&sequence].1),
        }
    }

    /// The oldest message of all, if it matches.
    #[inline(always)]
    pub fn oldest(&self, tag: u64, mask: u64) -> Option<T> {
        require!(self.indexed.is_empty());
        let first = self.listed.front()?;
        ((first.tag ^ tag) & mask == 0).then_some(first.value)
    }

    /// Removes that message, if `wanted` makes something of it.
    #[inline(always)]
    pub fn take_oldest<R>(
        &mut self,
        [tag, mask]: [u64; 2],
        wanted: impl FnOnce(T) -> Option<R>,
    ) -> Option<R> {
        require!(self.indexed.is_empty());
        self.listed.take_front(
            #[inline(always)]
            |first| {
                require!((first.tag ^ tag) & mask == 0);
                wanted(first.value)
            },
        )
    }

    /// Takes the oldest message that matches.
    #[inline(always)]
    pub fn take(&mut self, tag: u64, mask: u64) -> Option<T> {
        if self.indexed.is_empty() && (self.listed.front()?.tag ^ tag) & mask == 0 {
            return self.listed.pop_front().map(|it| it.value);
        }
        let place = self.find(tag & mask, mask)?;
        self.take_at(place)
    }

    /// Takes out a message that its sender has withdrawn.
    pub fn remove(&mut self, sequence: u64) -> Option<T> {
        let listed = self.listed.find_sorted(sequence, |it| it.sequence);
        self.take_at(listed.map_or(Place::Indexed(sequence), Place::Listed))
    }

    fn take_at(&mut self, place: Place) -> Option<T> {
        let sequence = match place {
            Place::Listed(place) => return self.listed.remove(place).map(|it| it.value),
            Place::Indexed(sequence) => sequence,
        };
        let (tag, value) = self.indexed.remove(&sequence)?;
        for (mask, index) in &mut self.indexes {
            index.remove(&(tag & *mask, sequence));
        }
        if self.indexed.is_empty() {
            self.indexes.clear();
        }
        Some(value)
    }

    fn index(&mut self, sequence: u64, tag: u64, value: T) {
        self.indexed.insert(sequence, (tag, value));
        for (mask, index) in &mut self.indexes {
            index.insert((tag & *mask, sequence));
        }
    }

    fn find(&mut self, masked: u64, mask: u64) -> Option<Place> {
        if let Some(sequence) = self.find_indexed(masked, mask) {
            return Some(Place::Indexed(sequence));
        }
        if let Some(place) = self
            .listed
            .iter()
            .take(SHORT_WALK)
            .position(|it| it.tag & mask == masked)
        {
            return Some(Place::Listed(place));
        }
        if self.listed.len() <= SHORT_WALK {
            return None;
        }
        while let Some(it) = self.listed.pop_front() {
            self.index(it.sequence, it.tag, it.value);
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Few tags and masks, so that most searches have several answers to choose from.
    fn pattern(random: &mut fastrand::Rng) -> (u64, u64) {
        (random.u64(..64), [0, 7, 63, 63, 63][random.usize(..5)])
    }

    #[test]
    fn a_message_finds_the_oldest_receive_that_matches() {
        let (mut queue, mut model) = (Posted::default(), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        for value in 0..20_000 {
            let (tag, mask) = pattern(&mut random);
            if random.bool() {
                model.push((queue.push(tag, mask, value), tag, mask, value));
            } else if random.u8(..8) == 0 && !model.is_empty() {
                let (order, tag, mask, value) = model.remove(random.usize(..model.len()));
                assert_eq!(queue.remove(order, tag, mask), Some(value));
            } else {
                let tag = tag | u64::from(value % 2000 < 1000) << 9;
                let oldest = model.iter().position(|it| (it.1 ^ tag) & it.2 == 0);
                let oldest = oldest.map(|place| model.remove(place));
                assert_eq!(queue.take(tag), oldest.map(|it| (it.0, it.3)));
            }
        }
    }

    #[test]
    fn a_receive_finds_the_oldest_message_even_if_that_was_given_back() {
        let (mut queue, mut model) = (Unexpected::default(), BTreeMap::new());
        let (mut random, mut taken) = (fastrand::Rng::with_seed(2), Vec::new());
        for sequence in 0..20_000 {
            let (tag, mask) = pattern(&mut random);
            match random.u8(..16) {
                0..7 => {
                    queue.push(sequence, tag, sequence);
                    model.insert(sequence, tag);
                }
                7 if !taken.is_empty() => {
                    let (sequence, tag) = taken.swap_remove(random.usize(..taken.len()));
                    queue.insert(sequence, tag, sequence);
                    model.insert(sequence, tag);
                }
                8 => {
                    let chosen = sequence.saturating_sub(random.u64(..100));
                    assert_eq!(queue.remove(chosen), model.remove(&chosen).map(|_| chosen));
                }
                _ => {
                    let oldest = model.iter().find(|it| (it.1 ^ tag) & mask == 0);
                    let oldest = oldest.map(|it| *it.0);
                    assert_eq!(queue.take(tag, mask), oldest);
                    taken.extend(oldest.and_then(|it| model.remove_entry(&it)));
                }
            }
        }
    }
}
