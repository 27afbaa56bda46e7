//! One thread's worker, its endpoint and buffers, and the operations that it has in flight.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail, ensure};
use polyrail::raw::{Buffer, Completion, EndpointId, Engine, Event, MessageId, Outcome, Started};
use polyrail::{Address, Context, ErrorKind, RemoteKey, StreamChunk};

use super::buffers::Buffers;
use super::case::{Case, WaitMode};
use super::control::{Channel, Message, out_of_turn};
use super::pattern;
use super::session::Role;

pub const ACTIVE_ID: u32 = 5;
/// Idle polls between two looks for word from the peer.
const PATIENCE: u32 = 256;
/// With `-o`, how long an operation may take before the target's help is taken to be needed.
const IDLE_TARGET_LIMIT: Duration = Duration::from_secs(5);

/// The latest operation with one cookie.
#[derive(Clone, Copy, Default)]
struct Operation {
    pending: bool,
    outcome: Outcome,
}

/// Cookies below the window are the slots of `outgoing`, the next are those of `incoming`, and
/// the last is for an operation that is waited for at once.
pub struct Link<'a> {
    /// Before the buffers, so that its operations end before they are freed.
    pub engine: Engine,
    pub endpoint: EndpointId,
    pub key: RemoteKey,
    pub outgoing: Buffers,
    pub incoming: Buffers,
    pub case: &'a Case,
    pub role: Role,
    pub channel: &'a Channel,
    pub size: usize,
    pub window: usize,
    pub verify: bool,
    pub sleeps: bool,
    /// Active messages that have yet to be received.
    pub arrived: VecDeque<MessageId>,
    /// Stream bytes that were taken in place, and how many of them earlier messages used.
    pub chunk: Option<(StreamChunk, usize)>,
    /// Scratch space for checking.
    pub found: Vec<u8>,
    expected: Vec<u8>,
    operations: Vec<Operation>,
    failure: Option<polyrail::Error>,
    idle_polls: u32,
    idle_since: Option<Instant>,
}

impl<'a> Link<'a> {
    pub fn open(
        context: &Context,
        case: &'a Case,
        role: Role,
        channel: &'a Channel,
    ) -> Result<Self> {
        let buffers =
            |way: usize| Buffers::new(context, case, case.layouts[way], case.placements[way]);
        let (outgoing, incoming) = (buffers(0)?, buffers(1)?);
        let mut engine = Engine::new(context)?;
        engine.accept_active(ACTIVE_ID, 1)?;
        let source = case.test == super::case::Test::UcpGet;
        channel.send(&Message::Hello {
            address: engine.address().as_bytes().to_vec(),
            key: if source {
                outgoing.key()
            } else {
                incoming.key()
            },
        })?;
        let Message::Hello { address, key } = channel.receive()? else {
            bail!(out_of_turn());
        };
        let scratch = vec![0; if case.style.verify { case.size() } else { 0 }];
        Ok(Self {
            endpoint: engine.connect(&Address::from_bytes(&address)?)?,
            key: engine.remote_key(&key)?,
            engine,
            outgoing,
            incoming,
            case,
            role,
            channel,
            size: case.size(),
            window: case.window,
            verify: case.style.verify,
            sleeps: case.style.wait == WaitMode::Sleep,
            arrived: VecDeque::new(),
            chunk: None,
            found: scratch.clone(),
            expected: scratch,
            operations: vec![Operation::default(); 2 * case.window + 1],
            failure: None,
            idle_polls: 0,
            idle_since: None,
        })
    }

    /// The slot after this one.
    #[inline(always)]
    pub fn after(&self, slot: usize) -> usize {
        if slot + 1 == self.window { 0 } else { slot + 1 }
    }

    #[inline(always)]
    pub fn source(&self, slot: usize) -> Buffer {
        assert!(slot < self.window);
        // SAFETY: the engine is dropped before the buffers.
        unsafe { self.outgoing.lend(slot) }
    }

    #[inline(always)]
    pub fn destination(&self, slot: usize) -> Buffer {
        assert!(slot < self.window);
        // SAFETY: as for `source`.
        unsafe { self.incoming.lend(slot) }
    }

    pub fn signal(&self) -> Buffer {
        // SAFETY: as for `source`.
        unsafe { self.outgoing.lend_signal() }
    }

    /// Starts an operation with a cookie that is not in use.
    #[inline(always)]
    pub fn start(
        &mut self,
        cookie: usize,
        call: impl FnOnce(&mut Self, u64) -> Started,
    ) -> Result<()> {
        match call(self, cookie as u64) {
            Started::Ended(completion) => self.complete(completion),
            Started::Pending(_) => {
                self.operations[cookie].pending = true;
                Ok(())
            }
        }
    }

    /// Waits until the cookie's operation, if it has one, has ended.
    #[inline(always)]
    pub fn finish(&mut self, cookie: usize) -> Result<Outcome> {
        while self.operations[cookie].pending {
            self.advance()?;
        }
        Ok(self.operations[cookie].outcome)
    }

    pub fn finish_all(&mut self) -> Result<()> {
        (0..self.operations.len()).try_for_each(|cookie| self.finish(cookie).map(drop))
    }

    /// Starts an operation and waits for it.
    pub fn call(&mut self, call: impl FnOnce(&mut Self, u64) -> Started) -> Result<()> {
        self.start(2 * self.window, call)?;
        self.finish(2 * self.window).map(drop)
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion) -> Result<()> {
        if let Some(error) = completion.error {
            return Err(self.explain(error));
        }
        self.operations[completion.cookie as usize] = Operation {
            pending: false,
            outcome: completion.outcome,
        };
        Ok(())
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        if !self.engine.progress() {
            return Ok(false);
        }
        while let Some(event) = self.engine.next_event() {
            match event {
                Event::Completed(completion) => {
                    self.idle_since = None;
                    self.complete(completion)?;
                }
                Event::Message(message) => self.arrived.push_back(message),
                // It matters only if something is still awaited from the peer.
                Event::EndpointFailed(_, error) => self.failure = Some(error),
                _ => {}
            }
        }
        Ok(true)
    }

    /// One step of waiting for the peer.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<()> {
        if self.poll()? {
            return Ok(());
        }
        self.idle_polls = self.idle_polls.wrapping_add(1);
        if self.sleeps || self.idle_polls.is_multiple_of(PATIENCE) {
            self.rest()?;
        }
        Ok(())
    }

    #[cold]
    fn rest(&mut self) -> Result<()> {
        self.channel.check()?;
        if let Some(error) = self.failure.take() {
            return Err(self.explain(error));
        }
        if self.case.style.idle_target
            && self.case.test.is_one_sided()
            && !self.case.test.is_ping_pong()
        {
            ensure!(
                self.idle_since.get_or_insert_with(Instant::now).elapsed() < IDLE_TARGET_LIMIT,
                "this lane needs the target to make progress; leave out -o, or turn progress.background on"
            );
        }
        if self.sleeps {
            self.engine.wait(Some(Duration::from_millis(100)))?;
        }
        Ok(())
    }

    #[cold]
    pub fn explain(&self, error: polyrail::Error) -> Error {
        let by_peer = matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerFailed);
        let cause = by_peer.then(|| self.channel.last_words()).flatten();
        cause.unwrap_or_else(|| error.into())
    }

    /// Serves the peer's operations until it says something.
    pub fn next_message(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = self.channel.try_receive()? {
                return Ok(message);
            }
            if !self.poll()? && self.sleeps {
                self.engine.wait(Some(Duration::from_millis(1)))?;
            }
        }
    }

    /// Waits until the peer is here too.
    pub fn barrier(&mut self) -> Result<()> {
        self.channel.send(&Message::Arrived)?;
        ensure!(
            matches!(self.next_message()?, Message::Arrived),
            out_of_turn()
        );
        Ok(())
    }

    /// Writes this message's content into a slot of `outgoing`.
    pub fn fill(&mut self, slot: usize, number: u64) -> Result<()> {
        pattern::fill(number, &mut self.expected);
        self.outgoing.store(slot, &self.expected)
    }

    /// Makes every byte in a slot of `incoming` wrong for this message.
    pub fn spoil(&mut self, slot: usize, number: u64) -> Result<()> {
        pattern::fill(number, &mut self.expected);
        self.expected.iter_mut().for_each(|byte| *byte = !*byte);
        self.incoming.store(slot, &self.expected)
    }

    /// Fails unless a slot of `incoming` holds this message.
    pub fn check(&mut self, slot: usize, number: u64) -> Result<()> {
        self.incoming.load(slot, &mut self.found)?;
        self.check_found(number)
    }

    pub fn check_found(&mut self, number: u64) -> Result<()> {
        pattern::fill(number, &mut self.expected);
        pattern::compare(number, &self.found, &self.expected)
    }

    /// One line on the lanes in use.
    pub fn lanes(&self) -> String {
        let lanes = self.engine.lanes(self.endpoint).unwrap_or_default().lanes;
        let names = lanes
            .iter()
            .map(|lane| format!("{}/{}", lane.transport, lane.device));
        format!("Lanes: {}", Vec::from_iter(names).join(", "))
    }
}
