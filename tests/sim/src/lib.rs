//! Simulated transports, for testing the host inside one process.
//!
//! [`module`] is the module and transport `sim`, with only the required table. [`one_sided_module`]
//! is `simrdma`, which adds every other table that a network device has. Devices are named
//! `sim0`, `sim1`, … (`simrdma0`, …), and a device reaches only the device of the same number.
//!
//! To inject faults or read counters, make a [`Network`] and give its [`name`](Network::name) to
//! the setting `network` of every context in the test. Tests that do not set it share one network,
//! which has no controls.
//!
//! Time is counted in progress calls, so a test on one thread repeats exactly for a given `seed`.

mod buffered;
mod dmabuf;
mod interface;
mod memory;
mod network;
mod receipts;
mod transport;

pub use network::{Counters, Network};

use polyrail_plugin_api::{Module, Offer, Setting};
use transport::Sim;

#[rustfmt::skip]
const SETTINGS: &[Setting] = &[
    Setting::text("network", "", "The name of the network to join."),
    Setting::integer("seed", "1", "Seeds every random choice."),
    Setting::integer("devices", "1", "The number of devices."),
    Setting::bool("switched", "false", "Whether a device reaches every other, and not only those of its own number."),
    Setting::size("max_payload", "1 KiB", "The longest payload of a message."),
    Setting::integer("window", "64", "The most messages in flight in one direction of a connection."),
    Setting::integer("would_block", "0", "The percentage of operations that are told to try again."),
    Setting::integer("defer", "0", "The percentage of operations that complete later, holding their memory."),
    Setting::integer("place", "0", "The percentage of messages delivered by `place`."),
    Setting::integer("delay", "0", "The most progress calls that a delivery or completion waits."),
    Setting::bool("chaos", "false", "Raises `would_block`, `defer` and `place` to at least 30 and `delay` to at least 3."),
    Setting::duration("latency", "1us", "The latency that the devices claim."),
    Setting::size("bandwidth", "10 GiB", "The bytes each second that the devices claim."),
];

#[rustfmt::skip]
const ONE_SIDED_SETTINGS: &[Setting] = &[
    Setting::size("max_put", "64 KiB", "The longest put, or 0 for none."),
    Setting::size("max_get", "64 KiB", "The longest get, or 0 for none."),
    Setting::size("max_buffered", "0", "The longest buffered put or get, or 0 for none."),
    Setting::bool("orders_messages", "false", "Whether a message waits for the buffered puts before it."),
    Setting::integer("decline", "0", "The percentage of buffered puts and gets that are declined."),
    Setting::bool("tells_stalls", "false", "Whether the connections of a stalled device are listed as such."),
    Setting::bool("gives_receipts", "true", "Whether a device can tell a peer which of a lost connection's puts have landed."),
    Setting::bool("dmabuf", "false", "Whether GPU memory can be registered, by a dma-buf that the CPU can map."),
    Setting::size("dmabuf_limit", "1024 TiB", "The longest range of GPU memory that can be registered."),
    Setting::text("bus_ids", "", "The devices' PCI bus ids, separated by commas."),
    Setting::bool("local", "false", "Whether the devices work as shared memory does: a put or get ends in its call, and no path has rails."),
    Setting::bool("atomics", "true", "Whether the devices have atomics."),
    Setting::bool("coherent", "true", "Whether the devices claim that their atomics are atomic with the CPU's."),
];

/// The module `sim`, which has only the required table.
pub fn module() -> Module {
    Module::new("sim", env!("CARGO_PKG_VERSION"))
        .settings(SETTINGS)
        .transport(Offer::<Sim<false>>::new("sim"))
}

/// The module `simrdma`, whose registration, put, get and atomics check every key and bound.
pub fn one_sided_module() -> Module {
    let offer = Offer::<Sim<true>>::new("simrdma");
    Module::new("simrdma", env!("CARGO_PKG_VERSION"))
        .settings(SETTINGS)
        .settings(ONE_SIDED_SETTINGS)
        .transport(
            offer
                .capabilities()
                .short()
                .delivery()
                .recall()
                .registration()
                .one_sided()
                .buffered()
                .receipts()
                .stalls()
                .atomics(),
        )
}
