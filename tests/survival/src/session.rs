//! Two real workers, with the fuzzer both calling them and tampering with the frames between them.
//!
//! Damaged copies of real frames carry the right secrets and ids, so they reach states that random
//! headers would not, and nothing here needs to know the wire format.

use crate::input::Input;
use crate::wires::{self, BOARD, Board, Frame, NOWHERE};
use polyrail::{
    ActiveMessage, ActiveOptions, Atomic, AtomicOp, ClientOptions, Config, Context, Endpoint,
    Listener, Memory, Permissions, RemoteKey, Request, Worker,
};
use polyrail_plugin_api::{ListenerId, MAX_HEADER, MIN_PAYLOAD, entry};
use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

const SIZES: &[usize] = &[
    0,
    1,
    8,
    100,
    MIN_PAYLOAD,
    MIN_PAYLOAD + 1,
    1500,
    5000,
    40_000,
];
const REGION: usize = 8192;
const MAX_STEPS: usize = 200;
/// Enough progress calls for any handshake.
const ROUNDS: usize = 12;

thread_local! {
    static CONTEXT: Context = {
        let mut config = Config::defaults();
        // A session is replayed frame by frame, on a board that belongs to this thread.
        config.set("progress.background", "false").unwrap();
        for (key, value) in [("modules", "wires"), ("log", "error"), ("rendezvous.threshold", "2k")] {
            config.set(key, value).unwrap();
        }
        Context::with_modules(config, &[("wires", entry!(wires::module))]).unwrap()
    };
}

/// How the requests of a run ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Those that succeeded.
    pub succeeded: usize,
    /// Those that failed.
    pub failed: usize,
}

/// Tampers from the first frame on, with workers that meet by address, by listener or both.
pub fn handshake(bytes: &[u8]) -> Tally {
    let (mut session, mut input) = (Session::new(), Input(bytes));
    for _ in 0..MAX_STEPS {
        match input.below(8) {
            _ if input.is_spent() => break,
            0 => session.meet(&mut input),
            1 => session.intrude(&mut input),
            2 => session.operate(&mut input),
            3 | 4 => tamper(&mut input),
            _ => session.advance(&mut input),
        }
    }
    session.end()
}

/// Tampers with the traffic of workers that are connected on two rails.
pub fn frames(bytes: &[u8]) -> Tally {
    let (mut session, mut input) = (Session::new(), Input(bytes));
    for side in [0, 1] {
        session.connect(side);
        session.run(ROUNDS);
    }
    for _ in 0..MAX_STEPS {
        match input.below(8) {
            _ if input.is_spent() => break,
            0..4 => session.operate(&mut input),
            4 | 5 => tamper(&mut input),
            _ => session.advance(&mut input),
        }
    }
    session.end()
}

fn tamper(input: &mut Input) {
    BOARD.with_borrow_mut(|board| {
        let busy = (0..board.ends.len()).filter(|&end| !board.ends[end].inbox.is_empty());
        let busy = Vec::from_iter(busy);
        if busy.is_empty() {
            return;
        }
        let end = input.pick(&busy);
        let other = input.below(board.ends.len());
        let inbox = &mut board.ends[end].inbox;
        let place = input.below(inbox.len());
        let mut frame = inbox[place].clone();
        match input.below(12) {
            0 => return board.cut(end),
            1 => return drop(inbox.remove(place)),
            2 => return inbox.swap(0, place),
            3 => return inbox.push_back(frame),
            4 => return board.ends[other].inbox.push_back(frame),
            5 => frame.payload.resize(input.below(MIN_PAYLOAD + 1), 0),
            6 => input.damage(&mut frame.payload),
            7 => frame.header = input.bytes(MAX_HEADER).to_vec(),
            8 => {
                frame.header.resize(MAX_HEADER, 0);
                frame.header[0] = input.byte();
            }
            _ => input.damage(&mut frame.header),
        }
        inbox[place] = within_the_abi(frame);
    });
}

/// Plugins refuse any other lengths.
fn within_the_abi(mut frame: Frame) -> Frame {
    let length = frame.header.len().clamp(1, MAX_HEADER);
    frame.header.resize(length, 0);
    frame.payload.truncate(MIN_PAYLOAD);
    frame
}

/// Gives whether a request succeeded, once it has ended.
type Pending = Box<dyn FnMut() -> Option<bool>>;

fn pending<B: Send>(request: Request<B>) -> Pending {
    let mut request = Some(request);
    Box::new(move || Some(request.take_if(Request::is_done)?.wait().is_ok()))
}

struct Side {
    endpoints: Vec<Endpoint>,
    messages: Rc<RefCell<Vec<ActiveMessage>>>,
    worker: Worker,
    /// Whether it has accepted a client, which may be itself.
    accepted: bool,
}

struct Session {
    /// Those that name a peer, and so must end when it is lost.
    tied: Vec<Pending>,
    /// Those that may wait until the worker is closed.
    loose: Vec<Pending>,
    listener: Listener,
    sides: [Side; 2],
    key: RemoteKey,
    _memory: Memory,
    tally: Tally,
}

impl Session {
    fn new() -> Self {
        BOARD.set(Board::default());
        let context = CONTEXT.with(Context::clone);
        let sides = [(); 2].map(|()| {
            let (worker, messages) = (
                Worker::new(&context).unwrap(),
                Rc::<RefCell<Vec<_>>>::default(),
            );
            let kept = messages.clone();
            let keep = move |message| kept.borrow_mut().push(message);
            worker.on_message(0, 16, keep).unwrap();
            Side {
                endpoints: Vec::new(),
                messages,
                worker,
                accepted: false,
            }
        });
        let memory = context
            .register(vec![0; REGION], Permissions::READ_WRITE)
            .unwrap();
        Self {
            tied: Vec::new(),
            loose: Vec::new(),
            listener: sides[0].worker.listen(NOWHERE).unwrap(),
            key: sides[0].worker.remote_key(&memory.packed_key()).unwrap(),
            sides,
            _memory: memory,
            tally: Tally::default(),
        }
    }

    fn connect(&mut self, side: usize) {
        let address = self.sides[1 - side].worker.address().clone();
        let Side {
            worker, endpoints, ..
        } = &mut self.sides[side];
        if let Ok(endpoint) = worker.connect(&address) {
            self.tied.push(pending(endpoint.send(0, "first")));
            endpoints.push(endpoint);
        }
    }

    fn meet(&mut self, input: &mut Input) {
        let index = input.below(2);
        let Side {
            worker,
            endpoints,
            accepted,
            ..
        } = &mut self.sides[index];
        match input.below(4) {
            0 => self.connect(index),
            1 => endpoints.extend(worker.connect_to(NOWHERE, ClientOptions::default())),
            2 => endpoints.extend(
                self.listener
                    .try_next()
                    .and_then(|it| worker.accept(it).ok())
                    .inspect(|_| *accepted = true),
            ),
            _ => drop(self.listener.try_next()),
        }
    }

    /// Connects as no worker would.
    fn intrude(&mut self, input: &mut Input) {
        BOARD.with_borrow_mut(|board| {
            let direct = (input.below(board.backlogs.len()), ListenerId::NONE);
            let (interface, listener) = input.pick(&[direct, board.listener.unwrap()]);
            let end = board.join(interface, listener).unwrap();
            let (header, payload) = (input.bytes(MAX_HEADER).to_vec(), input.bytes(255).to_vec());
            let frame = within_the_abi(Frame { header, payload });
            board.ends[end ^ 1].inbox.push_back(frame);
        });
    }

    fn operate(&mut self, input: &mut Input) {
        let Side {
            worker,
            endpoints,
            messages,
            ..
        } = &mut self.sides[input.below(2)];
        let (kind, tag) = (input.below(18), input.below(2) as u64);
        let (bytes, key) = (vec![7; input.pick(SIZES)], &self.key);
        let index = input.below(endpoints.len());
        let Some(endpoint) = endpoints.get(index) else {
            return;
        };
        let add = Atomic::u64(AtomicOp::Add, 1);
        let plain = ActiveOptions::default();
        let request = match kind {
            0 | 1 => return self.loose.push(pending(worker.receive(0, tag, bytes))),
            2 | 3 => pending(endpoint.send(tag, bytes)),
            4 => pending(endpoint.send_sync(tag, bytes)),
            5 => {
                let options = input.pick(&[plain.with_reply(), plain.eager(), plain.rendezvous()]);
                let header = vec![3; input.pick(SIZES)];
                pending(endpoint.send_active(tag as u32, &header, bytes, options))
            }
            6 => {
                let Some(message) = messages.borrow_mut().pop() else {
                    return;
                };
                // Reading them lets the sanitizer check the bounds.
                std::hint::black_box(
                    [message.header(), message.data().unwrap_or_default()].concat(),
                );
                let reply = message
                    .reply_endpoint()
                    .map(|sender| sender.send(0, "reply"));
                self.tied.extend(reply.map(pending));
                match tag {
                    0 => pending(message.receive(bytes)),
                    _ => return,
                }
            }
            7 => match worker.claim(0, 0) {
                Some(message) if tag == 0 => pending(message.receive(bytes)),
                _ => return,
            },
            8 => pending(endpoint.send_stream(bytes)),
            9 if tag == 0 => return self.loose.push(pending(endpoint.receive_stream(bytes))),
            9 => {
                return self
                    .loose
                    .push(pending(endpoint.receive_stream_exact(bytes)));
            }
            10 => return drop(endpoint.take_stream_chunk()),
            11 => pending(endpoint.put(key, 8, bytes)),
            12 => pending(endpoint.get(key, 8, bytes)),
            13 if tag == 0 => pending(endpoint.atomic(key, 0, add)),
            13 => pending(endpoint.fetch_atomic(key, 0, add)),
            14 if tag == 0 => pending(endpoint.flush()),
            14 => pending(worker.flush()),
            15 => return worker.fence(),
            16 if tag == 0 => return drop(worker.receive(0, 0, bytes)),
            16 => return drop(endpoint.get(key, 0, bytes)),
            _ => match input.below(8) {
                0 => pending(endpoints.remove(index).close()),
                1 => return endpoints.remove(index).close_by_force(),
                _ => return drop(endpoint.lanes()),
            },
        };
        self.tied.push(request);
    }

    /// Lets one side have some frames.
    fn advance(&mut self, input: &mut Input) {
        let worker = &self.sides[input.below(2)].worker;
        let (allowance, placing) = (input.pick(&[0, 1, 2, 100]), input.below(4) == 0);
        BOARD.with_borrow_mut(|board| (board.allowance, board.placing) = (allowance, placing));
        poll_everything(worker);
    }

    fn run(&mut self, rounds: usize) {
        BOARD.with_borrow_mut(|board| board.allowance = usize::MAX);
        for _ in 0..rounds {
            self.sides
                .iter()
                .for_each(|side| poll_everything(&side.worker));
        }
    }

    fn end(mut self) -> Tally {
        self.run(ROUNDS);
        BOARD.with_borrow_mut(|board| {
            board.down = true;
            (0..board.ends.len()).for_each(|end| board.cut(end));
        });
        let start = Instant::now();
        while !self.tally.take_ended(&mut self.tied) {
            self.run(1);
            // A worker that met itself keeps that lane, so its sends end only when they are taken.
            for side in self.sides.iter().filter(|side| side.accepted) {
                while side.worker.claim(0, 0).is_some() {}
                side.messages.take();
                for endpoint in &side.endpoints {
                    while let Ok(Some(_)) = endpoint.take_stream_chunk() {}
                }
            }
            assert!(
                start.elapsed() < Duration::from_secs(30),
                "a request outlived every connection"
            );
        }
        let Self {
            sides,
            mut loose,
            mut tally,
            ..
        } = self;
        drop(sides);
        assert!(
            tally.take_ended(&mut loose),
            "a request outlived its worker"
        );
        tally
    }
}

/// Arming has the next progress call poll every interface, whatever the clock says.
fn poll_everything(worker: &Worker) {
    worker.arm().unwrap();
    worker.progress();
}

impl Tally {
    /// Says whether they have all ended.
    fn take_ended(&mut self, requests: &mut Vec<Pending>) -> bool {
        requests.retain_mut(|request| {
            let outcome = request();
            self.succeeded += usize::from(outcome == Some(true));
            self.failed += usize::from(outcome == Some(false));
            outcome.is_none()
        });
        requests.is_empty()
    }
}
