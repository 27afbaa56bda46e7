//! An endpoint: datagrams, short messages and posts to one peer.

use super::{Queue, check, sys::*, taken};
use polyrail_plugin_api::{Error, Result};
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The driver ends a cancelled datagram by itself, so this is only a guard against hanging.
const CANCEL_LIMIT: Duration = Duration::from_secs(1);

type Text = [u8; GNI_DATAGRAM_MAXSIZE];

/// What became of a datagram.
pub enum Datagram {
    Pending,
    /// Nobody answered in time.
    Unanswered,
    Answered(Text),
}

pub struct Endpoint {
    library: &'static Library,
    handle: gni_ep_handle_t,
    completions: Arc<Queue>,
    bound: bool,
    /// The id of a posted datagram, and its two buffers, which the library holds.
    datagram: Option<(u64, *mut [Text; 2])>,
}

// SAFETY: uGNI's handles belong to no thread, and the buffers are this value's.
unsafe impl Send for Endpoint {}

impl Endpoint {
    pub fn new(completions: &Arc<Queue>) -> Result<Self> {
        let (library, mut handle) = (completions.domain.library, null_mut());
        // SAFETY: both handles are live.
        let code = unsafe {
            (library.GNI_EpCreate)(completions.domain.nic, completions.handle, &mut handle)
        };
        check("GNI_EpCreate", code)?;
        Ok(Self {
            library,
            handle,
            completions: completions.clone(),
            bound: false,
            datagram: None,
        })
    }

    pub fn bind(&mut self, (nic, instance): (u32, u32)) -> Result<()> {
        // SAFETY: the endpoint is live.
        check("GNI_EpBind", unsafe {
            (self.library.GNI_EpBind)(self.handle, nic, instance)
        })?;
        self.bound = true;
        Ok(())
    }

    /// Ends short messages. `false` while something, even a returned credit, is still on its way.
    pub fn unbind(&mut self) -> Result<bool> {
        // SAFETY: the endpoint is live.
        let code = unsafe { (self.library.GNI_EpUnbind)(self.handle) };
        self.bound = !taken("GNI_EpUnbind", code, GNI_RC_NOT_DONE)?;
        Ok(!self.bound)
    }

    /// Sets the number that the peer's queue shows for each write.
    pub fn sign(&mut self, number: u32) -> Result<()> {
        // SAFETY: the endpoint is live.
        check("GNI_EpSetEventData", unsafe {
            (self.library.GNI_EpSetEventData)(self.handle, 0, number)
        })
    }

    /// Offers `text` to the peer or, if unbound, to anyone. `false` means "try again later".
    pub fn post_datagram(&mut self, id: u64, text: &[u8]) -> Result<bool> {
        assert!(self.datagram.is_none());
        let mut buffers = Box::new([[0; GNI_DATAGRAM_MAXSIZE]; 2]);
        buffers[0][..text.len()].copy_from_slice(text);
        let (buffers, size) = (Box::into_raw(buffers), GNI_DATAGRAM_MAXSIZE as u16);
        self.datagram = Some((id, buffers));
        // SAFETY: the buffers are freed only once the exchange has ended.
        let code = unsafe {
            let [sent, received] = [0, 1].map(|index| buffers.cast::<Text>().add(index).cast());
            (self.library.GNI_EpPostDataWId)(self.handle, sent, size, received, size, id)
        };
        if code != GNI_RC_SUCCESS {
            self.take_answer();
        }
        taken("GNI_EpPostDataWId", code, GNI_RC_ERROR_RESOURCE)
    }

    pub fn test_datagram(&mut self) -> Result<Datagram> {
        let Some((id, _)) = self.datagram else {
            return Ok(Datagram::Pending);
        };
        let (mut state, mut nic, mut instance) = (0, 0, 0);
        // SAFETY: the endpoint is live, and the results have room.
        let code = unsafe {
            (self.library.GNI_EpPostDataTestById)(
                self.handle,
                id,
                &mut state,
                &mut nic,
                &mut instance,
            )
        };
        if code == GNI_RC_SUCCESS && matches!(state, GNI_POST_PENDING | GNI_POST_REMOTE_DATA) {
            return Ok(Datagram::Pending);
        }
        let answer = self.take_answer();
        check("GNI_EpPostDataTestById", code)?;
        match (state, answer) {
            (GNI_POST_COMPLETED, Some(answer)) => Ok(Datagram::Answered(answer)),
            (GNI_POST_TIMEOUT, _) => Ok(Datagram::Unanswered),
            _ => Err(Error::unreachable(format!(
                "a datagram ended in state {state}"
            ))),
        }
    }

    fn take_answer(&mut self) -> Option<Text> {
        let (_, buffers) = self.datagram.take()?;
        // SAFETY: `post_datagram` boxed them, and the library has let go.
        Some(unsafe { Box::from_raw(buffers) }[1])
    }

    /// Starts short messages between two mailboxes.
    ///
    /// # Safety
    /// `local` must be zeroed, registered memory that outlives the binding.
    pub unsafe fn pair(
        &mut self,
        mut local: gni_smsg_attr_t,
        mut remote: gni_smsg_attr_t,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        check("GNI_SmsgInit", unsafe {
            (self.library.GNI_SmsgInit)(self.handle, &mut local, &mut remote)
        })
    }

    /// Sends the two parts as one short message. `false` if the peer's mailbox has no credit.
    ///
    /// # Safety
    /// Both must stay unchanged until `id` is reported, since the library may send them again.
    #[inline]
    pub unsafe fn send(&mut self, parts: [&[u8]; 2], id: u32) -> Result<bool> {
        let [(header, header_length), (data, data_length)] = parts.map(|part| match part.len() {
            0 => (null_mut(), 0),
            length => (part.as_ptr().cast_mut().cast(), length as u32),
        });
        // SAFETY: the caller's promise; the library only reads.
        let code = unsafe {
            (self.library.GNI_SmsgSend)(self.handle, header, header_length, data, data_length, id)
        };
        taken("GNI_SmsgSend", code, GNI_RC_NOT_DONE)
    }

    /// Where in the mailbox the next message starts.
    #[inline]
    pub fn next(&mut self) -> Result<Option<u64>> {
        let mut start = null_mut();
        // SAFETY: the endpoint is live.
        let code = unsafe { (self.library.GNI_SmsgGetNext)(self.handle, &mut start) };
        Ok(taken("GNI_SmsgGetNext", code, GNI_RC_NOT_DONE)?.then_some(start.addr() as u64))
    }

    /// Gives the current message's room back to the peer.
    #[inline]
    pub fn release(&mut self) -> Result<()> {
        // SAFETY: the endpoint is live.
        check("GNI_SmsgRelease", unsafe {
            (self.library.GNI_SmsgRelease)(self.handle)
        })
    }

    /// Starts a put, get or atomic. `false` if the NIC has no room for it now.
    ///
    /// # Safety
    /// The descriptor and the local memory that it names are the library's until it is reported.
    #[inline]
    pub unsafe fn post(&mut self, descriptor: *mut gni_post_descriptor_t) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe {
            ptr::write(&raw mut (*descriptor).src_cq_hndl, self.completions.handle);
            let (name, call) = match (*descriptor).r#type {
                GNI_POST_RDMA_PUT | GNI_POST_RDMA_GET => {
                    ("GNI_PostRdma", self.library.GNI_PostRdma)
                }
                _ => ("GNI_PostFma", self.library.GNI_PostFma),
            };
            taken(name, call(self.handle, descriptor), GNI_RC_ERROR_RESOURCE)
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Some((id, _)) = self.datagram {
            // SAFETY: the endpoint is live.
            unsafe { (self.library.GNI_EpPostDataCancelById)(self.handle, id) };
            // Until it is tested, every probe would find it again.
            let start = Instant::now();
            while matches!(self.test_datagram(), Ok(Datagram::Pending))
                && start.elapsed() < CANCEL_LIMIT
            {
                std::thread::yield_now();
            }
        }
        if self.bound {
            let _ = self.unbind();
        }
        // SAFETY: the endpoint is live, and this is its last use.
        unsafe { (self.library.GNI_EpDestroy)(self.handle) };
    }
}
