//! The owner of a set of connections, and of all that is matched on them.

use super::buffers::Sink;
use super::calls::Receive;
use super::core::{Core, Handle, stopped};
use super::mode::{Handler, Holds, Local, Mode, Shared};
use super::waiting::Patience;
use super::{ActiveMessage, Done, Endpoint, Message, Received, Request};
use crate::raw::{Engine, Probed};
use crate::{Address, Context, Counters, Memory, RemoteKey, Result, Signal};
use std::os::fd::{AsFd, AsRawFd};
use std::{fmt, future::poll_fn, task::Waker, time::Duration};

/// How often a sleeper looks at a word, which a local peer can change without waking anybody.
const WORD_NAP: Duration = Duration::from_micros(200);

/// Sends and receives for one thread, or as `Worker<Shared>` for many. Workers share no lock.
///
/// ```
/// let worker = polyrail::Worker::new(&polyrail::Context::new()?)?;
/// let endpoint = worker.connect(worker.address())?;
/// endpoint.send_blocking(7, b"hello")?;
/// assert_eq!(worker.receive(7, u64::MAX, vec![0; 5]).wait()?.buffer, b"hello");
/// # Ok::<(), polyrail::Error>(())
/// ```
///
/// Requests end and handlers run only while the program calls [`progress`](Self::progress) or waits.
/// Dropping the worker closes its connections in order and ends its requests. That blocks until each
/// living peer's side has the sends that had completed.
pub struct Worker<M: Mode = Local> {
    pub(super) core: Handle<M>,
    address: Address,
    context: Context,
}

impl Worker<Local> {
    /// Makes a worker for this thread.
    pub fn new(context: &Context) -> Result<Self> {
        Self::open(context)
    }
}

impl Worker<Shared> {
    /// Makes a worker that any thread may use, as it may its endpoints and requests.
    pub fn shared(context: &Context) -> Result<Self> {
        Self::open(context)
    }
}

fn info(probed: Probed) -> Received {
    Received {
        length: probed.length,
        tag: probed.tag,
    }
}

impl<M: Mode> Worker<M> {
    fn open(context: &Context) -> Result<Self> {
        let engine = Engine::new(context)?;
        Ok(Self {
            address: engine.address().clone(),
            context: context.clone(),
            core: Handle::new(engine),
        })
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// What a peer needs to reach it.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Counts of what it has seen.
    pub fn counters(&self) -> Counters {
        self.core.peek(|core| core.engine.counters())
    }

    /// Makes an endpoint to a worker. Endpoints to one worker share connections, which open on
    /// first use. It fails at once, naming each candidate, if nothing could lead there.
    pub fn connect(&self, address: &Address) -> Result<Endpoint<M>> {
        Endpoint::open(&self.core, |engine| engine.connect(address))
    }

    /// Receives the oldest message, from any peer, whose tag equals `tag` in the bits of `mask`.
    #[inline]
    pub fn receive<B: Sink>(&self, tag: u64, mask: u64, buffer: B) -> Request<B, M> {
        self.core.start_into(buffer, Receive { tag, mask })
    }

    /// As [`receive`](Self::receive), and waits.
    #[inline]
    pub fn receive_blocking(&self, tag: u64, mask: u64, bytes: &mut [u8]) -> Result<Received> {
        self.core.run_into(bytes, Receive { tag, mask })
    }

    /// Waits for a message that no posted receive wants, and receives it into a vector of its own
    /// length. One of over `limit` bytes is discarded, and gives
    /// [`Truncated`](crate::ErrorKind::Truncated). Dropping the future loses no message.
    pub async fn receive_vec(&self, tag: u64, mask: u64, limit: usize) -> Result<Done<Vec<u8>>> {
        let claim = |core: &mut Core<M>, waker: Option<&Waker>| {
            let probed = core.engine.probe(tag, mask, true).map(Ok);
            if probed.is_none() {
                core.wake_on_any_move(waker);
            }
            probed.or_else(|| core.closed.then(|| Err(stopped())))
        };
        let probed = poll_fn(|context| self.core.poll_fairly(context, claim)).await?;
        let message = Message::new(&self.core, probed.message, info(probed));
        Ok(message.receive_vec(limit).await?)
    }

    /// Finds the message that a receive would match now. This does not progress the worker.
    pub fn probe(&self, tag: u64, mask: u64) -> Option<Received> {
        self.core
            .peek(|core| core.engine.probe(tag, mask, false))
            .map(info)
    }

    /// As [`probe`](Self::probe), and takes the message so that nothing else matches it.
    pub fn claim(&self, tag: u64, mask: u64) -> Option<Message<M>> {
        let probed = self.core.peek(|core| core.engine.probe(tag, mask, true))?;
        Some(Message::new(&self.core, probed.message, info(probed)))
    }

    /// Has progress call `handler` for each active message sent to `id`, with its data aligned to
    /// a power of two. A message with no handler is counted and dropped.
    ///
    /// Handlers run one at a time and in order. They may make any call, but no other handler runs
    /// while one waits. A panic in one is logged, and it gets the next message all the same.
    pub fn on_message<F: FnMut(ActiveMessage<M>) + 'static>(
        &self,
        id: u32,
        alignment: usize,
        handler: F,
    ) -> Result<()>
    where
        M: Holds<F>,
    {
        self.core
            .peek(|core| match core.inboxes.contains_key(&id) {
                true => Err(super::inbox::taken(id)),
                false => core.engine.accept_active(id, alignment),
            })?;
        let handler = Handler::new(handler);
        let _earlier = self.core.peek(|core| {
            core.copied.prepare_for(alignment);
            core.handlers.messages.insert(id, handler)
        });
        Ok(())
    }

    /// Undoes [`on_message`](Self::on_message).
    pub fn remove_handler(&self, id: u32) {
        let _handler = self.core.peek(|core| {
            if !core.inboxes.contains_key(&id) {
                core.engine.ignore_active(id);
            }
            core.handlers.messages.remove(id)
        });
    }

    /// An endpoint whose stream has bytes to read; it is reported again when more arrive. Dropping
    /// the result leaves the endpoint open.
    pub fn next_ready_stream(&self) -> Option<Endpoint<M>> {
        Some(Endpoint::borrowed(
            &self.core,
            self.core.peek(|core| core.engine.next_ready_stream())?,
        ))
    }

    /// Reads a key that a peer got from [`Memory::packed_key`].
    pub fn remote_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        self.core.peek(|core| core.engine.remote_key(packed))
    }

    /// Orders one-sided operations: on each endpoint, those started so far take effect before any
    /// started later. A message never overtakes an earlier put, with or without it.
    pub fn fence(&self) {
        self.core.with(|core| core.engine.fence());
    }

    /// Flushes every endpoint that has been used. It fails if one has failed with completed sends that
    /// may not have arrived, and no flush or close has said so.
    pub fn flush(&self) -> Request<(), M> {
        self.core
            .start_with(|engine, cookie| engine.flush_all(cookie))
    }

    /// Moves whatever can move without waiting and runs handlers. Says whether anything happened.
    #[inline]
    pub fn progress(&self) -> bool {
        self.core.progress()
    }

    /// Progresses, sleeping meanwhile, until something happens or a [`Signal`] is raised. Gives
    /// `false` if the time passed first.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        let before = self.core.peek(|core| core.moves);
        let patience = Patience {
            spin: Duration::ZERO,
            ..Patience::limited(timeout)
        };
        let happened = self
            .core
            .block(patience, |core: &mut Core<M>, waker: Option<&Waker>| {
                core.wake_on_any_move(waker);
                (std::mem::take(&mut core.signalled) || core.moves != before).then_some(())
            });
        happened.is_some()
    }

    /// Progresses until the aligned 64-bit word at `offset` differs from `old`, and gives it, or
    /// `None` if the time passed first.
    pub fn wait_for_change(
        &self,
        memory: &Memory,
        offset: usize,
        old: u64,
        timeout: Option<Duration>,
    ) -> Result<Option<u64>> {
        let patience = Patience {
            nap: Some(WORD_NAP),
            ..Patience::limited(timeout)
        };
        let changed = |_: &mut Core<M>, _: Option<&Waker>| {
            Some(memory.load(offset)).filter(|word| *word != Ok(old))
        };
        self.core.block(patience, changed).transpose()
    }

    /// A handle that wakes this worker from any thread.
    pub fn signal(&self) -> Signal {
        self.core.peek(|core| core.engine.signal())
    }

    /// The one descriptor to wait on after [`arm`](Self::arm), level- or edge-triggered.
    pub fn descriptor(&self) -> Result<impl AsFd + AsRawFd + Send + Sync + use<M>> {
        self.core.peek(|core| core.engine.shared_descriptor())
    }

    /// Prepares to sleep. After `true`, the descriptor becomes readable when there is work, even if
    /// other calls follow. After `false` there is work or a signal now: progress first.
    pub fn arm(&self) -> Result<bool> {
        self.core.with(|core| {
            Ok(core.arm(Engine::arm_lastingly)? & !std::mem::take(&mut core.signalled))
        })
    }
}

impl<M: Mode> Drop for Worker<M> {
    fn drop(&mut self) {
        // Handlers may hold endpoints, which hold the core.
        let _handlers = self.core.with(|core| {
            core.stop();
            core.watcher = None;
            std::mem::take(&mut core.handlers)
        });
    }
}

impl<M: Mode> fmt::Debug for Worker<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_tuple("Worker")
            .field(&self.address)
            .finish()
    }
}
