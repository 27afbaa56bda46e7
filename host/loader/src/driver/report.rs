//! A plugin's own counters and checks.

use super::{Interface, Plugin, Result, Transport, checked};
use crate::abi::{self, Bytes, ChecksTable, CounterKind, Findings, Severity};

/// A counter that a transport declares.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CounterInfo {
    /// Its name within the transport.
    pub name: String,
    /// Whether it only grows.
    pub is_total: bool,
    /// What it counts.
    pub help: String,
}

impl Transport {
    /// Whether it has counters of its own.
    #[inline]
    pub fn has_counters(&self) -> bool {
        self.counters.is_some()
    }

    /// Its own counters.
    pub fn counters(&self) -> Vec<CounterInfo> {
        let Some(table) = self.counters else {
            return Vec::new();
        };
        let mut first = std::ptr::null();
        // SAFETY: the state is live, and the declarations last until `stop`.
        unsafe {
            let count = (table.list)(self.state, &raw mut first);
            let describe = |it: &abi::CounterInfo| CounterInfo {
                name: it.name.to_text(),
                is_total: it.kind == CounterKind::TOTAL,
                help: it.help.to_text(),
            };
            abi::array(first, count).iter().map(describe).collect()
        }
    }
}

impl Interface {
    /// The transport that it belongs to.
    #[inline]
    pub fn transport(&self) -> &Transport {
        &self.transport
    }

    /// Reads the first of the transport's [`counters`](Transport::counters), of which there must be
    /// at least as many as `values`.
    pub fn read_counters(&mut self, values: &mut [u64]) {
        if let Some(table) = self.transport.counters {
            // SAFETY: the state is live, and there is room for that many.
            unsafe { (table.read)(self.state, values.as_mut_ptr(), values.len()) }
        }
    }
}

impl Plugin {
    /// Runs the module's own checks, if it has any. `values` are as for [`start`](Self::start).
    pub fn run_checks(&self, values: &[String]) -> Result<Option<Vec<(Severity, String)>>> {
        type Found = Vec<(Severity, String)>;

        unsafe extern "C" fn add(state: *mut u8, severity: Severity, text: Bytes) {
            // SAFETY: the state is the list below, and the text is valid during the call.
            unsafe { (*state.cast::<Found>()).push((severity, text.to_text())) }
        }

        let Some(table) = self.table::<ChecksTable>(0)? else {
            return Ok(None);
        };
        let mut found = Found::new();
        let state = (&raw mut found).cast();
        self.with_startup(values, |startup| {
            // SAFETY: the table was checked, and the pointers outlive the call.
            checked(|error| unsafe { (table.run)(startup, &Findings { state, add }, error) })
        })?;
        Ok(Some(found))
    }
}
