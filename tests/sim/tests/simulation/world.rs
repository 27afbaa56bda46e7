//! The workers, their pending operations, and the rule that each ends exactly once.

use super::clock;
use super::faults::Faults;
use super::memory::{Access, Memories};
use super::messages::Post;
use super::setup::Setup;
use super::streams::Pipe;
use fastrand::Rng;
use polyrail::raw::{Buffer, Completion, EndpointId, Engine, Event, Operation, Started};
use polyrail::{Address, Error};
use polyrail_sim::Network;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

/// Every payload is a slice of these bytes.
pub static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 4 << 20];
    Rng::with_seed(1).fill(&mut bytes);
    bytes
});
/// Overwrites a buffer whose operation has ended, so that any later use of it shows.
static SPENT: [u8; 1 << 20] = [0xdd; 1 << 20];

/// From one worker to another.
pub type Pair = (usize, usize);

pub struct Node {
    pub engine: Engine,
    pub address: Address,
    pub interfaces: Range<usize>,
    pub alive: bool,
    /// It has begun to stop, and waits for its peers' sides to have what it sent.
    pub stopping: bool,
    /// The step until which it makes no call.
    pub computing_until: u64,
}

/// An endpoint. The first of each pair also serves its stream.
#[derive(Clone, Copy)]
pub struct End {
    pub pair: Pair,
    pub id: EndpointId,
    pub open: bool,
    pub failed: bool,
    /// A flush of it has failed, which may have been the one report of a loss.
    pub warned: bool,
}

#[derive(Debug)]
pub enum What {
    Send(usize),
    Receive(usize),
    Fetch(usize),
    StreamSend(Pair),
    StreamReceive(Pair),
    Access(Pair, Access),
    /// By index among the endpoints. A flush comes with the letters that had been sent by then.
    Close(usize),
    Flush(usize, Vec<usize>),
}

pub struct Pending {
    pub node: usize,
    pub what: What,
    pub bytes: Vec<u8>,
    operation: Option<Operation>,
    pub cancelled: bool,
}

pub struct World {
    pub setup: Setup,
    pub rng: Rng,
    pub verbose: bool,
    pub steps: u64,
    pub nodes: Vec<Node>,
    pub ends: Vec<End>,
    pub pending: BTreeMap<u64, Pending>,
    pub post: Post,
    pub pipes: BTreeMap<Pair, Pipe>,
    pub memories: Memories,
    pub faults: Faults,
    pub network: Network,
    last_cookie: u64,
    spent: Vec<(u64, Vec<u8>)>,
    digest: DefaultHasher,
}

impl Drop for World {
    /// A worker that stops may wait for the others, which nothing progresses after a failure.
    fn drop(&mut self) {
        std::mem::forget(std::mem::take(&mut self.nodes));
    }
}

impl World {
    pub fn new(setup: Setup) -> Self {
        clock::stop(setup.crowded);
        let network = Network::new();
        let nodes = Vec::from_iter((0..setup.workers).map(|index| {
            let (engine, interfaces) = setup.worker(&network, index);
            Node {
                address: engine.address().clone(),
                engine,
                interfaces,
                alive: true,
                stopping: false,
                computing_until: 0,
            }
        }));
        let mut world = Self {
            rng: Rng::with_seed(setup.seed),
            verbose: false,
            steps: 0,
            memories: Memories::new(&nodes),
            nodes,
            ends: Vec::new(),
            pending: BTreeMap::new(),
            post: Post::default(),
            pipes: BTreeMap::new(),
            faults: Faults::default(),
            network,
            last_cookie: 0,
            spent: Vec::new(),
            digest: DefaultHasher::new(),
            setup,
        };
        for pair in world.pairs() {
            world.accept_active(pair.0);
            world.open(pair);
        }
        world
    }

    pub fn pairs(&self) -> Vec<Pair> {
        let count = self.nodes.len();
        Vec::from_iter((0..count * count).map(|index| (index / count, index % count)))
    }

    /// The index of a pair's first endpoint.
    pub fn first_end(&self, (from, to): Pair) -> usize {
        from * self.nodes.len() + to
    }

    /// The oldest of a pair's endpoints that is open, or else the first.
    pub fn open_end(&self, pair: Pair) -> usize {
        let found = self
            .ends
            .iter()
            .position(|end| end.pair == pair && end.open);
        found.unwrap_or(self.first_end(pair))
    }

    pub fn note(&self, line: impl FnOnce(&Self) -> String) {
        if self.verbose {
            eprintln!("{:5} {}", self.steps, line(self));
        }
    }

    /// A length up to `most`, more often short than long.
    pub fn length(&mut self, most: usize) -> usize {
        let limit = match self.rng.u8(..100) {
            0..5 => 0,
            5..55 => 64,
            55..85 => 3000,
            85..98 => 40_000,
            _ => most,
        };
        self.rng.usize(..=limit.min(most))
    }

    pub fn open(&mut self, pair: Pair) {
        self.note(|_| format!("endpoint {} joins {pair:?}", self.ends.len()));
        let address = self.nodes[pair.1].address.clone();
        let id = self.nodes[pair.0].engine.connect(&address).unwrap();
        self.ends.push(End {
            pair,
            id,
            open: true,
            failed: false,
            warned: false,
        });
    }

    /// Starts an operation on `bytes`, now and then as a gather list, and gives its cookie.
    pub fn start(
        &mut self,
        node: usize,
        what: What,
        mut bytes: Vec<u8>,
        call: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> u64 {
        self.last_cookie += 1;
        let (cookie, data, length) = (self.last_cookie, bytes.as_mut_ptr(), bytes.len());
        self.note(|_| format!("{node} starts #{cookie} {what:?} of {length} bytes"));
        let count = if self.rng.u8(..8) == 0 { 6 } else { 0 };
        let mut cuts = Vec::from_iter((0..count).map(|_| self.rng.usize(..=length)));
        cuts.extend([0, length]);
        cuts.sort_unstable();
        let piece = |cut: &[usize]| (data.wrapping_add(cut[0]).cast_const(), cut[1] - cut[0]);
        // SAFETY: the bytes are kept until the workers are gone.
        let buffer = unsafe { Buffer::gather(cuts.windows(2).map(piece)) };
        let pending = Pending {
            node,
            what,
            bytes,
            operation: None,
            cancelled: false,
        };
        let pending = self.pending.entry(cookie).or_insert(pending);
        match call(&mut self.nodes[node].engine, buffer, cookie) {
            Started::Pending(operation) => pending.operation = Some(operation),
            Started::Ended(completion) => self.ended(node, completion),
        }
        self.take_events(node);
        cookie
    }

    fn ended(&mut self, node: usize, completion: Completion) {
        self.note(|_| format!("{node} ends {completion:?}"));
        let (cookie, kind) = (
            completion.cookie,
            completion.error.as_ref().map(Error::kind),
        );
        (self.steps, cookie, kind.map(|kind| kind as u8)).hash(&mut self.digest);
        let mut op = self.pending.remove(&cookie).expect("it ended twice");
        assert!(op.node == node && !completion.buffer_lost);
        match op.what {
            What::Send(letter) => self.sent(letter, &op, &completion),
            What::Receive(receipt) => self.received(receipt, &op, &completion),
            What::Fetch(letter) => self.fetched(letter, &op, &completion),
            What::StreamSend(pair) => self.stream_sent(pair, &op, &completion),
            What::StreamReceive(pair) => self.stream_received(pair, &op, &completion),
            What::Access(pair, ref access) => self.accessed(pair, access, &op, &completion),
            What::Close(end) => self.confirmed(end, self.sent_by(end), &completion),
            What::Flush(end, ref letters) => self.confirmed(end, letters.clone(), &completion),
        }
        let length = op.bytes.len();
        op.bytes.copy_from_slice(&SPENT[..length]);
        self.spent.push((cookie, op.bytes));
    }

    pub fn take_events(&mut self, node: usize) {
        while let Some(event) = self.nodes[node].engine.next_event() {
            match event {
                Event::Completed(completion) => self.ended(node, completion),
                Event::Message(message) => self.active_arrived(node, message),
                Event::EndpointFailed(id, error) => self.endpoint_failed(node, id, &error),
                other => panic!("unexpected {other:?}"),
            }
        }
    }

    pub fn progress(&mut self, node: usize) -> bool {
        let Node {
            engine,
            alive,
            stopping,
            ..
        } = &mut self.nodes[node];
        let (moved, has_stopped) = (*alive && engine.progress(), *stopping && engine.try_stop());
        *stopping &= !has_stopped;
        self.take_events(node);
        let left = self
            .pending
            .iter()
            .find(|(_, op)| op.node == node && has_stopped);
        assert_eq!(left.map(|op| op.0), None, "it outlived its worker");
        moved || has_stopped
    }

    /// One visit of the background thread's, which the program's return may cut short.
    pub fn visit(&mut self, node: usize) {
        let (is_wanted, polls) = (self.rng.bool(), Cell::new(self.rng.u32(1..40)));
        self.note(|_| format!("{node} is visited for up to {} polls", polls.get()));
        let may_stay = || {
            clock::advance(Duration::from_micros(4));
            polls.replace(polls.get() - 1) > 1
        };
        assert!(self.nodes[node].engine.play_background(is_wanted, may_stay));
    }

    /// Stands in for [`progress`](Self::progress), so that the program only takes events.
    fn leave_to_the_thread(&mut self, node: usize) -> bool {
        let traffic = |world: &Self| {
            Vec::from_iter((0..world.setup.devices).map(|it| world.network.counters(it)))
        };
        let before = traffic(self);
        self.visit(node);
        let has_events = self.nodes[node].engine.has_events();
        self.take_events(node);
        has_events || traffic(self) != before
    }

    pub fn cancel(&mut self, cookie: u64) {
        self.note(|_| format!("cancels #{cookie}"));
        if let Some(op) = self.pending.get_mut(&cookie) {
            op.cancelled = true;
            let (node, operation) = (op.node, op.operation.unwrap());
            if !self.nodes[node].engine.cancel_unstarted(operation) {
                self.may_give_back(cookie);
                self.nodes[node].engine.cancel(operation);
            }
            self.take_events(node);
        }
    }

    /// One random act of one worker.
    pub fn step(&mut self) {
        self.steps += 1;
        clock::advance(Duration::from_micros(self.rng.u64(..60)));
        let node = self.rng.usize(..self.nodes.len());
        if !self.nodes[node].alive {
            self.progress(node);
        }
        let is_computing = self.nodes[node].computing_until > self.steps;
        // The thread comes to a program that computes, and now and then between the calls of one that does not.
        let chance = if is_computing { 50 } else { 3 };
        if self.nodes[node].alive && self.setup.background && self.rng.u8(..100) < chance {
            self.visit(node);
        }
        if !self.nodes[node].alive || is_computing {
            return;
        }
        let pair = (node, self.rng.usize(..self.nodes.len()));
        match self.rng.u16(..1000) {
            0..130 => self.send_something(pair),
            130..220 => self.receive_something(node),
            220..250 => self.probe(node),
            250..290 => self.take_held(node),
            290..340 => self.use_stream(pair),
            340..460 => self.use_memory(pair),
            460..480 => self.cancel_something(node),
            480..490 => self.open(pair),
            490..498 => self.close_something(node),
            498..501 => self.nodes[node].computing_until = self.steps + self.rng.u64(..200),
            501..516 => self.strike(pair),
            516..526 => self.flush_something(node),
            526..530 if self.setup.reconnects => self.close_pair(pair),
            _ => drop(self.progress(node)),
        }
    }

    fn cancel_something(&mut self, node: usize) {
        // The models of streams and memory count on every operation's taking effect.
        let cancellable = |op: &Pending| {
            op.node == node
                && !matches!(
                    op.what,
                    What::StreamSend(_) | What::Access(..) | What::Flush(..)
                )
        };
        let found = self.pending.iter().filter(|(_, op)| cancellable(op));
        if let Some(cookie) = self.rng.choice(Vec::from_iter(found.map(|op| *op.0))) {
            self.cancel(cookie);
        }
    }

    fn close_something(&mut self, node: usize) {
        let extra = self.pairs().len()..self.ends.len();
        let mine = extra.filter(|&end| self.ends[end].open && self.ends[end].pair.0 == node);
        if let Some(end) = self.rng.choice(Vec::from_iter(mine)) {
            self.close(end);
        }
    }

    pub fn close(&mut self, end: usize) {
        self.ends[end].open = false;
        let End { pair, id, .. } = self.ends[end];
        self.start(pair.0, What::Close(end), Vec::new(), |engine, _, cookie| {
            engine.close(id, cookie)
        });
    }

    /// Closes all of a pair's endpoints in order, often both ways, so that its connections are released.
    fn close_pair(&mut self, pair: Pair) {
        let back = (pair.1, pair.0);
        let is_mutual = self.nodes[back.0].alive && self.rng.u8(..4) > 0;
        self.forget_rails(pair);
        for end in 0..self.ends.len() {
            let End { pair: of, open, .. } = self.ends[end];
            if open && (of == pair || (of == back && is_mutual)) {
                self.close(end);
            }
        }
    }

    fn flush_something(&mut self, node: usize) {
        let mine = (0..self.ends.len())
            .filter(|&end| self.ends[end].open && self.ends[end].pair.0 == node);
        if let Some(end) = self.rng.choice(Vec::from_iter(mine)) {
            let (id, what) = (self.ends[end].id, What::Flush(end, self.sent_by(end)));
            self.start(node, what, Vec::new(), |engine, _, cookie| {
                engine.flush(id, cookie)
            });
        }
    }

    /// Lets the living workers progress for at least `time`, and then until they are idle.
    pub fn settle(&mut self, time: Duration) {
        // The network refuses sends at random, so one quiet round proves nothing.
        const QUIET_ROUNDS: u32 = 30;
        let (mut passed, mut quiet) = (Duration::ZERO, 0);
        for _ in 0..200_000 {
            self.steps += 1;
            quiet += 1;
            for node in 0..self.nodes.len() {
                let has_moved = match self.setup.unattended && self.nodes[node].alive {
                    true => self.leave_to_the_thread(node),
                    false => self.progress(node),
                };
                if has_moved {
                    quiet = 0;
                }
            }
            let pause = Duration::from_micros(if quiet < QUIET_ROUNDS { 300 } else { 10_000 });
            clock::advance(pause);
            passed += pause;
            if passed >= time && quiet >= QUIET_ROUNDS {
                return;
            }
        }
        panic!("the workers never come to rest");
    }

    /// Receives all that is on its way, makes the last checks, and gives a digest of the run.
    pub fn finish(mut self) -> u64 {
        self.note(|_| "the last checks".to_owned());
        self.heal();
        self.flush_memories();
        while {
            self.settle(Duration::from_millis(50));
            self.collect_messages() | self.collect_streams()
        } {}
        self.settle(Duration::from_secs(1));
        for (cookie, op) in &self.pending {
            let waits = matches!(op.what, What::Receive(_) | What::StreamReceive(_));
            assert!(waits, "#{cookie} {:?} never ended", op.what);
        }
        self.check_streams();
        self.check_memories();
        for cookie in Vec::from_iter(self.pending.keys().copied()) {
            self.cancel(cookie);
        }
        self.check_messages();
        for node in 0..self.nodes.len() {
            if self.nodes[node].alive && self.is_undisturbed(node) {
                assert_eq!(self.nodes[node].engine.counters().unexpected_bytes, 0);
            }
        }
        (0..self.nodes.len()).for_each(|node| self.stop(node));
        self.settle(Duration::from_secs(2));
        assert!(self.pending.is_empty() && self.nodes.iter().all(|node| !node.stopping));
        for (cookie, bytes) in &self.spent {
            let untouched = *bytes == SPENT[..bytes.len()];
            assert!(untouched, "#{cookie}'s buffer was written after its end");
        }
        self.nodes.clear();
        self.memories = Memories::new(&[]);
        for device in 0..self.setup.devices {
            let counted = self.network.counters(device);
            assert_eq!(counted.registrations, counted.deregistrations);
            (counted.messages, counted.message_bytes).hash(&mut self.digest);
        }
        self.digest.finish()
    }
}
