//! Values that are packed or unpacked piece by piece, so that their bytes are never whole in memory.

use super::buffers::{Claim, Readable, Writable};
use super::core::{Core, Handle, Later};
use super::handlers::contain;
use super::mode::Mode;
use crate::raw::{Buffer, Completion, Piece};
use crate::{Error, ErrorKind, Result};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{collections::VecDeque, fmt, io};

/// A value that can be sent in a [`Streamed`], which has an example.
pub trait PackPieces {
    /// The length of the whole message.
    fn length(&self) -> usize;
    /// Fills all of `piece` with the bytes from `offset`. Pieces come in order. An error fails the
    /// send and its receive.
    fn pack_piece(&mut self, offset: usize, piece: &mut [u8]) -> io::Result<()>;
}

/// A value that can be received into in a [`Streamed`], which has an example.
pub trait UnpackPieces {
    /// The most bytes that it takes.
    fn capacity(&self) -> usize;
    /// Takes the bytes from `offset`. Pieces come in order. An error fails the receive, and the send
    /// if that has not ended.
    fn unpack_piece(&mut self, offset: usize, piece: &[u8]) -> io::Result<()>;
}

/// A value that is packed or unpacked in pieces while its tagged or active message travels.
///
/// ```
/// use polyrail::{PackPieces, Streamed, UnpackPieces};
///
/// struct Ones(usize);
///
/// impl PackPieces for Ones {
///     fn length(&self) -> usize {
///         self.0
///     }
///     fn pack_piece(&mut self, _offset: usize, piece: &mut [u8]) -> std::io::Result<()> {
///         Ok(piece.fill(1))
///     }
/// }
///
/// struct Sum(usize);
///
/// impl UnpackPieces for Sum {
///     fn capacity(&self) -> usize {
///         usize::MAX
///     }
///     fn unpack_piece(&mut self, _offset: usize, piece: &[u8]) -> std::io::Result<()> {
///         Ok(self.0 += piece.iter().map(|&byte| usize::from(byte)).sum::<usize>())
///     }
/// }
///
/// # let worker = polyrail::Worker::new(&polyrail::Context::new()?)?;
/// # let endpoint = worker.connect(worker.address())?;
/// let receive = worker.receive(7, u64::MAX, Streamed::new(Sum(0)));
/// endpoint.send(7, Streamed::new(Ones(1 << 20))).wait()?;
/// assert_eq!(receive.wait()?.buffer.into_inner().0, 1 << 20);
/// # Ok::<(), polyrail::Error>(())
/// ```
///
/// The value's methods run inside calls on the worker, and may make any call themselves. Such a send
/// always waits for its receive. A receive that is dropped after it has matched takes its message
/// with it, since the bytes are nowhere else.
pub struct Streamed<T> {
    /// The worker has a share while the operation runs.
    value: Arc<Mutex<Option<T>>>,
    length: usize,
}

const PRESENT: &str = "only `into_inner` takes the value";

fn lock<T>(value: &Mutex<T>) -> MutexGuard<'_, T> {
    value.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T> Streamed<T> {
    /// Wraps a value.
    pub fn new(value: T) -> Self {
        Self {
            value: Arc::new(Mutex::new(Some(value))),
            length: 0,
        }
    }

    /// Gives the value back.
    pub fn into_inner(self) -> T {
        lock(&self.value).take().expect(PRESENT)
    }
}

impl<T: Send + 'static> Streamed<T> {
    fn claim(
        &mut self,
        length: fn(&T) -> usize,
        work: fn(&mut T, usize, &mut [u8]) -> io::Result<()>,
    ) -> Result<Claim> {
        self.length = length(lock(&self.value).as_ref().expect(PRESENT));
        let value = self.value.clone();
        Ok(Claim::Pieces(Box::new(move |piece| {
            let offset = piece.offset;
            work(lock(&value).as_mut().expect(PRESENT), offset, piece.bytes())
        })))
    }
}

impl<T: PackPieces + Send + 'static> Readable for Streamed<T> {
    fn prepare(&mut self) -> Result<Claim> {
        self.claim(T::length, T::pack_piece)
    }

    unsafe fn lend(&mut self) -> Result<Buffer> {
        Ok(Buffer::streamed(self.length))
    }
}

impl<T: UnpackPieces + Send + 'static> Writable for Streamed<T> {
    fn prepare_mut(&mut self) -> Result<Claim> {
        self.claim(T::capacity, |value, offset, piece| {
            value.unpack_piece(offset, piece)
        })
    }

    unsafe fn lend_mut(&mut self) -> Result<Buffer> {
        Ok(Buffer::streamed(self.length))
    }

    fn keeps_bytes(&self) -> bool {
        false
    }
}

impl<T> fmt::Debug for Streamed<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Streamed").finish_non_exhaustive()
    }
}

/// Packs or unpacks one piece.
pub type Work = Box<dyn FnMut(&mut Piece) -> io::Result<()> + Send>;

/// An operation's pieces that wait for the program's code.
pub(super) struct Piecework {
    /// It is out of its place while it runs, so that one thread at a time takes pieces, in order.
    work: Option<Work>,
    pieces: VecDeque<Piece>,
    error: Option<Error>,
    /// The operation's end, if that came before the last piece was done.
    end: Option<Completion>,
}

impl Piecework {
    pub fn new(work: Work) -> Self {
        Self {
            work: Some(work),
            pieces: VecDeque::new(),
            error: None,
            end: None,
        }
    }
}

impl<M: Mode> Core<M> {
    pub(super) fn queue_piece(&mut self, piece: Piece) {
        let Some(job) = self.piecework.get_mut(&piece.cookie) else {
            return self.engine.reject_piece(piece);
        };
        if job.pieces.is_empty() {
            self.later.push(Later::Pieces(piece.cookie));
        }
        job.pieces.push_back(piece);
    }

    /// Ends an operation once none of its pieces is left to do.
    pub(super) fn complete_after_pieces(&mut self, mut ended: Completion) {
        if let Some(job) = self.piecework.get_mut(&ended.cookie) {
            if job.work.is_none() || !job.pieces.is_empty() {
                job.end = Some(ended);
                return;
            }
            ended.error = job.error.take().or(ended.error);
            let job = self.piecework.remove(&ended.cookie);
            self.later.push(Later::Drop(Box::new(job)));
        }
        self.complete(ended);
    }

    fn next_piece(&mut self, cookie: u64) -> Option<(Work, Piece, bool)> {
        let job = (self.piecework.get_mut(&cookie)).filter(|job| !job.pieces.is_empty())?;
        Some((
            job.work.take()?,
            job.pieces.pop_front()?,
            job.error.is_some(),
        ))
    }

    fn finish_piece(&mut self, work: Work, piece: Piece, result: Result<()>) {
        self.disarm();
        let job = (self.piecework.get_mut(&piece.cookie)).expect("it waits for its work");
        job.work = Some(work);
        job.error = job.error.take().or(result.err());
        match job.error {
            Some(_) => self.engine.reject_piece(piece),
            None => self.engine.return_piece(piece),
        }
        if let Some(ended) = job.end.take() {
            self.complete_after_pieces(ended);
        }
        self.take_events();
    }
}

impl<M: Mode> Handle<M> {
    pub fn work_on_pieces(&self, cookie: u64) {
        while let Some((mut work, mut piece, has_failed)) = self.enter(|it| it.next_piece(cookie)) {
            let action = "cannot pack or unpack a piece";
            let result = match has_failed {
                true => Ok(()),
                false => contain("packing or unpacking", || {
                    work(&mut piece).map_err(|error| Error::system(action, error))
                })
                .unwrap_or_else(|| {
                    Err(Error::new(
                        ErrorKind::System,
                        format!("{action}: it panicked"),
                    ))
                }),
            };
            self.enter(|core| core.finish_piece(work, piece, result));
        }
    }
}
