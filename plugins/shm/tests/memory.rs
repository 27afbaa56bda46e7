//! Reaching another process's memory.

use crate::child::{Channel, Child, alone, fork};
use crate::worker::{Worker, pattern, start};
use polyrail_loader::abi::{
    Access, Bytes, ConnectionId, MemoryKind, Region, Status, Token, Transfer,
};
use polyrail_loader::driver::{Allocation, Attachment, Registration, Result, Transport};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, setrlimit, waitpid};
use std::{mem::ManuallyDrop, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc};

const LENGTH: usize = 100_000;

/// Shares and registers a region for an [`Offer`], and takes one message.
pub fn offer(mut worker: Worker, parent: &mut Channel) {
    // SAFETY: no address is named, and the registered region outlives its registration.
    let (allocation, registration) = unsafe {
        let allocation = Allocation::new(&worker.transport, None, LENGTH).unwrap();
        (allocation.address as *mut u8).copy_from(pattern(7, LENGTH).as_ptr(), LENGTH);
        let region = Region {
            address: allocation.address,
            length: LENGTH,
            access: Access::REMOTE_READ,
            kind: MemoryKind::HOST,
            dmabuf: -1,
            dmabuf_offset: 0,
        };
        (
            allocation,
            Registration::new(&worker.transport, &worker.device, &region).unwrap(),
        )
    };
    parent.tell(&worker.address);
    parent.tell(allocation.key.as_bytes());
    parent.tell(registration.remote_key.as_bytes());
    parent.tell(&(allocation.address as u64).to_le_bytes());
    worker.until(|worker| !worker.heard.messages.is_empty());
    assert_eq!(worker.heard.messages[0].2, pattern(8, 20_000));
    drop((registration, allocation));
}

/// What a child that runs [`offer`] tells.
pub struct Offer {
    pub address: Vec<u8>,
    pub sharing_key: Vec<u8>,
    remote_key: Vec<u8>,
    remote_address: u64,
}

impl Offer {
    pub fn hear(channel: &mut Channel) -> Self {
        Self {
            address: channel.hear(),
            sharing_key: channel.hear(),
            remote_key: channel.hear(),
            remote_address: u64::from_le_bytes(channel.hear().try_into().unwrap()),
        }
    }

    pub fn get(&self, worker: &mut Worker, id: ConnectionId) -> Result<Vec<u8>> {
        let mut bytes = vec![0; LENGTH];
        let transfer = Transfer {
            local: bytes.as_mut_ptr(),
            length: LENGTH,
            local_key: Bytes::of(&[]),
            remote_address: self.remote_address,
            remote_key: Bytes::of(&self.remote_key),
            token: Token(0),
        };
        // SAFETY: the pointers outlive the call, and shm keeps none.
        unsafe { worker.interface().get(id, &transfer) }.map(|_| bytes)
    }
}

/// Sends the message that ends [`offer`].
pub fn dismiss(worker: &mut Worker, id: ConnectionId) {
    worker.until(|worker| worker.send(id, b"h", &pattern(8, 20_000)).unwrap());
}

#[test]
fn another_process_is_read_by_get_and_by_mapping() {
    let mut child = Child::spawn(|parent| offer(Worker::new(), parent));
    let (mut worker, offer) = (Worker::new(), Offer::hear(&mut child.channel));
    let id = worker.connect(&offer.address).unwrap();
    assert!(offer.get(&mut worker, id).unwrap() == pattern(7, LENGTH));

    let attachment = Attachment::new(&worker.transport, &offer.sharing_key).unwrap();
    assert!(attachment.is_alive());
    // SAFETY: the mapping lasts until it is detached, and its owner no longer writes it.
    let mapped = || unsafe { &*attachment.data() }[..LENGTH].to_vec();
    assert!(mapped() == pattern(7, LENGTH));
    dismiss(&mut worker, id);
    child.finish();
    assert!(!attachment.is_alive());
    assert!(mapped() == [0; LENGTH]);
    assert_eq!(
        offer.get(&mut worker, id).unwrap_err().status(),
        Status::UNREACHABLE
    );
}

#[test]
fn with_cma_off_there_is_no_get() {
    assert_eq!(
        Worker::with(&[("cma", "false")]).device.one_sided.max_get,
        0
    );
}

#[test]
fn no_damaged_or_stale_key_attaches() {
    let transport = start(&[]);
    for length in [1, 17 << 20] {
        let (live, stale) = (
            allocate(&transport, length),
            allocate(&transport, length).key,
        );
        let _neighbour = allocate(&transport, length);
        // The second time, the slab is mapped already.
        let mut attached = Vec::new();
        for _ in 0..2 {
            assert!(Attachment::new(&transport, stale.as_bytes()).is_err());
            // Bytes 4 to 8 are the process id, which stays ours.
            for byte in (0..4).chain(8..live.key.as_bytes().len()) {
                for bit in 0..8 {
                    let mut key = live.key.as_bytes().to_vec();
                    key[byte] ^= 1 << bit;
                    assert!(Attachment::new(&transport, &key).is_err());
                }
            }
            attached.push(Attachment::new(&transport, live.key.as_bytes()).unwrap());
        }
    }
}

fn allocate(transport: &Arc<Transport>, length: usize) -> Allocation {
    // SAFETY: no address is named.
    unsafe { Allocation::new(transport, None, length) }.unwrap()
}

/// The bytes of memory behind each of this process's files of regions.
fn region_files() -> Vec<u64> {
    let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let is_ours = |name: PathBuf| name.to_string_lossy().contains("polyrail-region");
    let ours = open.filter(|it| std::fs::read_link(it.path()).is_ok_and(is_ours));
    Vec::from_iter(ours.map(|it| std::fs::metadata(it.path()).unwrap().blocks() * 512))
}

#[test]
fn released_pages_go_back_though_the_file_stays_and_a_peer_writes_late() {
    alone(|| {
        let transport = start(&[]);
        let kept = allocate(&transport, 1 << 20);
        let before = region_files();
        for length in [1, 100_000, 3 << 20] {
            let region = allocate(&transport, length);
            let attachment = Attachment::new(&transport, region.key.as_bytes()).unwrap();
            // SAFETY: the attachment maps that much, whatever the owner does.
            let write = || unsafe { attachment.data().cast::<u8>().write_bytes(1, length) };
            write();
            assert!(region_files()[0] >= before[0] + length as u64);
            let key = region.key;
            drop(region);
            assert_eq!(region_files(), before);
            write();
            drop(attachment);
            assert!(Attachment::new(&transport, key.as_bytes()).is_err());
            assert_eq!(region_files(), before);
        }
        drop(kept);
        assert!(region_files().is_empty());
    });
}

#[test]
fn a_forked_child_allocates_apart_from_its_parent() {
    alone(|| {
        let transport = start(&[]);
        let _first = allocate(&transport, 1);
        let child = fork(|| {
            for length in [1, 1 << 20] {
                let region = ManuallyDrop::new(allocate(&transport, length));
                // SAFETY: the region is mapped.
                unsafe { *(region.address as *mut u8) = 1 };
            }
        });
        let ended = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap();
        assert_eq!(ended.unwrap().1.exit_status(), Some(0));
        for length in [1, 1 << 20] {
            let region = allocate(&transport, length);
            // SAFETY: the region is mapped.
            assert_eq!(unsafe { *(region.address as *const u8) }, 0);
        }
    });
}

#[test]
fn a_limit_on_file_size_only_makes_more_files() {
    alone(|| {
        let (current, maximum) = (Some(5 << 20), Some(5 << 20));
        setrlimit(Resource::Fsize, Rlimit { current, maximum }).unwrap();
        let transport = start(&[]);
        let regions = Vec::from_iter((0..12).map(|_| allocate(&transport, 1 << 20)));
        assert_eq!(region_files().len(), 3);
        for region in regions {
            Attachment::new(&transport, region.key.as_bytes()).unwrap();
        }
        // SAFETY: no address is named.
        let error = unsafe { Allocation::new(&transport, None, 5 << 20) }.unwrap_err();
        assert!(error.message().contains("ulimit -f"), "{error}");
    });
}

#[test]
fn an_impossible_length_is_refused() {
    // SAFETY: no address is named.
    let error = unsafe { Allocation::new(&start(&[]), None, usize::MAX) }.unwrap_err();
    assert_eq!(error.status(), Status::EXHAUSTED);
}
