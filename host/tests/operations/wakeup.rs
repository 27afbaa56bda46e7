//! Sleeping until there is work.

use crate::rig::{EXACT, Fabric, LIMIT, Rig, Site};
use polyrail::raw::Engine;
use polyrail::{Address, Atomic, AtomicOp, Context, Permissions, Request, Worker};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};
use std::time::{Duration, Instant};
use std::{os::fd::OwnedFd, sync::mpsc, thread};

on_fabrics!(
    [shm Shm, tcp Tcp]
    no_wake_up_is_lost_in_a_ping_pong_with_pauses,
    an_idle_worker_stays_asleep,
    one_arming_outlasts_the_calls_that_follow_it,
    another_threads_calls_do_not_undo_an_arming,
    a_signal_wakes_a_sleeper_and_is_never_lost,
    a_change_of_a_word_ends_the_wait_for_it,
);

/// A worker that waits only in its own epoll set.
struct Sleeper {
    worker: Worker,
    epoll: OwnedFd,
}

impl Sleeper {
    fn new(context: &Context, trigger: EventFlags) -> Self {
        let worker = Worker::new(context).unwrap();
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let (descriptor, data) = (worker.descriptor().unwrap(), EventData::new_u64(0));
        epoll::add(&epoll, descriptor, data, EventFlags::IN | trigger).unwrap();
        Self { worker, epoll }
    }

    fn wakes_within(&self, limit: Duration) -> bool {
        let mut events = Vec::with_capacity(1);
        let room = rustix::buffer::spare_capacity(&mut events);
        epoll::wait(&self.epoll, room, Some(&limit.try_into().unwrap())).unwrap() > 0
    }

    fn finish<B: Send>(&self, mut request: Request<B>) -> B {
        while !request.is_done() {
            if !self.worker.progress() && self.worker.arm().unwrap() {
                assert!(self.wakes_within(LIMIT), "a wake-up was lost");
            }
        }
        request.wait().unwrap().buffer
    }
}

fn no_wake_up_is_lost_in_a_ping_pong_with_pauses(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let play = |side: u64, tell: mpsc::Sender<Address>, hear: mpsc::Receiver<Address>| {
        let trigger = [EventFlags::empty(), EventFlags::ET][side as usize];
        let sleeper = Sleeper::new(&site.context(), trigger);
        tell.send(sleeper.worker.address().clone()).unwrap();
        let endpoint = sleeper.worker.connect(&hear.recv().unwrap()).unwrap();
        let mut random = fastrand::Rng::with_seed(side);
        for round in 0..2000_u64 {
            // Large ones fill the ring or socket, so that senders sleep too.
            let size = if round % 101 == 100 { 5 << 20 } else { 8 };
            match random.u8(..4) {
                0 => thread::sleep(Duration::from_micros(random.u64(..200))),
                1 => (0..random.u32(..300)).for_each(|_| std::hint::spin_loop()),
                _ => {}
            }
            if round % 2 == side {
                sleeper.finish(endpoint.send(round, vec![round as u8; size]));
            } else {
                let bytes = sleeper.finish(sleeper.worker.receive(round, EXACT, vec![0; size]));
                assert_eq!(bytes[size - 1], round as u8);
            }
        }
    };
    let ((tell_a, hear_a), (tell_b, hear_b)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(|| play(0, tell_a, hear_b));
        play(1, tell_b, hear_a);
    });
}

fn an_idle_worker_stays_asleep(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let sleeper = Sleeper::new(&rig.site.context(), EventFlags::empty());
    let endpoint = rig.near.connect(sleeper.worker.address()).unwrap();
    let workers = [&rig.near, &sleeper.worker];
    drop(endpoint.send(1, ""));
    crate::rig::finish(&workers, sleeper.worker.receive(1, EXACT, vec![0; 0])).unwrap();
    // A few wake-ups may be left from connecting. A busy descriptor would never go quiet.
    let goes_quiet = (0..20).any(|_| {
        while sleeper.worker.progress() || !sleeper.worker.arm().unwrap() {}
        !sleeper.wakes_within(Duration::from_millis(300))
    });
    assert!(goes_quiet);
    drop(endpoint.send(1, ""));
    rig.near.progress();
    assert!(sleeper.wakes_within(LIMIT));
}

fn one_arming_outlasts_the_calls_that_follow_it(fabric: Fabric) {
    let rig = Rig::with(fabric, &[("progress.background", "false")]);
    let sleeper = Sleeper::new(&rig.site.context(), EventFlags::empty());
    let (worker, endpoint) = (&sleeper.worker, rig.near.connect(sleeper.worker.address()));
    let endpoint = endpoint.unwrap();
    crate::rig::finish(&[worker, &rig.near], endpoint.flush()).unwrap();
    while worker.progress() || !worker.arm().unwrap() {}
    for tag in 0..20 {
        let mut receive = worker.receive(tag, EXACT, vec![0; 8]);
        endpoint.send(tag, "news").wait().unwrap();
        while !receive.is_done() {
            assert!(sleeper.wakes_within(LIMIT), "a wake-up was lost");
            while worker.progress() {}
        }
    }
}

fn another_threads_calls_do_not_undo_an_arming(fabric: Fabric) {
    let rig = Rig::with(fabric, &[("progress.background", "false")]);
    let mut engine = Engine::new(&rig.site.context()).unwrap();
    let descriptor = engine.shared_descriptor().unwrap();
    let is_readable_within = |limit: Duration| {
        let mut wanted = [PollFd::new(&descriptor, PollFlags::IN)];
        poll(&mut wanted, Some(&limit.try_into().unwrap())).unwrap() == 1
    };
    let sender = Worker::shared(&rig.site.context()).unwrap();
    let endpoint = sender.connect(engine.address()).unwrap();
    let (mut flush, deadline) = (endpoint.flush(), Instant::now() + LIMIT);
    let keep_time = || assert!(Instant::now() < deadline, "it took too long");
    while engine.progress() | sender.progress() | !flush.is_done() {
        keep_time();
    }
    // As a loop that arms before each sleep, whose own progress call would end the arming.
    for _ in 0..2 {
        while engine.progress() || !engine.arm().unwrap() {
            keep_time();
        }
    }
    let take_messages = || {
        for tag in 0..3 {
            let start = Instant::now();
            endpoint.send(tag, "news").wait().unwrap();
            assert!(is_readable_within(LIMIT), "a wake-up was lost");
            while !engine.progress() {
                keep_time();
            }
            while engine.progress() || is_readable_within(Duration::ZERO) {
                keep_time();
            }
            let had_time = start.elapsed() >= Duration::from_millis(25);
            assert!(had_time, "the sleeper had no time to see it");
        }
    };
    thread::scope(|scope| _ = scope.spawn(take_messages));
}

#[test]
fn a_sleeper_that_was_refused_a_knock_is_woken_for_it() {
    let rig = Rig::with(Fabric::Shm, &[("progress.background", "false")]);
    let sleeper = Sleeper::new(&rig.site.context(), EventFlags::empty());
    let (worker, endpoint) = (&sleeper.worker, sleeper.worker.connect(rig.far().address()));
    let endpoint = endpoint.unwrap();
    crate::rig::finish(&[worker, rig.far()], endpoint.flush()).unwrap();
    let wakes_after = |sends| {
        for _ in 0..sends {
            drop(endpoint.send_sync(1, ""));
            while worker.progress() || !worker.arm().unwrap() {}
        }
        sleeper.wakes_within(Duration::from_millis(100))
    };
    // A lone wait knocks at once. A slow machine may leave time for a knock after each of several.
    let is_woken_after_quiet = || !wakes_after(1) && wakes_after(6);
    let woken = (0..25).filter(|_| is_woken_after_quiet()).take(5).count();
    assert_eq!(woken, 5);
    endpoint.close_by_force();
}

fn a_signal_wakes_a_sleeper_and_is_never_lost(fabric: Fabric) {
    let sleeper = Sleeper::new(&Site::new(fabric, &[]).context(), EventFlags::ET);
    let (worker, signal) = (&sleeper.worker, sleeper.worker.signal());
    assert!(!worker.wait(Some(Duration::from_millis(1))));
    signal.raise();
    assert!(!worker.arm().unwrap());
    for round in 0..100 {
        thread::scope(|scope| {
            if round % 2 == 0 {
                scope.spawn(|| signal.raise());
                assert!(worker.wait(Some(LIMIT)));
            } else {
                while !worker.arm().unwrap() {}
                scope.spawn(|| signal.raise());
                assert!(sleeper.wakes_within(LIMIT));
            }
        });
    }
}

fn a_change_of_a_word_ends_the_wait_for_it(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let owner = site.worker();
    let word = owner
        .context()
        .allocate(8, Permissions::READ_WRITE)
        .unwrap();
    let briefly = Some(Duration::from_millis(3));
    assert_eq!(owner.wait_for_change(&word, 0, 0, briefly), Ok(None));
    let address = owner.address();
    thread::scope(|scope| {
        scope.spawn(|| {
            let worker = site.worker();
            let key = worker.remote_key(&word.packed_key()).unwrap();
            let endpoint = worker.connect(address).unwrap();
            thread::sleep(Duration::from_millis(20));
            let add = endpoint.atomic(&key, 0, Atomic::u64(AtomicOp::Add, 5));
            add.wait().unwrap();
        });
        assert_eq!(owner.wait_for_change(&word, 0, 0, Some(LIMIT)), Ok(Some(5)));
    });
}
