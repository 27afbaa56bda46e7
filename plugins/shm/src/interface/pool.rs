//! A worker's memory for long payloads.
//!
//! Each connection's share lies in its own segment, so no peer can read what another was sent. A
//! narrow window is always allowed, so peers that stop reading starve nobody. The pool pays for
//! wide ones, and a window that falls out of use gives its pages back.

use super::Links;
use crate::lane::WINDOW;
use crate::link::{Link, Lull};
use std::time::{Duration, Instant};

/// How long an unused window keeps its pages.
pub const LINGER: Duration = Duration::from_millis(250);

pub struct Pool {
    /// How many more windows may be wide.
    available: usize,
    /// The connections whose windows hold pages.
    holders: Vec<u32>,
}

impl Pool {
    pub fn new(bytes: usize) -> Self {
        Self {
            available: bytes / WINDOW,
            holders: Vec::new(),
        }
    }

    #[inline]
    pub fn note_use(&mut self, id: u32, link: &mut Link) {
        if link.window_use.is_none() {
            link.window_use = Some(Lull::new());
            self.holders.push(id);
        }
    }

    /// Widens a window that has filled, if it is narrow and the pool allows.
    pub fn widen(&mut self, link: &mut Link) -> bool {
        let granted = !link.producer.is_wide() && self.available > 0;
        if granted {
            self.available -= 1;
            link.producer.widen();
        }
        granted
    }

    pub fn forget(&mut self, id: u32, link: &Link) {
        self.available += usize::from(link.producer.is_wide());
        self.holders.retain(|&holder| holder != id);
    }

    pub fn holds_pages(&self) -> bool {
        !self.holders.is_empty()
    }

    /// Takes back the windows that are unused and have been read.
    pub(super) fn trim(&mut self, links: &mut Links, now: Instant) {
        self.holders.retain(|&id| {
            let link = links.listed(id);
            let (filled, wide) = (link.producer.filled(), link.producer.is_wide());
            let lull = link
                .window_use
                .as_mut()
                .map(|lull| lull.length(filled, now));
            // Garbage in the consumer's report fails the next send that depends on it.
            let trimmed = lull >= Some(LINGER) && link.producer.trim() == Ok(true);
            if trimmed {
                link.window_use = None;
                self.available += usize::from(wide);
            }
            !trimmed
        });
    }
}
