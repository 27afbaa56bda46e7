//! A plugin in safe Rust that keeps a payload, and panics.

use crate::rig::{EXACT, finish};
use polyrail::{Config, Context, ErrorKind, Worker};
use polyrail_plugin_api::{
    ConnectionId, Connections, Costs, Device, DeviceFlags, Events, Interface, Message, Module,
    Offer, Reach, Result, Sent, Settings, Transport, entry,
};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

/// The length of the payload that breaks an interface.
const FATAL: usize = 777;

/// One end of a connection, which carries headers and payloads.
type End = (Sender<[Vec<u8>; 2]>, Receiver<[Vec<u8>; 2]>);

/// For each interface, the connections that it has yet to accept.
#[derive(Clone, Default)]
struct Brittle(Arc<Mutex<Vec<Vec<End>>>>);

struct Port {
    all: Brittle,
    index: usize,
    ends: Connections<End>,
}

fn module() -> Module {
    Module::new("brittle", "0").transport(Offer::<Brittle>::new("brittle"))
}

impl Transport for Brittle {
    type Interface = Port;

    fn start(_: &Settings) -> Result<Self> {
        Ok(Self::default())
    }

    fn devices(&self) -> Vec<Device> {
        let costs = Costs {
            latency_ns: 1000,
            overhead_ns: 100,
            bandwidth: 1 << 30,
            poll_ns: 100,
            peer_latency_ps: 0,
        };
        let mut device = Device::new("channel", 64 << 10, costs);
        device.flags = DeviceFlags::INTRA_NODE | DeviceFlags::CONNECT_PROVES;
        vec![device]
    }

    fn open(&self, _: usize) -> Result<Port> {
        let mut all = self.0.lock().unwrap();
        all.push(Vec::new());
        Ok(Port {
            all: self.clone(),
            index: all.len() - 1,
            ends: Connections::default(),
        })
    }
}

impl Interface for Port {
    fn address(&self) -> Vec<u8> {
        vec![self.index as u8]
    }

    fn reach(&self, _: &[u8]) -> Result<Reach> {
        Ok(Reach::DIRECT)
    }

    fn connect(&mut self, id: ConnectionId, address: &[u8]) -> Result<()> {
        let (out, back) = (channel(), channel());
        self.all.0.lock().unwrap()[usize::from(address[0])].push((back.0, out.1));
        self.ends.insert(id, (out.0, back.1));
        Ok(())
    }

    fn disconnect(&mut self, id: ConnectionId, _: &mut Events<'_>) {
        self.ends.remove(id);
    }

    fn send(&mut self, id: ConnectionId, message: Message<'_>) -> Result<Sent> {
        if message.payload_len() == FATAL {
            let _held = message.hold();
            panic!("this panic is meant");
        }
        let payload = Vec::from_iter(message.parts().flatten().copied());
        _ = (self.ends.get(id)?.0).send([message.header().to_vec(), payload]);
        Ok(Sent::Taken)
    }

    fn progress(&mut self, events: &mut Events<'_>, _: bool) -> Result<bool> {
        let waiting = std::mem::take(&mut self.all.0.lock().unwrap()[self.index]);
        let mut moved = !waiting.is_empty();
        for end in waiting {
            self.ends.insert(events.accepted().unwrap(), end);
        }
        for (id, end) in self.ends.iter_mut() {
            for [header, payload] in end.1.try_iter() {
                events.message(id, &header, &payload);
                moved = true;
            }
        }
        Ok(moved)
    }

    fn close(self, _: &mut Events<'_>) {}
}

/// Gives a worker that is connected through the plugin to `test`.
fn connected(test: impl FnOnce(&Worker, polyrail::Endpoint)) {
    let mut config = Config::defaults();
    config.set("transports", "brittle").unwrap();
    let context = Context::with_modules(config, &[("brittle", entry!(module))]).unwrap();
    let [near, far] = [(); 2].map(|()| Worker::new(&context).unwrap());
    let endpoint = near.connect(far.address()).unwrap();
    let send = endpoint.send(1, "fine");
    finish(&[&near, &far], far.receive(1, EXACT, vec![0; 4])).unwrap();
    finish(&[&near, &far], send).unwrap();
    test(&near, endpoint);
}

#[test]
fn an_owned_buffer_is_not_given_back_and_the_worker_goes_on() {
    connected(|worker, endpoint| {
        let failed = finish(&[worker], endpoint.send(1, vec![0; FATAL])).unwrap_err();
        assert_eq!(failed.buffer, None, "{}", failed.error);
        let own = worker.connect(worker.address()).unwrap();
        finish(&[worker], own.send(1, "alive")).unwrap();
    });
}

#[test]
fn borrowed_bytes_are_given_back_only_by_a_worker_that_has_stopped() {
    connected(|worker, endpoint| {
        endpoint.send_blocking(1, &[0; FATAL]).unwrap_err();
        let error = worker.connect(worker.address()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Closed);
    });
}
