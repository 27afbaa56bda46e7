//! Sleeping until a worker has work.

use crate::abi::*;
use crate::barrier::{barrier, status};
use crate::pointer::{Handle, Opaque, Out};
use crate::status::{Result, fail};
use crate::worker::Worker;
use polyrail::raw::{Engine, Pause};
use std::ffi::c_int;
use std::os::fd::AsRawFd;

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

/// Other threads may use the worker between its steps.
fn finds_work(worker: &Worker) -> bool {
    loop {
        let (found, pause) = worker.with(|engine| (engine.keep_vigil(), engine.due_pause()));
        pause.into_iter().for_each(Pause::take);
        if let Some(found) = found {
            return found;
        }
    }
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
        if !finds_work(worker) && worker.with(Engine::arm)? {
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
