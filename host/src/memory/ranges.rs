//! Who is using which bytes of a [`Memory`](super::Memory).
//!
//! A memory is shared by clones, threads and windows, so the compiler cannot keep their accesses
//! apart. This does it at run time, by the usual rule: many readers or one writer. Copies and
//! atomics are brief, so they wait for each other. An operation lasts until someone calls progress,
//! so waiting for one could be for ever, and a conflict with it is an error.
#![forbid(unsafe_code)]

use super::{Use, census::Counted};
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Debug, PartialEq, Eq)]
struct Access {
    bytes: Range<usize>,
    writes: bool,
}

impl Access {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes) && overlap(&self.bytes, &other.bytes)
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The ranges that operations read, or those that they write.
#[derive(Debug, Default)]
struct Lent {
    /// How many operations have each start and end.
    counts: BTreeMap<(usize, usize), usize>,
    /// No range is longer, which bounds how far back a search must look.
    longest: usize,
}

impl Lent {
    fn overlapping(&self, bytes: &Range<usize>) -> Option<Range<usize>> {
        let starts = (bytes.start.saturating_sub(self.longest), 0)..(bytes.end, 0);
        let ranges = self
            .counts
            .range(starts)
            .map(|(&(start, end), _)| start..end);
        ranges.rev().find(|lent| overlap(lent, bytes))
    }

    fn add(&mut self, bytes: &Range<usize>) {
        *self.counts.entry((bytes.start, bytes.end)).or_default() += 1;
        self.longest = self.longest.max(bytes.len());
    }

    fn remove(&mut self, bytes: &Range<usize>) {
        let key = (bytes.start, bytes.end);
        match self.counts.get_mut(&key) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.counts.remove(&key)),
        }
        if self.counts.is_empty() {
            self.longest = 0;
        }
    }
}

#[derive(Debug, Default)]
struct Users {
    read: Lent,
    written: Lent,
    /// The brief accesses with their serial numbers, in order of arrival, so that none starves.
    turns: Vec<(u64, Access)>,
    serial: u64,
}

impl Users {
    fn lent(&mut self, writes: bool) -> &mut Lent {
        if writes {
            &mut self.written
        } else {
            &mut self.read
        }
    }

    fn check(&self, Access { bytes, writes }: &Access) -> Result<()> {
        let (lent, verb) = match self.written.overlapping(bytes) {
            None if *writes => (self.read.overlapping(bytes), "reads"),
            written => (written, "writes"),
        };
        lent.map_or(Ok(()), |lent| {
            Err(Error::invalid(format_args!(
                "bytes {bytes:?} of the memory overlap a window on {lent:?} that a request still {verb}; let that request end first, or use other bytes"
            )))
        })
    }
}

/// The users of one memory.
#[derive(Debug, Default)]
pub(super) struct Ranges {
    users: Mutex<Users>,
    turn_ended: Condvar,
}

impl Ranges {
    fn lock(&self) -> MutexGuard<'_, Users> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for the copies and atomics that conflict, and keeps later ones out.
    pub fn turn(&self, bytes: Range<usize>, access: Use) -> Result<Turn<'_>> {
        let writes = access != Use::Read;
        let (access, mut users) = (Access { bytes, writes }, self.lock());
        users.serial += 1;
        let serial = users.serial;
        users.turns.push((serial, access.clone()));
        let must_wait = |users: &mut Users| {
            let mut earlier = users.turns.iter().take_while(|turn| turn.0 != serial);
            earlier.any(|turn| turn.1.conflicts_with(&access))
        };
        let allowed = (self.turn_ended.wait_while(users, must_wait))
            .unwrap_or_else(PoisonError::into_inner)
            .check(&access);
        let turn = Turn {
            ranges: self,
            serial,
        };
        allowed.map(|()| turn)
    }

    /// Sets bytes aside for an operation.
    pub fn reserve(self: &Arc<Self>, bytes: Range<usize>, access: Use) -> Result<Reservation> {
        let _counted = Counted::admit("cannot start another request")?;
        let _turn = self.turn(bytes.clone(), access)?;
        let writes = access != Use::Read;
        self.lock().lent(writes).add(&bytes);
        Ok(Reservation {
            ranges: self.clone(),
            access: Access { bytes, writes },
            _counted,
        })
    }
}

/// The right to a brief access.
pub(super) struct Turn<'a> {
    ranges: &'a Ranges,
    serial: u64,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut users = self.ranges.lock();
        users.turns.retain(|turn| turn.0 != self.serial);
        // It is a system call, even with nobody waiting.
        if !users.turns.is_empty() {
            self.ranges.turn_ended.notify_all();
        }
    }
}

/// Bytes set aside for an operation. Drop it when the operation ends.
#[derive(Debug)]
pub struct Reservation {
    ranges: Arc<Ranges>,
    access: Access,
    _counted: Counted,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Access { bytes, writes } = &self.access;
        self.ranges.lock().lent(*writes).remove(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservation_is_refused_exactly_when_it_conflicts_with_one_that_is_held() {
        let (ranges, mut held) = (Arc::<Ranges>::default(), Vec::<Reservation>::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..if cfg!(miri) { 200 } else { 20_000 } {
            if held.len() > random.usize(..12) {
                held.swap_remove(random.usize(..held.len()));
            }
            let (start, longest) = (random.usize(..60), [4, 40][random.usize(..2)]);
            let (bytes, writes) = (start..start + random.usize(..longest), random.bool());
            let shares_a_byte = |other: &Access| bytes.clone().any(|at| other.bytes.contains(&at));
            let conflicts = (held.iter().map(|it| &it.access))
                .any(|other| (writes || other.writes) && shares_a_byte(other));
            let reserved = ranges.reserve(bytes, if writes { Use::Write } else { Use::Read });
            assert_eq!(reserved.is_err(), conflicts);
            held.extend(reserved);
        }
        held.clear();
        let users = ranges.lock();
        assert!(users.read.counts.is_empty() && users.written.counts.is_empty());
        assert!(users.turns.is_empty());
    }
}
