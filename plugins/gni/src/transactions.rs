//! What the NIC is working on, in a fixed number of slots.
//!
//! A slot causes one completion at a time, so the queue that takes them cannot overrun.

use crate::get::{Read, SCRATCH};
use crate::ugni::{Domain, Endpoint, Pages, Place, pointer, sys::*};
use crate::wire::{self, PREFIX};
use polyrail_plugin_api::{Completion, MAX_HEADER, MIN_PAYLOAD, Message, Result, Sent};
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::Arc;

/// A put, get or atomic, as the NIC sees it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Post {
    pub kind: gni_post_type_t,
    pub local: Place,
    pub remote: Place,
    pub length: u64,
    /// An atomic's command and operands.
    pub atomic: (gni_fma_cmd_type_t, [u64; 2]),
    /// Whether the peer's queue is told.
    pub notify: bool,
}

pub enum Work {
    /// With its result, while it waits for earlier sends to end.
    Send(Completion, Option<Result<()>>),
    Put(Completion),
    Get(Completion, Get),
    Atomic(Completion),
    Probe,
    Goodbye,
}

/// A get's two memories, and the reads that are not done yet.
#[derive(Clone, Copy)]
pub struct Get {
    pub handles: [gni_mem_handle_t; 2],
    pub reads: [Option<Read>; 3],
}

pub struct Transaction {
    pub link: u32,
    pub work: Work,
    pub post: Post,
    pub retries: u16,
}

#[derive(Default)]
struct Slot {
    transaction: Option<Transaction>,
    /// A send's bytes. The library may repeat it from these until it is reported, and cannot be
    /// made to let go of them, so they must not be the host's.
    frame: Vec<u8>,
    /// Counts the sends, so that a stray completion matches none.
    sends: u16,
}

pub struct Transactions {
    slots: Vec<Slot>,
    free: Vec<u16>,
    descriptors: Box<[UnsafeCell<gni_post_descriptor_t>]>,
    /// Each slot's scratch bytes, and then the interface's beacon.
    scratch: Pages,
}

// SAFETY: the descriptors' pointers are uGNI's handles, which belong to no thread.
unsafe impl Send for Transactions {}

impl Transactions {
    pub fn new(domain: &Arc<Domain>, count: u16) -> Result<Self> {
        let slot = |_| Slot {
            frame: Vec::with_capacity(PREFIX + MAX_HEADER + MIN_PAYLOAD),
            ..Slot::default()
        };
        Ok(Self {
            slots: (0..count).map(slot).collect(),
            free: (0..count).rev().collect(),
            descriptors: (0..count).map(|_| UnsafeCell::default()).collect(),
            scratch: Pages::new(domain, (usize::from(count) + 1) * SCRATCH as usize, None)?,
        })
    }

    /// The slot that [`occupy`](Self::occupy) fills next.
    #[inline]
    pub fn vacancy(&self) -> Option<u16> {
        self.free.last().copied()
    }

    #[inline]
    pub fn occupy(&mut self, link: u32, work: Work, post: Post) {
        let slot = self.free.pop().expect("there was a vacancy");
        let transaction = Transaction {
            link,
            work,
            post,
            retries: 0,
        };
        self.slots[usize::from(slot)].transaction = Some(transaction);
    }

    #[inline]
    pub fn get(&mut self, slot: u16) -> Option<&mut Transaction> {
        self.slots.get_mut(usize::from(slot))?.transaction.as_mut()
    }

    /// Frees a slot that the NIC has reported.
    #[inline]
    pub fn vacate(&mut self, slot: u16) -> Transaction {
        let transaction = self.slots[usize::from(slot)].transaction.take();
        self.free.push(slot);
        transaction.expect("the slot was occupied")
    }

    /// Sends from the vacant `slot`, and occupies it.
    #[inline]
    pub fn send(
        &mut self,
        slot: u16,
        link: u32,
        endpoint: &mut Endpoint,
        message: Message<'_>,
    ) -> Result<Sent> {
        let Slot { frame, sends, .. } = &mut self.slots[usize::from(slot)];
        frame.clear();
        frame.extend_from_slice(&wire::prefix(message.header().len(), message.payload_len()));
        frame.extend_from_slice(message.header());
        let head = frame.len();
        for part in message.parts() {
            frame.extend_from_slice(part);
        }
        *sends = sends.checked_add(1).unwrap_or(1);
        let id = u32::from(*sends) << 16 | u32::from(slot);
        // SAFETY: the slot keeps the frame until the send is reported.
        if !unsafe { endpoint.send(frame.split_at(head).into(), id) }? {
            return Ok(Sent::WouldBlock);
        }
        self.occupy(link, Work::Send(message.defer(), None), Post::default());
        Ok(Sent::Taken)
    }

    /// The send with this id. The library's own writes, which return credits, can fail too.
    #[inline]
    pub fn send_of(&mut self, id: u32) -> Option<&mut Transaction> {
        let slot = self.slots.get_mut(usize::from(id as u16))?;
        slot.transaction
            .as_mut()
            .filter(|_| u32::from(slot.sends) == id >> 16)
    }

    /// Hands a post to the NIC, from a slot that has nothing there. `false` if it has no room.
    ///
    /// The local memory must be the slot's scratch bytes, or lent by the host until completion.
    #[inline]
    pub fn post(&mut self, slot: u16, endpoint: &mut Endpoint, post: &Post) -> Result<bool> {
        let (amo_cmd, [first_operand, second_operand]) = post.atomic;
        let descriptor = self.descriptors[usize::from(slot)].get();
        let filled = gni_post_descriptor_t {
            post_id: slot.into(),
            r#type: post.kind,
            cq_mode: GNI_CQMODE_GLOBAL_EVENT
                | if post.notify {
                    GNI_CQMODE_REMOTE_EVENT
                } else {
                    0
                },
            dlvr_mode: GNI_DLVMODE_PERFORMANCE,
            local_addr: post.local.address,
            local_mem_hndl: post.local.handle,
            remote_addr: post.remote.address,
            remote_mem_hndl: post.remote.handle,
            length: post.length,
            amo_cmd,
            first_operand,
            second_operand,
            ..Default::default()
        };
        // SAFETY: the library has reported the slot's last post, and the interface is leaked
        // rather than dropped while one is in flight.
        unsafe {
            descriptor.write(filled);
            endpoint.post(descriptor)
        }
    }

    #[inline]
    pub fn scratch(&self, slot: u16) -> Place {
        let slot = usize::from(slot).min(self.slots.len());
        self.scratch.start().plus(slot as u64 * SCRATCH)
    }

    /// The first bytes of a slot's scratch memory.
    #[inline]
    pub fn word(&self, slot: u16) -> [u8; 8] {
        // SAFETY: they are mapped, and any value will do.
        unsafe { pointer::<[u8; 8]>(self.scratch(slot).address).read_volatile() }
    }

    pub fn set_word(&mut self, slot: u16, value: u64) {
        // SAFETY: the word is mapped and aligned.
        unsafe { pointer::<u64>(self.scratch(slot).address).write_volatile(value.to_le()) }
    }

    /// Sets the word that peers read to see that the interface lives, and gives its place.
    pub fn light_beacon(&mut self, identity: u64) -> Place {
        self.set_word(u16::MAX, identity);
        self.scratch(u16::MAX)
    }

    /// Moves the wanted bytes of a finished read of the slot's get to where they belong.
    #[inline]
    pub fn settle(&self, slot: u16, read: &Read) {
        let from = read.local.unwrap_or(self.scratch(slot).address) + read.skip;
        let (to, count) = read.wanted;
        if from != to {
            // SAFETY: a read stays within the scratch bytes and the memory that the host lent.
            unsafe { ptr::copy(pointer::<u8>(from), pointer(to), count as usize) }
        }
    }
}
