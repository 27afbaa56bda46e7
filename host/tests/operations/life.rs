//! An endpoint's life, from before it is connected until its peer has gone.

use crate::peer::{Peer, sleep_for_good};
use crate::rig::{EXACT, Fabric, LIMIT, Rig, Site, assert_same, finish, pattern, progress_until};
use polyrail::raw::{Buffer, Engine, Event};
use polyrail::{Address, ClientOptions, ErrorKind};
use std::time::Instant;

on_fabrics!(
    [shm Shm, tcp Tcp]
    a_close_waits_for_a_long_send,
    a_send_to_a_worker_that_has_gone_is_not_confirmed,
    a_stream_that_is_cut_short_does_not_end_cleanly,
    an_endpoint_that_sends_nothing_learns_of_a_death,
    idle_peers_keep_no_credit_from_a_new_one,
    rendezvous_by_put_moves_every_size,
);

fn a_close_waits_for_a_long_send(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let (near, far) = (site.worker(), site.worker());
    let receive = far.receive(1, EXACT, vec![0; 1 << 20]);
    let endpoint = near.connect(far.address()).unwrap();
    let _send = endpoint.send(1, pattern(1, 1 << 20));
    finish(&[&near, &far], endpoint.close()).unwrap();
    drop(near);
    let done = finish(&[&far], receive).unwrap();
    assert_same(&done.buffer, &pattern(1, 1 << 20));
}

fn a_send_to_a_worker_that_has_gone_is_not_confirmed(fabric: Fabric) {
    for way in ["flush", "flush of the worker", "close"] {
        let site = Site::new(fabric, &[]);
        let (near, far) = (site.worker(), site.worker());
        let endpoint = near.connect(far.address()).unwrap();
        let receive = far.receive(1, EXACT, vec![0; 0]);
        finish(&[&near, &far], endpoint.send_sync(1, "")).unwrap();
        drop((receive, far));
        let send = endpoint.send(1, vec![0; 4096]);
        let confirmation = match way {
            "flush" => endpoint.flush(),
            "close" => endpoint.close(),
            _ => near.flush(),
        };
        let is_confirmed = finish(&[&near], confirmation).is_ok();
        assert!(finish(&[&near], send).is_err() || !is_confirmed, "{way}");
    }
}

fn a_stream_that_is_cut_short_does_not_end_cleanly(fabric: Fabric) {
    for (length, kind) in [(8, ErrorKind::Closed), (8 << 20, ErrorKind::PeerFailed)] {
        let site = Site::new(fabric, &[("unexpected.budget", "1M")]);
        let (near, far) = (site.worker(), site.worker());
        let (out, back) = (near.connect(far.address()), far.connect(near.address()));
        let (out, back) = (out.unwrap(), back.unwrap());
        let _send = out.send_stream(vec![1; length]);
        finish(&[&near, &far], back.receive_stream_exact(vec![0; 8])).unwrap();
        drop(near);
        progress_until(&[&far], || back.status().is_err());
        assert_eq!(back.status().unwrap_err().kind(), kind);
    }
}

fn an_endpoint_that_sends_nothing_learns_of_a_death(fabric: Fabric) {
    let (worker, peer) = Peer::start(fabric, |worker, endpoint| {
        let address = worker.address().as_bytes();
        endpoint.send_blocking(1, address).unwrap();
        sleep_for_good();
    });
    let done = finish(&[&worker], worker.receive(1, EXACT, vec![0; 4096])).unwrap();
    let address = Address::from_bytes(&done.buffer[..done.length]).unwrap();
    let silent = worker.connect(&address).unwrap();
    drop(peer);
    progress_until(&[&worker], || silent.status().is_err());
    assert_eq!(silent.status().unwrap_err().kind(), ErrorKind::PeerFailed);
}

fn idle_peers_keep_no_credit_from_a_new_one(fabric: Fabric) {
    let site = Site::new(fabric, &[("unexpected.budget", "1M")]);
    let server = site.worker();
    let clients = Vec::from_iter((0..12).map(|_| site.worker()));
    let all = Vec::from_iter(clients.iter().chain([&server]));
    let mut endpoints = Vec::new();
    for client in &clients {
        let endpoint = client.connect(server.address()).unwrap();
        for _ in 0..100 {
            // It must end with no receive, which takes credit.
            finish(&all, endpoint.send(1, pattern(1, 2000))).unwrap();
            finish(&all, server.receive(1, EXACT, vec![0; 2000])).unwrap();
        }
        endpoints.push(endpoint);
    }
}

fn rendezvous_by_put_moves_every_size(fabric: Fabric) {
    let rig = Rig::with(fabric, &[("rendezvous.scheme", "put")]);
    for size in rig.sizes() {
        let send = rig.out.send(1, pattern(1, size));
        let done = rig.ok(rig.far().receive(1, EXACT, vec![0; size]));
        assert_same(&done.buffer, &pattern(1, size));
        rig.ok(send);
    }
}

#[test]
fn rendezvous_by_put_is_used_where_the_transport_can_put() {
    rendezvous_by_put_moves_every_size(Fabric::Rdma);
    let rig = Rig::with(Fabric::Rdma, &[("rendezvous.scheme", "put")]);
    rig.round_trip();
    let protocols = format!("{:?}", rig.out.lanes().unwrap().protocols);
    assert!(protocols.to_lowercase().contains("put"), "{protocols}");
}

#[test]
fn a_greeting_arrives_though_the_server_closes_at_once() {
    let site = Site::new(Fabric::Tcp, &[]);
    let (client, server) = (site.worker(), site.worker());
    let (both, listener) = (
        [&client, &server],
        server.listen(([127, 0, 0, 1], 0).into()),
    );
    let listener = listener.unwrap();
    for round in 0..50 {
        let out = client.connect_to(listener.address(), ClientOptions::default());
        let mut request = None;
        progress_until(&both, || {
            request = listener.try_next();
            request.is_some()
        });
        let back = server.accept(request.unwrap()).unwrap();
        finish(&both, back.send(round, "hello")).unwrap();
        finish(&both, back.close()).unwrap();
        let done = finish(&both, client.receive(round, EXACT, vec![0; 5])).unwrap();
        assert_eq!(done.buffer, b"hello");
        drop(out.unwrap());
    }
}

#[test]
fn a_flush_fails_where_nobody_listens() {
    let worker = Site::new(Fabric::Tcp, &[]).worker();
    // The near end of a connection has its port to itself, and does not listen.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let endpoint = worker.connect_to(holder.local_addr().unwrap(), ClientOptions::default());
    assert!(finish(&[&worker], endpoint.unwrap().flush()).is_err());
}

#[test]
fn an_address_of_0_1_0_opens_and_a_connection_to_it_names_the_versions() {
    let address = Address::from_bytes(include_bytes!("data/address-v1")).unwrap();
    let mut engine = Engine::new(&Site::new(Fabric::Tcp, &[]).context()).unwrap();
    let lanes = engine.lanes_to(&address, None).unwrap();
    assert!(format!("{lanes:?}").contains("\"tcp\""), "{lanes:?}");
    let error = engine.connect(&address).unwrap_err().to_string();
    assert!(error.contains("version 1 of the protocol"), "{error}");
}

struct Panicky;

impl polyrail::raw::Taker for Panicky {
    fn succeeded(&mut self, _: u64, _: polyrail::raw::Outcome) -> bool {
        panic!("on purpose")
    }
}

#[test]
fn a_panic_inside_a_worker_fails_its_operations_and_nothing_else() {
    let site = Site::new(Fabric::Shm, &[("progress.background", "false")]);
    let (peer, mut engine) = (site.worker(), Engine::new(&site.context()).unwrap());
    let endpoint = peer.connect(engine.address()).unwrap();
    (0..1000).for_each(|_| drop(engine.receive(1, EXACT, Buffer::empty(), 1)));
    let _unmatched = engine.receive(2, EXACT, Buffer::empty(), 2);
    let (start, mut failures) = (Instant::now(), Vec::new());
    let mut send = endpoint.send(1, "");
    while !failures.iter().any(|(cookie, _)| *cookie == 2) {
        assert!(start.elapsed() < LIMIT);
        if send.is_done() {
            send = endpoint.send(1, "");
        }
        peer.progress();
        engine.progress_taking(&mut Panicky);
        while let Some(event) = engine.next_event() {
            if let Event::Completed(ended) = event {
                failures.extend(ended.error.map(|error| (ended.cookie, error.to_string())));
            }
        }
    }
    assert!(failures.iter().all(|(_, why)| why.contains("on purpose")));
    assert!(engine.connect(peer.address()).is_err());
    progress_until(&[&peer], || endpoint.status().is_err());
}
