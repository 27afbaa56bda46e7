//! A queue whose two ends cost a few instructions each, which `VecDeque`'s do not.

use crate::hint::{require, usually};

/// First in, first out, with removal from the middle.
pub(crate) struct Queue<T> {
    /// Their number is 0 or a power of two.
    slots: Box<[Option<T>]>,
    /// These two count all that ever left and entered.
    head: usize,
    tail: usize,
}

/// Room for one more entry of a [`Queue`].
pub(crate) struct Back<'a, T> {
    slot: &'a mut Option<T>,
    tail: &'a mut usize,
}

impl<T> Back<'_, T> {
    #[inline(always)]
    pub fn push(self, value: T) {
        *self.tail = self.tail.wrapping_add(1);
        std::mem::forget(self.slot.replace(value));
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            slots: Box::default(),
            head: 0,
            tail: 0,
        }
    }
}

impl<T> Queue<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Whether [`push_back`](Self::push_back) would not allocate.
    #[inline(always)]
    fn has_room(&self) -> bool {
        self.len() < self.slots.len()
    }

    #[inline(always)]
    fn index(&self, count: usize) -> usize {
        count & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn push_back(&mut self, value: T) {
        self.push_with(|| value);
    }

    /// The same, for a value that is made in its slot.
    #[inline(always)]
    pub fn push_with(&mut self, make: impl FnOnce() -> T) {
        if !self.has_room() {
            self.grow();
        }
        let index = self.index(self.tail);
        self.tail = self.tail.wrapping_add(1);
        // The slot is empty, so there is nothing to drop.
        std::mem::forget(self.slots[index].replace(make()));
    }

    #[cold]
    fn grow(&mut self) {
        let length = self.len();
        let slots = (0..(length * 2).max(16))
            .map(|_| self.pop_front())
            .collect();
        (self.slots, self.head, self.tail) = (slots, 0, length);
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.slots.get(self.index(self.head))?.as_ref()
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        let value = self.slots.get_mut(self.index(self.head))?.take()?;
        self.head = self.head.wrapping_add(1);
        Some(value)
    }

    /// Removes the front if `wanted` makes something of it. It must own nothing, as it is not dropped.
    #[inline(always)]
    pub fn take_front<R>(&mut self, wanted: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        let head = self.head;
        let slot = self.slots.get_mut(self.index(head))?;
        let made = wanted(slot.as_ref()?)?;
        std::mem::forget(slot.take());
        self.head = head.wrapping_add(1);
        Some(made)
    }

    /// The place behind the last entry, unless making one would allocate.
    #[inline(always)]
    pub fn back(&mut self) -> Option<Back<'_, T>> {
        let slot = usually!(self.slots.get_mut(self.index(self.tail)));
        require!(slot.is_none());
        let tail = &mut self.tail;
        Some(Back { slot, tail })
    }

    pub fn extend(&mut self, values: impl IntoIterator<Item = T>) {
        values.into_iter().for_each(|value| self.push_back(value));
    }

    pub fn get(&self, place: usize) -> Option<&T> {
        let index = (place < self.len()).then(|| self.index(self.head.wrapping_add(place)))?;
        self.slots[index].as_ref()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> + ExactSizeIterator {
        (0..self.len()).map(|place| self.get(place).expect("the place is within the length"))
    }

    /// Closes the gap from the nearer end.
    pub fn remove(&mut self, place: usize) -> Option<T> {
        let last = self.len().checked_sub(1).filter(|&last| place <= last)?;
        if place <= last / 2 {
            (0..place).rev().for_each(|at| self.swap_with_next(at));
            return self.pop_front();
        }
        (place..last).for_each(|at| self.swap_with_next(at));
        self.tail = self.tail.wrapping_sub(1);
        self.slots[self.index(self.tail)].take()
    }

    /// Makes the gap from the nearer end.
    pub fn insert(&mut self, place: usize, value: T) {
        let length = self.len();
        if place > length / 2 {
            self.push_back(value);
            return (place..length).rev().for_each(|at| self.swap_with_next(at));
        }
        if !self.has_room() {
            self.grow();
        }
        self.head = self.head.wrapping_sub(1);
        self.slots[self.index(self.head)] = Some(value);
        (0..place).for_each(|at| self.swap_with_next(at));
    }

    fn swap_with_next(&mut self, place: usize) {
        let [a, b] = [place, place + 1].map(|at| self.index(self.head.wrapping_add(at)));
        self.slots.swap(a, b);
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        for _ in 0..self.len() {
            if let Some(value) = self.pop_front().filter(&mut keep) {
                self.push_back(value);
            }
        }
    }

    /// How many entries have a lower key, where keys ascend.
    pub fn count_below<K: Ord>(&self, key: &K, key_of: impl Fn(&T) -> K) -> usize {
        let mut range = 0..self.len();
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            match self.get(middle).is_some_and(|it| key_of(it) < *key) {
                true => range.start = middle + 1,
                false => range.end = middle,
            }
        }
        range.start
    }

    /// The place of the entry with this key, where keys ascend.
    pub fn find_sorted<K: Ord>(&self, key: K, key_of: impl Fn(&T) -> K) -> Option<usize> {
        let place = self.count_below(&key, &key_of);
        (key_of(self.get(place)?) == key).then_some(place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::VecDeque;

    #[test]
    fn it_behaves_as_the_standard_one() {
        let (mut queue, mut model) = (Queue::default(), VecDeque::new());
        let mut random = fastrand::Rng::with_seed(1);
        for value in 0..20_000u64 {
            let place = random.usize(..model.len() + 2);
            match random.u8(..200) {
                0 => {
                    queue.retain(|kept| kept % 3 != 0);
                    model.retain(|kept| kept % 3 != 0);
                }
                1..50 => assert_eq!(queue.pop_front(), model.pop_front()),
                50..89 => assert_eq!(queue.remove(place), model.remove(place)),
                89..105 if !model.is_empty() => {
                    let place = place % model.len();
                    let value = queue.remove(place).unwrap();
                    queue.insert(place, value);
                }
                105..120 => {
                    let even = |it: &u64| it.is_multiple_of(2).then_some(*it);
                    let wanted = model.pop_front_if(|it| even(it).is_some());
                    assert_eq!(queue.take_front(even), wanted);
                }
                120..160 => {
                    assert_eq!(queue.has_room(), queue.back().is_some());
                    if let Some(back) = queue.back() {
                        back.push(value);
                        model.push_back(value);
                    }
                }
                _ => {
                    queue.push_back(value);
                    model.push_back(value);
                }
            }
            assert!(queue.iter().eq(&model) && queue.front() == model.front());
            let key = value.saturating_sub(place as u64);
            assert_eq!(
                queue.find_sorted(key, |it| *it),
                model.binary_search(&key).ok()
            );
        }
    }
}
