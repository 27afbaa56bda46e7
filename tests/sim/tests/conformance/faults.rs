//! What a worker sees when a fault strikes a connection in use.

use polyrail_config::Config;
use polyrail_loader::abi::{
    Bytes, ConnectionId, Flow, ListenerId, Message, Placement, SendFlags, Token,
};
use polyrail_loader::driver::{Handler, Interface, Plugin, Posted, Result};
use polyrail_plugin_api::entry;
use polyrail_sim::{Network, module};

const ID: ConnectionId = ConnectionId(0);

#[derive(Default)]
struct Heard(Vec<String>);

// SAFETY: it gives no placement any memory.
unsafe impl Handler for Heard {
    fn accepted(&mut self, _: ListenerId) -> Option<ConnectionId> {
        Some(ID)
    }

    fn message(&mut self, _: ConnectionId, _: &[u8], _: &[u8]) -> Flow {
        self.0.push("a message".to_owned());
        Flow::MORE
    }

    fn place(&mut self, _: ConnectionId, _: &[u8], _: usize) -> Placement {
        unreachable!("`place` is off by default")
    }

    fn completed(&mut self, _: Token, _: Result<u64>) {
        unreachable!("`defer` is off by default")
    }

    fn lost(&mut self, _: ConnectionId, reason: String) {
        self.0.push(reason);
    }
}

/// What a sender and its receiver hear if `fault` strikes with a complete send in flight.
fn heard_after(fault: impl FnOnce(&Network)) -> [Vec<String>; 2] {
    let (network, mut config) = (Network::new(), Config::defaults());
    config.note_module("sim");
    config.set("sim.network", network.name()).unwrap();
    let plugin = Plugin::new(entry!(module)).unwrap();
    let values = polyrail_loader::plugin_settings(&mut config, &plugin).unwrap();
    let transport = plugin.start(0, &values).unwrap();
    let device = transport.devices().remove(0).unwrap();
    let [mut sender, receiver] = [(); 2].map(|()| Interface::open(&transport, &device).unwrap());
    assert_eq!(network.interfaces(), 2);

    sender.connect(ID, receiver.address().unwrap()).unwrap();
    let message = Message {
        header: Bytes::of(b"header"),
        parts: std::ptr::null(),
        part_count: 0,
        payload_length: 0,
        token: Token(0),
        flags: SendFlags(0),
    };
    // SAFETY: the message points only at static bytes.
    assert_eq!(unsafe { sender.send(ID, &message) }, Ok(Posted::Done));
    fault(&network);
    [sender, receiver].map(|mut interface| {
        let mut heard = Heard::default();
        if let Err(error) = interface.progress(&mut heard, true) {
            heard.0.push(error.to_string());
        }
        heard.0
    })
}

#[test]
fn a_cut_loses_what_is_in_flight_and_both_ends_hear_of_it() {
    assert_eq!(heard_after(|_| ()), [vec![], vec!["a message"]]);
    let heard = heard_after(|network| network.cut(0));
    assert_eq!(heard, [["the link was cut"]; 2]);
}

#[test]
fn a_killed_interface_fails_and_its_peer_loses_the_connection() {
    let heard = heard_after(|network| network.kill(1));
    let expected = [["the peer died"], ["the simulated interface was killed"]];
    assert_eq!(heard, expected);
}
