//! Atomics.

use crate::abi::*;
use crate::attempt;
use crate::barrier::{barrier, shortcut};
use crate::call::Call;
use crate::datatype::element_size;
use crate::pointer::{Callback, Data, Handle, Request};
use crate::request::{Kind, UNWATCHED};
use crate::status::{Result, invalid};
use crate::worker::{Endpoint, Worker};
use polyrail::raw::Started;
use polyrail::{Atomic, AtomicOp, RemoteKey};

/// One atomic, in the terms of `ucp_atomic_op_nbx`.
struct Word {
    opcode: u32,
    /// The operand, or for a compare-and-swap the expected value.
    value: u64,
    width: usize,
    address: u64,
    key: Handle<RemoteKey>,
}

impl Worker {
    /// # Safety
    /// Unless it is null, there must be `width` bytes at `data`.
    #[inline(always)]
    unsafe fn load(&self, data: Data, width: usize) -> Result<u64> {
        let (mut short, mut long) = (0u32, 0u64);
        // SAFETY: the caller's promise.
        unsafe {
            match width {
                4 => self.copy_word::<4>(Data((&raw mut short).cast()), data)?,
                8 => self.copy_word::<8>(Data((&raw mut long).cast()), data)?,
                _ => return Err(wrong_width()),
            }
        }
        Ok(long | u64::from(short))
    }
}

#[cold]
fn wrong_width() -> crate::status::Failure {
    invalid("an atomic takes one contiguous element of 4 or 8 bytes")
}

impl Word {
    #[inline(always)]
    fn start(self, endpoint: Handle<Endpoint>, call: Call) -> Result<Request> {
        let ((worker, id), key) = (endpoint.parts()?, self.key.get()?);
        let (op, operand) = match self.opcode {
            UCP_ATOMIC_OP_ADD => (AtomicOp::Add, self.value),
            UCP_ATOMIC_OP_AND => (AtomicOp::And, self.value),
            UCP_ATOMIC_OP_OR => (AtomicOp::Or, self.value),
            UCP_ATOMIC_OP_XOR => (AtomicOp::Xor, self.value),
            UCP_ATOMIC_OP_SWAP => (AtomicOp::Swap, self.value),
            UCP_ATOMIC_OP_CSWAP => {
                let reply = (call.reply_buffer()).required("UCP_OP_ATTR_FIELD_REPLY_BUFFER")?;
                let expected = match self.width {
                    4 => (self.value as u32).into(),
                    _ => self.value,
                };
                // SAFETY: the reply buffer holds the value to store.
                let operand = unsafe { worker.load(reply, self.width)? };
                (AtomicOp::CompareSwap(expected), operand)
            }
            _ => return Err(invalid("the atomic's opcode is unknown")),
        };
        let (atomic, kind) = match self.width {
            4 => (Atomic::u32(op, operand as u32), Kind::Fetch32),
            8 => (Atomic::u64(op, operand), Kind::Fetch64),
            _ => return Err(wrong_width()),
        };
        let fetch = call.reply_buffer().is_present();
        // Programs count on getting no request for it, and would not free one.
        if !fetch && !call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            return match worker
                .with(|engine| engine.atomic(id, atomic, false, self.address, key, UNWATCHED))
            {
                Started::Ended(ended) => ended
                    .error
                    .map_or(Ok(Request::DONE), |error| Err(error.into())),
                Started::Pending(_) => Ok(Request::DONE),
            };
        }
        worker.start(
            call,
            if fetch { kind } else { Kind::Send },
            |engine, cookie| engine.atomic(id, atomic, fetch, self.address, key, cookie),
        )
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_op_nbx(
    endpoint: Handle<Endpoint>,
    opcode: u32,
    data: Data,
    count: usize,
    address: u64,
    key: Handle<RemoteKey>,
    call: Call,
) -> Request {
    shortcut(
        #[inline(always)]
        || match (opcode, count) {
            (UCP_ATOMIC_OP_ADD, 1) => attempt::add(endpoint, data, address, key, call),
            _ => None,
        },
        || atomic(endpoint, opcode, data, count, address, key, call),
    )
}

#[inline(never)]
extern "C" fn atomic(
    endpoint: Handle<Endpoint>,
    opcode: u32,
    data: Data,
    count: usize,
    address: u64,
    key: Handle<RemoteKey>,
    call: Call,
) -> Request {
    barrier(|| {
        let width = call.datatype().get().and_then(element_size);
        let width = width.filter(|_| count == 1).ok_or_else(wrong_width)?;
        let word = Word {
            opcode,
            // SAFETY: the program gave one element.
            value: unsafe { endpoint.parts()?.0.load(data, width)? },
            width,
            address,
            key,
        };
        word.start(endpoint, call)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(
    endpoint: Handle<Endpoint>,
    opcode: u32,
    value: u64,
    width: usize,
    address: u64,
    key: Handle<RemoteKey>,
) -> Code {
    let word = Word {
        opcode: match opcode {
            UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
            _ => u32::MAX,
        },
        value,
        width,
        address,
        key,
    };
    // It has no buffer to wait for, so being under way is success.
    barrier(|| Ok(word.start(endpoint, Call::NONE)?.detach()?.min(UCS_OK)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_fetch_nb(
    endpoint: Handle<Endpoint>,
    opcode: u32,
    value: u64,
    result: Data,
    width: usize,
    address: u64,
    key: Handle<RemoteKey>,
    callback: Callback,
) -> Request {
    let word = Word {
        opcode: match opcode {
            UCP_ATOMIC_FETCH_OP_FADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_FETCH_OP_SWAP => UCP_ATOMIC_OP_SWAP,
            UCP_ATOMIC_FETCH_OP_CSWAP => UCP_ATOMIC_OP_CSWAP,
            UCP_ATOMIC_FETCH_OP_FAND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_FETCH_OP_FOR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_FETCH_OP_FXOR => UCP_ATOMIC_OP_XOR,
            _ => u32::MAX,
        },
        value,
        width,
        address,
        key,
    };
    let mut params = RequestParams::calling(callback);
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    params.reply_buffer = result;
    barrier(|| word.start(endpoint, params.masked()))
}

/// Defines the blocking atomics of one width.
macro_rules! blocking {
    ($word:ty: $add:ident, $fetch_add:ident, $swap:ident, $compare_swap:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $add(
            endpoint: Handle<Endpoint>,
            value: $word,
            address: u64,
            key: Handle<RemoteKey>,
        ) -> Code {
            let (opcode, width) = (UCP_ATOMIC_POST_OP_ADD, size_of::<$word>());
            ucp_atomic_post(endpoint, opcode, value.into(), width, address, key)
        }

        blocking!($word: $fetch_add = UCP_ATOMIC_FETCH_OP_FADD);
        blocking!($word: $swap = UCP_ATOMIC_FETCH_OP_SWAP);

        #[unsafe(no_mangle)]
        extern "C" fn $compare_swap(
            endpoint: Handle<Endpoint>,
            expected: $word,
            value: $word,
            address: u64,
            key: Handle<RemoteKey>,
            result: Data,
        ) -> Code {
            // SAFETY: the program gave room for a word.
            unsafe { result.out() }.put_if_wanted(value);
            let (opcode, width) = (UCP_ATOMIC_FETCH_OP_CSWAP, size_of::<$word>());
            fetch(endpoint, opcode, expected.into(), result, width, address, key)
        }
    };
    ($word:ty: $name:ident = $opcode:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            endpoint: Handle<Endpoint>,
            value: $word,
            address: u64,
            key: Handle<RemoteKey>,
            result: Data,
        ) -> Code {
            fetch(endpoint, $opcode, value.into(), result, size_of::<$word>(), address, key)
        }
    };
}

fn fetch(
    endpoint: Handle<Endpoint>,
    opcode: u32,
    value: u64,
    result: Data,
    width: usize,
    address: u64,
    key: Handle<RemoteKey>,
) -> Code {
    let none = Callback::NONE;
    barrier(|| {
        let request =
            ucp_atomic_fetch_nb(endpoint, opcode, value, result, width, address, key, none);
        endpoint.wait(request)
    })
}

blocking!(u32: ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32);
blocking!(u64: ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64);
