//! The interfaces that a case works with, and waiting on them.

mod end;
mod gpu;
mod ledger;
mod memory;
pub(crate) mod pattern;
mod recall;
mod short;
mod traffic;

pub(crate) use end::{End, Mode};
pub(crate) use gpu::Gpu;
pub(crate) use ledger::UNTOUCHED;
pub(crate) use memory::{Area, Direction};
pub(crate) use pattern::Shape;
pub(crate) use traffic::Way;

use crate::Target;
use crate::case::{Must, Step, Stop};
use polyrail_loader::driver::{Device, Plugin, Transport};
use std::time::{Duration, Instant};
use std::{net::IpAddr, sync::Arc, thread};

/// The end that connects.
pub(crate) const NEAR: usize = 0;
/// The end that accepts.
pub(crate) const FAR: usize = 1;
/// The longest payload, put or get that is tried, whatever the device claims.
pub(crate) const LONGEST: usize = 8 << 20;

/// What a case runs on.
#[derive(Clone)]
pub(crate) struct Subject {
    pub plugin: Plugin,
    pub values: Vec<String>,
    pub target: Target,
    pub listen_on: IpAddr,
    pub patience: Duration,
}

impl Subject {
    /// Starts a transport, and finds the device of the `NEAR` or `FAR` side.
    pub fn start(&self, side: usize) -> Step<(Arc<Transport>, Device)> {
        let Target::Transport { name, devices } = &self.target else {
            return Err(Stop::NotApplicable("it is not a transport".to_owned()));
        };
        let index = self.plugin.transports.iter().position(|it| it == name);
        let index = index.ok_or("there is no such transport").must("start")?;
        let transport = self.plugin.start(index, &self.values).must("start")?;
        let name = &devices[side];
        let mut devices = transport.devices().into_iter().flatten();
        let device = devices.find(|device| device.name == *name);
        let device = device.ok_or_else(|| format!("{name} is no longer usable"));
        Ok((transport, device.must("describe")?))
    }
}

pub(crate) struct Rig {
    pub subject: Subject,
    pub ends: Vec<End>,
    areas: Vec<memory::Owned>,
    messages: usize,
    listeners: u32,
}

impl Rig {
    /// Runs `case` on an end of each of two transports (none for an accelerator), and closes what it leaves open.
    pub fn run(subject: Subject, case: impl FnOnce(&mut Self) -> Step) -> Step {
        let sides = match subject.target {
            Target::Transport { .. } => vec![subject.start(NEAR)?, subject.start(FAR)?],
            Target::Accelerator { .. } => Vec::new(),
        };
        Self::run_on(subject, sides, case)
    }

    /// As [`run`](Self::run), on transports that are already started.
    pub fn run_on(
        subject: Subject,
        sides: impl IntoIterator<Item = (Arc<Transport>, Device)>,
        case: impl FnOnce(&mut Self) -> Step,
    ) -> Step {
        let mut rig = Self {
            subject,
            ends: Vec::new(),
            areas: Vec::new(),
            messages: 0,
            listeners: 0,
        };
        let outcome = (|| {
            for (transport, device) in sides {
                rig.ends.push(End::open(transport, device)?);
            }
            case(&mut rig)
        })();
        let closed = rig.close_all();
        if closed.is_err() {
            // A device may still touch them.
            std::mem::forget(rig.areas);
        }
        outcome.and(closed)
    }

    /// Opens another interface on the transport and device of `end`.
    pub fn sibling(&mut self, end: usize) -> Step<usize> {
        let end = &self.ends[end];
        let sibling = End::open(end.transport.clone(), end.device.clone())?;
        self.ends.push(sibling);
        Ok(self.ends.len() - 1)
    }

    /// The transport of the `NEAR` side.
    pub fn transport(&self) -> &Transport {
        &self.ends[NEAR].transport
    }

    /// The longest payload to try.
    pub fn max_payload(&self) -> usize {
        let limits = self.ends.iter().map(|end| end.device.max_payload);
        limits.fold(LONGEST, usize::min)
    }

    /// Gives each end turns until `done`, which is asked first.
    pub fn wait(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> Step<bool>) -> Step {
        let (start, mut rounds, mut quiet) = (Instant::now(), 0, 0);
        while !done(self)? {
            quiet = if self.round()? { 0 } else { quiet + 1 };
            if quiet > 16 {
                thread::sleep(Duration::from_micros(100));
            }
            // Counting rounds too keeps a process that was starved of the CPU from giving up.
            rounds += 1;
            if rounds > 500 && start.elapsed() > self.subject.patience {
                let asleep = self.ends.iter().any(|end| end.asleep);
                return Err(Stop::Failed(format!(
                    "waited {:?} for {what}{}",
                    self.subject.patience,
                    if asleep {
                        ", while the armed descriptor never became readable"
                    } else {
                        ""
                    }
                )));
            }
        }
        Ok(())
    }

    /// Gives each end some more turns, in which a stray event would show.
    pub fn linger(&mut self) -> Step {
        (0..32).try_for_each(|_| self.round().map(drop))
    }

    /// Closes `end` on a thread of its own, since that may wait for the peer, while `rest` runs.
    pub fn close_during(&mut self, end: usize, rest: impl FnOnce(&mut Self) -> Step) -> Step {
        // A new interface stands in meanwhile, so that the other ends keep their indexes.
        self.sibling(end)?;
        let mut closing = self.ends.swap_remove(end);
        let (closed, rest) = thread::scope(|scope| {
            let closer = scope.spawn(|| closing.close());
            let rest = rest(self);
            (joined(closer), rest)
        });
        let stand_in = std::mem::replace(&mut self.ends[end], closing);
        self.ends.push(stand_in);
        closed.and(rest)
    }

    fn round(&mut self) -> Step<bool> {
        let mut ends = self.ends.iter_mut();
        ends.try_fold(false, |moved, end| Ok(moved | end.turn()?))
    }

    /// All at once, since each may wait for the others.
    fn close_all(&mut self) -> Step {
        thread::scope(|scope| {
            let closers = self.ends.iter_mut().map(|end| scope.spawn(|| end.close()));
            Vec::from_iter(closers).into_iter().try_for_each(joined)
        })
    }
}

/// The result of a thread, whose panic becomes this thread's.
pub(crate) fn joined<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
