//! A plugin in safe Rust that keeps its tokens too long reaches no memory that the host took back.

use polyrail_loader::abi::{self, Bytes, SendFlags, Token};
use polyrail_loader::driver::{self, Handler, Plugin, Posted};
use polyrail_plugin_api::optional::{OneSided, OneSidedInfo, Transfer};
use polyrail_plugin_api::{
    ConnectionId, Costs, Device, Error, Events, Flow, Held, Interface, ListenerId, Message, Module,
    Offer, Placement, Reach, Result, Sent, Settings, Status, Transport, entry,
};

/// What the plugin does wrong. Each is the name of a device.
const FAULTS: [&str; 5] = ["reads", "writes", "completes", "panics", "gives up"];
const ID: ConnectionId = ConnectionId(3);

/// Hands nothing back when it disconnects.
struct Hoarder {
    fault: &'static str,
    held: Vec<Held>,
    placement: Option<Placement>,
}

struct Devices;

impl Transport for Devices {
    type Interface = Hoarder;

    fn start(_: &Settings) -> Result<Self> {
        Ok(Self)
    }

    fn devices(&self) -> Vec<Device> {
        Vec::from(FAULTS.map(|name| Device::new(name, 512, Costs::default())))
    }

    fn open(&self, device: usize) -> Result<Hoarder> {
        Ok(Hoarder {
            fault: FAULTS[device],
            held: Vec::new(),
            placement: None,
        })
    }
}

impl Hoarder {
    /// Ends a call that has kept its token.
    fn posted(&self) -> Result<Sent> {
        match self.fault {
            "panics" => panic!("after taking the token"),
            "gives up" => Err(Error::broken("after taking the token")),
            _ => Ok(Sent::Taken),
        }
    }
}

impl Interface for Hoarder {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, _: &[u8]) -> Result<Reach> {
        Ok(Reach::DIRECT)
    }

    fn connect(&mut self, _: ConnectionId, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn disconnect(&mut self, _: ConnectionId, _: &mut Events<'_>) {}

    fn send(&mut self, _: ConnectionId, message: Message<'_>) -> Result<Sent> {
        self.held.push(message.hold());
        self.posted()
    }

    fn progress(&mut self, events: &mut Events<'_>, _: bool) -> Result<bool> {
        match self.fault {
            "reads" => {
                for part in self.held[0].parts(events.call()).collect::<Vec<_>>() {
                    events.message(ID, b"header", part);
                }
            }
            "writes" => {
                let placement = self
                    .placement
                    .get_or_insert_with(|| events.place(ID, b"header", 1));
                placement.buffer(events.call())[0] += 1;
            }
            _ => self.held.drain(..).for_each(|held| events.complete(held)),
        }
        Ok(true)
    }

    fn close(self, _: &mut Events<'_>) {}
}

impl OneSided for Devices {
    fn one_sided_info(&self, _: usize) -> OneSidedInfo {
        OneSidedInfo::default()
    }

    fn put(hoarder: &mut Hoarder, _: ConnectionId, transfer: Transfer<'_>) -> Result<Sent> {
        drop(transfer.defer());
        hoarder.posted()
    }

    fn get(_: &mut Hoarder, _: ConnectionId, _: Transfer<'_>) -> Result<Sent> {
        panic!("after starting the device, and before taking the token")
    }
}

fn module() -> Module {
    Module::new("hoarder", "1").transport(Offer::<Devices>::new("hoarder").one_sided())
}

#[derive(Default)]
struct Host {
    messages: Vec<Vec<u8>>,
    placed: std::rc::Rc<std::cell::Cell<u8>>,
    returned: Vec<u64>,
}

// SAFETY: each test keeps its host for as long as it calls the interface.
unsafe impl Handler for Host {
    fn accepted(&mut self, _: ListenerId) -> Option<ConnectionId> {
        None
    }

    fn message(&mut self, _: ConnectionId, _: &[u8], payload: &[u8]) -> Flow {
        self.messages.push(payload.to_vec());
        Flow::MORE
    }

    fn place(&mut self, _: ConnectionId, _: &[u8], _: usize) -> abi::Placement {
        abi::Placement {
            data: self.placed.as_ptr(),
            length: 1,
            token: Token(0),
        }
    }

    fn completed(&mut self, token: Token, _: Result<u64>) {
        self.returned.push(token.0);
    }

    fn lost(&mut self, _: ConnectionId, _: String) {}
}

fn open(fault: &str) -> (driver::Interface, Host) {
    let transport = Plugin::new(entry!(module)).unwrap().start(0, &[]).unwrap();
    let mut devices = transport.devices().into_iter().flatten();
    let device = devices.find(|it| it.name == fault).unwrap();
    let mut interface = driver::Interface::open(&transport, &device).unwrap();
    interface.connect(ID, &[]).unwrap();
    (interface, Host::default())
}

fn send(interface: &mut driver::Interface, id: ConnectionId, token: u64) -> Result<Posted> {
    let message = abi::Message {
        header: Bytes::of(b"header"),
        parts: &Bytes::of(b"payload"),
        part_count: 1,
        payload_length: 7,
        token: Token(token),
        flags: SendFlags(0),
    };
    // SAFETY: the payload is static.
    unsafe { interface.send(id, &message) }
}

/// Ends the connection and gives its id to a new one.
fn reconnect(interface: &mut driver::Interface, host: &mut Host) {
    interface.disconnect(ID, host);
    interface.connect(ID, &[]).unwrap();
}

fn assert_revoked(result: Result<bool>) {
    let error = result.unwrap_err();
    assert_eq!(error.status(), Status::PANICKED);
    assert!(error.message().contains("was disconnected"), "{error}");
}

#[test]
fn a_payload_cannot_be_read_once_its_connection_is_gone() {
    let (mut interface, mut host) = open("reads");
    assert_eq!(send(&mut interface, ID, 1), Ok(Posted::Pending));
    interface.progress(&mut host, false).unwrap();
    reconnect(&mut interface, &mut host);
    assert_revoked(interface.progress(&mut host, false));
    assert_eq!(host.messages, [b"payload"]);
    interface.close(&mut host);
}

#[test]
fn a_placement_cannot_be_written_once_its_connection_is_gone() {
    let (mut interface, mut host) = open("writes");
    interface.progress(&mut host, false).unwrap();
    reconnect(&mut interface, &mut host);
    assert_revoked(interface.progress(&mut host, false));
    assert_eq!(host.placed.get(), 1);
    interface.close(&mut host);
}

#[test]
fn only_the_tokens_of_a_past_connection_are_void() {
    let (mut interface, mut host) = open("completes");
    let other = ConnectionId(0);
    interface.connect(other, &[]).unwrap();
    send(&mut interface, ID, 1).unwrap();
    send(&mut interface, other, 2).unwrap();
    reconnect(&mut interface, &mut host);
    send(&mut interface, ID, 3).unwrap();
    interface.progress(&mut host, false).unwrap();
    assert_eq!(host.returned, [2, 3]);
    interface.close(&mut host);
}

#[test]
fn a_call_that_breaks_with_its_token_says_so_and_keeps_it() {
    let transfer = abi::Transfer {
        local: std::ptr::dangling_mut(),
        length: 1,
        local_key: Bytes::of(&[]),
        remote_address: 0,
        remote_key: Bytes::of(&[]),
        token: Token(1),
    };
    for fault in ["panics", "gives up"] {
        for call in ["send", "put", "get"] {
            let (mut interface, mut host) = open(fault);
            // SAFETY: the plugin is safe code, so it cannot follow the transfer's pointer.
            let posted = unsafe {
                match call {
                    "send" => send(&mut interface, ID, 1),
                    "put" => interface.put(ID, &transfer),
                    _ => interface.get(ID, &transfer),
                }
            };
            let status = posted.map_err(|error| error.status());
            assert_eq!(status, Err(Status::PANICKED), "it {fault} in {call}");
            assert!(interface.progress(&mut host, false).is_err());
            interface.close(&mut host);
            assert!(host.returned.is_empty());
        }
    }
}
