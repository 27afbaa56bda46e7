//! The two traits that every transport implements.

use crate::{
    Capabilities, ConnectionId, Costs, DeviceFlags, Events, Message, Reach, Result, Sent, Settings,
};

/// A device that a transport can open interfaces on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// The name that users know, such as `eth0`.
    pub name: String,
    /// The PCI bus id, such as `0000:3b:00.0`, or empty.
    pub pci_bus_id: String,
    /// Facts about it.
    pub flags: DeviceFlags,
    /// How it works. This counts only with [`Offer::capabilities`](crate::Offer::capabilities).
    pub capabilities: Capabilities,
    /// The longest payload of a message: at least [`MIN_PAYLOAD`](crate::MIN_PAYLOAD).
    pub max_payload: usize,
    /// What messages cost.
    pub costs: Costs,
    /// Why it cannot be used, if it cannot.
    pub unusable: Option<String>,
}

impl Device {
    /// A usable device with no flags and no PCI address.
    pub fn new(name: impl Into<String>, max_payload: usize, costs: Costs) -> Self {
        Self {
            name: name.into(),
            pci_bus_id: String::new(),
            flags: DeviceFlags::default(),
            capabilities: Capabilities::default(),
            max_payload,
            costs,
            unusable: None,
        }
    }

    /// A device to show to users, with the reason that it cannot be used and the fix.
    pub fn unusable(name: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            unusable: Some(reason.into()),
            ..Self::new(name, 0, Costs::default())
        }
    }
}

/// A way to move bytes. Each context starts its own, and shares it between threads.
pub trait Transport: Send + Sync + Sized + 'static {
    /// One worker's use of one device.
    type Interface: Interface;

    /// Starts the transport, or fails with [`Error::unavailable`](crate::Error::unavailable).
    fn start(settings: &Settings) -> Result<Self>;

    /// Lists the devices. Called once; other calls name a device by its index here.
    fn devices(&self) -> Vec<Device>;

    /// Opens an interface, which from now on can be connected to.
    fn open(&self, device: usize) -> Result<Self::Interface>;
}

/// Two-way connections that carry reliable, ordered messages.
///
/// No method may wait for a peer, except [`close`](Self::close).
pub trait Interface: Send + Sized + 'static {
    /// What a peer needs to connect: at most [`MAX_ADDRESS`](crate::MAX_ADDRESS) bytes. Called once.
    fn address(&self) -> Vec<u8>;

    /// Judges a peer's address, which is untrusted, without any traffic.
    fn reach(&self, address: &[u8]) -> Result<Reach>;

    /// Starts a connection. Sends may block until it is up; a later failure is [`Events::lost`].
    fn connect(&mut self, connection: ConnectionId, address: &[u8]) -> Result<()>;

    /// Ends a connection, lost or not, and completes all that it still holds. Sends already
    /// complete must still arrive, and then the peer sees the connection lost.
    /// Whatever it does not hand back is revoked when this returns.
    fn disconnect(&mut self, connection: ConnectionId, events: &mut Events<'_>);

    /// Sends a message. It is complete on return unless [`Message::hold`] or [`Message::defer`]
    /// was called, and complete means that it will reach a live peer with no further call.
    /// An error means that the connection is broken; report [`Events::lost`] once it is drained.
    fn send(&mut self, connection: ConnectionId, message: Message<'_>) -> Result<Sent>;

    /// Does a bounded amount of work and says whether anything moved. An error ends the interface.
    ///
    /// Checks too slow for every call (new connections, dead peers, timers) may wait until
    /// `housekeeping` is set, which is several times a millisecond and after each sleep.
    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool>;

    /// Disconnects everything. It waits until the completed sends can arrive without this process,
    /// or their peer's machine is silent.
    fn close(self, events: &mut Events<'_>);
}
