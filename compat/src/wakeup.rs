//! Sleeping until a worker has work.

use crate::abi::*;
use crate::barrier::{barrier, status};
use crate::pointer::{Handle, Masked, Opaque, Out};
use crate::status::{Code, Result, fail, invalid};
use crate::worker::Worker;
use polyrail::raw::Engine;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};

/// Adds the worker to the program's own epoll set, and says whether it has one.
pub fn join_event_fd(engine: &mut Engine, params: Masked<WorkerParams>) -> Result<bool> {
    let Some(set) = params.event_fd().get() else {
        return Ok(false);
    };
    if set < 0 {
        return Err(invalid(format_args!("the event_fd is {set}")));
    }
    let mut flags = EventFlags::IN;
    flags.set(EventFlags::ET, params.events().or(0) & UCP_WAKEUP_EDGE != 0);
    let data = EventData::new_u64(params.user_data().or(Opaque(0)).0 as u64);
    // SAFETY: the program keeps the descriptor open for the call.
    let set = unsafe { BorrowedFd::borrow_raw(set) };
    epoll::add(set, engine.descriptor()?, data, flags).map_err(|error| {
        let cause = format!("cannot add the worker to the event_fd: {error}");
        fail(UCS_ERR_IO_ERROR, cause)
    })?;
    Ok(true)
}

fn descriptor(worker: &Worker) -> Result<c_int> {
    worker.with(|engine| Ok(engine.descriptor()?.as_raw_fd()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: Handle<Worker>, out: Out<c_int>) -> Code {
    status(|| {
        let worker = worker.get()?;
        if worker.has_event_fd {
            let cause = "the worker was made with an event_fd, which is the one to wait on";
            return Err(fail(UCS_ERR_UNSUPPORTED, cause));
        }
        out.put(|| descriptor(worker))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: Handle<Worker>) -> Code {
    barrier(|| {
        let armed = worker.get()?.with(Engine::arm)?;
        Ok(if armed { UCS_OK } else { UCS_ERR_BUSY })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: Handle<Worker>) -> Code {
    status(|| {
        let worker = worker.get()?;
        let mut watched = libc::pollfd {
            fd: descriptor(worker)?,
            events: libc::POLLIN,
            revents: 0,
        };
        if worker.with(Engine::arm)? {
            // SAFETY: there is one entry. Other threads may use the worker meanwhile.
            unsafe { libc::poll(&mut watched, 1, -1) };
        }
        Ok(())
    })
}

/// Returns at once, which the interface allows.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: Handle<Worker>, _address: Opaque) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: Handle<Worker>) -> Code {
    status(|| worker.get().map(|worker| worker.signal.raise()))
}
