//! A reliable, connectionless endpoint, with its completion queue and its table of peers.

use super::sys::{self, Padded, fid_av, fid_cq, fid_ep};
use super::{Buffer, Code, Domain, Fid, Local, guest};
use polyrail_plugin_api::{Error, Result};
use slab::Slab;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr::null_mut;

/// The most operations in flight. Their contexts must not move, and take no memory until used.
const MOST_OPERATIONS: usize = 1 << 14;
/// The most completions of one poll.
const BATCH: usize = 16;
/// `FI_NAME_MAX` is less, but providers that are layered on others exceed it.
const LONGEST_NAME: usize = 200;

/// A `struct fi_context2`, which the provider owns while an operation is in flight.
type Scratch = [usize; 8];

/// A peer's place in an endpoint's table: an `fi_addr_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(u64);

/// What became of an operation. One that was not taken gives back what it was to keep.
#[must_use]
pub enum Posted<T> {
    Taken,
    /// The provider has no room, or is still connecting. It takes a poll to change that.
    Busy(T),
    Failed(T, Code),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Put,
    Get,
}

/// A peer's memory, as the provider names it.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    pub peer: Address,
    pub offset: u64,
    pub key: u64,
}

/// Keeps a `T` for each operation in flight. Dropping it is the only way to cancel them.
pub struct Endpoint<T> {
    // The fields are dropped in this order, so the device has stopped before its memory goes.
    ep: Fid<fid_ep>,
    cq: Fid<fid_cq>,
    av: Fid<fid_av>,
    in_flight: Slab<T>,
    contexts: Box<[MaybeUninit<Scratch>]>,
    descriptor: Option<RawFd>,
    name: Vec<u8>,
}

impl<T> Endpoint<T> {
    /// With `waits`, it has a descriptor if the provider can give one.
    pub fn open(domain: &mut Domain, waits: bool) -> Result<Self> {
        let opened = guest::keeping_handlers(|| {
            let with_descriptor = waits.then(|| Self::open_with(domain, sys::FI_WAIT_FD));
            let with_descriptor = with_descriptor.filter(Result::is_ok);
            with_descriptor.unwrap_or_else(|| Self::open_with(domain, sys::FI_WAIT_NONE))
        });
        opened.map_err(|code| {
            let device = domain.info.domain_name();
            code.while_doing(&format!("libfabric cannot open an endpoint on {device}"))
        })
    }

    fn open_with(domain: &mut Domain, wait: c_int) -> Result<Self, Code> {
        let (parent, info, (sends, receives)) =
            (domain.domain.raw(), &domain.info, domain.info.depths());
        // SAFETY: the domain is borrowed, zeros are the default of every attribute, and each
        // pointer outlives its call.
        unsafe {
            let calls = &*(*parent).ops;
            let mut table = Padded::<sys::fi_av_attr>::zeroed();
            table.0.r#type = info.domain().av_type;
            let av = Fid::open(|made| (calls.av_open)(parent, &mut table.0, made, null_mut()))?;
            let mut queue = Padded::<sys::fi_cq_attr>::zeroed();
            queue.0.size = sends.saturating_add(receives).min(MOST_OPERATIONS);
            (queue.0.format, queue.0.wait_obj) = (sys::FI_CQ_FORMAT_MSG, wait);
            let cq = Fid::open(|made| (calls.cq_open)(parent, &mut queue.0, made, null_mut()))?;
            let mut descriptor: RawFd = -1;
            if wait == sys::FI_WAIT_FD {
                cq.control(sys::FI_GETWAIT, (&raw mut descriptor).cast())?;
            }
            let ep = Fid::open(|made| (calls.endpoint)(parent, info.raw(), made, null_mut()))?;
            ep.bind(av.fid(), 0)?;
            ep.bind(cq.fid(), sys::FI_SEND | sys::FI_RECV)?;
            ep.control(sys::FI_ENABLE, null_mut())?;
            let (mut name, mut length) = (vec![0; LONGEST_NAME], LONGEST_NAME);
            Code::check(((*(*ep.raw()).cm).getname)(
                ep.fid(),
                name.as_mut_ptr(),
                &mut length,
            ))?;
            name.truncate(length);
            let neighbours = &domain.domain.1;
            Ok(Self {
                ep: ep.among(neighbours),
                cq: cq.among(neighbours),
                av: av.among(neighbours),
                in_flight: Slab::new(),
                contexts: Box::new_uninit_slice(MOST_OPERATIONS),
                descriptor: (descriptor >= 0).then_some(descriptor),
                name,
            })
        }
    }

    pub(super) fn fid(&self) -> *mut sys::fid {
        self.ep.fid()
    }

    /// What peers put in their tables.
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Whether EFA's devices write a peer's memory themselves, which only the later ones can.
    pub fn efa_writes_in_hardware(&self, _: &mut Domain) -> bool {
        let (mut emulated, mut length) = (1u8, 1);
        let (level, option) = (sys::FI_OPT_ENDPOINT, sys::FI_OPT_EFA_EMULATED_WRITE);
        // SAFETY: the option is a `bool`, and the domain is borrowed.
        let result = unsafe {
            let get = (*(*self.ep.raw()).ops).getopt;
            get(
                self.fid(),
                level,
                option,
                (&raw mut emulated).cast(),
                &mut length,
            )
        };
        result == 0 && emulated == 0
    }

    /// Adds a peer, whose name is untrusted.
    pub fn insert(&mut self, domain: &mut Domain, name: &[u8]) -> Result<Address> {
        // The provider is not told the length: it reads as much as its own names have.
        let mut padded = [0; LONGEST_NAME + 64];
        let fits = match domain.info.has_text_names() {
            true => name.len() <= LONGEST_NAME,
            false => name.len() == self.name.len(),
        };
        if !fits {
            return Err(Error::invalid(
                "the peer's libfabric address has another format",
            ));
        }
        padded[..name.len()].copy_from_slice(name);
        let mut address = sys::FI_ADDR_UNSPEC;
        // SAFETY: the name is long enough and ends in a zero, and the domain is borrowed.
        let count = unsafe {
            let insert = (*(*self.av.raw()).ops).insert;
            insert(
                self.av.raw(),
                padded.as_ptr(),
                1,
                &mut address,
                0,
                null_mut(),
            )
        };
        let action = "libfabric does not take the peer's address";
        Code::check(count).map_err(|code| code.while_doing(action))?;
        match count == 1 && address != sys::FI_ADDR_UNSPEC {
            true => Ok(Address(address)),
            false => Err(Error::unreachable(action)),
        }
    }

    /// Removes a peer to which nothing is in flight.
    pub fn remove(&mut self, _: &mut Domain, Address(mut address): Address) {
        // SAFETY: the address is in the table, and the domain is borrowed.
        unsafe { ((*(*self.av.raw()).ops).remove)(self.av.raw(), &mut address, 1, 0) };
    }

    #[inline]
    fn post(&mut self, kept: T, call: impl FnOnce(*mut fid_ep, *mut c_void) -> isize) -> Posted<T> {
        let Some(context) = self.contexts.get_mut(self.in_flight.vacant_key()) else {
            return Posted::Busy(kept);
        };
        match outcome(call(self.ep.raw(), context.as_mut_ptr().cast()), kept) {
            Ok(kept) => {
                self.in_flight.insert(kept);
                Posted::Taken
            }
            Err(refused) => refused,
        }
    }

    /// Sends a packet that the provider copies at once. It has no completion.
    #[inline]
    pub fn inject(&mut self, _: &mut Domain, packet: &[u8], peer: Address) -> Posted<()> {
        let ep = self.ep.raw();
        // SAFETY: the packet is read only during the call, and the domain is borrowed.
        let result = unsafe { ((*(*ep).msg).inject)(ep, packet.as_ptr(), packet.len(), peer.0) };
        outcome(result, ()).err().unwrap_or(Posted::Taken)
    }

    /// Sends the bytes of `buffer`, which `keep` must put in its result.
    #[inline]
    pub fn send(
        &mut self,
        _: &mut Domain,
        buffer: Buffer,
        peer: Address,
        keep: impl FnOnce(Buffer) -> T,
    ) -> Posted<T> {
        let (data, length, local) = buffer.parts();
        // SAFETY: the buffer is kept until its completion, and the domain is borrowed.
        self.post(keep(buffer), |ep, context| unsafe {
            ((*(*ep).msg).send)(ep, data, length, local.raw(), peer.0, context)
        })
    }

    /// Offers all of `buffer`, which `keep` must put in its result, for a packet from any peer.
    #[inline]
    pub fn receive(
        &mut self,
        _: &mut Domain,
        mut buffer: Buffer,
        keep: impl FnOnce(Buffer) -> T,
    ) -> Posted<T> {
        buffer.resize(usize::MAX);
        let (data, length, local) = buffer.parts();
        // SAFETY: the buffer is kept until its completion, and the domain is borrowed.
        self.post(keep(buffer), |ep, context| unsafe {
            ((*(*ep).msg).recv)(ep, data, length, local.raw(), sys::FI_ADDR_UNSPEC, context)
        })
    }

    /// Starts a put or get. A put completes once it is in the peer's memory.
    ///
    /// # Safety
    /// The local memory and its registration must last until the completion, or the endpoint's end.
    pub unsafe fn transfer(
        &mut self,
        _: &mut Domain,
        direction: Direction,
        (address, length, local): (usize, usize, Local),
        remote: Remote,
        kept: T,
    ) -> Posted<T> {
        let near = libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(address),
            iov_len: length,
        };
        let far = sys::fi_rma_iov {
            addr: remote.offset,
            len: length,
            key: remote.key,
        };
        let mut desc = local.raw();
        self.post(kept, |ep, context| {
            let message = sys::fi_msg_rma {
                msg_iov: &near,
                desc: &mut desc,
                iov_count: 1,
                addr: remote.peer.0,
                rma_iov: &far,
                rma_iov_count: 1,
                context,
                data: 0,
            };
            let delivered = sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE;
            // SAFETY: the caller's promise, and the domain is borrowed. Without the mode
            // `FI_ASYNC_IOV`, the lists are read only during the call.
            unsafe {
                match direction {
                    Direction::Put => ((*(*ep).rma).writemsg)(ep, &message, delivered),
                    Direction::Get => ((*(*ep).rma).readmsg)(ep, &message, sys::FI_COMPLETION),
                }
            }
        })
    }

    /// Drives the provider, and appends up to `most` operations that have ended, each with the
    /// length received or its failure. Says whether the queue had anything.
    #[inline]
    pub fn poll(
        &mut self,
        _: &mut Domain,
        most: usize,
        ended: &mut Vec<(T, Result<usize, Code>)>,
    ) -> Result<bool> {
        let mut entries = [const { MaybeUninit::<sys::fi_cq_msg_entry>::uninit() }; BATCH];
        let (cq, first) = (self.cq.raw(), entries.as_mut_ptr().cast());
        // SAFETY: there is room for that many entries, and the domain is borrowed.
        let count = unsafe { ((*(*cq).ops).read)(cq, first, most.min(BATCH)) };
        if count == -sys::FI_EAGAIN as isize || count == 0 {
            return Ok(false);
        }
        if count < 0 {
            return self.take_failure(Code(-count as c_int), ended);
        }
        for entry in &entries[..count as usize] {
            // SAFETY: the provider wrote that many.
            let entry = unsafe { entry.assume_init_ref() };
            if let Some(kept) = self.take(entry.op_context) {
                ended.push((kept, Ok(entry.len)));
            }
        }
        Ok(true)
    }

    #[cold]
    fn take_failure(
        &mut self,
        code: Code,
        ended: &mut Vec<(T, Result<usize, Code>)>,
    ) -> Result<bool> {
        if code.0 != sys::FI_EAVAIL {
            return Err(code.while_doing("libfabric's completion queue failed"));
        }
        let cq = self.cq.raw();
        // SAFETY: zeros ask for no error data, and `poll` has borrowed the domain.
        let (count, Padded(entry, ..)) = unsafe {
            let mut entry = Padded::<sys::fi_cq_err_entry>::zeroed();
            (
                ((*(*cq).ops).readerr)(cq, (&raw mut entry).cast(), 0),
                entry,
            )
        };
        if let Some(kept) = self.take(entry.op_context).filter(|_| count > 0) {
            ended.push((kept, Err(Code(entry.err.saturating_abs()))));
        }
        Ok(count > 0)
    }

    /// Providers also report failures of injected packets and of peers' transfers, which have no
    /// context of ours.
    #[inline]
    fn take(&mut self, context: *mut c_void) -> Option<T> {
        let offset = context.addr().checked_sub(self.contexts.as_ptr().addr())?;
        self.in_flight.try_remove(offset / size_of::<Scratch>())
    }

    /// The descriptor to sleep on after [`may_sleep`](Self::may_sleep), if the provider has one.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.descriptor
    }

    /// Whether the descriptor will now show when a poll has work.
    pub fn may_sleep(&mut self, domain: &mut Domain) -> bool {
        let (fabric, mut queue) = (domain.fabric.raw(), self.cq.fid());
        // SAFETY: the queue has a wait object, and the domain is borrowed.
        self.descriptor.is_some()
            && unsafe { ((*(*fabric).ops).trywait)(fabric, &mut queue, 1) } == 0
    }
}

#[inline]
fn outcome<T>(result: isize, kept: T) -> Result<T, Posted<T>> {
    match result {
        0 => Ok(kept),
        _ if result == -sys::FI_EAGAIN as isize => Err(Posted::Busy(kept)),
        _ => Err(Posted::Failed(kept, Code(result.unsigned_abs() as c_int))),
    }
}
