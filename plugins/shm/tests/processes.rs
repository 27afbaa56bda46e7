//! Peers that die or fork.

use crate::child::{Child, alone, fork};
use crate::worker::{Worker, pattern};
use polyrail_loader::abi::Status;
use polyrail_loader::driver::{Allocation, Attachment};
use rustix::process::{Pid, WaitOptions, waitpid};

/// A peer fills its window and is killed. Gives the reason of the loss.
fn kill_a_sender(leaves_a_child: bool, accepted_first: bool) -> String {
    let payload = pattern(4, 10_000);
    let mut child = Child::spawn(|parent| {
        let mut sender = Worker::new();
        let id = sender.connect(&parent.hear()).unwrap();
        let count = sender.fill(id, &payload);
        if leaves_a_child {
            fork(|| parent.await_end());
        }
        parent.tell(&sender.address);
        parent.tell(&count.to_le_bytes());
        parent.await_end();
    });
    let mut receiver = Worker::new();
    child.channel.tell(&receiver.address);
    let address = child.channel.hear();
    let count = usize::from_le_bytes(child.channel.hear().try_into().unwrap());
    receiver.heard.sated = true;
    receiver.until(|receiver| !accepted_first || !receiver.heard.accepted.is_empty());
    child.kill();

    receiver.until(|receiver| !receiver.heard.lost.is_empty());
    assert_eq!(receiver.heard.messages.len(), count);
    assert!(
        receiver
            .heard
            .messages
            .iter()
            .all(|message| message.2 == payload)
    );
    let (id, reason) = receiver.heard.lost.remove(0);
    assert!(receiver.send(id, b"h", b"").is_err());
    assert_eq!(
        receiver.connect(&address).unwrap_err().status(),
        Status::UNREACHABLE
    );
    reason
}

#[test]
fn a_killed_peer_is_lost_after_its_last_message() {
    assert!(kill_a_sender(false, true).contains("process ended"));
}

#[test]
fn a_peer_killed_before_it_was_accepted_is_still_heard() {
    assert!(kill_a_sender(false, false).contains("process ended"));
}

#[test]
fn a_lingering_child_does_not_hide_its_parents_death() {
    assert!(kill_a_sender(true, true).contains("process ended"));
}

#[test]
fn a_lingering_child_does_not_hide_a_death_during_wire_up() {
    assert!(kill_a_sender(true, false).contains("process ended"));
}

#[test]
fn a_forked_child_that_cleans_up_does_its_parent_no_harm() {
    alone(|| {
        let (mut sender, mut receiver) = (Worker::new(), Worker::new());
        let (id, _) = sender.join(&mut receiver);
        // SAFETY: no address is named.
        let region = unsafe { Allocation::new(&sender.transport, None, 100) }.unwrap();
        let mut inherited = Some((sender, receiver, region));
        let pid = fork(|| {
            inherited = None;
            Worker::new().join(&mut Worker::new());
        });
        let (_, status) = waitpid(Pid::from_raw(pid), WaitOptions::empty())
            .unwrap()
            .unwrap();
        assert_eq!(status.exit_status(), Some(0));

        let (mut sender, mut receiver, region) = inherited.unwrap();
        sender.join(&mut receiver);
        assert!(sender.send(id, b"h", b"").unwrap());
        receiver.until(|receiver| receiver.heard.messages.len() == 1);
        assert_eq!(receiver.heard.lost, []);
        assert!(
            Attachment::new(&receiver.transport, region.key.as_bytes())
                .unwrap()
                .is_alive()
        );
    });
}
