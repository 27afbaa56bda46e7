//! An entry function that someone has vouched for.

use crate::abi::Entry;

/// An entry function that keeps the ABI's rules. [`entry!`](crate::entry) makes one safely.
///
/// The host follows whatever pointers an entry function gives it, so it takes no bare one:
///
/// ```compile_fail,E0133
/// # use polyrail_plugin_api::{TrustedEntry, abi};
/// extern "C" fn entry(_: abi::TableId, _: u32) -> abi::TableRef {
///     abi::TableRef::of(&0_u8)
/// }
/// TrustedEntry::new(entry);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct TrustedEntry(Entry);

impl TrustedEntry {
    /// Vouches for an entry function that was written by hand, or in another language.
    ///
    /// # Safety
    /// It and its tables must keep the ABI's rules, and their code must stay loaded for good.
    pub const unsafe fn new(entry: Entry) -> Self {
        Self(entry)
    }

    /// The function.
    pub const fn get(self) -> Entry {
        self.0
    }
}
