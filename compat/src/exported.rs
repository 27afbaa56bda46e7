//! Exported memory handles, with which a program's own operations use another context's memory.
//!
//! An exported handle is a remote key, between a mark and the identity of its process. The importer
//! goes on using the exporter's addresses, and each is moved to where the memory is mapped here.

use crate::abi::constants::{UCS_ERR_INVALID_ADDR, UCS_ERR_UNREACHABLE};
use crate::pointer::Packed;
use crate::status::{Result, fail, invalid};
use polyrail::{Context, Memory, RemoteKey};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

const MARK: &[u8; 4] = b"PRx1";
/// The mark, the process and the key's length.
const HEADER: usize = 16;

/// Differs between any two processes, a forked child included.
fn this_process() -> [u8; 8] {
    static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SECRET.hash_one(std::process::id()).to_le_bytes()
}

pub fn export(memory: &Memory) -> Vec<u8> {
    let key = memory.packed_key();
    let length = (key.len() as u32).to_le_bytes();
    [&MARK[..], &this_process(), &length, &key].concat()
}

/// Memory of another process, as it is mapped here.
pub struct Import {
    key: RemoteKey,
    local: *mut u8,
}

impl Import {
    /// The first byte, in the exporter's process.
    pub fn address(&self) -> *mut u8 {
        self.key.address() as *mut u8
    }

    /// Where these bytes of the exporter's are in this process.
    pub fn locate(&self, data: *mut u8, length: usize) -> Result<*mut u8> {
        let offset = data.addr().wrapping_sub(self.address().addr());
        match offset.checked_add(length) {
            Some(end) if end <= self.key.len() => Ok(self.local.wrapping_add(offset)),
            _ if length == 0 => Ok(self.local),
            _ => Err(fail(
                UCS_ERR_INVALID_ADDR,
                "the buffer is outside its imported memory handle",
            )),
        }
    }
}

/// The memory as this process reaches it, which must be dropped before the [`Import`].
pub fn import(context: &Context, packed: Packed) -> Result<(Memory, Option<Import>)> {
    let header = packed.bytes::<4>(|mark| Ok(if mark == MARK { HEADER } else { 0 }))?;
    let Some((process, length)) = header.get(4..).map(|rest| rest.split_at(8)) else {
        return Err(invalid(
            "this is no exported memory handle of Polyrail's; pack one with UCP_MEMH_PACK_FLAG_EXPORT",
        ));
    };
    let key = packed.after(HEADER);
    let key = key.bytes(RemoteKey::length_from_prefix)?;
    if length != (key.len() as u32).to_le_bytes() {
        return Err(invalid("the exported memory handle is damaged"));
    }
    let key = context.remote_key(key)?;
    let (length, is_own) = (key.len(), process == this_process());
    let local = match key.direct_pointer() {
        _ if is_own => key.address() as *mut u8,
        Some(mapped) => mapped.as_ptr(),
        None => {
            return Err(fail(
                UCS_ERR_UNREACHABLE,
                "another process's memory can be imported only on its machine, and if it was mapped with UCP_MEM_MAP_ALLOCATE",
            ));
        }
    };
    // SAFETY: the program keeps its own memory while it is imported, and the key keeps another's.
    let memory = unsafe { context.register_raw(local, length, key.permissions())? };
    Ok((memory, (!is_own).then_some(Import { key, local })))
}
