//! The model of put, get and atomics.
//!
//! Each initiator has slots of its own in each target's memory, and touches a slot again only after
//! a fence or a flush, so every result is known. All of them add to one counter.

use super::world::{BYTES, Node, Pair, Pending, What, World};
use polyrail::raw::Completion;
use polyrail::{Atomic, AtomicOp, Memory, Permissions, RemoteKey};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The last is long enough to be striped.
const SLOTS: [usize; 5] = [8, 8, 4096, 40_000, 600_000];
const COUNTER_LENGTH: usize = 8;

#[derive(Debug)]
pub enum Access {
    Put,
    Get {
        slot: usize,
        version: usize,
    },
    Atomic {
        earlier: Option<u64>,
    },
    Count {
        fetch: bool,
    },
    /// With how often each slot had been used by then.
    Flush(Vec<usize>),
}

struct Slot {
    offset: usize,
    /// Its content after each write.
    versions: Vec<Vec<u8>>,
    /// How often it has been used, and how often before the last fence or flush.
    uses: usize,
    ordered: usize,
}

struct Area {
    key: RemoteKey,
    slots: Vec<Slot>,
    /// An operation has failed, so the content is unknown.
    spoilt: bool,
}

struct Target {
    memory: Memory,
    /// The additions started, and those known to be applied.
    most: u64,
    least: u64,
    seen: BTreeSet<u64>,
}

pub struct Memories {
    targets: Vec<Target>,
    areas: BTreeMap<Pair, Area>,
}

impl Memories {
    pub fn new(nodes: &[Node]) -> Self {
        let (mut targets, mut areas) = (Vec::new(), BTreeMap::new());
        for (to, target) in nodes.iter().enumerate() {
            let length = COUNTER_LENGTH + nodes.len() * SLOTS.iter().sum::<usize>();
            let context = target.engine.context();
            let memory = context.allocate(length, Permissions::READ_WRITE).unwrap();
            let mut end = COUNTER_LENGTH;
            for (from, initiator) in nodes.iter().enumerate() {
                let slots = SLOTS.map(|length| {
                    end += length;
                    Slot {
                        offset: end - length,
                        versions: vec![vec![0; length]],
                        uses: 0,
                        ordered: 0,
                    }
                });
                let area = Area {
                    key: initiator.engine.remote_key(&memory.packed_key()).unwrap(),
                    slots: slots.into(),
                    spoilt: false,
                };
                areas.insert((from, to), area);
            }
            targets.push(Target {
                memory,
                most: 0,
                least: 0,
                seen: BTreeSet::new(),
            });
        }
        Self { targets, areas }
    }

    fn area(&mut self, pair: Pair) -> &mut Area {
        self.areas.get_mut(&pair).unwrap()
    }
}

impl Slot {
    /// Notes a use, and gives the content for a write to change.
    fn write(&mut self) -> &mut [u8] {
        self.uses += 1;
        self.versions.push(self.versions.last().unwrap().clone());
        self.versions.last_mut().unwrap()
    }
}

impl World {
    pub fn use_memory(&mut self, pair: Pair) {
        if !self.ends[self.open_end(pair)].open {
            return;
        }
        let slot = [0, 1, 2, 2, 2, 3, 3, 4][self.rng.usize(..8)];
        let record = &self.memories.areas[&pair].slots[slot];
        let (free, fetch) = (record.uses == record.ordered, self.rng.bool());
        let length = self.rng.usize(1..=SLOTS[slot]);
        match self.rng.u8(..12) {
            0..2 => drop(self.count(pair, fetch)),
            2 => drop(self.flush(pair)),
            3 => self.flush_all(pair.0),
            _ if !free => self.fence(pair.0),
            4..7 if slot < 4 => self.atomic(pair, slot, fetch),
            _ if fetch => drop(self.get(pair, slot, length)),
            _ => drop(self.put(pair, slot, length)),
        }
    }

    /// Starts an operation on the memory at `offset`.
    fn access(&mut self, pair: Pair, offset: usize, access: Access, job: Job) -> u64 {
        let id = self.ends[self.open_end(pair)].id;
        let key = self.memories.areas[&pair].key.clone();
        let (address, is_put) = (key.address() + offset as u64, matches!(access, Access::Put));
        let (bytes, atomic) = match job {
            Job::Bytes(bytes) => (bytes, None),
            Job::Atomic(atomic, fetch) => (Vec::new(), Some((atomic, fetch))),
        };
        let what = What::Access(pair, access);
        self.start(pair.0, what, bytes, |engine, buffer, cookie| match atomic {
            Some((atomic, fetch)) => engine.atomic(id, atomic, fetch, address, &key, cookie),
            None if is_put => engine.put(id, buffer, address, &key, cookie),
            None => engine.get(id, buffer, address, &key, cookie),
        })
    }

    pub fn put(&mut self, pair: Pair, slot: usize, length: usize) -> u64 {
        let bytes = BYTES[self.rng.usize(..1 << 20)..][..length].to_vec();
        let slot = &mut self.memories.area(pair).slots[slot];
        slot.write()[..length].copy_from_slice(&bytes);
        let offset = slot.offset;
        self.access(pair, offset, Access::Put, Job::Bytes(bytes))
    }

    pub fn get(&mut self, pair: Pair, slot: usize, length: usize) -> u64 {
        let record = &mut self.memories.area(pair).slots[slot];
        record.uses += 1;
        let (offset, version) = (record.offset, record.versions.len() - 1);
        let access = Access::Get { slot, version };
        self.access(pair, offset, access, Job::Bytes(vec![0; length]))
    }

    fn atomic(&mut self, pair: Pair, slot: usize, fetch: bool) {
        let slot = &mut self.memories.area(pair).slots[slot];
        let (offset, width) = (slot.offset, [4, 8][self.rng.usize(..2)]);
        let (word, operand) = (
            &mut slot.write()[..width],
            self.rng.u64(..) >> (64 - 8 * width),
        );
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(word);
        let earlier = u64::from_le_bytes(bytes);
        let (op, result) = [
            (AtomicOp::Add, earlier.wrapping_add(operand)),
            (AtomicOp::And, earlier & operand),
            (AtomicOp::Or, earlier | operand),
            (AtomicOp::Xor, earlier ^ operand),
            (AtomicOp::Swap, operand),
            (AtomicOp::CompareSwap(earlier), operand),
            (AtomicOp::CompareSwap(earlier ^ 1), earlier),
        ][self.rng.usize(..7)];
        word.copy_from_slice(&result.to_le_bytes()[..width]);
        let atomic = match width {
            4 => Atomic::u32(op, operand as u32),
            _ => Atomic::u64(op, operand),
        };
        let earlier = fetch.then_some(earlier);
        let job = Job::Atomic(atomic, fetch);
        self.access(pair, offset, Access::Atomic { earlier }, job);
    }

    /// Adds one to the target's counter.
    pub fn count(&mut self, pair: Pair, fetch: bool) -> u64 {
        self.memories.targets[pair.1].most += 1;
        let job = Job::Atomic(Atomic::u64(AtomicOp::Add, 1), fetch);
        self.access(pair, 0, Access::Count { fetch }, job)
    }

    pub fn fence(&mut self, node: usize) {
        self.note(|_| format!("{node} fences"));
        self.nodes[node].engine.fence();
        for (_, area) in self.memories.areas.range_mut((node, 0)..(node + 1, 0)) {
            (area.slots.iter_mut()).for_each(|slot| slot.ordered = slot.uses);
        }
    }

    pub fn has_failed_access(&self, pair: Pair) -> bool {
        self.memories.areas[&pair].spoilt
    }

    /// How often each slot has been used.
    pub fn uses_of(&self, pair: Pair) -> Vec<usize> {
        Vec::from_iter(
            self.memories.areas[&pair]
                .slots
                .iter()
                .map(|slot| slot.uses),
        )
    }

    fn flush_of(&self, pair: Pair) -> What {
        What::Access(pair, Access::Flush(self.uses_of(pair)))
    }

    /// Checks the content of each slot that has not been used again since `uses`.
    pub fn assert_in_place(&self, pair: Pair, uses: &[usize], complaint: &str) {
        let area =
            Some(&self.memories.areas[&pair]).filter(|it| !it.spoilt && !self.is_broken(pair));
        for (slot, &uses) in area.iter().flat_map(|it| &it.slots).zip(uses) {
            if slot.uses == uses && slot.versions.len() > 1 {
                let mut found = vec![0; slot.versions[0].len()];
                self.memories.targets[pair.1]
                    .memory
                    .read(slot.offset, &mut found)
                    .unwrap();
                assert!(slot.versions.last() == Some(&found), "{complaint}");
            }
        }
    }

    /// Plays a target that clears each byte as soon as it sees it written, while the workers take so
    /// many turns. No byte may be written twice. `seen` keeps them.
    pub fn consume_puts(&mut self, node: usize, turns: usize, seen: &mut Vec<u8>) {
        const NOTHING: [u8; 512] = [0; 512];
        let mut found = vec![0; self.memories.targets[node].memory.len()];
        seen.resize(found.len(), 0);
        for turn in 0..turns {
            self.progress(turn % self.nodes.len());
            super::clock::advance(Duration::from_micros(300));
            let memory = &self.memories.targets[node].memory;
            memory.read(0, &mut found).unwrap();
            for start in (COUNTER_LENGTH..found.len()).step_by(NOTHING.len()) {
                let range = start..found.len().min(start + NOTHING.len());
                let nothing = &NOTHING[..range.len()];
                if found[range.clone()] != *nothing {
                    memory.write(start, nothing).unwrap();
                    for at in range.filter(|&at| found[at] != 0) {
                        assert_eq!(seen[at], 0, "byte {at} was written twice");
                        seen[at] = found[at];
                    }
                }
            }
        }
    }

    /// Writes back what [`consume_puts`](Self::consume_puts) has cleared.
    pub fn restore_puts(&mut self, node: usize, seen: &[u8]) {
        let memory = &self.memories.targets[node].memory;
        (memory.write(COUNTER_LENGTH, &seen[COUNTER_LENGTH..])).unwrap();
    }

    pub fn flush(&mut self, pair: Pair) -> u64 {
        let (id, what) = (self.ends[self.open_end(pair)].id, self.flush_of(pair));
        self.start(pair.0, what, Vec::new(), |engine, _, cookie| {
            engine.flush(id, cookie)
        })
    }

    /// Its effect is checked on one peer.
    fn flush_all(&mut self, node: usize) {
        if self.is_undisturbed(node) && !self.setup.cuts && !self.setup.deaths {
            let peer = self.rng.usize(..self.nodes.len());
            let what = self.flush_of((node, peer));
            self.start(node, what, Vec::new(), |engine, _, cookie| {
                engine.flush_all(cookie)
            });
        }
    }

    pub fn accessed(&mut self, pair: Pair, access: &Access, op: &Pending, end: &Completion) {
        self.excuse(pair, end);
        for endpoint in self.ends.iter_mut().filter(|it| it.pair == pair) {
            endpoint.warned |= end.error.is_some() && matches!(access, Access::Flush(_));
        }
        let broken = self.is_broken(pair);
        let target = &mut self.memories.targets[pair.1];
        let area = self.memories.areas.get_mut(&pair).unwrap();
        area.spoilt |= end.error.is_some();
        match *access {
            Access::Count { fetch: true } if end.error.is_none() => {
                target.least += 1;
                let (value, most) = (end.outcome.value, target.most);
                assert!(value < most && target.seen.insert(value), "{end:?}");
            }
            _ if area.spoilt || broken => {}
            Access::Get { slot, version } => {
                let expected = &area.slots[slot].versions[version][..op.bytes.len()];
                assert!(op.bytes == expected, "#{} got wrong bytes", end.cookie);
            }
            Access::Atomic { earlier: Some(it) } => assert_eq!(end.outcome.value, it),
            Access::Flush(ref uses) => {
                for (slot, &uses) in area.slots.iter_mut().zip(uses) {
                    slot.ordered = slot.ordered.max(uses);
                }
                self.assert_in_place(pair, uses, "a flush ended too soon");
            }
            _ => {}
        }
    }

    pub fn flush_memories(&mut self) {
        for pair in self.pairs() {
            if self.nodes[pair.0].alive && self.ends[self.open_end(pair)].open {
                self.flush(pair);
            }
        }
    }

    pub fn check_memories(&self) {
        for (node, target) in self.memories.targets.iter().enumerate() {
            let sound = |(pair, area): (&Pair, &Area)| {
                pair.1 != node || !(area.spoilt || self.is_broken(*pair))
            };
            let exact = self.memories.areas.iter().all(sound);
            let expected = if exact { target.most } else { target.least }..=target.most;
            let found = target.memory.load(0).unwrap();
            assert!(expected.contains(&found), "{found} is not in {expected:?}");
        }
    }
}

enum Job {
    Bytes(Vec<u8>),
    Atomic(Atomic, bool),
}
