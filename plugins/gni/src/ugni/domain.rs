//! A communication domain attached to a NIC, with its queues and registered memory.

use super::{check, failure, sys::*};
use polyrail_plugin_api::{Error, Result};
use polyrail_plugin_kit::nonce;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

/// How often the library, or the plugin, repeats a transaction after a passing network error.
pub const RETRIES: u16 = 16;

/// A device, and the job's credentials for it.
#[derive(Clone, Copy)]
pub struct Nic {
    pub library: &'static Library,
    pub device: u32,
    pub cookie: u32,
    pub tag: u8,
}

/// An address in registered memory, here or at a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub address: u64,
    pub handle: gni_mem_handle_t,
}

impl Place {
    pub fn plus(self, offset: u64) -> Self {
        let address = self.address.wrapping_add(offset);
        Self { address, ..self }
    }
}

/// uGNI allows one call at a time on a domain and what is made from it. A domain either belongs to
/// one interface, whose calls come one at a time, or only registers memory, under a lock.
pub struct Domain {
    pub library: &'static Library,
    /// The NIC's address, and the domain's number there.
    pub name: (u32, u32),
    pub(super) nic: gni_nic_handle_t,
    handle: gni_cdm_handle_t,
    registering: Mutex<()>,
}

// SAFETY: uGNI's handles belong to no thread, and their calls are serialised as said above.
unsafe impl Send for Domain {}
// SAFETY: as for `Send`.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn attach(nic: Nic) -> Result<Arc<Self>> {
        // The number must be unique on the node, among all libraries of the job. MPI and PMI count
        // from 0, so draw one from the upper half, and draw again if it is taken.
        let mut attempts = 8;
        loop {
            attempts -= 1;
            let mut domain = Self::create(nic, nonce()? as u32 | 1 << 31)?;
            let Self {
                library, handle, ..
            } = domain;
            // SAFETY: the domain is live, and the results have room.
            match unsafe {
                (library.GNI_CdmAttach)(handle, nic.device, &mut domain.name.0, &mut domain.nic)
            } {
                GNI_RC_SUCCESS => {
                    // SAFETY: the NIC handle is live.
                    let code = unsafe { (library.GNI_SmsgSetMaxRetrans)(domain.nic, RETRIES) };
                    return check("GNI_SmsgSetMaxRetrans", code).map(|()| Arc::new(domain));
                }
                GNI_RC_INVALID_STATE | GNI_RC_NOT_DONE if attempts > 0 => {}
                code => return Err(failure("GNI_CdmAttach", code)),
            }
        }
    }

    fn create(
        Nic {
            library,
            cookie,
            tag,
            ..
        }: Nic,
        instance: u32,
    ) -> Result<Self> {
        // Without NO_KILL, the driver ends the process for a failed transaction.
        let modes = GNI_CDM_MODE_ERR_NO_KILL
            | GNI_CDM_MODE_FORK_FULLCOPY
            | GNI_CDM_MODE_FAST_DATAGRAM_POLL
            | GNI_CDM_MODE_FMA_SHARED;
        let mut handle = null_mut();
        // SAFETY: it writes only the handle.
        check("GNI_CdmCreate", unsafe {
            (library.GNI_CdmCreate)(instance, tag, cookie, modes, &mut handle)
        })?;
        Ok(Self {
            library,
            name: (0, instance),
            nic: null_mut(),
            handle,
            registering: Mutex::new(()),
        })
    }

    /// The id of a datagram whose exchange has ended.
    pub fn ended_datagram(&self) -> Option<u64> {
        let mut id = 0;
        // SAFETY: the NIC handle is live.
        let code = unsafe { (self.library.GNI_PostDataProbeById)(self.nic, &mut id) };
        (code == GNI_RC_SUCCESS).then_some(id)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: everything made from the domain held it alive.
        unsafe { (self.library.GNI_CdmDestroy)(self.handle) };
    }
}

/// Registered memory.
pub struct Pinned {
    pub start: Place,
    domain: Arc<Domain>,
    _arrivals: Option<Arc<Queue>>,
}

impl Pinned {
    /// Peers' writes that ask for an event report to `arrivals`.
    ///
    /// Whoever shares the handle must own the memory for as long as this lives.
    pub fn new(
        domain: &Arc<Domain>,
        (address, length): (u64, u64),
        writable: bool,
        arrivals: Option<&Arc<Queue>>,
    ) -> Result<Self> {
        let flags = if writable {
            GNI_MEM_READWRITE
        } else {
            GNI_MEM_READ_ONLY
        };
        let queue = arrivals.map_or(null_mut(), |queue| queue.handle);
        let mut handle = gni_mem_handle_t::default();
        let _alone = domain.registering.lock();
        // SAFETY: the handles are live, and the driver checks the range.
        let code = unsafe {
            (domain.library.GNI_MemRegister)(
                domain.nic,
                address,
                length,
                queue,
                flags,
                u32::MAX,
                &mut handle,
            )
        };
        check("GNI_MemRegister", code)?;
        Ok(Self {
            start: Place { address, handle },
            domain: domain.clone(),
            _arrivals: arrivals.cloned(),
        })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _alone = self.domain.registering.lock();
        // SAFETY: both handles are live.
        unsafe { (self.domain.library.GNI_MemDeregister)(self.domain.nic, &mut self.start.handle) };
    }
}

/// A completion queue, for either local completions or peers' writes.
pub struct Queue {
    pub(super) domain: Arc<Domain>,
    pub(super) handle: gni_cq_handle_t,
}

// SAFETY: as for `Domain`.
unsafe impl Send for Queue {}
// SAFETY: as for `Domain`.
unsafe impl Sync for Queue {}

/// An entry of a queue.
pub enum Event {
    /// The short message with this id has arrived, or never will.
    Sent(u32, Result<()>),
    /// The descriptor with this id has ended. The flag says that a failure is a passing one.
    Posted(u64, Result<()>, bool),
    /// A peer wrote, and gave this number.
    Written(u32),
    /// Entries were lost.
    Overrun,
}

impl Queue {
    pub fn new(domain: &Arc<Domain>, entries: u32) -> Result<Arc<Self>> {
        let mut handle = null_mut();
        // SAFETY: the NIC handle is live, and no handler is given.
        let code = unsafe {
            (domain.library.GNI_CqCreate)(
                domain.nic,
                entries,
                0,
                GNI_CQ_NOBLOCK,
                None,
                null_mut(),
                &mut handle,
            )
        };
        check("GNI_CqCreate", code)?;
        let domain = domain.clone();
        Ok(Arc::new(Self { domain, handle }))
    }

    /// The next entry of a queue for peers' writes.
    #[inline]
    pub fn arrival(&self) -> Result<Option<Event>> {
        self.next(|entry, code| match code {
            GNI_RC_SUCCESS => {
                // SAFETY: it only decodes the entry.
                let writer = unsafe { (self.domain.library.gni_cq_get_inst_id)(entry) };
                Ok(Event::Written(writer as u32))
            }
            // A damaged entry names no writer, which is as good as lost.
            _ => Ok(Event::Overrun),
        })
    }

    /// The next entry of a queue for local completions.
    #[inline]
    pub fn completion(&self) -> Result<Option<Event>> {
        let library = self.domain.library;
        // SAFETY: the entry is this queue's, and a descriptor stays in place until it is reported.
        self.next(|entry, code| unsafe {
            let result = match code {
                GNI_RC_SUCCESS => Ok(()),
                _ => Err(self.explain(entry)),
            };
            if (library.gni_cq_get_type)(entry) == GNI_CQ_EVENT_TYPE_SMSG {
                return Ok(Event::Sent(
                    (library.gni_cq_get_msg_id)(entry) as u32,
                    result,
                ));
            }
            let (mut descriptor, mut passing) = (null_mut(), 0);
            let code = (library.GNI_GetCompleted)(self.handle, entry, &mut descriptor);
            if descriptor.is_null() {
                return Err(failure("GNI_GetCompleted", code));
            }
            if result.is_err() {
                (library.GNI_CqErrorRecoverable)(entry, &mut passing);
            }
            let result = result.and_then(|()| check("GNI_GetCompleted", code));
            Ok(Event::Posted((*descriptor).post_id, result, passing != 0))
        })
    }

    #[inline]
    fn next(
        &self,
        decode: impl FnOnce(gni_cq_entry_t, gni_return_t) -> Result<Event>,
    ) -> Result<Option<Event>> {
        let (library, mut entry) = (self.domain.library, 0);
        // SAFETY: the queue is live.
        match unsafe { (library.GNI_CqGetEvent)(self.handle, &mut entry) } {
            GNI_RC_NOT_DONE => Ok(None),
            GNI_RC_ERROR_RESOURCE => Ok(Some(Event::Overrun)),
            // SAFETY: it only decodes the entry.
            GNI_RC_SUCCESS if unsafe { (library.gni_cq_overrun)(entry) } != 0 => {
                Ok(Some(Event::Overrun))
            }
            code @ (GNI_RC_SUCCESS | GNI_RC_TRANSACTION_ERROR) => decode(entry, code).map(Some),
            code => Err(failure("GNI_CqGetEvent", code)),
        }
    }

    #[cold]
    fn explain(&self, entry: gni_cq_entry_t) -> Error {
        let mut text = [0_u8; 1024];
        // SAFETY: the buffer has that length, and its last byte stays 0.
        unsafe { (self.domain.library.GNI_CqErrorStr)(entry, text.as_mut_ptr().cast(), 1023) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
        Error::failed(format!(
            "a transaction failed: {}",
            text.to_string_lossy().trim()
        ))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the endpoints and memory that report here held the queue alive.
        unsafe { (self.domain.library.GNI_CqDestroy)(self.handle) };
    }
}
