//! Sets of logical CPUs, and the two ways they are written.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::SyntaxError;

/// CPU numbers stay below this, eight times the most that Linux can be built for.
const CPU_LIMIT: u32 = 1 << 16;

/// A set of logical CPUs, written like `0-7,16-23`. Numbers from 65536 up are never members.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CpuSet {
    /// The last word is never zero, so that equal sets compare equal.
    words: Vec<u32>,
}

impl CpuSet {
    /// The CPUs that the calling thread may run on; empty, and so nowhere known, if the kernel
    /// will not say.
    pub fn of_this_thread() -> Self {
        let Ok(allowed) = rustix::thread::sched_getaffinity(None) else {
            return Self::default();
        };
        let all = 0..rustix::thread::CpuSet::MAX_CPU as u32;
        all.filter(|&cpu| allowed.is_set(cpu as usize)).collect()
    }

    /// Parses comma-separated 32-bit hexadecimal words, highest first, as hwloc and NCCL write them.
    pub(crate) fn from_mask(text: &str) -> Result<Self, SyntaxError> {
        let error = || SyntaxError::new(text, "a mask like 0000ffff,ffffffff");
        let mut words = Vec::new();
        for word in text.rsplit(',').map(str::trim) {
            words.push(
                match word.trim_start_matches("0x").trim_start_matches("0X") {
                    // hwloc leaves zero words out, and ends an infinite set this way.
                    "" | "f...f" => 0,
                    digits => u32::from_str_radix(digits, 16).map_err(|_| error())?,
                },
            );
            if words.len() > (CPU_LIMIT / 32) as usize {
                return Err(error());
            }
        }
        Ok(Self::from_words(words))
    }

    fn from_words(mut words: Vec<u32>) -> Self {
        while words.last() == Some(&0) {
            words.pop();
        }
        Self { words }
    }

    fn word(&self, index: usize) -> u32 {
        self.words.get(index).copied().unwrap_or(0)
    }

    /// Whether the set has no CPU.
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// Whether `cpu` is a member.
    pub fn contains(&self, cpu: u32) -> bool {
        self.word(cpu as usize / 32) >> (cpu % 32) & 1 == 1
    }

    /// The members, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        (0..self.words.len() as u32 * 32).filter(|&cpu| self.contains(cpu))
    }

    pub(crate) fn intersects(&self, other: &Self) -> bool {
        self.words.iter().zip(&other.words).any(|(a, b)| a & b != 0)
    }

    pub(crate) fn is_subset(&self, other: &Self) -> bool {
        self.without(other).is_empty()
    }

    pub(crate) fn without(&self, other: &Self) -> Self {
        let words = self.words.iter().enumerate();
        Self::from_words(words.map(|(i, word)| word & !other.word(i)).collect())
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let mut words = Vec::new();
        for cpu in cpus.into_iter().filter(|&cpu| cpu < CPU_LIMIT) {
            let index = cpu as usize / 32;
            words.resize(words.len().max(index + 1), 0);
            words[index] |= 1 << (cpu % 32);
        }
        Self { words }
    }
}

impl FromStr for CpuSet {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let number = |digits: &str| {
            digits
                .trim()
                .parse::<u32>()
                .ok()
                .filter(|&cpu| cpu < CPU_LIMIT)
        };
        let mut ranges = Vec::new();
        for part in text.split(',').filter(|part| !part.trim().is_empty()) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (number(first), number(last)) {
                (Some(first), Some(last)) if first <= last => ranges.push((first, last)),
                _ => return Err(SyntaxError::new(text, "a CPU list like 0-7,16-23")),
            }
        }
        // Visit each CPU once, however often the list repeats it.
        ranges.sort_unstable();
        let mut next = 0;
        let fresh = ranges.into_iter().flat_map(|(first, last)| {
            let start = first.max(next);
            next = next.max(last + 1);
            start..=last
        });
        Ok(fresh.collect())
    }
}

impl TryFrom<String> for CpuSet {
    type Error = SyntaxError;

    fn try_from(text: String) -> Result<Self, SyntaxError> {
        text.parse()
    }
}

impl From<CpuSet> for String {
    fn from(set: CpuSet) -> Self {
        set.to_string()
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<u32> = self.iter().collect();
        for (index, run) in cpus.chunk_by(|a, b| a + 1 == *b).enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}
