//! What a sender knows of its messages, and how long its close waits. These drive the plugin alone.

use super::{BRISK, faults::cut_the_wire, until};
use polyrail::Config;
use polyrail_loader::Modules;
use polyrail_loader::abi::{
    Access, Bytes, ConnectionId, Flow, ListenerId, MemoryKind, Message, Placement, Position,
    Region, SendFlags, Token, Transfer,
};
use polyrail_loader::driver::{
    Device, Handler, Interface, Posted, Registration, Result, Transport,
};
use std::{sync::Arc, thread, time::Duration};

const OUT: ConnectionId = ConnectionId(0);
const RECEIVE_BUFFERS: usize = 128;

#[derive(Default)]
struct Counts {
    accepted: u32,
    messages: usize,
    lost: usize,
    tokens: usize,
}

// SAFETY: it lends no memory.
unsafe impl Handler for Counts {
    fn accepted(&mut self, _: ListenerId) -> Option<ConnectionId> {
        self.accepted += 1;
        Some(ConnectionId(self.accepted - 1))
    }

    fn message(&mut self, _: ConnectionId, _: &[u8], _: &[u8]) -> Flow {
        self.messages += 1;
        Flow::MORE
    }

    fn place(&mut self, _: ConnectionId, _: &[u8], _: usize) -> Placement {
        unreachable!("every message arrives whole")
    }

    fn completed(&mut self, _: Token, _: Result<u64>) {
        self.tokens += 1;
    }

    fn lost(&mut self, _: ConnectionId, _: String) {
        self.lost += 1;
    }
}

struct End {
    interface: Interface,
    resource: (Arc<Transport>, Device),
    counts: Counts,
}

impl End {
    /// The device is ignored for `rdmacm`, which has one for all.
    fn open(transport: &str, device: &str) -> Self {
        let mut config = Config::load().unwrap();
        // Only `rc` replaces a queue pair that a stalled CPU has made give up.
        let retry = (transport == "rc").then_some(("ib.retry", "100ms"));
        for (key, value) in BRISK.into_iter().chain(retry) {
            config.set(key, value).unwrap();
        }
        (config.set("ib.receive_buffers", &RECEIVE_BUFFERS.to_string())).unwrap();
        config.set("transports", transport).unwrap();
        let modules = Modules::load(&mut config, &[]).unwrap();
        let mut resources = modules.resources().iter();
        let found = resources.find(|it| it.transport.has_manager() || it.device.name == device);
        let found = found.unwrap();
        Self {
            interface: Interface::open(&found.transport, &found.device).unwrap(),
            resource: (found.transport.clone(), found.device.clone()),
            counts: Counts::default(),
        }
    }

    fn progress(&mut self) -> &Counts {
        self.interface.progress(&mut self.counts, true).unwrap();
        &self.counts
    }

    fn send(&mut self, id: ConnectionId) -> bool {
        let message = Message {
            header: Bytes::of(b"head"),
            parts: [].as_ptr(),
            part_count: 0,
            payload_length: 0,
            token: Token(0),
            flags: SendFlags(0),
        };
        // SAFETY: the header lasts for good, and there is no payload.
        unsafe { self.interface.send(id, &message) }.unwrap() != Posted::WouldBlock
    }

    /// A late answer shrinks `ud`'s window, so even a few messages may have to wait.
    fn send_some(&mut self, count: usize) {
        for _ in 0..count {
            until("room", || {
                self.progress();
                self.send(OUT)
            });
        }
    }

    fn position(&mut self) -> Position {
        self.interface.delivery(OUT).unwrap()
    }

    fn close(mut self) {
        self.interface.close(&mut self.counts);
    }
}

/// Two ends with `count` connections, each of which has carried one message.
fn connected(transport: &str, count: u32) -> (End, End) {
    let [mut near, mut far] = ["rxe0:1", "rxe1:1"].map(|device| End::open(transport, device));
    for id in (0..count).map(ConnectionId) {
        if transport == "rdmacm" {
            let any_port = ([192, 0, 2, 2], 0).into();
            let server = far.interface.listen(ListenerId(id.0), any_port).unwrap();
            near.interface.dial(id, server, None).unwrap();
        } else {
            (near.interface.connect(id, far.interface.address().unwrap())).unwrap();
        }
        let mut sent = false;
        until("a first message", || {
            near.progress();
            sent = sent || near.send(id);
            far.progress().messages > id.0 as usize
        });
    }
    (near, far)
}

/// The peer's buffers run out, and it computes for longer than `ib.timeout`.
#[test]
#[ignore = "runs in the VM"]
fn a_close_waits_for_as_long_as_the_peer_lives() {
    let closing = ["rc", "rdmacm"].map(|transport| {
        let (mut near, far) = connected(transport, 3);
        let mut sent = 3;
        for id in (0..3).map(ConnectionId) {
            while near.send(id) {
                sent += 1;
            }
        }
        assert!(sent > RECEIVE_BUFFERS + 3, "{sent}");
        (thread::spawn(|| near.close()), far, sent)
    });
    thread::sleep(Duration::from_secs(10));
    for (closing, mut far, sent) in closing {
        assert!(!closing.is_finished());
        until("the losses", || far.progress().lost == 3);
        assert_eq!(far.counts.messages, sent);
        closing.join().unwrap();
        far.close();
    }
}

#[test]
#[ignore = "runs in the VM"]
fn a_close_needs_no_call_by_a_peer_that_has_everything() {
    for transport in ["rc", "ud", "rdmacm"] {
        let (mut near, mut far) = connected(transport, 1);
        near.send_some(20);
        near.close();
        until("the loss", || far.progress().lost == 1);
        assert_eq!(far.counts.messages, 21, "{transport}");
        far.close();
    }
}

/// Otherwise a flush would fail whenever the peer took the last message and left.
#[test]
#[ignore = "runs in the VM"]
fn a_peer_that_leaves_confirms_what_it_took() {
    for transport in ["rc", "ud"] {
        let (mut near, mut far) = connected(transport, 1);
        near.send_some(4);
        until("the messages", || far.progress().messages == 5);
        far.interface.disconnect(OUT, &mut far.counts);
        until("the loss", || near.progress().lost == 1);
        let (sent, delivered) = (5, 5);
        assert_eq!(near.position(), Position { sent, delivered }, "{transport}");
        [near, far].into_iter().for_each(End::close);
    }
}

#[test]
#[ignore = "runs in the VM"]
fn a_disconnect_behind_a_put_waits_for_nothing_and_its_messages_still_arrive() {
    let (mut near, mut far) = connected("rc", 1);
    let mut words = [0_u8; 8];
    let region = Region {
        address: words.as_mut_ptr() as usize,
        length: 8,
        access: Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        kind: MemoryKind::HOST,
        dmabuf: -1,
        dmabuf_offset: 0,
    };
    // SAFETY: the bytes outlive the registrations.
    let register = |it: &End| unsafe { Registration::new(&it.resource.0, &it.resource.1, &region) };
    let [local, remote] = [&near, &far].map(|it| register(it).unwrap());
    let put = Transfer {
        local: words.as_mut_ptr(),
        length: 8,
        local_key: Bytes::of(local.local_key.as_bytes()),
        remote_address: region.address as u64,
        remote_key: Bytes::of(remote.remote_key.as_bytes()),
        token: Token(1),
    };
    until("the first message's end", || {
        near.progress();
        near.position().delivered == 1
    });
    let (cut, tokens) = (cut_the_wire(), near.counts.tokens);
    // SAFETY: the bytes and keys outlive the token.
    let posted = unsafe { near.interface.put(OUT, &put) };
    assert_eq!(posted.unwrap(), Posted::Pending);
    assert!(near.send(OUT));
    near.interface.disconnect(OUT, &mut near.counts);
    assert_eq!(near.counts.tokens, tokens + 1);
    near.progress();
    drop(cut);
    until("the loss", || {
        near.progress();
        far.progress().lost == 1
    });
    assert_eq!(far.counts.messages, 2);
    // After an outage a close may need the peer's calls, which a host's background thread makes.
    let closing = thread::spawn(|| near.close());
    until("the close", || {
        far.progress();
        closing.is_finished()
    });
    closing.join().unwrap();
    far.close();
}

#[test]
#[ignore = "runs in the VM"]
fn nothing_sent_over_a_cut_wire_counts_as_delivered() {
    let (mut near, far) = connected("rc", 1);
    until("the confirmation", || {
        near.progress();
        near.position().delivered == 1
    });
    let _cut = cut_the_wire();
    assert!(near.send(OUT));
    until("the loss", || {
        near.position();
        near.progress().lost == 1
    });
    let (sent, delivered) = (2, 1);
    assert_eq!(near.position(), Position { sent, delivered });
    [near, far].into_iter().for_each(End::close);
}
