//! Clients and servers that meet by socket address.

use crate::rig::{EXACT, Fabric, Site, assert_same, finish, pattern, progress_until};
use polyrail::{ClientOptions, ConnectionRequest, Endpoint, ErrorKind, Listener, Worker};
use std::net::SocketAddr;

fn site(transports: &str) -> Site {
    Site::new(
        Fabric::Tcp,
        &[("transports", transports), ("devices", "memory,lo")],
    )
}

fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

fn next_request(workers: &[&Worker], listener: &Listener) -> ConnectionRequest {
    let mut request = None;
    progress_until(workers, || {
        request = listener.try_next();
        request.is_some()
    });
    request.unwrap()
}

fn meet(client: &Worker, server: &Worker, address: &str) -> (Endpoint, Endpoint) {
    let listener = server.listen(at(address)).unwrap();
    let out = client.connect_to(listener.address(), ClientOptions::default());
    let request = next_request(&[client, server], &listener);
    (out.unwrap(), server.accept(request).unwrap())
}

#[test]
fn local_peers_that_meet_over_tcp_talk_over_the_best_transport() {
    for (transports, best) in [("shm,tcp", "shm"), ("tcp", "tcp")] {
        let site = site(transports);
        let (client, server) = (site.worker(), site.worker());
        let (out, back) = meet(&client, &server, "127.0.0.1:0");
        for (from, to) in [(&out, &back), (&back, &out)] {
            drop(from.send_stream(pattern(1, 700_000)));
            let receive = to.receive_stream_exact(vec![0; 700_000]);
            let done = finish(&[&client, &server], receive).unwrap();
            assert_same(&done.buffer, &pattern(1, 700_000));
            assert_eq!(from.lanes().unwrap().lanes[0].transport, best);
        }
    }
}

#[test]
fn the_server_sees_the_clients_id_and_chosen_address() {
    let site = site("shm,tcp");
    let (client, server) = (site.worker(), site.worker());
    let workers = [&client, &server];
    let listener = server.listen(at("127.0.0.1:0")).unwrap();
    assert_ne!(listener.address().port(), 0);
    let options = ClientOptions::default()
        .client_id(77)
        .local_address(at("127.0.0.2:0"));
    let out = client.connect_to(listener.address(), options).unwrap();
    let early = out.send(1, "early");
    let request = next_request(&workers, &listener);
    let from = request.client_address();
    assert_eq!(
        (request.client_id(), from.ip()),
        (77, at("127.0.0.2:0").ip())
    );

    // Another worker than the listener's takes the client.
    let helper = site.worker();
    let workers = [&client, &server, &helper];
    let back = helper.accept(request).unwrap();
    let done = finish(&workers, helper.receive(1, EXACT, vec![0; 5])).unwrap();
    assert_eq!(done.buffer, b"early");
    finish(&workers, early).unwrap();
    assert_eq!(out.socket_addresses(), Some((from, listener.address())));
    assert_eq!(back.socket_addresses(), Some((listener.address(), from)));
}

#[test]
fn a_rejected_client_is_told() {
    let site = site("shm,tcp");
    let (client, server) = (site.worker(), site.worker());
    let listener = server.listen(at("127.0.0.1:0")).unwrap();
    for refuse in [ConnectionRequest::reject, drop] {
        let out = client.connect_to(listener.address(), ClientOptions::default());
        let out = out.unwrap();
        let send = out.send(1, "hello");
        refuse(next_request(&[&client, &server], &listener));
        let failed = finish(&[&client, &server], send).unwrap_err();
        assert_eq!(failed.error.kind(), ErrorKind::Rejected);
    }
}

#[test]
fn a_taken_port_and_a_closed_port_are_errors() {
    let site = site("tcp");
    let (client, server) = (site.worker(), site.worker());
    let listener = server.listen(at("127.0.0.1:0")).unwrap();
    let error = client.listen(listener.address()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AddressInUse);

    // Bound but not listening, so that no other test can take the port.
    use rustix::net::{AddressFamily, SocketType, bind, getsockname, socket};
    let closed = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&closed, &at("127.0.0.1:0")).unwrap();
    let address = getsockname(&closed).unwrap().try_into().unwrap();
    let error = client
        .connect_to(address, ClientOptions::default())
        .and_then(|out| Ok(finish(&[&client], out.send(1, "anyone?"))?))
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
}

#[test]
fn closing_one_side_ends_the_other_after_its_data() {
    for transports in ["shm,tcp", "tcp"] {
        let site = site(transports);
        let (client, server) = (site.worker(), site.worker());
        let workers = [&client, &server];
        let (out, back) = meet(&client, &server, "127.0.0.1:0");
        drop(out.send_stream("last words"));
        finish(&workers, out.close()).unwrap();
        progress_until(&workers, || back.status().is_err());
        let done = finish(&workers, back.receive_stream(vec![0; 10])).unwrap();
        assert_eq!(done.buffer, b"last words");
        assert!(finish(&workers, back.receive_stream(vec![0; 10])).is_err());
        assert_eq!(server.counters().failed_peers, 0);
    }
}

#[test]
fn both_sides_close_at_once_in_every_way_and_at_every_stage() {
    for transports in ["shm,tcp", "tcp"] {
        let site = site(transports);
        let (client, server) = (site.worker(), site.worker());
        for round in 0..48 {
            let (out, back) = meet(&client, &server, "127.0.0.1:0");
            let sends = [&out, &back].map(|endpoint| endpoint.send_stream(vec![0; 2000]));
            for _ in 0..round / 4 {
                client.progress();
                server.progress();
            }
            let closes = [(out, round & 1), (back, round & 2)].map(|(endpoint, forced)| {
                if forced == 0 {
                    return Some(endpoint.close());
                }
                endpoint.close_by_force();
                None
            });
            // What a forced close cuts short may fail, but everything must end.
            let closed = closes.map(|close| close.map(|close| finish(&[&client, &server], close)));
            let sent = sends.map(|send| finish(&[&client, &server], send));
            if round & 3 == 0 {
                assert!(closed.iter().flatten().all(Result::is_ok), "round {round}");
                assert!(sent.iter().any(Result::is_ok), "round {round}");
            }
        }
    }
}

#[test]
fn listening_needs_a_transport_with_socket_addresses() {
    let error = site("shm").worker().listen(at("127.0.0.1:0")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("such as tcp"), "{error}");
}
