//! Datatypes: from a pointer and a count to the engine's buffer.

use crate::abi::*;
use crate::barrier::{barrier, status};
use crate::call::{BYTE, Call};
use crate::pointer::{Data, Handle, Masked, Opaque, Out};
use crate::status::{Failure, Result, fail, invalid};
use parking_lot::RwLock;
use polyrail::MemoryType;
use polyrail::raw::{Buffer, Piece, copy};
use slab::Slab;
use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr::NonNull;

/// Shorter buffers are copied, so their registration is of no use.
pub const MIN_REGISTERED: usize = 1 << 10;

/// A longer message of a generic datatype is packed and unpacked piece by piece.
const LONGEST_WHOLE: usize = 256 << 10;

/// A program can pack something into so many bytes, since UCX gives it no more.
const LEAST_ROOM: usize = 8 << 10;

/// A handle is an index here, since MPICH takes one with bit 31 set for no datatype.
static GENERIC: RwLock<Slab<Generic>> = RwLock::new(Slab::new());

/// What an operation does with its buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

/// One of the program's buffers, as its call gave it.
#[derive(Clone, Copy)]
pub struct Elements {
    pub data: Data,
    pub count: usize,
    pub direction: Direction,
    /// Whether they are a tagged or active message, which may be packed piece by piece.
    pub is_message: bool,
}

impl Elements {
    #[inline(always)]
    pub fn source(data: Data, count: usize) -> Self {
        Self {
            data,
            count,
            direction: Direction::Read,
            is_message: false,
        }
    }

    #[inline(always)]
    pub fn target(data: Data, count: usize) -> Self {
        Self {
            data,
            count,
            direction: Direction::Write,
            is_message: false,
        }
    }

    #[inline(always)]
    pub fn of_message(self) -> Self {
        Self {
            is_message: true,
            ..self
        }
    }
}

/// The size of an element, if the datatype is contiguous.
#[inline(always)]
pub fn element_size(datatype: u64) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

/// The value of `UCS_MEMORY_TYPE_UNKNOWN` differs between versions, and is above all of these.
#[inline(always)]
pub fn memory_type(code: u32) -> MemoryType {
    match code {
        UCS_MEMORY_TYPE_HOST => MemoryType::Host,
        UCS_MEMORY_TYPE_CUDA => MemoryType::Device("cuda"),
        UCS_MEMORY_TYPE_CUDA_MANAGED => MemoryType::Managed("cuda"),
        UCS_MEMORY_TYPE_ROCM => MemoryType::Device("rocm"),
        UCS_MEMORY_TYPE_ROCM_MANAGED => MemoryType::Managed("rocm"),
        _ => MemoryType::Unknown,
    }
}

pub fn memory_code(kind: MemoryType) -> u32 {
    let mut codes = UCS_MEMORY_TYPE_HOST..=UCS_MEMORY_TYPE_ROCM_MANAGED;
    (codes.find(|&code| memory_type(code) == kind)).unwrap_or(UCS_MEMORY_TYPE_HOST)
}

/// The buffer of a call that asks for nothing unusual.
#[inline(always)]
pub fn plain(call: Call, elements: Elements) -> Option<Buffer> {
    let length = element_size(call.datatype().or(BYTE))?.checked_mul(elements.count)?;
    let stated = call.memory_type().get();
    if (elements.data.0.is_null() && length > 0)
        || call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
        || (call.memh().is_present() && (length >= MIN_REGISTERED || call.is_imported()))
        || matches!(
            stated,
            Some(UCS_MEMORY_TYPE_CUDA..=UCS_MEMORY_TYPE_ROCM_MANAGED)
        )
    {
        return None;
    }
    // SAFETY: the program keeps the buffer until the operation ends.
    let buffer = unsafe { Buffer::new(elements.data.0, length) };
    Some(match stated {
        Some(UCS_MEMORY_TYPE_HOST) => buffer.of_type(MemoryType::Host),
        _ => buffer,
    })
}

/// The buffer of any call, and what must live as long as it does.
pub fn any(call: Call, elements: Elements) -> Result<(Buffer, Option<Box<Staging>>)> {
    let datatype = call.datatype().or(BYTE);
    let handle = call.memh().or(Handle::NULL);
    let mapping = handle.optional();
    let locate = |data: Data, length| mapping.map_or(Ok(data.0), |it| it.locate(data, length));
    let buffer = match datatype & UCP_DATATYPE_CLASS_MASK {
        UCP_DATATYPE_CONTIG => {
            let length = contiguous_length(datatype, elements.count)?;
            if elements.data.0.is_null() && length > 0 {
                return Err(invalid(format_args!("a buffer of {length} bytes is NULL")));
            }
            // SAFETY: the program keeps the buffer until the operation ends.
            unsafe { Buffer::new(locate(elements.data, length)?, length) }
        }
        // SAFETY: the program gave `count` pieces, and keeps them until the operation ends.
        UCP_DATATYPE_IOV => unsafe {
            let pieces = elements.data.slice::<Iov>(elements.count)?.iter();
            for piece in pieces.clone() {
                locate(piece.buffer, piece.length)?;
            }
            let here = |it: &Iov| locate(it.buffer, it.length).unwrap_or(it.buffer.0);
            Buffer::try_gather(pieces.map(|piece| (here(piece).cast_const(), piece.length)))?
        },
        _ => {
            let may_stream = elements.is_message && !call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
            let staging = Staging::new(Generic::of(datatype)?, elements, may_stream)?;
            let buffer = match staging.stream {
                Some(_) => Buffer::streamed(staging.length),
                // SAFETY: the caller keeps the staging until the operation ends.
                None => unsafe { staging.block.buffer() },
            };
            return Ok((buffer, Some(Box::new(staging))));
        }
    };
    let stated = call.memory_type().get().map(memory_type);
    let buffer = buffer.of_type(stated.unwrap_or_default());
    Ok(match mapping {
        Some(mapping) => (buffer.within(&mapping.memory), None),
        None => (buffer, None),
    })
}

fn contiguous_length(datatype: u64, count: usize) -> Result<usize> {
    let length = element_size(datatype).and_then(|size| size.checked_mul(count));
    length.ok_or_else(|| invalid(format_args!("{count} elements exceed the address space")))
}

/// Bytes that start unset, at an address of their own.
pub struct Block {
    pub data: NonNull<u8>,
    pub length: usize,
    layout: Layout,
}

impl Block {
    pub fn new(length: usize, alignment: usize) -> Result<Self> {
        let layout = Layout::from_size_align(length.max(1), alignment).ok();
        // SAFETY: the size is not zero.
        let data = layout.and_then(|layout| NonNull::new(unsafe { alloc::alloc(layout) }));
        let Some((data, layout)) = data.zip(layout) else {
            let cause = format!("out of memory for a message of {length} bytes");
            return Err(fail(UCS_ERR_NO_MEMORY, cause));
        };
        Ok(Self {
            data,
            length,
            layout,
        })
    }

    /// # Safety
    /// The block must outlive the operation.
    pub unsafe fn buffer(&self) -> Buffer {
        // SAFETY: the caller's promise.
        unsafe { Buffer::new(self.data.as_ptr(), self.length) }.of_type(MemoryType::Host)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it came from `new`.
        unsafe { alloc::dealloc(self.data.as_ptr(), self.layout) }
    }
}

#[derive(Clone, Copy)]
struct Generic {
    ops: GenericOps,
    context: Opaque,
}

impl Generic {
    fn of(datatype: u64) -> Result<Self> {
        let found = Self::index(datatype).and_then(|index| GENERIC.read().get(index).copied());
        found.ok_or_else(|| invalid(format_args!("this call takes no datatype {datatype:#x}")))
    }

    fn index(datatype: u64) -> Option<usize> {
        (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC)
            .then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
    }

    fn start(self, elements: Elements) -> Result<Packing> {
        let start = match elements.direction {
            Direction::Read => self.ops.start_pack,
            Direction::Write => self.ops.start_unpack,
        };
        Ok(Packing {
            ops: self.ops,
            state: needed(start)?(self.context, elements.data, elements.count),
        })
    }
}

fn needed<F>(callback: Option<F>) -> Result<F> {
    callback.ok_or_else(|| invalid("a generic datatype lacks a callback that this call needs"))
}

/// The program's state for one use of a generic datatype.
struct Packing {
    ops: GenericOps,
    state: Opaque,
}

impl Packing {
    fn size(&self) -> Result<usize> {
        Ok(needed(self.ops.packed_size)?(self.state))
    }
}

impl Drop for Packing {
    fn drop(&mut self) {
        if let Some(finish) = self.ops.finish {
            finish(self.state);
        }
    }
}

/// The packed form of a generic datatype's elements.
pub struct Staging {
    /// All of it or, if it is streamed, what was packed ahead of its piece.
    block: Block,
    length: usize,
    stream: Option<Stream>,
    packing: Packing,
    direction: Direction,
}

#[derive(Default)]
struct Stream {
    /// The bytes that the program has packed, and those of them in the block that no piece has yet.
    packed: usize,
    ahead: Range<usize>,
    failure: Option<Code>,
}

fn mispacked(packed: usize, room: usize) -> Failure {
    invalid(format_args!(
        "a generic datatype packed {packed} bytes where {room} were left"
    ))
}

impl Packing {
    /// Packs at most `room` bytes from `offset`, and gives how many.
    fn try_pack(&self, offset: usize, target: *mut u8, room: usize) -> Result<usize> {
        match needed(self.ops.pack)?(self.state, offset, target, room) {
            packed if packed <= room => Ok(packed),
            packed => Err(mispacked(packed, room)),
        }
    }

    /// The same where nothing is an error.
    fn pack(&self, offset: usize, target: *mut u8, room: usize) -> Result<usize> {
        match self.try_pack(offset, target, room)? {
            0 => Err(mispacked(0, room)),
            packed => Ok(packed),
        }
    }

    fn unpack(&self, offset: usize, source: *mut u8, length: usize) -> Code {
        needed(self.ops.unpack).map_or_else(
            |failure| failure.0,
            |unpack| unpack(self.state, offset, source, length),
        )
    }
}

impl Staging {
    fn new(generic: Generic, elements: Elements, may_stream: bool) -> Result<Self> {
        let (packing, direction) = (generic.start(elements)?, elements.direction);
        let length = packing.size()?;
        let stream = (may_stream && length > LONGEST_WHOLE).then(Stream::default);
        let block = match (&stream, direction) {
            (None, _) => Block::new(length, 16)?,
            (Some(_), Direction::Read) => Block::new(LONGEST_WHOLE, 16)?,
            (Some(_), Direction::Write) => Block::new(0, 16)?,
        };
        let mut done = 0;
        while stream.is_none() && direction == Direction::Read && done < length {
            done += packing.pack(done, block.data.as_ptr().wrapping_add(done), length - done)?;
        }
        Ok(Self {
            block,
            length,
            stream,
            packing,
            direction,
        })
    }

    /// Packs or unpacks a piece, and says whether that worked.
    pub fn on_piece(&mut self, piece: &mut Piece) -> bool {
        let (offset, bytes) = (piece.offset, piece.bytes());
        let code = match self.direction {
            _ if self.stream.as_ref().is_none_or(|it| it.failure.is_some()) => return false,
            Direction::Read => self
                .fill(bytes)
                .map_or_else(|failure| failure.0, |()| UCS_OK),
            Direction::Write if bytes.is_empty() => UCS_OK,
            Direction::Write => self.packing.unpack(offset, bytes.as_mut_ptr(), bytes.len()),
        };
        if let Some(stream) = self.stream.as_mut().filter(|_| code != UCS_OK) {
            stream.failure = Some(code);
        }
        code == UCS_OK
    }

    /// A program may pack only whole elements. So one that leaves the end of a piece empty packs
    /// on into the block, and the piece takes what it lacks from there.
    fn fill(&mut self, mut target: &mut [u8]) -> Result {
        while let (Some(stream), false) = (&mut self.stream, target.is_empty()) {
            if stream.ahead.is_empty() && target.len() >= LEAST_ROOM {
                let room = target.len().min(self.length - stream.packed);
                let packed = (self.packing).try_pack(stream.packed, target.as_mut_ptr(), room)?;
                stream.packed += packed;
                target = &mut target[packed..];
                if packed > 0 {
                    continue;
                }
            }
            if stream.ahead.is_empty() {
                let room = self.block.length.min(self.length - stream.packed);
                stream.ahead =
                    0..self
                        .packing
                        .pack(stream.packed, self.block.data.as_ptr(), room)?;
                stream.packed += stream.ahead.end;
            }
            // SAFETY: the program has packed that many bytes into the block.
            let ahead = &unsafe { Data(self.block.data.as_ptr()).slice(stream.ahead.end)? }
                [stream.ahead.start..];
            let (filled, rest) = target.split_at_mut(ahead.len().min(target.len()));
            copy::slice(filled, &ahead[..filled.len()]);
            (stream.ahead.start, target) = (stream.ahead.start + filled.len(), rest);
        }
        Ok(())
    }

    /// Unpacks what was received, and gives the operation's status. `length` is the message's.
    #[cold]
    #[expect(
        clippy::boxed_local,
        reason = "it keeps the box's release out of the inlined callers"
    )]
    pub fn end(self: Box<Self>, mut code: Code, length: usize, buffer_lost: bool) -> Code {
        let length = length.min(self.block.length);
        if let Some(failure) = self.stream.as_ref().and_then(|it| it.failure) {
            code = failure;
        } else if self.direction == Direction::Write
            && length > 0
            && matches!(code, UCS_OK | UCS_ERR_MESSAGE_TRUNCATED)
        {
            let unpacked = self.packing.unpack(0, self.block.data.as_ptr(), length);
            code = if code == UCS_OK { unpacked } else { code };
        }
        if buffer_lost {
            std::mem::forget(self.block);
        }
        code
    }
}

/// A tagged or active message of more than 256 KiB is packed and unpacked in pieces, during progress. Anything else is packed whole.
#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    ops: Option<&GenericOps>,
    context: Opaque,
    out: Out<u64>,
) -> Code {
    status(|| {
        let ops = *needed(ops)?;
        out.put(|| {
            let index = GENERIC.write().insert(Generic { ops, context });
            Ok((index as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_GENERIC)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_destroy(datatype: u64) {
    barrier(|| {
        if let Some(index) = Generic::index(datatype) {
            let mut all = GENERIC.write();
            if all.try_remove(index).is_some() && all.is_empty() {
                *all = Slab::new();
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_query(datatype: u64, attr: Masked<DatatypeAttr>) -> Code {
    status(|| {
        if !attr.packed_size().is_present() {
            return Ok(());
        }
        let count = attr.count().or(1);
        let data = || -> Result<Data> { attr.buffer().required("UCP_DATATYPE_ATTR_FIELD_BUFFER") };
        let size = match datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_CONTIG => contiguous_length(datatype, count)?,
            UCP_DATATYPE_IOV => {
                // SAFETY: the program gave `count` pieces.
                let pieces = unsafe { data()?.slice::<Iov>(count)? };
                pieces.iter().map(|piece| piece.length).sum()
            }
            _ => (Generic::of(datatype)?.start(Elements::source(data()?, count))?).size()?,
        };
        attr.packed_size().set(size);
        Ok(())
    })
}
