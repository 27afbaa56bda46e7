//! Memory that peers may access, and keys to theirs.

use crate::abi::*;
use crate::barrier::{barrier, status};
use crate::context::Context;
use crate::datatype::{memory_code, memory_type};
use crate::exported;
use crate::mapping::Mapping;
use crate::pointer::{Data, Handle, Masked, Opaque, Out, Packed};
use crate::status::{Failure, Result, invalid, unsupported};
use crate::worker::{Endpoint, Worker};
use polyrail::MemoryType;
use polyrail::{Memory, Permissions, RemoteKey};
use std::ffi::c_int;
use std::ptr::NonNull;

fn permissions(prot: Option<u32>) -> Permissions {
    let allows = |bit| prot.is_none_or(|prot| prot & bit != 0);
    match (
        allows(UCP_MEM_MAP_PROT_REMOTE_READ),
        allows(UCP_MEM_MAP_PROT_REMOTE_WRITE),
    ) {
        (true, true) => Permissions::READ_WRITE,
        (true, false) => Permissions::READ,
        (false, true) => Permissions::WRITE,
        (false, false) => Permissions::NONE,
    }
}

fn map(context: &polyrail::Context, params: Masked<MapParams>) -> Result<Memory> {
    let length = params.length().required("UCP_MEM_MAP_PARAM_FIELD_LENGTH")?;
    let (Data(address), flags) = (params.address().or(Data::NULL), params.flags().or(0));
    if flags & UCP_MEM_MAP_LOCK != 0 && flags & UCP_MEM_MAP_NONBLOCK != 0 {
        return Err(invalid("UCP_MEM_MAP_LOCK excludes UCP_MEM_MAP_NONBLOCK"));
    }
    let permissions = permissions(params.prot().get());
    let stated = params.memory_type().get().map(memory_type);
    let (allocate, fixed) = (
        flags & UCP_MEM_MAP_ALLOCATE != 0,
        flags & UCP_MEM_MAP_FIXED != 0,
    );
    let on_gpu =
        stated.filter(|kind| matches!(kind, MemoryType::Device(_) | MemoryType::Managed(_)));
    if let Some(kind) = on_gpu.filter(|_| allocate) {
        if fixed {
            return Err(unsupported("allocating GPU memory at a fixed address"));
        }
        return Ok(context.allocate_on(kind, None, length, permissions)?);
    }
    Ok(match (allocate, fixed, NonNull::new(address)) {
        // SAFETY: the program asked for what is there to be replaced.
        (true, true, Some(address)) => unsafe {
            context.allocate_at(address, length, permissions)?
        },
        (_, true, _) => {
            return Err(invalid(
                "UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and an address",
            ));
        }
        (true, false, _) if length > 0 => context.allocate(length, permissions)?,
        (false, false, None) if length > 0 => {
            return Err(invalid(
                "memory to be mapped needs an address or UCP_MEM_MAP_ALLOCATE",
            ));
        }
        // SAFETY: the program keeps the memory until it unmaps it.
        _ => unsafe { context.register_raw(address, length, permissions)? },
    })
}

/// Peers can reach exactly the bytes asked for, not whole pages. An address is no hint without `FIXED`. Pages are pinned only where a device needs it, even with `LOCK`. Another process's exported handle can be imported on its machine, if it was mapped with `ALLOCATE`; any other gives `UCS_ERR_UNREACHABLE`.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map(
    context: Handle<Context>,
    params: Masked<MapParams>,
    out: Out<Handle<Mapping>>,
) -> Code {
    status(|| {
        out.put(|| {
            let context = &context.get()?.host;
            let (memory, import) = match params.exported_memh_buffer().get() {
                Some(packed) if !packed.is_null() => exported::import(context, packed)?,
                _ => (map(context, params)?, None),
            };
            Ok(Handle::new(Mapping { memory, import }))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: Handle<Context>, mapping: Handle<Mapping>) -> Code {
    // SAFETY: the program gives the handle up.
    status(|| unsafe { mapping.take() }.map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(mapping: Handle<Mapping>, attr: Masked<MemoryAttr>) -> Code {
    status(|| {
        let memory = &mapping.get()?.memory;
        attr.address().set(mapping.get()?.address());
        attr.length().set(memory.len());
        attr.mem_type().set(memory_code(memory.memory_type()));
        Ok(())
    })
}

/// Checks its arguments. Memory is registered in full when it is mapped, so advice changes nothing.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(
    _context: Handle<Context>,
    mapping: Handle<Mapping>,
    params: Masked<AdviseParams>,
) -> Code {
    status(|| {
        let memory = &mapping.get()?.memory;
        let address = (params.address()).required("UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS")?;
        let length = (params.length()).required("UCP_MEM_ADVISE_PARAM_FIELD_LENGTH")?;
        let advice = (params.advice()).required("UCP_MEM_ADVISE_PARAM_FIELD_ADVICE")?;
        let offset = address
            .0
            .addr()
            .checked_sub(mapping.get()?.address().addr());
        let end = offset.and_then(|offset| offset.checked_add(length));
        if advice > UCP_MADV_WILLNEED || end.is_none_or(|end| end > memory.len()) {
            return Err(invalid("the advice is unknown, or outside its memory"));
        }
        Ok(())
    })
}

/// Memory imported from another process cannot be packed again.
#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    mapping: Handle<Mapping>,
    params: Masked<PackParams>,
    out: Out<Packed>,
    length: Out<usize>,
) -> Code {
    let export = params.flags().or(0) & UCP_MEMH_PACK_FLAG_EXPORT != 0;
    status(|| mapping.get()?.pack(export, out, length))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _context: Handle<Context>,
    mapping: Handle<Mapping>,
    out: Out<Packed>,
    length: Out<usize>,
) -> Code {
    status(|| mapping.get()?.pack(false, out, length))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_buffer_release(packed: Packed, _params: Opaque) {
    // SAFETY: the program gives the buffer up.
    unsafe { packed.free() }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_buffer_release(packed: Packed) {
    // SAFETY: the program gives the buffer up.
    unsafe { packed.free() }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_rkey_unpack(
    endpoint: Handle<Endpoint>,
    packed: Packed,
    out: Out<Handle<RemoteKey>>,
) -> Code {
    status(|| {
        let (worker, _) = endpoint.parts()?;
        let bytes = packed.bytes(RemoteKey::length_from_prefix)?;
        out.put(|| Ok(Handle::new(worker.with(|engine| engine.remote_key(bytes))?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(key: Handle<RemoteKey>) {
    // SAFETY: the program gives the handle up.
    barrier(|| unsafe { key.take() }.map(drop))
}

/// Works for memory that a process on this machine allocated with `UCP_MEM_MAP_ALLOCATE`.
#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(key: Handle<RemoteKey>, address: u64, out: Out<*mut u8>) -> Code {
    status(|| {
        let key = key.get()?;
        // Programs ask in order to find out, so neither refusal is logged.
        let first = key.direct_pointer().ok_or(Failure(UCS_ERR_INVALID_ADDR))?;
        let offset = address.wrapping_sub(key.address()) as usize;
        if offset >= key.len() {
            return Err(Failure(UCS_ERR_INVALID_ADDR));
        }
        out.put(|| Ok(first.as_ptr().wrapping_add(offset)))
    })
}

/// Keys are equal only if they are to the same memory; `UCP_MEM_MAP_SYMMETRIC_RKEY` has no effect.
#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: Handle<Worker>,
    first: Handle<RemoteKey>,
    second: Handle<RemoteKey>,
    _params: Opaque,
    out: Out<c_int>,
) -> Code {
    status(|| out.put(|| Ok(first.get()?.region_id().cmp(&second.get()?.region_id()) as c_int)))
}
