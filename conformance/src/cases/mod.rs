//! The cases, a file for each group of rules.

mod atomics;
mod buffered;
mod capabilities;
mod connections;
mod delivery;
mod describing;
mod device_memory;
mod ending;
mod manager;
mod messages;
mod network;
mod one_sided;
mod recall;
mod receipts;
mod report;
mod sharing;
mod short;
mod wakeup;

use crate::Case;

/// Every case for an accelerator's memory, in the order that they run.
pub fn device_memory_cases() -> impl Iterator<Item = &'static Case> {
    device_memory::CASES.iter()
}

/// Every case for a transport, in the order that they run.
pub fn cases() -> impl Iterator<Item = &'static Case> {
    [
        describing::CASES,
        capabilities::CASES,
        connections::CASES,
        messages::CASES,
        ending::CASES,
        delivery::CASES,
        recall::CASES,
        wakeup::CASES,
        short::CASES,
        manager::CASES,
        network::CASES,
        one_sided::CASES,
        buffered::CASES,
        receipts::CASES,
        atomics::CASES,
        sharing::CASES,
        report::CASES,
    ]
    .into_iter()
    .flatten()
}
