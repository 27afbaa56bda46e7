//! A worker's memory for long payloads.
//!
//! Each connection's share lies in its own segment, so no peer can read what another was sent. A
//! narrow window is always allowed, so peers that stop reading starve nobody. The pool pays for
//! wide ones, and a window that falls out of use gives its pages back.

use super::Connections;
use crate::connection::{Connection, Lull};
use crate::ring::{Corrupt, Pushed};
use std::time::{Duration, Instant};

/// How long an unused window keeps its pages.
pub const LINGER: Duration = Duration::from_millis(250);

pub struct Pool {
    /// The bytes by which windows may still be widened.
    available: usize,
    /// The connections whose windows hold pages.
    holders: Vec<u32>,
}

impl Pool {
    pub fn new(bytes: usize) -> Self {
        Self {
            available: bytes,
            holders: Vec::new(),
        }
    }

    /// Publishes a message on a connection, and accounts for its use of the window.
    #[inline(always)]
    pub fn push<'a>(
        &mut self,
        id: u32,
        connection: &mut Connection,
        header: &[u8],
        length: usize,
        parts: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Pushed, Corrupt> {
        let pushed = (connection.producer).push(header, length, parts, |bytes| self.widen(bytes));
        if connection.window_use.is_none() && connection.producer.filled() != 0 {
            connection.window_use = Some(Lull::new());
            self.holders.push(id);
        }
        pushed
    }

    /// Pays for a wider window, if the pool has so many bytes left.
    fn widen(&mut self, bytes: usize) -> bool {
        let left = self.available.checked_sub(bytes);
        left.map(|left| self.available = left).is_some()
    }

    pub fn forget(&mut self, id: u32, connection: &Connection) {
        self.available += connection.producer.widening();
        self.holders.retain(|&holder| holder != id);
    }

    pub fn holds_pages(&self) -> bool {
        !self.holders.is_empty()
    }

    /// Takes back the windows that are unused and have been read.
    pub(super) fn trim(&mut self, connections: &mut Connections, now: Instant) {
        self.holders.retain(|&id| {
            let connection = connections.listed(id);
            let (filled, widening) = (connection.producer.filled(), connection.producer.widening());
            let lull = connection
                .window_use
                .as_mut()
                .map(|lull| lull.length(filled, now));
            // Garbage in the consumer's report fails the next send that depends on it.
            let trimmed = lull >= Some(LINGER) && connection.producer.trim() == Ok(true);
            if trimmed {
                connection.window_use = None;
                self.available += widening;
            }
            !trimmed
        });
    }
}
