//! Clients that are not peers, and peers that break the rules.

use crate::child::alone;
use crate::worker::{Worker, pattern, wait_for};
use polyrail_loader::abi::ConnectionId;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, pwrite};
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

// The wire format, as a peer of another build would have it.
const NAME: std::ops::Range<usize> = 2..10;
const SECRET: std::ops::Range<usize> = 10..26;
const SEGMENT: u64 = (64 + 2 * 2112) << 10;
const FIRST_RECORD: u64 = 256;
const ACCEPTORS_DIRECTION: u64 = 24 << 10;

/// A bare connection to a worker's socket.
pub fn knock(worker: &Worker) -> Result<OwnedFd, Errno> {
    let name = u64::from_le_bytes(worker.address[NAME].try_into().unwrap());
    let name = SocketAddrUnix::new_abstract_name(format!("polyrail-{name:016x}").as_bytes())?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    net::connect(&socket, &name).map(|()| socket)
}

fn file(length: u64, seals: SealFlags) -> OwnedFd {
    let file = fs::memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&file, length).unwrap();
    fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

fn say_hello(worker: &Worker, segment: &OwnedFd) -> OwnedFd {
    let socket = knock(worker).unwrap();
    let knock = [&[1], &worker.address[SECRET]].concat();
    net::send(&socket, &knock, SendFlags::empty()).unwrap();
    pass_files(&socket, segment);
    socket
}

fn pass_files(socket: &OwnedFd, segment: &OwnedFd) {
    let doorbell = file(8, SealFlags::SHRINK);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let files = [segment.as_fd(), doorbell.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(
        socket,
        &[IoSlice::new(&[2])],
        &mut control,
        SendFlags::empty(),
    )
    .unwrap();
}

/// An accepted connection whose other end is a socket and a segment in the test's hands.
fn impostor(worker: &mut Worker) -> (ConnectionId, OwnedFd, OwnedFd) {
    let segment = file(SEGMENT, SealFlags::SHRINK);
    let socket = say_hello(worker, &segment);
    worker.heard.accepted.clear();
    worker.until(|worker| !worker.heard.accepted.is_empty());
    (worker.heard.accepted[0], socket, segment)
}

fn await_loss(worker: &mut Worker, id: ConnectionId) -> String {
    worker.until(|worker| worker.heard.lost.last().is_some_and(|lost| lost.0 == id));
    worker.heard.lost.last().unwrap().1.clone()
}

fn assert_still_serves(worker: &mut Worker, peer: &mut Worker, id: ConnectionId) {
    worker.heard.messages.clear();
    assert!(peer.send(id, b"h", b"still here").unwrap());
    worker.until(|worker| !worker.heard.messages.is_empty());
    assert_eq!(worker.heard.messages[0].2, b"still here");
}

#[test]
fn stray_clients_are_dropped_and_cost_few_descriptors() {
    alone(|| {
        let open_files = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let mut worker = Worker::new();
        let before = open_files();
        let greetings = [
            &b"GET / HTTP/1.1\r\n\r\n"[..],
            &[1; 17],
            &[1],
            &[0xff; 5000],
        ];
        let strays = Vec::from_iter((0..500).map(|index| {
            let stray = knock(&worker).unwrap();
            if let Some(greeting) = greetings.get(index % 100) {
                net::send(&stray, greeting, SendFlags::empty()).unwrap();
            }
            worker.progress(true);
            stray
        }));
        assert_eq!(worker.heard.accepted, []);
        assert!(open_files() - before - strays.len() <= 32);
        let mut peer = Worker::new();
        let (id, _) = peer.join(&mut worker);
        assert_still_serves(&mut worker, &mut peer, id);
    });
}

#[test]
fn the_sockets_name_alone_admits_nobody() {
    let (mut worker, mut peer) = (Worker::new(), Worker::new());
    let mut address = worker.address.clone();
    address[SECRET.start] ^= 1;
    let id = peer.connect(&address).unwrap();
    worker.progress(true);
    assert!(await_loss(&mut peer, id).contains("wrong secret"));
    assert_eq!(worker.heard.accepted, []);
}

/// The kernel reports such a peer's end as a reset, ahead of its hello.
#[test]
fn a_peer_that_leaves_with_input_unread_is_still_heard() {
    let mut worker = Worker::new();
    let socket = knock(&worker).unwrap();
    let mut strays = Vec::from_iter((1..32).map(|_| knock(&worker).unwrap()));
    worker.progress(true);
    // One more makes the worker tell the oldest to hurry, just as its secret comes.
    strays.push(knock(&worker).unwrap());
    let secret = [&[1], &worker.address[SECRET]].concat();
    net::send(&socket, &secret, SendFlags::empty()).unwrap();
    worker.progress(true);
    assert!(net::recv(&socket, &mut [0], net::RecvFlags::PEEK).is_ok());

    let segment = file(SEGMENT, SealFlags::SHRINK);
    pwrite(
        &segment,
        &(1_u64 << 32 | 1 << 24).to_ne_bytes(),
        FIRST_RECORD,
    )
    .unwrap();
    pass_files(&socket, &segment);
    drop(socket);
    worker.until(|worker| !worker.heard.lost.is_empty());
    assert_eq!(worker.heard.messages.len(), 1);
}

#[test]
fn a_segment_that_could_raise_sigbus_is_refused() {
    let mut worker = Worker::new();
    for segment in [
        file(SEGMENT, SealFlags::empty()),
        file(4096, SealFlags::SHRINK),
    ] {
        let socket = say_hello(&worker, &segment);
        let mut reply = [0; 256];
        wait_for(|| {
            worker.progress(true);
            rustix::io::read(&socket, &mut reply).is_ok()
        });
        assert!(String::from_utf8_lossy(&reply).contains("unsealed or of the wrong size"));
    }
    assert_eq!(worker.heard.accepted, []);
}

#[test]
fn an_impossible_record_fails_only_its_connection() {
    let (mut worker, mut peer) = (Worker::new(), Worker::new());
    let (good, _) = peer.join(&mut worker);
    let word = |stamp: u64, header: u64, payload: u64| stamp << 32 | header << 24 | payload;
    for word in [
        word(2, 1, 0),
        word(1, 0, 0),
        word(1, 65, 0),
        word(1, 1, 489),
        word(1, 1, 1 << 23 | 32_769),
        word(1, 1, 1 << 23 | 66 << 16 | 1),
        u64::MAX,
    ] {
        let (id, _socket, segment) = impostor(&mut worker);
        pwrite(&segment, &word.to_ne_bytes(), FIRST_RECORD).unwrap();
        assert!(await_loss(&mut worker, id).contains("garbage"));
        assert_eq!(worker.heard.messages, []);
    }
    assert_still_serves(&mut worker, &mut peer, good);
}

#[test]
fn an_impossible_report_fails_the_send() {
    let mut worker = Worker::new();
    let (id, _socket, segment) = impostor(&mut worker);
    worker.fill(id, b"");
    pwrite(&segment, &1000u64.to_ne_bytes(), ACCEPTORS_DIRECTION).unwrap();
    assert!(worker.send(id, b"h", b"").is_err());
    assert!(await_loss(&mut worker, id).contains("garbage"));
}

#[test]
fn garbage_on_the_socket_fails_the_connection() {
    let mut worker = Worker::new();
    let (id, socket, _segment) = impostor(&mut worker);
    net::send(&socket, b"garbage", SendFlags::empty()).unwrap();
    assert!(await_loss(&mut worker, id).contains("garbage"));
}

#[test]
fn random_segments_do_no_harm() {
    let (mut worker, mut peer) = (Worker::new(), Worker::new());
    let (good, _) = peer.join(&mut worker);
    let mut random = fastrand::Rng::with_seed(1);
    let payload = pattern(5, worker.device.max_payload);
    for _ in 0..50 {
        let (id, socket, segment) = impostor(&mut worker);
        // Words that are nearly right get further than noise does.
        let words = (0..2560).flat_map(|_| {
            let longest = [500, 33_000][random.usize(..2)];
            let header = [16, random.u64(..66)][random.usize(..2)];
            let lengths = header << 24 | random.u64(..longest);
            (1 << 32 | u64::from(random.u8(..20) == 0) << 31 | lengths).to_ne_bytes()
        });
        pwrite(&segment, &Vec::from_iter(words), 0).unwrap();
        while worker.take() {}
        while worker.send(id, b"h", &payload[..random.usize(..payload.len())]) == Ok(true) {}
        drop(socket);
        await_loss(&mut worker, id);
    }
    assert_still_serves(&mut worker, &mut peer, good);
}
