//! The model of streams: what is read is the start of what was written.

use super::world::{BYTES, End, Pair, Pending, What, World};
use polyrail::raw::Completion;
use std::collections::BTreeMap;

/// The stream from one worker to another.
#[derive(Default)]
pub struct Pipe {
    written: usize,
    /// The bytes of the sends that succeeded.
    confirmed: usize,
    read: usize,
    /// What ended receives got, by cookie, while earlier ones are still to be reported.
    unchecked: BTreeMap<u64, Vec<u8>>,
}

fn content((from, to): Pair, offset: usize, length: usize) -> &'static [u8] {
    &BYTES[from * 1000 + to * 100 + offset..][..length]
}

impl World {
    pub fn use_stream(&mut self, pair: Pair) {
        let (length, back) = (self.length(400_000), (pair.1, pair.0));
        let End { id, open: true, .. } = self.ends[self.first_end(pair)] else {
            return;
        };
        match self.rng.u8(..5) {
            0..2 => drop(self.send_stream(pair, length)),
            2 => drop(self.take_chunk(back)),
            choice => {
                let unit = [1, 8][self.rng.usize(..2)];
                let bytes = vec![0; length / unit * unit];
                let what = What::StreamReceive(back);
                self.start(pair.0, what, bytes, |engine, buffer, cookie| {
                    engine.receive_stream(id, buffer, choice == 3, unit, cookie)
                });
            }
        }
    }

    pub fn send_stream(&mut self, pair: Pair, length: usize) -> u64 {
        let End { id, .. } = self.ends[self.first_end(pair)];
        let pipe = self.pipes.entry(pair).or_default();
        let length = if pipe.written < 3 << 20 { length } else { 0 };
        let bytes = content(pair, pipe.written, length).to_vec();
        pipe.written += length;
        let what = What::StreamSend(pair);
        self.start(pair.0, what, bytes, |engine, buffer, cookie| {
            engine.send_stream(id, buffer, cookie)
        })
    }

    pub fn stream_sent(&mut self, pair: Pair, op: &Pending, completion: &Completion) {
        self.excuse(pair, completion);
        if completion.error.is_none() {
            self.pipes.entry(pair).or_default().confirmed += op.bytes.len();
        }
    }

    fn is_read(&self, pair: Pair) -> bool {
        self.ends[self.first_end((pair.1, pair.0))].open
    }

    /// The oldest receive that waits on a stream.
    fn first_reader(&self, pair: Pair) -> Option<u64> {
        let reads = |op: &Pending| matches!(op.what, What::StreamReceive(other) if other == pair);
        let found = self.pending.iter().find(|(_, op)| reads(op));
        found.map(|(&cookie, _)| cookie)
    }

    pub fn stream_received(&mut self, pair: Pair, op: &Pending, completion: &Completion) {
        if !op.cancelled && self.is_read(pair) {
            self.excuse(pair, completion);
        }
        let first = self.first_reader(pair).unwrap_or(u64::MAX);
        let pipe = self.pipes.entry(pair).or_default();
        let bytes = op.bytes[..completion.outcome.length].to_vec();
        pipe.unchecked.insert(completion.cookie, bytes);
        while let Some(next) = pipe.unchecked.first_entry().filter(|it| *it.key() < first) {
            let bytes = next.remove();
            pipe.check(pair, &bytes);
        }
    }

    fn take_chunk(&mut self, pair: Pair) -> bool {
        let id = self.ends[self.first_end((pair.1, pair.0))].id;
        if self.first_reader(pair).is_some() || !self.nodes[pair.1].alive || !self.is_read(pair) {
            return false;
        }
        let chunk = self.nodes[pair.1].engine.take_stream_chunk(id);
        assert!(chunk.is_ok() || self.is_broken(pair));
        if let Ok(Some(chunk)) = &chunk {
            self.pipes.entry(pair).or_default().check(pair, chunk);
        }
        self.take_events(pair.1);
        matches!(chunk, Ok(Some(_)))
    }

    /// Reads every stream as far as it goes, and says whether anything changed.
    pub fn collect_streams(&mut self) -> bool {
        let mut any = false;
        for pair in self.pairs() {
            while let Some(cookie) = self.first_reader(pair) {
                self.cancel(cookie);
                assert!(
                    !self.pending.contains_key(&cookie),
                    "it was not cancelled at once"
                );
            }
            while self.take_chunk(pair) {
                any = true;
            }
        }
        any
    }

    pub fn check_streams(&self) {
        for (&pair, pipe) in &self.pipes {
            let is_excused = self.is_lossy(pair) || !self.is_read(pair);
            assert!(
                is_excused || pipe.read >= pipe.confirmed,
                "the stream {pair:?} lost bytes"
            );
        }
    }
}

impl Pipe {
    fn check(&mut self, pair: Pair, bytes: &[u8]) {
        let (start, length) = (self.read, bytes.len());
        self.read += length;
        let whole = self.read <= self.written && bytes == content(pair, start, length);
        assert!(whole, "the stream {pair:?} is damaged after byte {start}");
    }
}
