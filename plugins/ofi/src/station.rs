//! An exchange and its domain, shared between a worker and the helper thread.
//!
//! Most providers move nothing unless they are polled, yet a send that was reported complete must
//! arrive, and a peer's get must be served, while the program computes. So whoever is there drives:
//! the worker for as long as it calls progress, and otherwise the helper.

use crate::exchange::{Exchange, Shape};
use crate::fabric::{Domain, Info};
use crate::helper::{Helper, Wait};
use crate::regions::Registered;
use polyrail_plugin_api::{Error, Result};
use polyrail_plugin_kit::{Alarm, Process};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// The helper takes over from a worker that has made no call for this long.
pub const TICK: Duration = Duration::from_millis(2);
/// Where no descriptor shows work, the helper's pauses start at this and grow to a tick.
pub const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
/// It looks this often even with a descriptor, since cxi's can miss an event.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// The most polls of one visit.
const BURST: usize = 64;

pub struct Station {
    shared: ManuallyDrop<Arc<Shared>>,
    helper: Arc<Helper>,
    process: Process,
}

pub struct Shared {
    state: Mutex<State>,
    /// The worker has called progress since the helper's last visit.
    attended: AtomicBool,
    /// The helper has been asked for a visit.
    pub called: AtomicBool,
    /// The worker's wake-up descriptor.
    alarm: Alarm,
}

pub struct State {
    pub exchange: Exchange,
    /// Dropped after all that was made from it.
    pub domain: Domain,
    /// How many regions peers may reach through this endpoint.
    pub regions: usize,
    /// Why the endpoint failed while the helper drove it.
    pub broken: Option<Error>,
    /// The worker waits for the alarm.
    pub sleeping: bool,
    /// The helper waits for descriptors, which a call by anyone else may leave unarmed.
    parked: bool,
    /// Someone else has made a call since the helper's last visit, and will likely make more.
    touched: bool,
    pause: Duration,
}

impl Station {
    pub fn open(
        info: &Info,
        shape: Shape,
        registered: Arc<Registered>,
        helper: Arc<Helper>,
    ) -> Result<Self> {
        let mut domain = Domain::open(info)?;
        let state = State {
            exchange: Exchange::open(&mut domain, shape, registered)?,
            domain,
            regions: 0,
            broken: None,
            sleeping: false,
            parked: false,
            touched: false,
            pause: SHORTEST_PAUSE,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            attended: AtomicBool::new(false),
            called: AtomicBool::new(false),
            alarm: Alarm::new()?,
        });
        helper.adopt(shared.clone());
        Ok(Self {
            shared: ManuallyDrop::new(shared),
            helper,
            process: Process::current(),
        })
    }

    /// For any call but the helper's, which is made to look again afterwards.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self
            .shared
            .state
            .lock()
            .expect("another user of the device panicked");
        state.touched = true;
        if state.parked {
            state.parked = false;
            self.call_helper();
        }
        state
    }

    #[cold]
    fn call_helper(&self) {
        self.shared.called.store(true, Relaxed);
        self.helper.call();
    }

    /// The worker is there, and drives the exchange itself.
    #[inline]
    pub fn attend(&self) -> MutexGuard<'_, State> {
        self.shared.attended.store(true, Relaxed);
        let mut state = self.lock();
        state.sleeping = false;
        state
    }

    /// Unless there is news, leaves the exchange to the helper, which rings the alarm when there is.
    /// The alarm also rings after `limit`.
    pub fn sleep(&self, limit: Option<Duration>) -> Result<bool> {
        let mut state = self
            .shared
            .state
            .lock()
            .expect("another user of the device panicked");
        if state.has_news() {
            return Ok(false);
        }
        let alarm = &self.shared.alarm;
        limit.map_or_else(|| alarm.cancel(), |limit| alarm.set(limit))?;
        (state.sleeping, state.touched, state.pause) = (true, false, SHORTEST_PAUSE);
        let is_watched = state.parked;
        drop(state);
        self.shared.attended.store(false, Relaxed);
        if !is_watched {
            self.call_helper();
        }
        Ok(true)
    }

    pub fn alarm(&self) -> &Alarm {
        &self.shared.alarm
    }

    /// Whether this is a forked child's copy, whose lock and device it must not touch.
    pub fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.helper.release(&self.shared);
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.shared) }
        }
    }
}

impl State {
    fn has_news(&self) -> bool {
        self.exchange.has_news() || self.broken.is_some()
    }

    /// Does the work of a worker that is away. Says whether there was any.
    pub fn stand_in(&mut self, now: Instant) -> Result<bool> {
        let Self {
            exchange, domain, ..
        } = self;
        let mut polls = 0;
        while polls < BURST && exchange.poll(domain, false)? {
            polls += 1;
        }
        Ok(exchange.tend(domain, now)? || polls > 0)
    }
}

impl Shared {
    /// The helper's turn.
    pub fn visit(&self, now: Instant) -> Wait {
        // A worker holds the lock most of the time, and may share its core with this thread.
        if self.attended.swap(false, Relaxed) {
            return Wait::time(TICK);
        }
        let Ok(mut state) = self.state.lock() else {
            return Wait::default();
        };
        let state = &mut *state;
        let moved = state.broken.is_none()
            && state
                .stand_in(now)
                .unwrap_or_else(|error| state.broken.replace(error).is_none());
        state.parked = false;
        if state.has_news() && std::mem::take(&mut state.sleeping) {
            let _ = self.alarm.set(Duration::ZERO);
            return Wait::time(TICK);
        }
        if state.broken.is_some() {
            return Wait::default();
        }

        let State {
            exchange, domain, ..
        } = state;
        let is_in_use = exchange.needs_sweeps() || state.regions > 0;
        let queue = exchange.endpoint().descriptor();
        let is_armed = !exchange.needs_polling() && exchange.endpoint().may_sleep(domain);
        let is_quiet = is_armed || !is_in_use && !exchange.needs_polling();
        state.parked = !std::mem::take(&mut state.touched) && is_quiet;
        state.pause = match moved || is_quiet {
            true => SHORTEST_PAUSE,
            false => TICK.min(state.pause * 2),
        };
        Wait {
            limit: match state.parked {
                true => is_in_use.then_some(LONGEST_PAUSE),
                false if is_quiet => Some(TICK),
                false => Some(state.pause),
            },
            descriptors: [
                Some(exchange.sockets().as_fd().as_raw_fd()),
                queue.filter(|_| is_armed),
            ],
        }
    }
}
