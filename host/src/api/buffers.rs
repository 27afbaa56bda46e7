//! What an operation can own while it runs. Moving any of these leaves its bytes in place.

use super::pieces::Work;
use crate::raw::{Buffer, Reservation};
use crate::{Error, Memory, MemoryType, RemoteKey, Result};
use std::sync::Arc;

/// Bytes to send: `Vec<u8>`, `Box<[u8]>`, `String`, `Arc<[u8]>`, `&'static [u8]`, `&'static str`, a
/// gather list `Vec<Vec<u8>>`, a [`Plain`], a [`Window`], a [`Packed`] or a
/// [`Streamed`](crate::Streamed). The feature `bytes` adds `Bytes` and `BytesMut`.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// fn greet(endpoint: &polyrail::Endpoint, text: impl polyrail::Source) -> polyrail::Result<()> {
///     endpoint.send(7, text).wait()?;
///     Ok(())
/// }
/// greet(&endpoint, "hello")?;
/// greet(&endpoint, vec![b"hel".to_vec(), b"lo".to_vec()])?;
/// # Ok::<(), polyrail::Error>(())
/// ```
pub trait Source: Readable + Send + 'static {}
impl<T: Readable + Send + 'static> Source for T {}

/// Room to receive into, up to its length: `Vec<u8>`, `Box<[u8]>`, a scatter list `Vec<Vec<u8>>`, a
/// [`Plain`], a [`Window`], a [`Packed`] or a [`Streamed`](crate::Streamed). The feature `bytes` adds
/// `BytesMut`.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// endpoint.send(7, "hello").wait()?;
/// let done = worker.receive(7, u64::MAX, vec![vec![0; 3], vec![0; 2]]).wait()?;
/// assert_eq!(done.buffer, [&b"hel"[..], b"lo"]);
/// # Ok::<(), polyrail::Error>(())
/// ```
pub trait Sink: Writable + Send + 'static {}
impl<T: Writable + Send + 'static> Sink for T {}

/// What the worker must keep for an operation, beside its buffer.
pub enum Claim {
    Nothing,
    Bytes(Box<Reserved>),
    Pieces(Work),
}

/// Keeps a memory's other users off a window.
pub struct Reserved {
    reservation: Option<Reservation>,
    /// The window, if an operation writes it.
    written: Option<Window>,
}

impl Reserved {
    /// The operation has ended. What it wrote may now be read, but may yet have to be given back, so
    /// it cannot be changed while this lives.
    pub(super) fn on_end(&mut self, is_buffer_lost: bool) {
        let reservation = self.reservation.take();
        if is_buffer_lost {
            return std::mem::forget(reservation);
        }
        drop(reservation);
        let seal = |it: &Window| it.memory.reserve(it.offset, it.length, false).ok();
        self.reservation = self.written.as_ref().and_then(seal);
    }

    /// For an operation that has nothing to give back.
    pub(super) fn free_at_end(&mut self) {
        self.written = None;
    }
}

pub trait Readable {
    /// Does all that takes the program's code.
    #[inline(always)]
    fn prepare(&mut self) -> Result<Claim> {
        Ok(Claim::Nothing)
    }

    /// Runs none of the program's code, and gives the same bytes each time.
    ///
    /// # Safety
    /// `self` must have been prepared. It must live, and not be used, until the buffer's operation
    /// ends. So must the claim.
    unsafe fn lend(&mut self) -> Result<Buffer> {
        let bytes = self.plain().unwrap_or_default();
        // SAFETY: the caller keeps the owner, which keeps the bytes unchanged.
        Ok(unsafe { host(bytes.as_ptr(), bytes.len()) })
    }

    /// Its bytes, if they are in one place in host memory and need no preparing.
    #[inline(always)]
    fn plain(&self) -> Option<&[u8]> {
        None
    }

    #[inline(always)]
    fn as_window(&self) -> Option<&Window> {
        None
    }
}

pub trait Writable {
    /// As [`Readable::prepare`].
    #[inline(always)]
    fn prepare_mut(&mut self) -> Result<Claim> {
        Ok(Claim::Nothing)
    }

    /// # Safety
    /// As for [`Readable::lend`].
    unsafe fn lend_mut(&mut self) -> Result<Buffer> {
        let bytes = self.plain_mut().unwrap_or_default();
        // SAFETY: the caller keeps the bytes' only owner.
        Ok(unsafe { host(bytes.as_mut_ptr(), bytes.len()) })
    }

    /// As [`Readable::plain`].
    #[inline(always)]
    fn plain_mut(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Follows a success, unless its bytes are [plain](Self::plain_mut).
    #[inline(always)]
    fn filled(&mut self, _length: usize) {}

    /// Whether what it has received can be read from it again.
    #[inline(always)]
    fn keeps_bytes(&self) -> bool {
        true
    }

    #[inline(always)]
    fn as_window(&self) -> Option<&Window> {
        None
    }
}

/// A vector of a length that the program or a peer chose.
pub(super) fn zeroed(length: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(length).map_err(|()| cannot_allocate(length))
}

#[cold]
fn cannot_allocate(length: usize) -> Error {
    let cause = std::io::Error::from(std::io::ErrorKind::OutOfMemory);
    Error::system(&format!("cannot allocate {length} bytes"), cause)
}

/// # Safety
/// As for [`Buffer::new`].
#[inline(always)]
pub(super) unsafe fn host(data: *const u8, length: usize) -> Buffer {
    // SAFETY: the caller's promise.
    unsafe { Buffer::on_host(data, length) }
}

macro_rules! readable {
    ($($owner:ty),*) => {$(
        impl Readable for $owner {
            #[inline(always)]
            fn plain(&self) -> Option<&[u8]> {
                Some(self[..].as_ref())
            }
        }
    )*};
}

macro_rules! writable {
    ($($owner:ty),*) => {$(
        impl Writable for $owner {
            #[inline(always)]
            fn plain_mut(&mut self) -> Option<&mut [u8]> {
                Some(self)
            }
        }
    )*};
}

readable!(
    Vec<u8>,
    Box<[u8]>,
    String,
    Arc<[u8]>,
    &'static [u8],
    &'static str
);
writable!(Vec<u8>, Box<[u8]>);
#[cfg(feature = "bytes")]
readable!(bytes::Bytes, bytes::BytesMut);
#[cfg(feature = "bytes")]
writable!(bytes::BytesMut);

/// Numbers, or any other `bytemuck::Pod` values, as the bytes that they are in memory. Lengths in
/// results still count bytes.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// use polyrail::Plain;
///
/// endpoint.send(7, Plain(vec![1.5_f32, 2.5])).wait()?;
/// let done = worker.receive(7, u64::MAX, Plain(vec![0.0_f32; 2])).wait()?;
/// assert_eq!((done.buffer.0, done.length), (vec![1.5, 2.5], 8));
/// # Ok::<(), polyrail::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plain<T>(pub Vec<T>);

impl<T: bytemuck::Pod> Readable for Plain<T> {
    #[inline(always)]
    fn plain(&self) -> Option<&[u8]> {
        Some(bytemuck::try_cast_slice(&self.0).unwrap_or_default())
    }
}

impl<T: bytemuck::Pod> Writable for Plain<T> {
    #[inline(always)]
    fn plain_mut(&mut self) -> Option<&mut [u8]> {
        Some(bytemuck::try_cast_slice_mut(&mut self.0).unwrap_or_default())
    }
}

impl Readable for Vec<Vec<u8>> {
    unsafe fn lend(&mut self) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        unsafe { self.lend_mut() }
    }
}

impl Writable for Vec<Vec<u8>> {
    unsafe fn lend_mut(&mut self) -> Result<Buffer> {
        let pieces = self
            .iter_mut()
            .map(|piece| (piece.as_mut_ptr().cast_const(), piece.len()));
        // SAFETY: the caller keeps the list, the pieces' only owner.
        let buffer = unsafe { Buffer::try_gather(pieces) }?;
        Ok(buffer.of_type(MemoryType::Host))
    }
}

/// A part of a [`Memory`] as the buffer of an operation, which then needs no registration.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// let memory = context.allocate(4096, polyrail::Permissions::READ_WRITE)?;
/// memory.write(0, b"hello")?;
/// endpoint.send(7, memory.window(0, 5)?).wait()?;
/// assert_eq!(worker.receive(7, u64::MAX, memory.window(64, 5)?).wait()?.length, 5);
/// # Ok::<(), polyrail::Error>(())
/// ```
///
/// Any number of requests may read the same bytes at once. One that writes them needs them to itself
/// from its start to its end, and a request that would break this rule fails at once. What a receive got
/// can be read from its end, and written once its request has said that it ended, or is dropped.
#[derive(Clone, Debug)]
pub struct Window {
    memory: Memory,
    offset: usize,
    length: usize,
}

impl Memory {
    /// `length` bytes from `offset`, to send from or receive into.
    pub fn window(&self, offset: usize, length: usize) -> Result<Window> {
        self.check_bounds(offset, length)?;
        Ok(Window {
            memory: self.clone(),
            offset,
            length,
        })
    }
}

impl Window {
    fn reserve(&self, writes: bool) -> Result<Claim> {
        Ok(Claim::Bytes(Box::new(Reserved {
            reservation: Some(self.memory.reserve(self.offset, self.length, writes)?),
            written: writes.then(|| self.clone()),
        })))
    }

    /// Refuses a put or get between this window and some of its own bytes.
    pub(super) fn check_apart(&self, key: &RemoteKey, offset: usize) -> Result<()> {
        if key.region_id() == self.memory.region_id() && offset.abs_diff(self.offset) < self.length
        {
            return Err(Error::invalid(
                "the source and the target are overlapping parts of one memory; copy through another buffer",
            ));
        }
        Ok(())
    }
}

impl Readable for Window {
    fn as_window(&self) -> Option<&Window> {
        Some(self)
    }

    fn prepare(&mut self) -> Result<Claim> {
        self.reserve(false)
    }

    unsafe fn lend(&mut self) -> Result<Buffer> {
        let data = self.memory.as_ptr().wrapping_add(self.offset);
        // SAFETY: the range was checked, and the caller keeps the memory and the reservation.
        Ok(unsafe { Buffer::new(data, self.length) }.within(&self.memory))
    }
}

impl Writable for Window {
    fn as_window(&self) -> Option<&Window> {
        Some(self)
    }

    fn prepare_mut(&mut self) -> Result<Claim> {
        self.reserve(true)
    }

    unsafe fn lend_mut(&mut self) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        unsafe { self.lend() }
    }
}

/// A value that can be sent in a [`Packed`], which has an example.
pub trait Pack {
    /// Appends the value's bytes.
    fn pack(&self, bytes: &mut Vec<u8>);

    /// How many bytes to reserve before [`pack`](Self::pack). If there is no memory for them the send
    /// fails, whereas a vector that cannot grow inside `pack` aborts the process.
    fn packed_size_hint(&self) -> usize {
        0
    }
}

/// A value that can be received into in a [`Packed`], which has an example.
pub trait Unpack {
    /// The most bytes that it takes.
    fn capacity(&self) -> usize;
    /// Takes the bytes of a receive that succeeded.
    fn unpack(&mut self, bytes: &[u8]);
}

/// A value with its own wire form. It is packed whole when its operation starts, or unpacked when
/// the result is taken. For a long one, see [`Streamed`](crate::Streamed).
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// # let endpoint = worker.connect(worker.address())?;
/// use polyrail::{Pack, Packed, Unpack};
///
/// struct Name(String);
///
/// impl Pack for Name {
///     fn pack(&self, bytes: &mut Vec<u8>) {
///         bytes.extend(self.0.bytes());
///     }
/// }
///
/// impl Unpack for Name {
///     fn capacity(&self) -> usize {
///         64
///     }
///     fn unpack(&mut self, bytes: &[u8]) {
///         self.0 = String::from_utf8_lossy(bytes).into();
///     }
/// }
///
/// endpoint.send(7, Packed::new(Name("rail".into()))).wait()?;
/// let done = worker.receive(7, u64::MAX, Packed::new(Name(String::new()))).wait()?;
/// assert_eq!(done.buffer.into_inner().0, "rail");
/// # Ok::<(), polyrail::Error>(())
/// ```
#[derive(Debug)]
pub struct Packed<T> {
    value: T,
    bytes: Vec<u8>,
}

impl<T> Packed<T> {
    /// Wraps a value.
    pub fn new(value: T) -> Self {
        Self {
            value,
            bytes: Vec::new(),
        }
    }

    /// Gives the value back.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T: Pack> Readable for Packed<T> {
    fn prepare(&mut self) -> Result<Claim> {
        let length = self.value.packed_size_hint();
        self.bytes.clear();
        (self.bytes.try_reserve_exact(length)).map_err(|_| cannot_allocate(length))?;
        self.value.pack(&mut self.bytes);
        Ok(Claim::Nothing)
    }

    unsafe fn lend(&mut self) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        unsafe { self.bytes.lend() }
    }
}

impl<T: Unpack> Writable for Packed<T> {
    fn prepare_mut(&mut self) -> Result<Claim> {
        let length = self.value.capacity();
        let more = length.saturating_sub(self.bytes.len());
        (self.bytes.try_reserve_exact(more)).map_err(|_| cannot_allocate(length))?;
        self.bytes.resize(length, 0);
        Ok(Claim::Nothing)
    }

    unsafe fn lend_mut(&mut self) -> Result<Buffer> {
        // SAFETY: the caller's promise.
        unsafe { self.bytes.lend_mut() }
    }

    fn filled(&mut self, length: usize) {
        self.value.unpack(&self.bytes[..length]);
    }
}
