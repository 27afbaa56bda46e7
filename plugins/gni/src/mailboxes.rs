//! The memory that peers write messages to.
//!
//! A NIC has a few thousand memory descriptors for all its processes, so mailboxes are registered
//! in blocks. Each starts with a line for the peer's goodbye, and uGNI lays out the rest.

use crate::options::Options;
use crate::ugni::sys::{GNI_SMSG_TYPE_MBOX_AUTO_RETRANSMIT, gni_smsg_attr_t};
use crate::ugni::{Domain, Endpoint, Pages, Place, Queue, pointer};
use crate::wire::{self, Mailbox, PREFIX};
use polyrail_plugin_api::{Error, MAX_HEADER, Result};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The alignment that uGNI asks of a mailbox.
const LINE: u64 = 64;
/// Blocks double until they have about this many bytes.
const LARGEST_BLOCK: u64 = 32 << 20;

pub struct Mailboxes {
    all: Vec<Mailbox>,
    free: Vec<u32>,
    blocks: Vec<Pages>,
    options: Options,
    /// The bytes that uGNI uses of each.
    size: u32,
    domain: Arc<Domain>,
    arrivals: Arc<Queue>,
}

fn shape(options: &Options) -> gni_smsg_attr_t {
    gni_smsg_attr_t {
        msg_type: GNI_SMSG_TYPE_MBOX_AUTO_RETRANSMIT,
        mbox_maxcredit: options.credits,
        msg_maxsize: (PREFIX + MAX_HEADER) as u32 + u32::from(options.max_payload),
        ..Default::default()
    }
}

impl Mailboxes {
    pub fn new(domain: &Arc<Domain>, arrivals: &Arc<Queue>, options: Options) -> Result<Self> {
        Ok(Self {
            all: Vec::new(),
            free: Vec::new(),
            blocks: Vec::new(),
            options,
            size: domain.library.mailbox_size(shape(&options))?,
            domain: domain.clone(),
            arrivals: arrivals.clone(),
        })
    }

    fn stride(&self) -> u64 {
        LINE + u64::from(self.size).next_multiple_of(LINE)
    }

    /// The number of an empty mailbox.
    pub fn take(&mut self) -> Result<u32> {
        if let Some(number) = self.free.pop() {
            return Ok(number);
        }
        let (first, stride) = (self.all.len() as u64, self.stride());
        let count = first.max(8).min(LARGEST_BLOCK.div_ceil(stride));
        let block = Pages::new(
            &self.domain,
            (count * stride) as usize,
            Some(&self.arrivals),
        )?;
        self.all.extend((0..count).map(|index| Mailbox {
            number: (first + index) as u32,
            goodbye: 1,
            start: block.start().plus(index * stride),
        }));
        self.blocks.push(block);
        self.free
            .extend((first as u32 + 1..self.all.len() as u32).rev());
        Ok(first as u32)
    }

    /// Frees a mailbox that no endpoint uses and that no peer will write to again.
    pub fn give_back(&mut self, number: u32) {
        let stride = self.stride() as usize;
        let mailbox = &mut self.all[number as usize];
        mailbox.goodbye += 1;
        // SAFETY: the mailbox lies in a block, and nothing borrows it.
        unsafe { pointer::<u8>(mailbox.start.address).write_bytes(0, stride) };
        self.free.push(number);
    }

    pub fn get(&self, number: u32) -> Mailbox {
        self.all[number as usize]
    }

    /// Starts messages between a mailbox and a peer's. The endpoint must be dropped before `self`.
    pub fn pair(&self, number: u32, endpoint: &mut Endpoint, remote: &Mailbox) -> Result<()> {
        let describe = |start: Place| gni_smsg_attr_t {
            msg_buffer: pointer(start.plus(LINE).address),
            buff_size: self.size,
            mem_hndl: start.handle,
            ..shape(&self.options)
        };
        // SAFETY: a mailbox is zeroed before it is taken, and the interface drops its links first.
        unsafe { endpoint.pair(describe(self.get(number).start), describe(remote.start)) }?;
        endpoint.sign(remote.number)
    }

    /// Whether the peer has made its last write to the mailbox.
    #[inline]
    pub fn has_goodbye(&self, number: u32) -> bool {
        let mailbox = &self.all[number as usize];
        // SAFETY: the word is aligned and lies in a block.
        let word = unsafe { AtomicU64::from_ptr(pointer(mailbox.start.address)) };
        u64::from_le(word.load(Ordering::Acquire)) == mailbox.goodbye
    }

    /// The header and payload of the message that uGNI found at `address`.
    #[inline]
    pub fn message(&self, number: u32, address: u64) -> Result<(&[u8], &[u8])> {
        let parse = || {
            let prefix = self.bytes(number, address, PREFIX)?;
            let (header, payload) = wire::lengths(prefix, self.options.max_payload)?;
            let bytes = self.bytes(number, address + PREFIX as u64, header + payload)?;
            Some(bytes.split_at(header))
        };
        parse().ok_or_else(|| Error::invalid("the peer sent a malformed message"))
    }

    #[inline]
    fn bytes(&self, number: u32, address: u64, length: usize) -> Option<&[u8]> {
        let offset = address.checked_sub(self.all[number as usize].start.address + LINE)?;
        let inside = length as u64 <= u64::from(self.size).checked_sub(offset)?;
        // SAFETY: the bytes lie in the mailbox, where a peer does not write until they are released.
        inside.then(|| unsafe { slice::from_raw_parts(pointer(address), length) })
    }
}
