//! Messages whose every byte the receiver can predict.

use std::sync::LazyLock;

/// A prime, so that bytes displaced by a buffer's size never match.
const PERIOD: usize = 65_521;

/// `length` bytes that depend on `seed`. They are copied in bulk, to be quick in a debug build.
pub(crate) fn bytes(seed: usize, length: usize) -> Vec<u8> {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; PERIOD];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise
    });
    let mut bytes = Vec::with_capacity(length);
    let mut start = seed % PERIOD * 7919 % PERIOD;
    while bytes.len() < length {
        let end = PERIOD.min(start + length - bytes.len());
        bytes.extend_from_slice(&NOISE[start..end]);
        start = 0;
    }
    bytes
}

/// The index of the first byte that differs.
pub(crate) fn first_difference(found: &[u8], expected: &[u8]) -> Option<usize> {
    (found != expected).then(|| {
        found
            .iter()
            .zip(expected)
            .take_while(|(a, b)| a == b)
            .count()
    })
}

/// The form of a message to send.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub header: usize,
    /// The length of each part of the payload.
    pub parts: Vec<usize>,
    pub may_batch: bool,
}

impl Shape {
    pub fn of(payload: usize) -> Self {
        Self {
            header: 16,
            parts: vec![payload],
            may_batch: false,
        }
    }
}

/// A message that a transport took.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Letter {
    pub seed: usize,
    pub header_len: usize,
    pub payload_len: usize,
    /// Its index among the sender's operations.
    pub operation: usize,
}

impl Letter {
    pub fn header(&self) -> Vec<u8> {
        bytes(self.seed + PERIOD / 2, self.header_len)
    }

    pub fn payload(&self) -> Vec<u8> {
        bytes(self.seed, self.payload_len)
    }
}

/// A message as it was received. A placed payload may be shorter than `payload_len`.
#[derive(Debug)]
pub(crate) struct Arrival {
    pub header: Vec<u8>,
    pub payload_len: usize,
    pub payload: Vec<u8>,
}

impl Arrival {
    /// What is wrong, if this is not the message at `index` of those `sent`.
    pub fn fault(&self, index: usize, sent: &[Letter]) -> Option<String> {
        let due = sent.get(index);
        let Some(due) = due.filter(|due| due.header() == self.header) else {
            let found = sent.iter().position(|it| it.header() == self.header);
            return Some(match found {
                Some(found) if found < index => format!("message {found} arrived twice"),
                Some(found) => format!(
                    "message {found} arrived when {index} was due, which is lost or out of order"
                ),
                None if due.is_some() => format!("the header of message {index} is corrupt"),
                None => "a message arrived that was never sent".to_owned(),
            });
        };
        if self.payload_len != due.payload_len {
            return Some(format!(
                "message {index} was sent with {} bytes and arrived with {}",
                due.payload_len, self.payload_len
            ));
        }
        let at = first_difference(&self.payload, &due.payload()[..self.payload.len()])?;
        Some(format!(
            "message {index} is corrupt at byte {at} of {}",
            due.payload_len
        ))
    }
}
