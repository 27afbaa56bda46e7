//! Closing endpoints and workers.

use crate::rig::{EXACT, Fabric, Site, assert_same, finish, pattern, progress_until};
use polyrail::ErrorKind;
use std::{cell::RefCell, rc::Rc};

on_fabrics!(
    [shm Shm, tcp Tcp, minimal Minimal, rdma Rdma]
    a_graceful_close_delivers_what_was_sent_from_both_sides,
    a_forced_close_ends_every_request_on_both_sides,
    a_closed_worker_fails_its_peers_endpoints_once,
    requests_outlive_their_worker,
    many_endpoints_share_a_connection,
);

fn a_graceful_close_delivers_what_was_sent_from_both_sides(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let (a, b) = (site.worker(), site.worker());
    let closes = [(&a, &b), (&b, &a)].map(|(from, to)| {
        let endpoint = from.connect(to.address()).unwrap();
        (0..100).for_each(|tag| drop(endpoint.send(tag, pattern(tag, 5000))));
        endpoint.close()
    });
    for close in closes {
        finish(&[&a, &b], close).unwrap();
    }
    for (tag, worker) in (0..100).flat_map(|tag| [(tag, &a), (tag, &b)]) {
        let done = finish(&[worker], worker.receive(0, 0, vec![0; 5000])).unwrap();
        assert_same(&done.buffer, &pattern(tag, 5000));
    }
}

fn a_forced_close_ends_every_request_on_both_sides(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let (a, b) = (site.worker(), site.worker());
    let sides = [(&a, &b), (&b, &a)].map(|(from, to)| {
        let endpoint = from.connect(to.address()).unwrap();
        let requests = [
            endpoint.send(1, vec![0; 1 << 20]),
            endpoint.receive_stream(vec![0; 8]),
        ];
        (endpoint, requests)
    });
    progress_until(&[&a, &b], || a.probe(0, 0).and(b.probe(0, 0)).is_some());
    for (endpoint, requests) in sides {
        endpoint.close_by_force();
        for request in requests {
            assert!(finish(&[&a, &b], request).is_err());
        }
    }
    let again = a.connect(b.address()).unwrap();
    drop(again.send(2, "again"));
    let done = finish(&[&a, &b], b.receive(2, EXACT, vec![0; 5])).unwrap();
    assert_eq!(done.buffer, b"again");
}

fn a_closed_worker_fails_its_peers_endpoints_once(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let (a, b) = (site.worker(), site.worker());
    let endpoint = a.connect(b.address()).unwrap();
    let errors = Rc::new(RefCell::new(Vec::new()));
    let seen = errors.clone();
    endpoint.on_failure(move |error| seen.borrow_mut().push(error.kind()));
    let waiting = endpoint.send_sync(1, "never matched");
    progress_until(&[&a, &b], || b.probe(1, EXACT).is_some());
    drop(b);
    assert!(finish(&[&a], waiting).is_err());
    progress_until(&[&a], || !errors.borrow().is_empty());
    assert!(finish(&[&a], endpoint.send(1, "late")).is_err());
    assert_eq!(*errors.borrow(), [endpoint.status().unwrap_err().kind()]);
    finish(&[&a], endpoint.close()).unwrap();
}

fn requests_outlive_their_worker(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let (a, b) = (site.worker(), site.worker());
    let endpoint = a.connect(b.address()).unwrap();
    let requests = [
        endpoint.send(1, vec![1; 1 << 20]),
        a.receive(0, 0, vec![2; 8]),
    ];
    drop(a);
    for request in requests {
        let failed = request.wait().unwrap_err();
        assert_eq!(failed.error.kind(), ErrorKind::Closed);
        assert!(failed.buffer.is_some());
    }
    assert!(endpoint.send_blocking(1, b"late").is_err());
}

fn many_endpoints_share_a_connection(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let (a, b) = (site.worker(), site.worker());
    let endpoints = Vec::from_iter((0..5000).map(|_| a.connect(b.address()).unwrap()));
    for (tag, endpoint) in (0..).zip(&endpoints) {
        drop(endpoint.send(tag, ""));
    }
    // Only one connection could keep messages of different endpoints in order.
    for tag in 0..5000 {
        assert_eq!(
            finish(&[&a, &b], b.receive(0, 0, vec![0; 0])).unwrap().tag,
            tag
        );
    }
}
