//! What a sender was told is sent arrives, whatever the sender does next.
//!
//! The worker's record asserts that no message follows its connection's loss.

use crate::child::{Channel, Child, limit_descriptors};
use crate::worker::{Worker, pattern};
use polyrail_loader::abi::ConnectionId;
use rustix::process::{Resource, Rlimit, setrlimit};
use std::fs::File;
use std::time::{Duration, Instant};

/// For a line of the ring, several lines, and the window.
const LENGTHS: [usize; 3] = [8, 1000, 20_000];

/// Sends numbered payloads until there is no room, and gives their count.
fn fill(sender: &mut Worker, id: ConnectionId, length: usize) -> usize {
    let sent = |&number: &usize| sender.send_short(id, &pattern(number, length)).unwrap();
    (0..).take_while(sent).count()
}

#[track_caller]
fn assert_heard(receiver: &Worker, id: ConnectionId, count: usize, length: usize) {
    let heard = receiver.heard.messages.iter().filter(|it| it.0 == id);
    let sent = (0..count).map(|number| pattern(number, length));
    assert!(count > 0 && heard.map(|it| it.2.clone()).eq(sent));
}

fn await_losses(receiver: &mut Worker, count: usize) {
    receiver.until(|receiver| {
        receiver.take();
        receiver.heard.lost.len() == count
    });
}

#[test]
fn sends_outlast_a_disconnect_or_a_close_whatever_the_receiver_was_doing() {
    for doing in ["nothing yet", "polling", "sleeping"] {
        for (length, closes) in LENGTHS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let (mut sender, mut receiver) = (Worker::new(), Worker::new());
            let id = match doing {
                "nothing yet" => sender.connect(&receiver.address).unwrap(),
                _ => sender.join(&mut receiver).0,
            };
            while doing == "sleeping" && !receiver.interface().arm().unwrap() {
                receiver.progress(true);
            }
            let count = fill(&mut sender, id, length);
            if closes {
                drop(sender);
            } else {
                sender.disconnect(id);
            }
            receiver.heard.sated = closes;
            await_losses(&mut receiver, 1);
            assert_heard(&receiver, receiver.heard.accepted[0], count, length);
        }
    }
}

/// More connections than one call accepts, or than the strangers that are kept, and for longer than
/// any wait that the listener times.
#[test]
fn sends_outlast_the_exit_of_a_sender_that_is_accepted_much_later() {
    const CONNECTIONS: usize = 100;
    let mut child = Child::spawn(|parent| {
        let (mut sender, address) = (Worker::new(), parent.hear());
        for length in LENGTHS.into_iter().cycle().take(CONNECTIONS) {
            let id = sender.connect(&address).unwrap();
            parent.tell(&fill(&mut sender, id, length).to_le_bytes());
        }
        std::process::exit(0);
    });
    let mut receiver = Worker::new();
    child.channel.tell(&receiver.address);
    let counts = Vec::from_iter((0..CONNECTIONS).map(|_| hear_number(&mut child.channel)));
    child.finish();
    std::thread::sleep(Duration::from_millis(5500));
    await_losses(&mut receiver, CONNECTIONS);
    for (index, &id) in receiver.heard.accepted.iter().enumerate() {
        assert_heard(&receiver, id, counts[index], LENGTHS[index % 3]);
    }
}

fn hear_number(channel: &mut Channel) -> usize {
    usize::from_le_bytes(channel.hear().try_into().unwrap())
}

#[test]
fn a_receiver_with_no_descriptor_delivers_what_was_sent_and_fails_the_next_send() {
    let mut child = Child::spawn(|parent| {
        limit_descriptors(64);
        let mut receiver = Worker::new();
        let _hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
        parent.tell(&receiver.address);
        let counts = [(); 4].map(|()| hear_number(parent));
        await_losses(&mut receiver, 4);
        for (&id, count) in receiver.heard.accepted.iter().zip(counts) {
            assert_heard(&receiver, id, count, 8);
        }
        assert!(receiver.heard.lost[0].1.contains("ulimit -n"));
        parent.tell(b"refused");
    });
    let address = child.channel.hear();
    let mut gone = Worker::new();
    let id = gone.connect(&address).unwrap();
    child.channel.tell(&fill(&mut gone, id, 8).to_le_bytes());
    drop(gone);
    let mut sender = Worker::new();
    let ids = LENGTHS.map(|_| {
        let id = sender.connect(&address).unwrap();
        assert!(sender.send_short(id, &pattern(0, 8)).unwrap());
        child.channel.tell(&1_usize.to_le_bytes());
        id
    });
    assert_eq!(child.channel.hear(), b"refused");
    // With no progress call in between, which would have told it.
    for (id, length) in ids.into_iter().zip(LENGTHS) {
        let error = sender.send_short(id, &pattern(1, length)).unwrap_err();
        assert!(error.message().contains("ulimit -n"), "{error}");
    }
    await_losses(&mut sender, 3);
    child.finish();
}

#[test]
fn a_receiver_with_no_memory_refuses_and_delivers_once_it_has_some() {
    let mut child = Child::spawn(|parent| {
        let mut receiver = Worker::new();
        let limit = |current| {
            setrlimit(
                Resource::As,
                Rlimit {
                    current,
                    maximum: None,
                },
            )
            .unwrap()
        };
        parent.tell(&receiver.address);
        let count = hear_number(parent);
        limit(Some(0));
        let start = Instant::now();
        while !parent.has_news() && start.elapsed() < Duration::from_secs(120) {
            receiver.progress(true);
            std::thread::sleep(Duration::from_millis(1));
        }
        limit(None);
        assert_eq!(receiver.heard.accepted, []);
        await_losses(&mut receiver, 1);
        assert_heard(&receiver, receiver.heard.accepted[0], count, 1000);
    });
    let mut sender = Worker::new();
    let id = sender.connect(&child.channel.hear()).unwrap();
    child
        .channel
        .tell(&fill(&mut sender, id, 1000).to_le_bytes());
    await_losses(&mut sender, 1);
    assert!(sender.heard.lost[0].1.contains("ulimit -v"));
    child.finish();
}
