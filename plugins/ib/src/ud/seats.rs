//! Who may have one of a bounded number of queue pairs, who waits for one, and who must give way.
#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;
use std::{collections::VecDeque, hash::Hash};

pub struct Seats<K> {
    limit: usize,
    /// With the time of each one's last use, or `None` once it was asked to leave.
    holders: FxHashMap<K, Option<u64>>,
    leaving: usize,
    waiting: VecDeque<K>,
    now: u64,
}

impl<K: Copy + Eq + Hash> Seats<K> {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            holders: FxHashMap::default(),
            leaving: 0,
            waiting: VecDeque::new(),
            now: 0,
        }
    }

    pub fn taken(&self) -> usize {
        self.holders.len()
    }

    pub fn is_full(&self) -> bool {
        self.holders.len() >= self.limit
    }

    /// Seats a newcomer, or has it wait its turn.
    pub fn request(&mut self, key: K) -> bool {
        if self.is_full() {
            self.waiting.push_back(key);
            return false;
        }
        self.now += 1;
        self.holders.insert(key, Some(self.now));
        true
    }

    #[inline]
    pub fn touch(&mut self, key: K) {
        if let Some(Some(used)) = self.holders.get_mut(&key) {
            self.now += 1;
            *used = self.now;
        }
    }

    /// The least recently used holder, if more wait than have been asked to leave.
    #[inline]
    pub fn next_to_leave(&mut self) -> Option<K> {
        if self.waiting.len() <= self.leaving {
            return None;
        }
        let staying = self.holders.iter_mut().filter(|it| it.1.is_some());
        let (&key, used) = staying.min_by_key(|it| *it.1)?;
        (*used, self.leaving) = (None, self.leaving + 1);
        Some(key)
    }

    /// Forgets a holder or a waiter, and gives whoever gets a seat by that.
    pub fn release(&mut self, key: K) -> Option<K> {
        let Some(used) = self.holders.remove(&key) else {
            self.waiting.retain(|&other| other != key);
            return None;
        };
        self.leaving -= usize::from(used.is_none());
        self.waiting.pop_front().filter(|&next| self.request(next))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_holder_leaves_for_each_waiter_and_the_least_recently_used_first() {
        let mut seats = Seats::new(3);
        assert_eq!(
            [1, 2, 3, 4, 5, 6].map(|it| seats.request(it)),
            [true, true, true, false, false, false]
        );
        assert_eq!(seats.release(5), None);
        seats.touch(1);
        assert_eq!(
            [(); 3].map(|()| seats.next_to_leave()),
            [Some(2), Some(3), None]
        );
        assert_eq!(
            [3, 2, 1].map(|it| seats.release(it)),
            [Some(4), Some(6), None]
        );
        assert_eq!((seats.taken(), seats.next_to_leave()), (2, None));
    }
}
