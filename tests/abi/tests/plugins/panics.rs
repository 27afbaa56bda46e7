//! A panic in a plugin fails that interface, and nothing else.

use polyrail_loader::abi::{self, Bytes, SendFlags, Token};
use polyrail_loader::driver::{self, Handler, Plugin, Posted};
use polyrail_plugin_api::{
    ConnectionId, Costs, Device, Events, Flow, Held, Interface, ListenerId, Message, Module, Offer,
    Reach, Result, Sent, Settings, Status, Transport, entry,
};

/// Device `n` panics in the call `CALLS[n]`, and holds the payloads that it is given.
const CALLS: [&str; 7] = [
    "none",
    "send",
    "progress",
    "connect",
    "disconnect",
    "close",
    "open",
];
const ID: ConnectionId = ConnectionId(0);
const OTHER: ConnectionId = ConnectionId(1);

struct Brittle {
    panics_in: &'static str,
    held: Vec<Held>,
}

impl Brittle {
    fn enter(&self, call: &str) {
        assert!(self.panics_in != call, "broken in {call}");
    }
}

struct Devices;

impl Transport for Devices {
    type Interface = Brittle;

    fn start(_: &Settings) -> Result<Self> {
        Ok(Self)
    }

    fn devices(&self) -> Vec<Device> {
        Vec::from(CALLS.map(|name| Device::new(name, 512, Costs::default())))
    }

    fn open(&self, device: usize) -> Result<Brittle> {
        let (panics_in, held) = (CALLS[device], Vec::new());
        let interface = Brittle { panics_in, held };
        interface.enter("open");
        Ok(interface)
    }
}

impl Interface for Brittle {
    fn address(&self) -> Vec<u8> {
        vec![1]
    }

    fn reach(&self, _: &[u8]) -> Result<Reach> {
        Ok(Reach::DIRECT)
    }

    fn connect(&mut self, _: ConnectionId, _: &[u8]) -> Result<()> {
        self.enter("connect");
        Ok(())
    }

    fn disconnect(&mut self, _: ConnectionId, _: &mut Events<'_>) {
        self.enter("disconnect");
    }

    fn send(&mut self, _: ConnectionId, message: Message<'_>) -> Result<Sent> {
        self.enter("send");
        self.held.push(message.hold());
        Ok(Sent::Taken)
    }

    fn progress(&mut self, _: &mut Events<'_>, _: bool) -> Result<bool> {
        self.enter("progress");
        Ok(false)
    }

    fn close(self, events: &mut Events<'_>) {
        self.enter("close");
        self.held.into_iter().for_each(|held| events.complete(held));
    }
}

fn module() -> Module {
    Module::new("brittle", "1").transport(Offer::<Devices>::new("brittle"))
}

/// Counts the tokens that come back.
struct Returned(usize);

// SAFETY: it gives no placement any memory.
unsafe impl Handler for Returned {
    fn accepted(&mut self, _: ListenerId) -> Option<ConnectionId> {
        None
    }

    fn message(&mut self, _: ConnectionId, _: &[u8], _: &[u8]) -> Flow {
        Flow::MORE
    }

    fn place(&mut self, _: ConnectionId, _: &[u8], _: usize) -> abi::Placement {
        unreachable!("the plugin receives nothing")
    }

    fn completed(&mut self, _: Token, _: Result<u64>) {
        self.0 += 1;
    }

    fn lost(&mut self, _: ConnectionId, _: String) {}
}

/// Opens one interface that panics in `call` and one that never does, on the same transport.
fn open(call: &str) -> (Result<driver::Interface>, driver::Interface) {
    let plugin = Plugin::new(entry!(module)).unwrap();
    let transport = plugin.start(0, &[]).unwrap();
    let open = |name| {
        let mut devices = transport.devices().into_iter().flatten();
        driver::Interface::open(&transport, &devices.find(|it| it.name == name).unwrap())
    };
    (open(call), open("none").unwrap())
}

fn send(interface: &mut driver::Interface) -> Result<Posted> {
    let message = abi::Message {
        header: Bytes::of(b"header"),
        parts: &Bytes::of(b"payload"),
        part_count: 1,
        payload_length: 7,
        token: Token(1),
        flags: SendFlags(0),
    };
    // SAFETY: the payload is static.
    unsafe { interface.send(ID, &message) }
}

fn use_every_call(interface: &mut driver::Interface) -> Result<()> {
    interface.connect(ID, &[1])?;
    assert_eq!(send(interface)?, Posted::Pending);
    // Another connection, so that the payload stays held.
    interface.connect(OTHER, &[1])?;
    interface.disconnect(OTHER, &mut Returned(0));
    interface.progress(&mut Returned(0), true).map(drop)
}

fn tokens_at_close(interface: driver::Interface) -> usize {
    let mut returned = Returned(0);
    interface.close(&mut returned);
    returned.0
}

#[test]
fn a_panic_fails_every_later_call_of_that_interface_only() {
    for call in ["connect", "send", "disconnect", "progress"] {
        let (broken, mut healthy) = open(call);
        let mut broken = broken.unwrap();
        let error = use_every_call(&mut broken).unwrap_err();
        assert_eq!(error.status(), Status::PANICKED);
        assert_eq!(
            error.message(),
            format!("the plugin panicked: broken in {call}")
        );
        assert_eq!(broken.reach(&[1]), Err(error.clone()));
        assert_eq!(send(&mut broken), Err(error));
        // A device may still use the payload, so its token must never come back.
        assert_eq!(tokens_at_close(broken), 0, "{call}");

        use_every_call(&mut healthy).unwrap();
        assert_eq!(tokens_at_close(healthy), 1);
    }
}

#[test]
fn a_panic_in_open_or_close_leaves_the_transport_working() {
    let (broken, mut healthy) = open("open");
    assert_eq!(broken.unwrap_err().status(), Status::PANICKED);
    use_every_call(&mut healthy).unwrap();

    let (broken, mut healthy) = open("close");
    let mut broken = broken.unwrap();
    use_every_call(&mut broken).unwrap();
    assert_eq!(tokens_at_close(broken), 0);
    use_every_call(&mut healthy).unwrap();
}
