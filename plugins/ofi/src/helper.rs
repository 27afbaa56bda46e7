//! The thread that looks after a transport's stations while their workers are away.

use crate::fabric::unless_exiting;
use crate::station::Shared;
use polyrail_plugin_api::{Context, Result};
use polyrail_plugin_kit::{Bell, Process, without_signals};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// When a station wants its next visit.
#[derive(Default)]
pub struct Wait {
    pub limit: Option<Duration>,
    pub descriptors: [Option<RawFd>; 2],
}

impl Wait {
    pub fn time(limit: Duration) -> Self {
        Self {
            limit: Some(limit),
            ..Self::default()
        }
    }
}

pub struct Helper {
    desk: Arc<Desk>,
    thread: Option<JoinHandle<()>>,
    process: Process,
}

struct Desk {
    bell: Bell,
    /// `None` once the thread is to end.
    charges: Mutex<Option<Vec<Charge>>>,
}

struct Charge {
    station: Arc<Shared>,
    due: Option<Instant>,
    descriptors: [Option<RawFd>; 2],
}

impl Helper {
    pub fn start() -> Result<Self> {
        let desk = Arc::new(Desk {
            bell: Bell::new()?,
            charges: Mutex::new(Some(Vec::new())),
        });
        let (own, builder) = (
            desk.clone(),
            thread::Builder::new().name("polyrail-ofi".into()),
        );
        let thread = without_signals(|| builder.spawn(move || own.run()));
        Ok(Self {
            desk,
            thread: Some(thread.context("cannot start a helper thread")?),
            process: Process::current(),
        })
    }

    pub fn adopt(&self, station: Arc<Shared>) {
        let charge = Charge {
            station,
            due: Some(Instant::now()),
            descriptors: [None; 2],
        };
        self.desk.charges().get_or_insert_default().push(charge);
        self.call();
    }

    /// Once this returns, the thread has no hold on the station.
    pub fn release(&self, station: &Arc<Shared>) {
        if let Some(charges) = &mut *self.desk.charges() {
            charges.retain(|charge| !Arc::ptr_eq(&charge.station, station));
        }
        self.call();
    }

    pub fn call(&self) {
        self.desk.bell.ring();
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.process.is_inherited() {
            return std::mem::forget(thread);
        }
        *self.desk.charges() = None;
        self.call();
        let _ = thread.map(JoinHandle::join);
    }
}

impl Desk {
    fn charges(&self) -> MutexGuard<'_, Option<Vec<Charge>>> {
        self.charges.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        let mut watched = Vec::new();
        while let Some(Some(due)) = unless_exiting(|| self.make_round(&mut watched)) {
            let limit = due.map(|due| due.saturating_duration_since(Instant::now()));
            let limit = limit.map(|limit| libc::timespec {
                tv_sec: limit.as_secs() as _,
                tv_nsec: limit.subsec_nanos() as _,
            });
            let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
            // Providers' descriptors are epoll sets within epoll sets. In one more, they would slow
            // every packet, even while a worker spins.
            // SAFETY: the pointers outlive the call. A station that has been released meanwhile
            // leaves a stale number, which at worst causes a needless round.
            unsafe {
                libc::ppoll(
                    watched.as_mut_ptr(),
                    watched.len() as _,
                    limit,
                    std::ptr::null(),
                )
            };
        }
    }

    /// Visits the stations that are due, and lists what to wait for. `None` ends the thread.
    fn make_round(&self, watched: &mut Vec<libc::pollfd>) -> Option<Option<Instant>> {
        let is_ready = |fd| watched.iter().any(|it| it.fd == fd && it.revents != 0);
        let bell = self.bell.as_fd().as_raw_fd();
        if is_ready(bell) {
            self.bell.silence();
        }
        let mut charges = self.charges();
        let (charges, now) = (charges.as_mut()?, Instant::now());
        for charge in charges.iter_mut() {
            if charge.station.called.swap(false, Relaxed)
                // Those that are nearly due come along, so that all share one tick.
                || charge.due.is_some_and(|due| due <= now + crate::station::TICK / 2)
                || charge.descriptors.into_iter().flatten().any(is_ready)
            {
                let wait = charge.station.visit(now);
                charge.due = wait.limit.map(|limit| now + limit);
                charge.descriptors = wait.descriptors;
            }
        }
        let descriptors = charges
            .iter()
            .flat_map(|charge| charge.descriptors)
            .flatten();
        watched.clear();
        watched.extend(descriptors.chain([bell]).map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        }));
        Some(charges.iter().filter_map(|charge| charge.due).min())
    }
}
