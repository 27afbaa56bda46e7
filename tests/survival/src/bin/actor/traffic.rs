//! Checked traffic. A message's tag holds its channel and its number, and so does each of its pages.

use anyhow::{Result, ensure};
use polyrail::{Atomic, AtomicOp, Endpoint, Memory, RemoteKey, Request, Worker};
use std::collections::VecDeque;

const CHANNEL: u64 = !0 << 32;
const WINDOW: u64 = 8;
const LARGE: usize = 32 << 20;
const LARGE_TAG: u64 = u64::MAX;
const UNRECEIVED_TAG: u64 = u64::MAX - 1;

/// Waits for a request, and says how it ended.
pub type Pending = Box<dyn FnOnce() -> String>;

pub fn pending<B: Send>(request: Request<B>) -> Pending {
    Box::new(|| match request.wait() {
        Ok(_) => "succeeded".to_owned(),
        Err(failed) => format!("{:?}", failed.error.kind()),
    })
}

fn message(tag: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![tag as u8 | 1; size];
    for (page, place) in bytes.chunks_mut(4096).zip(0..) {
        let stamp = (tag ^ place << 16).to_le_bytes();
        let length = page.len().min(stamp.len());
        page[..length].copy_from_slice(&stamp[..length]);
    }
    bytes
}

/// Starts `count` requests, a window at a time, and gives each result to `check` in order.
fn pipeline<T>(
    count: u64,
    mut start: impl FnMut(u64) -> T,
    mut check: impl FnMut(u64, T) -> Result<()>,
) -> Result<()> {
    let mut window = VecDeque::from_iter((0..WINDOW.min(count)).map(&mut start));
    for number in 0..count {
        check(number, window.pop_front().unwrap())?;
        window.extend((number + WINDOW < count).then(|| start(number + WINDOW)));
    }
    Ok(())
}

pub fn send(peer: &Endpoint, channel: u64, count: u64, size: usize) -> Result<()> {
    let tag = |number| channel << 32 | number;
    pipeline(
        count,
        |number| peer.send(tag(number), message(tag(number), size)),
        |_, send| Ok(send.wait().map(drop)?),
    )
}

pub fn receive(worker: &Worker, channel: u64, count: u64, size: usize) -> Result<()> {
    pipeline(
        count,
        |_| worker.receive(channel << 32, CHANNEL, vec![0; size]),
        |number, receive| {
            let (done, tag) = (receive.wait()?, channel << 32 | number);
            ensure!(done.tag == tag, "got {:#x} in place of {tag:#x}", done.tag);
            let is_whole = done.length == size && done.buffer == message(tag, size);
            ensure!(is_whole, "message {tag:#x} is damaged");
            Ok(())
        },
    )
}

/// Sends on channel 0, and adds 1 to the key's first word, which starts at `first`, beside each message.
pub fn send_and_count(
    peer: &Endpoint,
    (key, first): (&RemoteKey, u64),
    count: u64,
    size: usize,
) -> Result<()> {
    let add = || peer.fetch_atomic(key, 0, Atomic::u64(AtomicOp::Add, 1));
    pipeline(
        count,
        |number| (peer.send(number, message(number, size)), add()),
        |number, (send, add)| {
            send.wait()?;
            let found = add.wait()?.buffer;
            ensure!(found == first + number, "addition {number} found {found}");
            Ok(())
        },
    )
}

pub fn put_and_get(peer: &Endpoint, key: &RemoteKey) -> Result<()> {
    let bytes = message(7, key.len());
    peer.put_blocking(key, 0, &bytes)?;
    peer.flush().wait()?;
    let found = peer.get(key, 0, vec![0; key.len()]).wait()?.buffer;
    ensure!(found == bytes, "a get gave other bytes than were put");
    Ok(())
}

pub fn large_send(peer: &Endpoint) -> Pending {
    pending(peer.send(LARGE_TAG, vec![1; LARGE]))
}

/// Matches a [`large_send`] that has been announced.
pub fn large_receive(worker: &Worker) -> Pending {
    let receive = worker.receive(LARGE_TAG, !0, vec![0; LARGE]);
    Box::new(|| match receive.wait() {
        Ok(done) if done.buffer == vec![1; LARGE] => "succeeded".to_owned(),
        Ok(_) => "damaged".to_owned(),
        Err(failed) => format!("{:?}", failed.error.kind()),
    })
}

/// Requests that cannot end unless the peer makes calls. `key` is of registered memory.
pub fn each_kind(peer: &Endpoint, key: &RemoteKey) -> [Pending; 7] {
    [
        pending(peer.send(UNRECEIVED_TAG, vec![1; LARGE])),
        pending(peer.send_sync(UNRECEIVED_TAG, "")),
        pending(peer.receive_stream(vec![0; 8])),
        pending(peer.get(key, 0, vec![0; 8])),
        pending(peer.fetch_atomic(key, 0, Atomic::u64(AtomicOp::Add, 1))),
        pending(peer.put(key, 0, vec![1; key.len()])),
        pending(peer.flush()),
    ]
}

/// Puts a message into all of the key's memory but its first word, and then sets that word to 1.
pub fn fill(worker: &Worker, peer: &Endpoint, key: &RemoteKey) -> [Pending; 2] {
    let bytes = pending(peer.put(key, 8, message(0, key.len() - 8)));
    worker.fence();
    [
        bytes,
        pending(peer.put(key, 0, 1_u64.to_ne_bytes().to_vec())),
    ]
}

pub fn check_filled(memory: &Memory) -> Result<()> {
    let mut bytes = vec![0; memory.len() - 8];
    memory.read(8, &mut bytes)?;
    ensure!(bytes == message(0, bytes.len()), "the memory is damaged");
    Ok(())
}
