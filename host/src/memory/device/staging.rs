//! The pipeline through pinned host buffers: the GPU copies some pieces while a transport moves others.

use super::Staged;
use super::pinned::{Chunk, SMALLEST};
use super::staged::Other;
use crate::memory::{Parts, Span};
use polyrail_loader::abi::{Bytes, Token};
use polyrail_plugin_api::copy;
use std::collections::VecDeque;
use std::{ops::Range, sync::Arc};

/// How many pieces the GPU may be ahead of the transport, or behind it.
const DEPTH: usize = 4;

/// Some of the buffer's bytes, in host memory.
#[derive(Debug)]
struct Piece {
    range: Range<usize>,
    chunk: Arc<Chunk>,
}

impl Piece {
    fn span(&self, offset: usize, length: usize) -> Span {
        Span {
            data: (self.chunk.address + (offset - self.range.start)) as *mut u8,
            length,
        }
    }

    fn is_lent(&self) -> bool {
        Arc::strong_count(&self.chunk) > 1
    }

    fn room(&self) -> usize {
        self.chunk.size - self.range.len()
    }
}

#[derive(Debug, Default)]
pub(super) struct Staging {
    /// Bytes on their way out, in order and with no gaps.
    outgoing: VecDeque<Piece>,
    /// Bytes that have come or are being placed, and whose copy has not begun.
    incoming: Vec<Piece>,
    /// The chunk last shown to a plugin, and the offset shown.
    shown: Option<(Arc<Chunk>, usize)>,
    /// Those that plugins hold, by token.
    lent: Vec<(Token, Arc<Chunk>, usize)>,
}

impl Staged {
    /// The bytes of one copy in the pipeline.
    pub fn piece(&self) -> usize {
        self.vendor.piece
    }

    /// Brings `needed` to host memory, and works ahead towards `end`. Says whether it is there.
    pub fn load(&self, needed: Range<usize>, end: usize) -> bool {
        let outgoing = &mut self.staging.borrow_mut().outgoing;
        // A transfer that starts over goes back.
        let rewound = matches!(outgoing.front(), Some(first) if first.range.start > needed.start);
        outgoing.retain(|piece| !rewound && piece.range.end > needed.start);
        let mut next = outgoing.back().map_or(needed.start, |last| last.range.end);
        let ahead = needed.end.max(needed.start + DEPTH * self.piece());
        while next < ahead.min(end) {
            let range = next..end.min(next + self.piece());
            let chunk = Arc::new(match self.vendor.pinned.take(range.len(), &self.extent) {
                Some(chunk) => chunk,
                None if next < needed.end => Chunk::unpinned(range.len()),
                None => break,
            });
            let other = Other::ToHost(chunk.address);
            // SAFETY: the chunk has room for the range, and keeps itself.
            unsafe { self.start(range.clone(), other, Some(chunk.clone())) };
            next = range.end;
            outgoing.push_back(Piece { range, chunk });
        }
        self.running_before(needed.end) == 0
    }

    /// Adds at most `length` of the loaded bytes at `offset` to a frame.
    #[cold]
    pub fn lend_loaded(&self, offset: usize, length: usize, parts: &mut Parts) {
        let staging = &mut *self.staging.borrow_mut();
        let mut pieces = staging.outgoing.iter();
        let found = pieces.find(|piece| piece.range.contains(&offset));
        let Some(piece) = found.filter(|_| self.running_before(offset + 1) == 0) else {
            return;
        };
        staging.shown = Some((piece.chunk.clone(), offset));
        let Span { data, length } = piece.span(offset, length.min(piece.range.end - offset));
        parts.push(Bytes { data, length });
    }

    /// Host memory for as much of `length` bytes at `offset` as fits, for a plugin to fill.
    #[cold]
    pub fn place(&self, offset: usize, length: usize) -> Span {
        let (span, chunk) = self.reserve(offset, length);
        self.staging.borrow_mut().shown = chunk.map(|chunk| (chunk, offset));
        span
    }

    /// Takes as much of `bytes` as fits at `offset`.
    #[cold]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let span = self.reserve(offset, bytes.len()).0;
        // SAFETY: the span is no longer than `bytes`, and lies in a chunk that nothing else uses yet.
        unsafe { copy::raw(bytes.as_ptr(), span.data, span.length) };
        self.store(|piece| piece.room() == 0);
    }

    /// Transports deliver less at a time than a copy is worth, so neighbours share a chunk.
    fn reserve(&self, offset: usize, length: usize) -> (Span, Option<Arc<Chunk>>) {
        let left = self.length.saturating_sub(offset);
        let length = length.min(left);
        if length == 0 {
            return (Span::EMPTY, None);
        }
        let continued =
            |piece: &Piece| piece.range.end == offset && piece.room() >= length && !piece.is_lent();
        self.store(|piece| !continued(piece));
        let incoming = &mut self.staging.borrow_mut().incoming;
        let index = incoming.iter().position(continued).unwrap_or_else(|| {
            self.wait_until_at_most(DEPTH);
            // A short start is most likely a short message, however long the buffer.
            let size = match offset == 0 && length < SMALLEST {
                true => length,
                false => self.piece().min(left).max(length),
            };
            let chunk = self.vendor.pinned.take(size, &self.extent);
            incoming.push(Piece {
                range: offset..offset,
                chunk: Arc::new(chunk.unwrap_or_else(|| Chunk::unpinned(size))),
            });
            incoming.len() - 1
        });
        let piece = &mut incoming[index];
        piece.range.end += length;
        (piece.span(offset, length), Some(piece.chunk.clone()))
    }

    /// Starts the copies of the pieces that are `due` and that no plugin is filling.
    fn store(&self, due: impl Fn(&Piece) -> bool) {
        let incoming = &mut self.staging.borrow_mut().incoming;
        for Piece { range, chunk } in incoming.extract_if(.., |p| !p.is_lent() && due(p)) {
            // SAFETY: the chunk holds the range, and keeps itself.
            unsafe { self.start(range, Other::FromHost(chunk.address), Some(chunk)) };
        }
    }

    /// Starts to copy all that has come.
    pub fn flush(&self) {
        self.store(|_| true);
    }

    /// A plugin keeps the bytes last shown to it until it hands `token` back.
    #[cold]
    pub fn lend(&self, token: Token) {
        let staging = &mut *self.staging.borrow_mut();
        let shown = staging.shown.take();
        let lent = shown.map(|(chunk, offset)| (token, chunk, offset));
        staging.lent.extend(lent);
    }

    /// A plugin hands a token back, having sent or placed its bytes if `done`.
    #[cold]
    pub fn take_back(&self, token: Token, done: bool) {
        let mut staging = self.staging.borrow_mut();
        let Staging { lent, incoming, .. } = &mut *staging;
        for (_, chunk, offset) in lent.extract_if(.., |entry| entry.0 == token) {
            let is_it = |piece: &&mut Piece| Arc::ptr_eq(&piece.chunk, &chunk);
            if !done && let Some(piece) = incoming.iter_mut().find(is_it) {
                piece.range.end = offset;
            }
        }
        drop(staging);
        self.store(|piece| piece.room() == 0);
    }
}
