//! The cases, a file for each group of rules.

mod atomics;
mod connections;
mod describing;
mod device_memory;
mod ending;
mod manager;
mod messages;
mod one_sided;
mod sharing;
mod wakeup;

use crate::Case;

/// Every case, in the order that they run.
pub fn cases() -> impl Iterator<Item = &'static Case> {
    [
        describing::CASES,
        connections::CASES,
        messages::CASES,
        ending::CASES,
        wakeup::CASES,
        manager::CASES,
        one_sided::CASES,
        atomics::CASES,
        sharing::CASES,
        device_memory::CASES,
    ]
    .into_iter()
    .flatten()
}
