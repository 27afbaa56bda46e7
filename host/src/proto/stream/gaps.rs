//! Remembering which bytes of a stream were read together although they were not neighbours.

use std::collections::BTreeMap;

/// Where reading has skipped bytes that another receive had. A receive can so get bytes that were not
/// neighbours, and if it gives them back, each run must return to its own place.
#[derive(Default)]
pub(super) struct Gaps {
    /// The offset after the last byte that was read.
    next: u64,
    /// The end of each gap, by its start.
    skipped: BTreeMap<u64, u64>,
}

impl Gaps {
    #[inline(always)]
    pub fn note_read(&mut self, offset: u64, length: usize) {
        if offset > self.next {
            self.skip_to(offset);
        }
        self.next = offset + length as u64;
    }

    #[cold]
    fn skip_to(&mut self, offset: u64) {
        self.skipped.insert(self.next, offset);
    }

    /// How many of the `length` bytes that were read from `offset` are neighbours, and where the
    /// reading went on.
    pub fn run(&self, offset: u64, length: usize) -> (usize, u64) {
        let end = offset + length as u64;
        let gap = self.skipped.range(offset + 1..=end).next();
        let (&start, &next) = gap.unwrap_or((&end, &end));
        ((start - offset) as usize, next)
    }

    /// The bytes that were read up to `end` wait again.
    pub fn unread(&mut self, end: u64) {
        self.skipped.remove(&end);
        // Reading starts afresh, so that where it goes next is no gap.
        self.next = u64::MAX;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_that_were_read_across_a_gap_go_back_as_two_runs() {
        let mut gaps = Gaps::default();
        gaps.note_read(0, 4);
        gaps.note_read(10, 6);
        assert_eq!([gaps.run(0, 10), gaps.run(10, 6)], [(4, 10), (6, 16)]);
        gaps.unread(4);
        gaps.note_read(0, 10);
        assert_eq!(gaps.run(0, 10), (10, 10));
    }
}
