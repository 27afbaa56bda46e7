//! Workers that several threads use.

use crate::rig::{EXACT, Fabric, LIMIT, Site, assert_same, pattern};
use polyrail::{Done, Request, Shared, Worker};
use std::{sync::mpsc, thread};

on_fabrics!(
    [shm Shm, tcp Tcp]
    threads_share_a_worker_and_an_endpoint,
    a_request_is_waited_for_on_another_thread,
);

fn finish<B: Send>(mut request: Request<B, Shared>) -> Done<B> {
    assert!(request.wait_at_most(LIMIT), "it never ended");
    request.wait().unwrap()
}

fn pair(fabric: Fabric) -> [Worker<Shared>; 2] {
    let site = Site::new(fabric, &[]);
    [(); 2].map(|()| Worker::shared(&site.context()).unwrap())
}

fn threads_share_a_worker_and_an_endpoint(fabric: Fabric) {
    let [a, b] = &pair(fabric);
    let out = &a.connect(b.address()).unwrap();
    let size = |round: u64| [8, 3000, 200_000][round as usize % 3];
    thread::scope(|scope| {
        for tag in 0..3 {
            scope.spawn(move || {
                for round in 0..90 {
                    finish(out.send(tag, pattern(tag + round, size(round))));
                }
            });
            scope.spawn(move || {
                for round in 0..90 {
                    let done = finish(b.receive(tag, EXACT, vec![0; size(round)]));
                    assert_same(&done.buffer, &pattern(tag + round, size(round)));
                }
            });
        }
    });
}

fn a_request_is_waited_for_on_another_thread(fabric: Fabric) {
    let [a, b] = &pair(fabric);
    let out = a.connect(b.address()).unwrap();
    let (hand_over, requests) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            let tags = requests.into_iter().map(|request| finish(request).tag);
            assert!(tags.eq(0..200));
        });
        for tag in 0..200 {
            hand_over.send(b.receive(tag, EXACT, vec![0; 4])).unwrap();
            finish(out.send_sync(tag, "data"));
        }
        drop(hand_over);
    });
}
