//! Reaching another process's memory.

use crate::child::{Channel, Child};
use crate::worker::{Worker, pattern, start};
use polyrail_loader::abi::{
    Access, Bytes, ConnectionId, MemoryKind, Region, Status, Token, Transfer,
};
use polyrail_loader::driver::{Allocation, Attachment, Registration, Result};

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
    dismiss(&mut worker, id);
    child.finish();
    assert!(!attachment.is_alive());
    // SAFETY: the mapping lasts until it is detached, and its owner is gone.
    assert!(unsafe { &*attachment.data() }[..LENGTH] == pattern(7, LENGTH));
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
    // SAFETY: no address is named.
    let allocate = || unsafe { Allocation::new(&transport, None, 17 << 20) }.unwrap();
    let stale = allocate().key;
    let live = allocate();
    assert!(Attachment::new(&transport, stale.as_bytes()).is_err());
    // Bytes 4 to 8 are the process id, which stays ours.
    for byte in (0..4).chain(8..live.key.as_bytes().len()) {
        for bit in 0..8 {
            let mut key = live.key.as_bytes().to_vec();
            key[byte] ^= 1 << bit;
            assert!(Attachment::new(&transport, &key).is_err());
        }
    }
    assert!(Attachment::new(&transport, live.key.as_bytes()).is_ok());
}

#[test]
fn an_impossible_length_is_refused() {
    // SAFETY: no address is named.
    let error = unsafe { Allocation::new(&start(&[]), None, usize::MAX) }.unwrap_err();
    assert_eq!(error.status(), Status::EXHAUSTED);
}
