//! Running one case: threads, rounds of warming up, and the measured round.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context as _, Result, anyhow, bail};
use polyrail::Context;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::case::Case;
use super::control::{Channel, Message, out_of_turn};
use super::link::Link;
use super::meter::Timing;
use super::{messages, one_sided};
use crate::output;

const WARMUP_SECONDS: f64 = 0.1;
const MOST_ITERATIONS_BY_DEFAULT: f64 = 1e6;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    Server,
    /// One worker that talks to itself.
    Both,
}

impl Role {
    #[inline]
    pub fn leads(self) -> bool {
        self != Self::Server
    }

    #[inline]
    pub fn serves(self) -> bool {
        self != Self::Client
    }
}

pub struct Session {
    pub context: Context,
    pub role: Role,
    pub channels: Vec<Channel>,
    pub cpus: Vec<usize>,
    pub show_lanes: bool,
}

impl Session {
    /// Gives each thread's measured round.
    pub fn run(&mut self, case: &Case) -> Result<Vec<Timing>> {
        let Self {
            context,
            role,
            cpus,
            show_lanes,
            ..
        } = self;
        let (context, role, show_lanes) = (&*context, *role, *show_lanes);
        let warming = &AtomicUsize::new(case.style.threads);
        let channels = self.channels.iter_mut().take(case.style.threads);
        thread::scope(|scope| {
            let threads = Vec::from_iter(channels.enumerate().map(|(index, channel)| {
                let cpu = cpus.iter().copied().cycle().nth(index);
                scope.spawn(move || {
                    let channel = &*channel;
                    let link = pin(cpu).and_then(|()| Link::open(context, case, role, channel));
                    let mut link = link.inspect_err(|error| channel.give_up(error))?;
                    // The peer hears the cause before it sees the worker close.
                    let timing =
                        rounds(&mut link, warming).inspect_err(|error| channel.give_up(error))?;
                    if show_lanes && index == 0 {
                        output::note(link.lanes());
                    }
                    link.barrier()?;
                    Ok(timing)
                })
            }));
            let join = |thread: thread::ScopedJoinHandle<_>| {
                thread.join().map_err(|_| anyhow!("a thread panicked"))?
            };
            threads.into_iter().map(join).collect()
        })
    }
}

fn pin(cpu: Option<usize>) -> Result<()> {
    let Some(cpu) = cpu else { return Ok(()) };
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)
        .with_context(|| format!("CPU {cpu} (-c) is absent or not allowed"))
}

/// `warming` counts the client's threads that have yet to reach their measured round.
fn rounds(link: &mut Link, warming: &AtomicUsize) -> Result<Timing> {
    let mut warmup = Warmup::default();
    loop {
        let mut next = warmup.next_round(link.case);
        if link.role.leads() {
            if let Message::Round { last: true, .. } = next {
                warming.fetch_sub(1, Ordering::Relaxed);
                while warming.load(Ordering::Relaxed) > 0 {
                    link.channel.check()?;
                    thread::yield_now();
                }
            }
            link.channel.send(&next)?;
        }
        if link.role.serves() {
            next = link.next_message()?;
        }
        let Message::Round {
            iterations: iterations @ 1..,
            last,
        } = next
        else {
            bail!(out_of_turn());
        };
        let numbers = warmup.done..warmup.done.saturating_add(iterations);
        let timing = match link.case.test.is_one_sided() {
            true => one_sided::round(link, numbers)?,
            false => messages::round(link, numbers)?,
        };
        if last {
            return Ok(timing);
        }
        warmup.add(&timing);
    }
}

/// Growing rounds, which also show how many iterations take a second.
#[derive(Default)]
struct Warmup {
    done: u64,
    seconds: f64,
    per_second: f64,
}

impl Warmup {
    fn next_round(&self, case: &Case) -> Message {
        let wanted = if case.iterations.is_some() {
            case.warmup
        } else {
            case.warmup.max(3)
        };
        let last = self.done >= wanted || self.seconds >= WARMUP_SECONDS;
        let by_time = self.per_second.clamp(10.0, MOST_ITERATIONS_BY_DEFAULT) as u64;
        let iterations = match last {
            true => case.iterations.unwrap_or(by_time),
            false => self.done.saturating_mul(2).clamp(1, wanted - self.done),
        };
        Message::Round { iterations, last }
    }

    fn add(&mut self, round: &Timing) {
        // The first round mostly opens the connection.
        if self.done > 0 {
            self.seconds += round.seconds;
        }
        self.done += round.iterations;
        self.per_second = round.iterations as f64 / round.seconds;
    }
}
