//! Atomics.

use crate::abi::*;
use crate::attempt;
use crate::barrier::{attempt_or, barrier};
use crate::call::Call;
use crate::datatype::element_size;
use crate::hint::{require, usually};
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

/// # Safety
/// Unless it is null, there must be `width` bytes of host memory at `data`.
#[inline(always)]
unsafe fn load_from_host(Data(data): Data, width: usize) -> Option<u64> {
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            _ if data.is_null() => None,
            4 => Some(data.cast::<u32>().read_unaligned().into()),
            8 => Some(data.cast::<u64>().read_unaligned()),
            _ => None,
        }
    }
}

/// The engine's atomic, and the kind of its request if it fetches. `stored` gives what a
/// compare-and-swap stores, whose `value` is the one that it expects.
#[inline(always)]
fn describe(
    (opcode, value, width): (u32, u64, usize),
    stored: impl FnOnce() -> Option<u64>,
) -> Option<(Atomic, Kind)> {
    let (op, operand) = match opcode {
        UCP_ATOMIC_OP_ADD => (AtomicOp::Add, value),
        UCP_ATOMIC_OP_AND => (AtomicOp::And, value),
        UCP_ATOMIC_OP_OR => (AtomicOp::Or, value),
        UCP_ATOMIC_OP_XOR => (AtomicOp::Xor, value),
        UCP_ATOMIC_OP_SWAP => (AtomicOp::Swap, value),
        UCP_ATOMIC_OP_CSWAP if width == 4 => {
            (AtomicOp::CompareSwap((value as u32).into()), stored()?)
        }
        UCP_ATOMIC_OP_CSWAP => (AtomicOp::CompareSwap(value), stored()?),
        _ => return None,
    };
    match width {
        4 => Some((Atomic::u32(op, operand as u32), Kind::Fetch32)),
        8 => Some((Atomic::u64(op, operand), Kind::Fetch64)),
        _ => None,
    }
}

impl Word {
    #[inline(always)]
    fn start(self, endpoint: Handle<Endpoint>, call: Call) -> Result<Request> {
        let ((worker, id), key) = (endpoint.parts()?, self.key.get()?);
        let stored = match self.opcode {
            UCP_ATOMIC_OP_CSWAP => {
                let reply = (call.reply_buffer()).required("UCP_OP_ATTR_FIELD_REPLY_BUFFER")?;
                // SAFETY: the reply buffer holds the value to store.
                Some(unsafe { worker.load(reply, self.width)? })
            }
            _ => None,
        };
        let described = describe((self.opcode, self.value, self.width), || stored);
        let (atomic, kind) = described.ok_or_else(|| match self.width {
            4 | 8 => invalid("the atomic's opcode is unknown"),
            _ => wrong_width(),
        })?;
        let fetch = call.reply_buffer().is_present();
        // Programs count on getting no request for it, and would not free one.
        if !fetch && !call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            let _lock = worker.lock();
            // The attempt needs a spare request, which such calls alone would never make.
            worker.requests.peek(worker)?;
            let started = (worker.engine()).atomic(id, atomic, false, self.address, key, UNWATCHED);
            return match started {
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
    attempt_or(
        #[inline(always)]
        move || {
            let (endpoint, key, call) = (
                usually!(endpoint.optional()),
                usually!(key.optional()),
                usually!(call.given()),
            );
            let (worker, reply) = (endpoint.worker(), call.reply_buffer().get());
            require!(count == 1 && worker.gpus.is_none());
            require!(!call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL));
            require!(reply.is_none_or(|reply| !reply.0.is_null()));
            let width = usually!(element_size(usually!(call.datatype().get())));
            // SAFETY: the program gave one element, and a reply buffer of the same width.
            let load = |data: Data| unsafe { load_from_host(data, width) };
            let (atomic, kind) = usually!(describe(
                (opcode, usually!(load(data)), width),
                || load(reply?)
            ));
            let (fetch, kind) = reply.map_or((false, Kind::Send), |_| (true, kind));
            attempt::start(
                worker,
                (call, kind),
                #[inline(always)]
                |engine, cookie| {
                    engine.try_atomic(endpoint.id, atomic, fetch, address, key, cookie)
                },
            )
        },
        #[inline(always)]
        move || atomic(endpoint, opcode, data, count, address, key, call),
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
