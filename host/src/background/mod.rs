//! The one thread of a process that moves the work of workers whose programs are elsewhere.
//!
//! It looks at each worker now and then. If the program has not polled it lately, the thread takes
//! it over, does all that can be done, arms its interfaces and sleeps on them until the program is
//! back. It only queues events, so it never runs the program's code.

mod agenda;
mod fork;
mod seat;
mod slice;
mod station;

pub(crate) use seat::{Call, Seat};

use station::Station;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::JoinHandle;

/// The running thread, which ends when the last context that has needed it lets go of this.
pub(crate) struct Background {
    station: Arc<Station>,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    /// The process's thread, started if need be. Without one, workers move only when they are polled.
    pub fn get() -> Option<Arc<Self>> {
        static RUNNING: Mutex<Weak<Background>> = Mutex::new(Weak::new());
        let _no_fork = fork::hold_off();
        let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = running.upgrade().filter(|it| it.station.is_here()) {
            return Some(found);
        }
        let started = Self::start().inspect_err(|error| {
            polyrail_log::info!("workers will move only when they are polled: {error}")
        });
        let started = Arc::new(started.ok()?);
        *running = Arc::downgrade(&started);
        Some(started)
    }

    fn start() -> std::io::Result<Self> {
        if !crate::sync::is_available() {
            return Err(std::io::Error::other("membarrier is denied"));
        }
        let station = Arc::new(Station::new()?);
        let (own, builder) = (
            station.clone(),
            std::thread::Builder::new().name("polyrail-move".to_owned()),
        );
        let thread = polyrail_regcache::without_signals(|| builder.spawn(move || own.run()))?;
        Ok(Self {
            station,
            thread: Some(thread),
        })
    }

    pub fn station(&self) -> Option<&Arc<Station>> {
        Some(&self.station).filter(|station| station.is_here())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        if !self.station.is_here() {
            return std::mem::forget(thread);
        }
        self.station.close();
        let _ = thread.join();
    }
}
