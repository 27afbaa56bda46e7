//! Peers under other users and in other namespaces.

use crate::child::{Child, become_ordinary, limit_descriptors};
use crate::memory::{Offer, dismiss, offer};
use crate::worker::{Worker, start};
use polyrail_loader::abi::Status;
use polyrail_loader::driver::{Attachment, Interface};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

/// Checks that the child's memory is out of reach, and that messages still get there.
fn assert_messages_only(mut worker: Worker, offer: &Offer, cause: &str) {
    let id = worker.connect(&offer.address).unwrap();
    let error = offer.get(&mut worker, id).unwrap_err();
    assert!(
        error.status() == Status::DENIED && error.message().contains(cause),
        "{error}"
    );
    assert!(Attachment::new(&worker.transport, &offer.sharing_key).is_err());
    dismiss(&mut worker, id);
}

/// Runs two children, of which the second reaches the first by messages only.
fn between_children(wrapper: &[&str], users: [u32; 2], cause: &str) {
    let spawn = |wrapper| {
        Child::spawn_under(wrapper, |parent| {
            let reads = parent.hear() == b"read";
            become_ordinary(users[usize::from(reads)]);
            if reads {
                assert_messages_only(Worker::new(), &Offer::hear(parent), cause);
            } else {
                offer(Worker::new(), parent);
            }
        })
    };
    let (mut owner, mut reader) = (spawn(&[]), spawn(wrapper));
    owner.channel.tell(b"own");
    reader.channel.tell(b"read");
    for _ in 0..4 {
        reader.channel.tell(&owner.channel.hear());
    }
    reader.finish();
    owner.finish();
}

#[test]
#[ignore = "needs root: cargo xtask test shm-isolation"]
fn different_users_exchange_messages() {
    between_children(&[], [65_532, 65_533], "another user");
}

#[test]
#[ignore = "needs root: cargo xtask test shm-isolation"]
fn separate_pid_ipc_and_mount_namespaces_exchange_messages() {
    let wrapper = ["unshare", "--pid", "--ipc", "--mount-proc", "--kill-child"];
    between_children(&wrapper, [0, 0], "another PID namespace");
}

#[test]
#[ignore = "needs root: cargo xtask test shm-isolation"]
fn network_namespaces_meet_in_a_directory() {
    let mut child = Child::spawn_under(&["unshare", "--net"], |parent| {
        become_ordinary(65_533);
        let directory = String::from_utf8(parent.hear()).unwrap();
        offer(Worker::with(&[("directory", &directory)]), parent);
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777)).unwrap();
    let directory = folder.path().to_str().unwrap();
    child.channel.tell(directory.as_bytes());
    let offer = Offer::hear(&mut child.channel);

    let error = Worker::new().interface().reach(&offer.address).unwrap_err();
    assert!(error.message().contains("set shm.directory"), "{error}");
    let mut worker = Worker::with(&[("directory", directory)]);
    let id = worker.connect(&offer.address).unwrap();
    dismiss(&mut worker, id);
    child.finish();
    drop(worker);
    assert_eq!(std::fs::read_dir(directory).unwrap().count(), 0);
}

/// It exhausts a user's descriptors in flight, so it needs a user that no other test shares.
#[test]
#[ignore = "needs root: cargo xtask test shm-isolation"]
fn sixty_four_ordinary_processes_connect_all_to_all() {
    const COUNT: usize = 64;
    let spawn = || {
        Child::spawn(|parent| {
            become_ordinary(65_534);
            limit_descriptors(1024);
            let mut worker = Worker::new();
            parent.tell(&worker.address);
            let (own, all) = (worker.address.clone(), parent.hear());
            let others = all.chunks(own.len()).filter(|address| *address != own);
            let mut unsent = Vec::from_iter(others.map(|address| worker.connect(address).unwrap()));
            // Nobody has accepted yet, so the user's descriptors in flight are past the limit.
            parent.tell(b"dialled");
            parent.hear();
            worker.until(|worker| {
                unsent.retain(|&id| !worker.send(id, b"h", &own).unwrap());
                unsent.is_empty() && worker.heard.messages.len() == COUNT - 1
            });
            let senders = worker.heard.messages.iter().map(|message| &message.2);
            assert_eq!(
                std::collections::HashSet::<_>::from_iter(senders).len(),
                COUNT - 1
            );
            assert_eq!(worker.heard.lost, []);
            parent.tell(b"done");
            while !parent.has_news() {
                worker.progress(true);
                std::thread::sleep(Duration::from_millis(10));
            }
        })
    };
    let mut children = Vec::from_iter((0..COUNT).map(|_| spawn()));
    let addresses = Vec::from_iter(children.iter_mut().flat_map(|child| child.channel.hear()));
    for answer in [&b"dialled"[..], b"done"] {
        children
            .iter_mut()
            .for_each(|child| child.channel.tell(&addresses));
        children
            .iter_mut()
            .for_each(|child| assert_eq!(child.channel.hear(), answer));
    }
    children.into_iter().for_each(Child::finish);
}

#[test]
fn a_bad_directory_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["missing".into(), "long".repeat(30)] {
        let directory = folder.path().join(&name);
        let transport = start(&[("directory", directory.to_str().unwrap())]);
        let device = transport.devices().remove(0).unwrap();
        let error = Interface::open(&transport, &device)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(&name) && error.contains("shm.directory"),
            "{error}"
        );
    }
}
