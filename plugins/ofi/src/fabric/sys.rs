//! The part of libfabric's ABI that the plugin uses.
//!
//! The library exports a few functions, and all other calls go through tables in its objects. Its
//! structures grow only at their ends, so those that it allocates are declared as far as they are
//! read. A test compares every offset and constant with the installed headers.
#![allow(non_camel_case_types)]

use libc::iovec;
use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i128)] = &[$((stringify!($name), $name as i128)),*];
    };
}

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type,)* })*
        /// Each field's structure, name, offset and size.
        #[cfg(test)]
        pub const FIELDS: &[(&str, &str, usize, usize)] = &[$($((
            stringify!($name), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>(),
        ),)*)*];
    };
}

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// From libfabric 1.20.
pub const FI_MR_DMABUF: u64 = 1 << 40;
/// From libfabric 1.18.
pub const FI_OPT_EFA_EMULATED_WRITE: c_int = -(0xefa << 16) + 2;

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_COMPLETION: u64 = 1 << 24;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_HMEM: u64 = 1 << 47;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_CONTEXT: u64 = 1 << 59;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_RAW: c_int = 1 << 3;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_MMU_NOTIFY: c_int = 1 << 7;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_MR_HMEM: c_int = 1 << 10;
    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN: u32 = 2;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_ADDR_STR: u32 = 9;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_BUS_PCI: c_int = 1;
    FI_LINK_DOWN: c_int = 1;
    FI_CLASS_MEM_MONITOR: usize = 23;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_GET_RAW_MR: c_int = 8;
    FI_MAP_RAW_MR: c_int = 9;
    FI_UNMAP_KEY: c_int = 10;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_HMEM_CUDA: c_int = 1;
    FI_HMEM_ROCR: c_int = 2;
    FI_OPT_ENDPOINT: c_int = 0;
    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_EAVAIL: c_int = 259;
    FI_ENOKEY: c_int = 266;
}

type Unused = *const c_void;
type Context = *mut c_void;
type Desc = *mut c_void;
type Open<Parent, Attr, Made> =
    unsafe extern "C" fn(*mut Parent, *mut Attr, *mut *mut Made, Context) -> c_int;
type Rma = unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize;
type Post = unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, Desc, u64, Context) -> isize;
type Watch<R> = extern "C" fn(*mut fid_mem_monitor, *const c_void, usize) -> R;

structures! {
    fid { fclass: usize, context: Context, ops: *const fi_ops, }
    fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int,
        ops_open: unsafe extern "C" fn(*mut fid, *const c_char, u64, *mut *const c_void, Context) -> c_int,
    }

    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize, dest_addrlen: usize,
        src_addr: *const u8, dest_addr: Unused, handle: Unused, tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr,
        nic: *const fid_nic,
    }
    fi_tx_attr { caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize, size: usize, }
    fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, total_buffered_recv: usize, size: usize,
    }
    fi_ep_attr { r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize, }
    fi_domain_attr {
        domain: Unused, name: *const c_char, threading: c_int, control_progress: c_int, data_progress: c_int,
        resource_mgmt: c_int, av_type: c_int, mr_mode: c_int, mr_key_size: usize,
    }
    fi_fabric_attr { fabric: Unused, name: *const c_char, prov_name: *mut c_char, }
    fid_nic { fid: fid, device_attr: Unused, bus_attr: *const fi_bus_attr, link_attr: *const fi_link_attr, }
    fi_bus_attr { bus_type: c_int, attr: fi_pci_attr, }
    fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8, }
    fi_link_attr { address: Unused, mtu: usize, speed: usize, state: c_int, }

    fid_fabric { fid: fid, ops: *const fi_ops_fabric, }
    fi_ops_fabric {
        size: usize, domain: Open<fid_fabric, fi_info, fid_domain>, passive_ep: Unused, eq_open: Unused,
        wait_open: Unused, trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int,
    }
    fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr, }
    fi_ops_domain {
        size: usize, av_open: Open<fid_domain, fi_av_attr, fid_av>, cq_open: Open<fid_domain, fi_cq_attr, fid_cq>,
        endpoint: Open<fid_domain, fi_info, fid_ep>,
    }

    fid_mr { fid: fid, mem_desc: Desc, key: u64, }
    fi_ops_mr {
        size: usize, reg: Unused, regv: Unused,
        regattr: unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
    }
    fi_mr_attr {
        mr_iov: *const c_void, iov_count: usize, access: u64, offset: u64, requested_key: u64, context: Context,
        auth_key_size: usize, auth_key: Unused, iface: c_int, device: MrDevice,
    }
    fi_mr_raw_attr { flags: u64, base_addr: *mut u64, raw_key: *mut u8, key_size: *mut usize, }
    fi_mr_map_raw { flags: u64, base_addr: u64, raw_key: *const u8, key_size: usize, key: *mut u64, }

    fid_av { fid: fid, ops: *const fi_ops_av, }
    fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: Unused, map_addr: Unused, flags: u64,
    }
    fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, Context) -> c_int,
        insertsvc: Unused, insertsym: Unused,
        remove: unsafe extern "C" fn(*mut fid_av, *mut u64, usize, u64) -> c_int,
    }

    fid_cq { fid: fid, ops: *const fi_ops_cq, }
    fi_cq_attr {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int, wait_cond: c_int,
        wait_set: Unused,
    }
    fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize,
        readfrom: Unused,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }
    fi_cq_msg_entry { op_context: Context, flags: u64, len: usize, }
    fi_cq_err_entry {
        op_context: Context, flags: u64, len: usize, buf: Unused, data: u64, tag: u64, olen: usize, err: c_int,
        prov_errno: c_int, err_data: Unused, err_data_size: usize,
    }

    fid_ep {
        fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg, rma: *const fi_ops_rma,
    }
    fi_ops_ep {
        size: usize, cancel: Unused,
        getopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *mut c_void, *mut usize) -> c_int,
    }
    fi_ops_cm { size: usize, setname: Unused, getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int, }
    fi_ops_msg {
        size: usize, recv: Post, recvv: Unused, recvmsg: Unused, send: Post, sendv: Unused, sendmsg: Unused,
        inject: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, u64) -> isize,
    }
    fi_ops_rma {
        size: usize, read: Unused, readv: Unused, readmsg: Rma, write: Unused, writev: Unused, writemsg: Rma,
    }
    fi_rma_iov { addr: u64, len: usize, key: u64, }
    fi_msg_rma {
        msg_iov: *const iovec, desc: *mut Desc, iov_count: usize, addr: u64, rma_iov: *const fi_rma_iov,
        rma_iov_count: usize, context: Context, data: u64,
    }

    fid_mem_monitor { fid: fid, export_ops: *const fi_ops_mem_monitor, import_ops: Unused, }
    fi_ops_mem_monitor {
        size: usize, start: extern "C" fn(*mut fid_mem_monitor) -> c_int, stop: extern "C" fn(*mut fid_mem_monitor),
        subscribe: Watch<c_int>, unsubscribe: Watch<()>, valid: Watch<bool>,
    }
}

/// The union in `fi_mr_attr`, whose members for GPUs are all an `int`.
#[repr(C)]
pub union MrDevice {
    pub ordinal: c_int,
    reserved: u64,
}

/// From libfabric 1.20.
#[repr(C)]
pub struct fi_mr_dmabuf {
    pub fd: c_int,
    pub offset: u64,
    pub len: usize,
    pub base_addr: usize,
}

/// From cxi's own header.
#[repr(C)]
pub struct fi_cxi_dom_ops {
    cntr_read: Unused,
    topology: Unused,
    pub enable_hybrid_mr_desc: unsafe extern "C" fn(*mut fid, bool) -> c_int,
}

/// A structure that the caller allocates, with zeros where later versions have more fields.
#[repr(C)]
pub struct Padded<T>(pub T, pub [u64; 16]);

impl<T> Padded<T> {
    /// # Safety
    /// Zeros must be a valid `T`.
    pub unsafe fn zeroed() -> Self {
        // SAFETY: the caller's promise.
        unsafe { std::mem::zeroed() }
    }
}
