//! Progressing a worker until something holds, as a blocking call or as a future.

use super::core::{Core, Handle};
use super::fairness::fairly;
use super::mode::Mode;
use super::watcher::Watcher;
use crate::{Result, raw::Engine};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long a blocking call spins with nothing moving before it sleeps.
const SPIN: Duration = Duration::from_millis(2);
/// Idle progress calls between two looks at the clock.
const CALLS_PER_LOOK: u32 = 64;
/// Progress calls in one poll, after which other tasks get their turn.
pub(super) const CALLS_PER_POLL: usize = 64;
/// The pause of a worker that cannot sleep for lack of descriptors or of a thread.
const NAP: Duration = Duration::from_millis(1);

/// Who polls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Poller {
    /// A request, which leaves the work to a `drive` future if there is one.
    Request,
    /// One that always does the work.
    Driver,
    /// The same, and it watches the descriptor itself.
    #[cfg(feature = "tokio")]
    Reactor,
}

/// How a blocking call waits.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub spin: Duration,
    /// The longest sleep, for a condition that wakes nobody.
    pub nap: Option<Duration>,
    pub deadline: Option<Instant>,
}

impl Patience {
    pub const ENDLESS: Self = Self {
        spin: SPIN,
        nap: None,
        deadline: None,
    };

    pub fn limited(timeout: Option<Duration>) -> Self {
        Self {
            deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            ..Self::ENDLESS
        }
    }
}

/// Says whether a wait is over. If it is not and is given a waker, it leaves that where it will be woken.
pub(super) trait Condition<M: Mode, T>:
    FnMut(&mut Core<M>, Option<&Waker>) -> Option<T>
{
}
impl<M: Mode, T, F: FnMut(&mut Core<M>, Option<&Waker>) -> Option<T>> Condition<M, T> for F {}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static UNPARK: Waker = Arc::new(Unpark(thread::current())).into();
}

impl<M: Mode> Core<M> {
    /// Has `waker` woken by whatever happens next.
    pub(super) fn wake_on_any_move(&mut self, waker: Option<&Waker>) {
        if let Some(waker) = waker {
            self.curious.add(waker);
        }
    }

    /// Arms the engine in that way, keeping a signal for the call that reports it.
    pub(super) fn arm(&mut self, arm: fn(&mut Engine) -> Result<bool>) -> Result<bool> {
        if self.engine.take_signal() {
            self.signalled = true;
            self.note_move();
            return Ok(false);
        }
        Ok(!self.handlers.are_due() && arm(&mut self.engine)?)
    }

    fn arm_for(&mut self, waker: &Waker, poller: Poller) -> Result<bool> {
        if !self.arm(Engine::arm_interfaces)? {
            return Ok(false);
        }
        let watcher = self
            .watcher
            .get_or_insert_with(|| Watcher::new(&self.engine));
        if matches!(poller, Poller::Request | Poller::Driver) {
            watcher.start_thread(&mut self.engine)?;
        }
        watcher.add_sleeper(waker);
        self.armed = true;
        Ok(true)
    }
}

impl<M: Mode> Handle<M> {
    /// Polls for a task, which then lets others run now and then.
    #[inline]
    pub fn poll_fairly<T>(
        &self,
        context: &mut Context<'_>,
        condition: impl Condition<M, T>,
    ) -> Poll<T> {
        fairly(context, |context| {
            self.poll(context.waker(), Poller::Request, condition)
        })
    }

    pub fn poll<T>(
        &self,
        waker: &Waker,
        poller: Poller,
        mut condition: impl Condition<M, T>,
    ) -> Poll<T> {
        for round in 0..CALLS_PER_POLL {
            let mut failure = None;
            // Other sleepers are woken only if this poll ends with the engine unarmed. Otherwise
            // two idle tasks would wake each other for ever.
            let (outcome, has_calls) = self.peek(|core| {
                let outcome = if let Some(value) = condition(core, Some(waker)) {
                    if round > 0 {
                        core.disarm();
                    }
                    Some(Poll::Ready(value))
                } else if poller == Poller::Request && core.drivers > 0 && round == 0 {
                    Some(Poll::Pending)
                } else {
                    let mut arm = |core: &mut Core<M>| {
                        let armed = core.arm_for(waker, poller);
                        armed.map_err(|error| failure = Some(error)) == Ok(true)
                    };
                    (!core.progress() && arm(core)).then_some(Poll::Pending)
                };
                (outcome, core.handlers.are_due())
            });
            match outcome {
                Some(outcome) => return outcome,
                None if has_calls => self.run_handlers(),
                None => {}
            }
            // Here, since other threads may be waiting for the core.
            if let Some(error) = failure {
                nap(error);
                break;
            }
        }
        self.peek(Core::disarm);
        waker.wake_by_ref();
        Poll::Pending
    }

    /// Gives `None` only at the deadline.
    #[inline(always)]
    pub fn block<T>(&self, patience: Patience, mut condition: impl Condition<M, T>) -> Option<T> {
        // Most waits are over by now, or after one call of progress.
        let (value, has_calls) = self.peek(|core| {
            if let found @ Some(_) = condition(core, None) {
                return (found, false);
            }
            core.disarm();
            core.progress();
            (condition(core, None), core.handlers.are_due())
        });
        if has_calls {
            self.run_handlers();
        }
        value.or_else(|| self.block_longer(patience, condition))
    }

    #[inline(never)]
    fn block_longer<T>(&self, patience: Patience, mut wanted: impl Condition<M, T>) -> Option<T> {
        self.spin(patience, false, &mut wanted)
            .or_else(|| self.sleep_until(patience, wanted))
    }

    /// Progresses until nothing has moved for a while, or the deadline. After a sleep that ended
    /// for nothing, `weary` cuts that short.
    #[inline]
    fn spin<T>(
        &self,
        patience: Patience,
        weary: bool,
        condition: &mut impl Condition<M, T>,
    ) -> Option<T> {
        let (mut moved, mut idle_since) = (false, None);
        let mut limit = if weary { Duration::ZERO } else { patience.spin };
        loop {
            for _ in 0..CALLS_PER_LOOK {
                if let Some(value) = self.peek(|core| condition(core, None)) {
                    return Some(value);
                }
                moved |= self.progress();
            }
            let now = Instant::now();
            if std::mem::take(&mut moved) {
                (idle_since, limit) = (None, patience.spin);
            } else if now - *idle_since.get_or_insert(now) >= limit {
                break;
            }
            if patience.deadline.is_some_and(|deadline| now >= deadline) {
                break;
            }
        }
        self.peek(|core| condition(core, None))
    }

    /// The rest of a wait that has gone idle.
    #[cold]
    fn sleep_until<T>(&self, patience: Patience, mut condition: impl Condition<M, T>) -> Option<T> {
        loop {
            let left = patience
                .deadline
                .map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = left.into_iter().chain(patience.nap).min();
            if M::THREADS {
                // Threads sleep as tasks do, so that whichever sees a completion wakes its owner.
                match UNPARK.with(|waker| self.poll(waker, Poller::Driver, &mut condition)) {
                    Poll::Ready(value) => return Some(value),
                    Poll::Pending => timeout.map_or_else(thread::park, thread::park_timeout),
                }
            } else {
                self.with(|core| {
                    if core.arm(Engine::arm_interfaces).unwrap_or_else(nap) {
                        core.engine
                            .sleep(timeout)
                            .unwrap_or_else(|error| _ = nap(error));
                    }
                });
                if let Some(value) = self.spin(patience, true, &mut condition) {
                    return Some(value);
                }
            }
            if left.is_some_and(|left| left.is_zero()) {
                return None;
            }
        }
    }
}

#[cold]
fn nap(error: crate::Error) -> bool {
    polyrail_log::debug!("the worker polls, since it cannot sleep: {error}");
    thread::sleep(NAP);
    false
}
