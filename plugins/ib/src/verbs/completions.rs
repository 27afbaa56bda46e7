//! Completion queues, and the channel that tells a sleeper of them.

use super::{Domain, Raw, checked, text};
use ibverbs_sys::{ibv_wc_status::*, *};
use polyrail_plugin_api::{Context, Error, Result, Status};
use std::os::fd::{AsFd, BorrowedFd};
use std::{ffi::c_int, ptr::null_mut, sync::Arc};

/// How many completions are polled, and how many receives posted, in one call.
pub const BATCH: usize = 16;

pub struct Channel {
    raw: Raw<ibv_comp_channel>,
    pub domain: Arc<Domain>,
}

impl Channel {
    pub fn new(domain: &Arc<Domain>) -> Result<Arc<Self>> {
        // SAFETY: the context is live.
        let raw = Raw::new(unsafe { ibv_create_comp_channel(domain.context.get()) });
        let channel = Self {
            raw: raw.context("cannot make a completion channel")?,
            domain: domain.clone(),
        };
        rustix::io::ioctl_fionbio(&channel, true).context("cannot set up a completion channel")?;
        Ok(Arc::new(channel))
    }

    /// Reads the notifications so far, so that the descriptor is no longer readable.
    pub fn drain(&self) {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is live, and a queue cannot be destroyed with an event unacknowledged.
        unsafe {
            while ibv_get_cq_event(self.raw.get(), &raw mut queue, &raw mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
            }
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queues hold it, so they are gone.
        unsafe { ibv_destroy_comp_channel(self.raw.get()) };
    }
}

/// A completion queue, read one entry at a time and polled in batches.
pub struct CompletionQueue {
    pub(super) shared: Arc<Queue>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    batch: [ibv_wc; BATCH],
    unread: std::ops::Range<usize>,
}

/// The part that queue pairs keep alive.
pub(super) struct Queue {
    pub(super) raw: Raw<ibv_cq>,
    pub(super) channel: Arc<Channel>,
}

impl CompletionQueue {
    pub fn new(channel: &Arc<Channel>, depth: usize) -> Result<Self> {
        let context = channel.domain.context.get();
        // SAFETY: the context and the channel are live.
        let (poll, raw) = unsafe {
            let raw = ibv_create_cq(context, depth as _, null_mut(), channel.raw.get(), 0);
            ((*context).ops.poll_cq, Raw::new(raw))
        };
        Ok(Self {
            shared: Arc::new(Queue {
                raw: raw.context("cannot make a completion queue")?,
                channel: channel.clone(),
            }),
            poll: poll.expect("every provider polls"),
            batch: Default::default(),
            unread: 0..0,
        })
    }

    #[inline]
    pub fn is_empty(&mut self) -> bool {
        if self.unread.is_empty() {
            let (queue, batch) = (self.shared.raw.get(), self.batch.as_mut_ptr());
            // SAFETY: the queue is live and the batch has room. A failure here is an overrun, which
            // the device also reports as a fault.
            self.unread = 0..unsafe { (self.poll)(queue, BATCH as _, batch) }.max(0) as usize;
        }
        self.unread.is_empty()
    }

    #[inline]
    pub fn take(&mut self) -> Option<ibv_wc> {
        if self.is_empty() {
            return None;
        }
        self.unread.next().map(|index| self.batch[index])
    }

    /// Asks for the channel to be told of the next completion. Poll again afterwards.
    pub fn notify(&self) -> Result<()> {
        let queue = self.shared.raw.get();
        // SAFETY: the queue and its context are live.
        let asked = unsafe {
            let notify = (*(*queue).context).ops.req_notify_cq;
            notify.expect("every provider notifies")(queue, 0)
        };
        checked(asked).context("cannot arm a completion queue")
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it, so they are gone.
        unsafe { ibv_destroy_cq(self.raw.get()) };
    }
}

/// What went wrong with a work request, if anything did.
#[inline]
pub fn failure(completion: &ibv_wc) -> Option<Error> {
    completion.error().map(|(code, _)| explain(code))
}

/// Whether a failed work request may have failed only because its path was down. Soft-RoCE calls a
/// missing route a local error.
pub fn may_be_outage(completion: &ibv_wc) -> bool {
    let outages = [
        IBV_WC_RETRY_EXC_ERR,
        IBV_WC_WR_FLUSH_ERR,
        IBV_WC_LOC_QP_OP_ERR,
    ];
    (completion.error()).is_some_and(|(code, _)| outages.contains(&code))
}

#[cold]
fn explain(code: ibv_wc_status::Type) -> Error {
    let (status, meaning) = match code {
        IBV_WC_RETRY_EXC_ERR => (
            Status::UNREACHABLE,
            "the peer's process ended, or the path to it is down",
        ),
        IBV_WC_REM_ACCESS_ERR => (Status::DENIED, "the peer's memory is no longer registered"),
        IBV_WC_WR_FLUSH_ERR => (Status::UNREACHABLE, "the queue pair failed"),
        _ => (Status::FAILED, "the device reported an error"),
    };
    // SAFETY: the library has a static name for every code.
    let name = unsafe { text(ibv_wc_status_str(code)) };
    Error::new(status, format!("{meaning} ({name})"))
}
