//! Keeping the promise of a worker's descriptor after the call that armed it.
//!
//! Other threads may use the worker while one sleeps, and some event loops arm only once. A
//! descriptor that is readable keeps every promise, so in doubt it is made so.

use super::Worker;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

/// A program that does not arm again has it done for it after it has been idle for so long.
const QUIET: Duration = Duration::from_micros(50);
/// The same for other threads' calls beside a loop that arms for itself. Arming stills the
/// descriptor, so that loop must first have had time to get a core and see it.
const SLEEPERS_GRACE: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Default)]
enum State {
    /// Nobody relies on the descriptor.
    #[default]
    Unarmed,
    Armed,
    /// It was made readable. With the time of the last movement.
    Fired(Instant),
}

#[derive(Default)]
pub(super) struct Wakeup {
    state: State,
    /// The thread that last armed the descriptor.
    sleeper: Option<ThreadId>,
    /// Whether the program is thought to arm after each event. `None` until it first arms.
    arms_again: Option<bool>,
    /// Whether the program has armed the interfaces since its last sweep, and so may be asleep.
    pub may_sleep: bool,
}

impl Wakeup {
    fn is_sleepers_call(&self) -> bool {
        self.sleeper == Some(std::thread::current().id())
    }

    /// Whether another thread may not yet have seen that the descriptor is readable.
    pub fn is_waking_sleeper(&self) -> bool {
        matches!(self.state, State::Fired(since) if since.elapsed() < SLEEPERS_GRACE)
            && self.arms_again == Some(true)
            && !self.is_sleepers_call()
    }
}

impl Worker {
    /// The program has armed the descriptor, and relies on it whatever calls follow.
    pub fn note_armed(&mut self) {
        self.wakeup.state = State::Armed;
        self.wakeup.sleeper = Some(std::thread::current().id());
        self.wakeup.arms_again = Some(self.wakeup.arms_again.is_some());
        self.ifaces.schedule.take_movement();
    }

    pub fn is_relied_on(&self) -> bool {
        !matches!(self.wakeup.state, State::Unarmed)
    }

    /// Before any call while the program relies on the descriptor.
    pub fn before_armed_call(&mut self) {
        // Any interface may have woken it.
        if let State::Armed = self.wakeup.state {
            self.ifaces.schedule.hurry();
        }
    }

    /// After such a call. `moved` is the result of a progress call, and `None` for any other.
    pub fn after_armed_call(&mut self, moved: Option<bool>) {
        let has_left_work =
            self.rx.has_work() || !self.rx.events.is_empty() || self.ifaces.schedule.has_moved();
        match (self.wakeup.state, moved) {
            (State::Armed, None) if has_left_work => self.fire(),
            (State::Armed, Some(moved)) if moved || self.ifaces.has_alarm() => {
                match self.wakeup.arms_again == Some(true) && self.wakeup.is_sleepers_call() {
                    true => self.wakeup.state = State::Unarmed,
                    false => self.fire(),
                }
            }
            (State::Fired(_), Some(true)) => self.wakeup.state = State::Fired(Instant::now()),
            (State::Fired(since), Some(false))
                if since.elapsed() > QUIET && !self.wakeup.is_waking_sleeper() =>
            {
                self.wakeup.state = State::Fired(Instant::now());
                match self.arm() {
                    Ok(true) => self.wakeup.state = State::Armed,
                    _ => self.ifaces.schedule.hurry(),
                }
                self.ifaces.schedule.take_movement();
            }
            _ => {}
        }
    }

    /// The background thread has moved something, which the program would have been woken for.
    pub(super) fn wake_program(&mut self) {
        self.ifaces.fire();
        if let (State::Unarmed, Some(arms_again)) = (self.wakeup.state, &mut self.wakeup.arms_again)
        {
            *arms_again = false;
        }
        if self.wakeup.arms_again == Some(false) {
            self.wakeup.state = State::Fired(Instant::now());
        }
    }

    /// The interfaces have been armed for the library's own use, which stills the descriptor.
    pub(super) fn note_stilled(&mut self) {
        if let State::Fired(_) = self.wakeup.state {
            self.wakeup.state = State::Armed;
        }
    }

    fn fire(&mut self) {
        self.ifaces.fire();
        self.wakeup.state = State::Fired(Instant::now());
    }
}
