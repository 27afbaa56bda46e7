//! Requests as futures.

use crate::rig::{EXACT, Fabric, LIMIT, Site, assert_same, pattern};
use polyrail::{ClientOptions, Mode, Worker};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::{pin::pin, sync::Arc, thread, time::Duration};

on_fabrics!(
    [shm Shm, tcp Tcp]
    requests_run_on_a_plain_executor,
    tasks_on_many_threads_share_a_worker,
    an_idle_server_is_not_polled,
);

struct Alarm(thread::Thread, AtomicBool);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.1.store(true, SeqCst);
        self.0.unpark();
    }
}

/// The least that an executor can be. It polls only when woken.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    let alarm = Arc::new(Alarm(thread::current(), AtomicBool::new(false)));
    let (waker, mut future) = (Waker::from(alarm.clone()), pin!(future));
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return value;
        }
        let start = std::time::Instant::now();
        while !alarm.1.swap(false, SeqCst) {
            assert!(start.elapsed() < LIMIT, "the task was never woken");
            thread::park_timeout(LIMIT);
        }
    }
}

fn size(round: u64) -> usize {
    [8, 5000, 400_000][round as usize % 3]
}

async fn echo<M: Mode>(worker: &Worker<M>, to: &polyrail::Address, tag: u64) {
    let back = worker.connect(to).unwrap();
    for round in 0..60 {
        let done = worker.receive(tag, EXACT, vec![0; size(round)]).await;
        back.send(tag, done.unwrap().buffer).await.unwrap();
    }
}

async fn ask<M: Mode>(worker: &Worker<M>, to: &polyrail::Address, tag: u64) {
    let out = worker.connect(to).unwrap();
    for round in 0..60 {
        let sent = out.send(tag, pattern(round, size(round))).await.unwrap();
        let done = worker.receive(tag, EXACT, vec![0; size(round)]).await;
        assert_same(&done.unwrap().buffer, &sent.buffer);
    }
}

fn requests_run_on_a_plain_executor(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let (client, server) = (site.worker(), Worker::shared(&site.context()).unwrap());
    let address = client.address();
    thread::scope(|scope| {
        scope.spawn(|| block_on(echo(&server, address, 1)));
        block_on(ask(&client, server.address(), 1));
    });
}

fn runtime() -> tokio::runtime::Runtime {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(3).enable_all().build().unwrap()
}

#[derive(Clone, Copy)]
enum Driver {
    Nobody,
    Thread,
    Tokio,
}

fn tasks_on_many_threads_share_a_worker(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    for driver in [Driver::Nobody, Driver::Thread, Driver::Tokio] {
        let workers = Arc::new([(); 2].map(|()| Worker::shared(&site.context()).unwrap()));
        runtime().block_on(async {
            for worker in &*workers {
                match driver {
                    Driver::Nobody => {}
                    Driver::Thread => drop(tokio::spawn(worker.drive())),
                    Driver::Tokio => drop(tokio::spawn(worker.drive_on_tokio().unwrap())),
                }
            }
            let mut tasks = tokio::task::JoinSet::new();
            for tag in 0..3 {
                let (asking, echoing) = (workers.clone(), workers.clone());
                tasks.spawn(async move { ask(&asking[0], asking[1].address(), tag).await });
                tasks.spawn(async move { echo(&echoing[1], echoing[0].address(), tag).await });
            }
            tokio::time::timeout(LIMIT, tasks.join_all()).await.unwrap();
        });
    }
}

fn an_idle_server_is_not_polled(fabric: Fabric) {
    // They meet over TCP either way.
    let transports = if fabric == Fabric::Shm {
        "shm,tcp"
    } else {
        "tcp"
    };
    let site = Site::new(fabric, &[("transports", transports), ("devices", "lo")]);
    let [client, server] = [(); 2].map(|()| Worker::shared(&site.context()).unwrap());
    let polls = Arc::new(AtomicUsize::new(0));
    let test = async {
        let (mut driver, count) = (Box::pin(server.drive_on_tokio().unwrap()), polls.clone());
        tokio::spawn(std::future::poll_fn(move |context| {
            count.fetch_add(1, SeqCst);
            driver.as_mut().poll(context)
        }));
        tokio::spawn(client.drive());
        let listener = server.listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let out = client.connect_to(listener.address(), ClientOptions::default());
        let (out, back) = (
            out.unwrap(),
            server.accept(listener.next().await.unwrap()).unwrap(),
        );
        for _ in 0..2 {
            out.send_stream("hi").await.unwrap();
            back.receive_stream_exact(vec![0; 2]).await.unwrap();
            // A server that spins would never pass a quiet spell, and so reach the time limit.
            while polls.swap(0, SeqCst) > 0 {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    };
    runtime().block_on(async { tokio::time::timeout(LIMIT, test).await.unwrap() });
}
