//! The name of one allocation, as other processes get it.
#![forbid(unsafe_code)]

use crate::{Form, IPC_HANDLE};
use std::ops::Range;

const FORMS: [Form; 4] = [Form::Plain, Form::Foreign, Form::Virtual, Form::Pooled];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Handle {
    /// Process ids repeat across containers, so a random number names the process.
    pub process: u64,
    /// The name of the exporter's socket.
    pub socket: u64,
    /// Random and never used again. Whoever shows it at that socket may have the memory.
    pub ticket: u64,
    /// The same for its pool, or 0.
    pub pool: u64,
    pub base: u64,
    pub length: u64,
    pub identity: u64,
    pub form: Form,
    pub vendor: [u8; IPC_HANDLE],
}

impl Handle {
    pub fn encode(&self) -> Vec<u8> {
        let words = [
            self.process,
            self.socket,
            self.ticket,
            self.pool,
            self.base,
            self.length,
            self.identity,
        ];
        let words = words.map(u64::to_le_bytes);
        [&[self.form as u8], words.as_flattened(), &self.vendor].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&form, rest) = bytes.split_first()?;
        let (words, vendor) = rest.split_last_chunk()?;
        let (words, []) = words.as_chunks() else {
            return None;
        };
        let words = <[[u8; 8]; 7]>::try_from(words).ok()?;
        let [process, socket, ticket, pool, base, length, identity] = words.map(u64::from_le_bytes);
        base.checked_add(length).filter(|_| length > 0)?;
        Some(Self {
            process,
            socket,
            ticket,
            pool,
            base,
            length,
            identity,
            form: *FORMS.get(usize::from(form))?,
            vendor: *vendor,
        })
    }

    /// Its addresses in the exporter.
    pub fn range(&self) -> Range<u64> {
        self.base..self.base + self.length
    }
}
