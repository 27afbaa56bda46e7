//! Writing another process's memory, which must stop when that memory is released.

use crate::child::{Channel, Child};
use crate::worker::{Worker, wait_for};
use polyrail_loader::abi::{Access, Bytes, ConnectionId, MemoryKind, Region, Token, Transfer};
use polyrail_loader::driver::{Registration, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{Signal, WaitOptions, kill_process, waitpid};
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const LENGTH: usize = 256 << 10;

/// Registers memory, and tells the other side its address and key.
fn expose(worker: &Worker, memory: &[AtomicU8], other: &mut Channel) -> Registration {
    let region = Region {
        address: memory.as_ptr().addr(),
        length: memory.len(),
        access: Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        kind: MemoryKind::HOST,
        dmabuf: -1,
        dmabuf_offset: 0,
    };
    // SAFETY: each caller keeps the memory for longer than the registration.
    let made = unsafe { Registration::new(&worker.transport, &worker.device, &region) }.unwrap();
    other.tell(&(region.address as u64).to_le_bytes());
    other.tell(made.remote_key.as_bytes());
    made
}

/// What [`expose`] told.
fn hear_of(other: &mut Channel) -> (u64, Vec<u8>) {
    let address = u64::from_le_bytes(other.hear().try_into().unwrap());
    (address, other.hear())
}

fn put(worker: &mut Worker, id: ConnectionId, to: &(u64, Vec<u8>), bytes: &[u8]) -> Result<()> {
    let transfer = Transfer {
        local: bytes.as_ptr().cast_mut(),
        length: bytes.len(),
        local_key: Bytes::of(&[]),
        remote_address: to.0,
        remote_key: Bytes::of(&to.1),
        token: Token(0),
    };
    // SAFETY: the pointers outlive the call, and shm keeps none.
    unsafe { worker.interface().put(id, &transfer) }.map(drop)
}

fn is_blank(memory: &[AtomicU8]) -> bool {
    memory.iter().all(|byte| byte.load(Relaxed) == 0)
}

/// Writes each region that it hears of until that fails, and then says so.
fn flood(parent: &mut Channel) {
    let mut worker = Worker::new();
    let id = worker.connect(&parent.hear()).unwrap();
    while let Ok(length) = parent.hear().try_into().map(usize::from_le_bytes) {
        let (there, ones) = (hear_of(parent), vec![1; length]);
        while put(&mut worker, id, &there, &ones).is_ok() {}
        parent.tell(b"refused");
    }
}

/// Releases memory under a flood of writes, short and long, after sending the writer `signal`.
fn release_under_a_flood(rounds: usize, signal: Option<Signal>) {
    let mut child = Child::spawn(flood);
    let mut worker = Worker::new();
    child.channel.tell(&worker.address);
    worker.until(|worker| !worker.heard.accepted.is_empty());
    for length in [LENGTH, 8].into_iter().cycle().take(rounds) {
        let memory = Vec::from_iter((0..length).map(|_| AtomicU8::new(0)));
        child.channel.tell(&length.to_le_bytes());
        let registration = expose(&worker, &memory, &mut child.channel);
        wait_for(|| memory[length - 1].load(Relaxed) == 1);
        signal.inspect(|&signal| kill_process(child.id(), signal).unwrap());
        if signal == Some(Signal::STOP) {
            waitpid(Some(child.id()), WaitOptions::UNTRACED).unwrap();
        }
        drop(registration);
        // From the back, to meet a write that is still under way.
        (memory.iter().rev()).for_each(|byte| byte.store(0, Relaxed));
        if signal != Some(Signal::KILL) {
            kill_process(child.id(), Signal::CONT).unwrap();
            assert_eq!(child.channel.hear(), b"refused");
        }
        assert!(is_blank(&memory));
    }
}

#[test]
fn nothing_lands_after_a_release() {
    release_under_a_flood(100, None);
}

#[test]
fn a_stopped_writer_holds_up_no_release_and_writes_nothing_when_it_goes_on() {
    release_under_a_flood(100, Some(Signal::STOP));
}

#[test]
fn a_killed_writer_holds_up_no_release() {
    release_under_a_flood(1, Some(Signal::KILL));
}

#[test]
fn a_key_serves_only_on_a_connection_that_its_release_would_wait_for() {
    let mut child = Child::spawn(|parent| {
        let (mut reached, other, memory) = (Worker::new(), Worker::new(), [AtomicU8::new(0)]);
        parent.tell(&reached.address);
        reached.until(|worker| !worker.heard.accepted.is_empty());
        let _registration = expose(&other, &memory, parent);
        parent.await_end();
        assert!(is_blank(&memory));
    });
    let mut worker = Worker::new();
    let id = worker.connect(&child.channel.hear()).unwrap();
    let refusal = put(&mut worker, id, &hear_of(&mut child.channel), &[1]).unwrap_err();
    assert!(refusal.message().contains("another context"), "{refusal}");
    child.finish();
}

/// Both programs of the child have a page at one address.
#[test]
fn a_program_that_takes_over_the_owners_process_id_is_not_written() {
    const ADDRESS: &str = "SHM_TEST_ADDRESS";
    let mut child = Child::spawn(|parent| {
        let earlier = std::env::var(ADDRESS).map(|it| it.parse::<usize>().unwrap());
        let (hint, access) = (
            earlier.clone().unwrap_or(1 << 32),
            ProtFlags::READ | ProtFlags::WRITE,
        );
        // SAFETY: the page is a new one, which is never unmapped.
        let memory = unsafe {
            let page = mmap_anonymous(hint as _, 8, access, MapFlags::PRIVATE).unwrap();
            std::slice::from_raw_parts(page.cast::<AtomicU8>(), 8)
        };
        if let Ok(earlier) = earlier {
            assert_eq!(memory.as_ptr().addr(), earlier);
            parent.tell(b"replaced");
            parent.await_end();
            return assert!(is_blank(memory));
        }
        let mut worker = Worker::new();
        parent.tell(&worker.address);
        worker.until(|worker| !worker.heard.accepted.is_empty());
        let _registration = expose(&worker, memory, parent);
        parent.hear();
        assert!(!is_blank(memory));
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.args(std::env::args_os().skip(1));
        panic!(
            "{}",
            again
                .env(ADDRESS, memory.as_ptr().addr().to_string())
                .exec()
        );
    });
    let mut worker = Worker::new();
    let id = worker.connect(&child.channel.hear()).unwrap();
    let there = hear_of(&mut child.channel);
    put(&mut worker, id, &there, &[1; 8]).unwrap();
    child.channel.tell(b"written");
    assert_eq!(child.channel.hear(), b"replaced");
    assert!(put(&mut worker, id, &there, &[1; 8]).is_err());
    child.finish();
}
