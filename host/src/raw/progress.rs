//! Progress, events, cancelling, sleeping and stopping.

use super::{
    Completion, Engine, Event, Operation, Outcome, Pause, Piece, Progress, Started, Taker, vigil,
};
use crate::Result;
use crate::background::Call;
use crate::event::Waiting;
use crate::iface::wait_readable;
use crate::proto::{abort, am, pieces};
use crate::worker::Worker;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How often a stopping worker asks what has been delivered.
const NAP: Duration = Duration::from_millis(1);

impl Engine {
    /// Moves whatever can move without waiting, and says whether anything did or an event waits.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.progress_taking(&mut ()) != Progress::Idle
    }

    /// As [`progress`](Self::progress), and `taker` may take what short messages bring.
    #[inline(always)]
    pub fn progress_taking(&mut self, taker: &mut impl Taker) -> Progress {
        let found = self.visit(
            #[inline(always)]
            |worker| worker.progress(taker),
            |_| Some(Progress::Events),
            |found| Call::Progress(found.is_some_and(|it| it != Progress::Idle)),
        );
        found.unwrap_or_else(|| {
            self.pause();
            Progress::Idle
        })
    }

    /// Makes one visit of the background thread's, on this thread, so that a test can choose when.
    /// It ends by itself, or when `may_stay` says that the program is back. `is_wanted` stands for a
    /// peer's knock. Gives `false` where `membarrier` is denied.
    #[cfg(feature = "simulation")]
    pub fn play_background(&mut self, is_wanted: bool, may_stay: impl Fn() -> bool) -> bool {
        crate::sync::is_available() && self.seat.visit(is_wanted, may_stay)
    }

    #[cold]
    fn pause(&mut self) {
        let pause = self.look(Worker::pause, |_| None);
        match &mut self.pauses {
            Some(due) => *due = pause,
            None => pause.into_iter().for_each(Pause::take),
        }
    }

    /// A progress call that has long found nothing lets other threads use its core. A caller that
    /// holds a lock around it calls this once, and then takes those pauses itself, without the lock.
    pub fn defer_pauses(&mut self) {
        self.pauses = Some(None);
    }

    /// The pause that the last progress call asked for, after [`defer_pauses`](Self::defer_pauses).
    #[inline(always)]
    pub fn due_pause(&mut self) -> Option<Pause> {
        self.pauses.as_mut()?.take()
    }

    /// The oldest event not yet taken. Any call can add events, not only progress.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        let next = |worker: &mut Worker| {
            while let Some(&Event::Message(id)) = worker.rx.events.front()
                && !am::admit(&mut worker.rx, id)
            {
                worker.rx.events.pop_front();
                worker.finish_call();
            }
            worker.rx.events.pop_front()
        };
        self.look(next, |_| None)
    }

    /// The same, but leaves queued the active messages whose handlers may yet be set before the
    /// next progress call.
    pub fn next_event_between_polls(&mut self) -> Option<Event> {
        let next = |worker: &mut Worker| loop {
            let rx = &mut worker.rx;
            let is_due =
                |it: &Event| !matches!(*it, Event::Message(id) if am::lacks_handler(rx, id));
            let place = rx.events.iter().position(is_due)?;
            match rx.events.remove(place)? {
                Event::Message(id) if !am::admit(rx, id) => worker.finish_call(),
                event => return Some(event),
            }
        };
        self.look(next, |_| None)
    }

    /// Whether [`next_event`](Self::next_event) has anything to look at.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.events() > 0
    }

    /// Takes the oldest event if it is a success with a `wanted` cookie, and gives that and the outcome.
    #[inline(always)]
    pub fn next_success(&mut self, wanted: impl FnOnce(u64) -> bool) -> Option<(u64, Outcome)> {
        let take = |worker: &mut Worker| {
            let Event::Completed(ended) = worker.rx.events.front()? else {
                return None;
            };
            let success = (ended.error.is_none() && wanted(ended.cookie))
                .then_some((ended.cookie, ended.outcome))?;
            // It owns nothing.
            std::mem::forget(worker.rx.events.pop_front());
            Some(success)
        };
        self.look(take, |_| None)
    }

    /// How many events wait.
    #[inline(always)]
    pub fn events(&self) -> usize {
        self.look(|worker| worker.rx.events.len(), |_| 0)
    }

    /// Takes the end of one operation ahead of older events, if it has ended and none of its pieces waits.
    pub fn take_completion(&mut self, cookie: u64) -> Option<Completion> {
        self.call(|worker| {
            let is_it =
                |event: &Event| matches!(event, Event::Completed(it) if it.cookie == cookie);
            let is_piece = |event: &Event| matches!(event, Event::Piece(it) if it.cookie == cookie);
            let place = worker.rx.events.iter().rposition(is_it)?;
            if worker.rx.events.iter().take(place).any(is_piece) {
                return None;
            }
            match worker.rx.events.remove(place)? {
                Event::Completed(completion) => Some(completion),
                _ => None,
            }
        })
    }

    /// Turns an operation that ended in its call into an event, if older ends are yet to be taken.
    /// A flush is then never reported before the operations that it waited for.
    #[inline]
    pub fn behind_events(&mut self, started: Started) -> Started {
        let is_end = |event: &Event| matches!(event, Event::Completed(_));
        match started {
            Started::Ended(completion)
                if self.look(|worker| worker.rx.events.iter().any(is_end), |_| false) =>
            {
                self.call(|worker| worker.rx.events.push_back(Event::Completed(completion)));
                Started::Pending(Operation(Waiting::Unrecorded))
            }
            started => started,
        }
    }

    /// Hands back a piece that the caller has packed or unpacked. Do so in the order of their events.
    pub fn return_piece(&mut self, piece: Piece) {
        self.call(|worker| pieces::on_returned(&mut worker.rx, piece));
    }

    /// The same for a piece that could not be packed or unpacked. Its operation ends as cancelled,
    /// and so does the peer's.
    pub fn reject_piece(&mut self, piece: Piece) {
        self.call(|worker| pieces::on_rejected(&mut worker.tx(), piece));
    }

    /// Cancels an operation, which then ends with [`ErrorKind::Cancelled`](crate::ErrorKind).
    ///
    /// A receive, a get or a flush ends at once, or as soon as no device has its buffer. A tagged
    /// message or the bytes of a stream that it had begun to take go to the next receive, unless
    /// the message waits at its sender and does not fit: that receive goes on. A send of
    /// which nothing has left ends at once. One whose payload waits for its receive ends when the peer has
    /// answered, and goes on if a receive or a probe had found it. Any other operation goes on.
    pub fn cancel(&mut self, operation: Operation) {
        self.call(|worker| abort::cancel(&mut worker.tx(), operation));
    }

    /// As [`cancel`](Self::cancel), but only if the operation has neither sent nor received a byte.
    /// Says whether it did.
    pub fn cancel_unstarted(&mut self, operation: Operation) -> bool {
        self.call(|worker| abort::cancel_unstarted(&mut worker.rx, operation))
    }

    /// The one descriptor to wait on after [`arm`](Self::arm), level- or edge-triggered.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let descriptor = self
            .descriptor
            .take()
            .map_or_else(|| self.shared_descriptor(), Ok)?;
        Ok((*self.descriptor.insert(descriptor)).as_fd())
    }

    /// The same, to be kept beyond this borrow.
    pub fn shared_descriptor(&mut self) -> Result<Arc<OwnedFd>> {
        self.look(|worker| worker.ifaces.descriptor().cloned(), Err)
    }

    /// Prepares to sleep. After `true`, the descriptor becomes readable when there is work, even if
    /// other calls follow. After `false`, there is work or a signal now: progress first.
    pub fn arm(&mut self) -> Result<bool> {
        Ok(!self.take_signal() && self.arm_lastingly()?)
    }

    /// The second half of [`arm`](Self::arm).
    pub fn arm_lastingly(&mut self) -> Result<bool> {
        let arm = |worker: &mut Worker| {
            worker.arm().inspect(|&is_armed| {
                if is_armed {
                    self.seat.note_armed(worker)
                }
            })
        };
        self.look(arm, |_| Ok(false))
    }

    /// The first half of [`arm`](Self::arm): says whether the signal was raised, and lowers it.
    pub fn take_signal(&mut self) -> bool {
        self.look(|worker| worker.take_signal(), |_| false)
    }

    /// The same for a caller that arms again after any other call, which then costs no more.
    pub fn arm_interfaces(&mut self) -> Result<bool> {
        self.look(|worker| worker.arm(), |_| Ok(false))
    }

    /// Polls on before a sleep, for some tens of microseconds and only while that tends to pay. Says
    /// whether it found work, which the next progress call reports.
    pub fn keep_vigil(&mut self) -> bool {
        if !self.vigil.is_due() {
            return false;
        }
        let (end, mut has_work) = (Instant::now() + vigil::LENGTH, self.progress());
        while !has_work && Instant::now() < end {
            has_work = self.progress();
        }
        // Where a pause is due, the caller holds a lock, or it would have been taken.
        drop(self.due_pause());
        self.vigil.note_end(has_work);
        if has_work {
            self.look(Worker::keep_news, drop);
        }
        has_work
    }

    /// Sleeps until there may be work, a [`Signal`](crate::Signal) is raised or the time passes.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<()> {
        let has_work = timeout != Some(Duration::ZERO) && self.keep_vigil();
        if !has_work && !self.take_signal() && self.arm_interfaces()? {
            self.sleep(timeout)?;
        }
        Ok(())
    }

    /// The same on an engine that is armed.
    pub fn sleep(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.descriptor()
            .map(|descriptor| _ = wait_readable(descriptor, timeout))
    }

    /// Closes every connection in order and ends every pending operation, leaving their events to
    /// be taken. It returns once each living peer's side has the sends that had completed. Dropping
    /// the engine does this too.
    pub fn stop(&mut self) {
        while !self.try_stop() {
            std::thread::sleep(NAP);
        }
    }

    /// As [`stop`](Self::stop), but gives `false` where that would wait for a peer with several
    /// rails. Call it again until it gives `true`, and make no other call but to take events.
    pub fn try_stop(&mut self) -> bool {
        self.enter(|worker| worker.try_stop(), |_| true)
    }
}
