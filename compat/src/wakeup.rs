//! Sleeping until a worker has work.

use crate::abi::*;
use crate::barrier::{barrier, status};
use crate::pointer::{Handle, Opaque, Out};
use crate::status::{Result, fail};
use crate::worker::Worker;
use polyrail::raw::Engine;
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

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: Handle<Worker>) -> Code {
    status(|| {
        let worker = worker.get()?;
        let mut watched = libc::pollfd {
            fd: descriptor(worker)?,
            events: libc::POLLIN,
            revents: 0,
        };
        // Under one lock, or another thread could take the awaited event before the arming.
        if worker.with(|engine| {
            if engine.keep_vigil() {
                Ok(false)
            } else {
                engine.arm()
            }
        })? {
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
