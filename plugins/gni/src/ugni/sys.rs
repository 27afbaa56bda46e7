//! The part of uGNI's C interface that the plugin uses, under the names that C has for it.
//!
//! Each macro also lists what it declares, so that `header.rs` can compare it with a C header.
#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_int, c_void};

macro_rules! aliases {
    ($($name:ident = $type:ty;)*) => {
        $(pub type $name = $type;)*
        #[cfg(test)]
        pub const ALIASES: &[(&str, usize)] = &[$((stringify!($name), size_of::<$type>())),*];
    };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:literal,)* })*) => {
        $($(#[allow(dead_code)] pub const $name: $type = $value;)*)*
        pub const CONSTANTS: &[(&str, u64)] = &[$($((stringify!($name), $value)),*),*];
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name { $(pub $field: $type,)* }
        )*
        #[cfg(test)]
        pub const STRUCTS: &[(&str, usize)] = &[$((stringify!($name), size_of::<$name>())),*];
        #[cfg(test)]
        pub const FIELDS: &[([&str; 3], usize)] = &[$($((
            [stringify!($name), stringify!($field), stringify!($type)],
            std::mem::offset_of!($name, $field),
        )),*),*];
    };
}

macro_rules! functions {
    ($($result:ty { $($name:ident($($parameter:ty),*);)* })*) => {
        pub struct Library {
            $($(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> $result,)*)*
        }

        impl Library {
            /// # Safety
            /// `file` must be uGNI.
            pub(super) unsafe fn bind(
                file: &'static libloading::Library,
            ) -> Result<Self, libloading::Error> {
                // SAFETY: the caller's promise.
                unsafe { Ok(Self { $($($name: *file.get(stringify!($name).as_bytes())?,)*)* }) }
            }
        }

        #[cfg(test)]
        pub const FUNCTIONS: &[(&str, &str, &[&str])] =
            &[$($((stringify!($name), stringify!($result), &[$(stringify!($parameter)),*])),*),*];
    };
}

aliases! {
    gni_return_t = u32;
    gni_nic_device_t = u32;
    gni_post_state_t = u32;
    gni_post_type_t = u32;
    gni_fma_cmd_type_t = u32;
    gni_ce_cmd_type_t = u32;
    gni_smsg_type_t = u32;
    gni_cq_mode_t = u32;
    gni_cq_entry_t = u64;
    gni_cdm_handle_t = *mut c_void;
    gni_nic_handle_t = *mut c_void;
    gni_cq_handle_t = *mut c_void;
    gni_ep_handle_t = *mut c_void;
}

pub type event_handler = Option<unsafe extern "C" fn(*mut gni_cq_entry_t, *mut c_void)>;

constants! {
    gni_return_t {
        GNI_RC_SUCCESS = 0,
        GNI_RC_NOT_DONE = 1,
        GNI_RC_INVALID_PARAM = 2,
        GNI_RC_ERROR_RESOURCE = 3,
        GNI_RC_TIMEOUT = 4,
        GNI_RC_PERMISSION_ERROR = 5,
        GNI_RC_DESCRIPTOR_ERROR = 6,
        GNI_RC_ALIGNMENT_ERROR = 7,
        GNI_RC_INVALID_STATE = 8,
        GNI_RC_NO_MATCH = 9,
        GNI_RC_SIZE_ERROR = 10,
        GNI_RC_TRANSACTION_ERROR = 11,
        GNI_RC_ILLEGAL_OP = 12,
        GNI_RC_ERROR_NOMEM = 13,
    }
    u32 {
        GNI_DEVICE_GEMINI = 0,
        GNI_CDM_MODE_FORK_FULLCOPY = 0x2,
        GNI_CDM_MODE_ERR_NO_KILL = 0x8,
        GNI_CDM_MODE_FAST_DATAGRAM_POLL = 0x20,
        GNI_CDM_MODE_FMA_SHARED = 0x2_0000,
        GNI_MEM_READWRITE = 0,
        GNI_MEM_READ_ONLY = 1,
        GNI_CQ_NOBLOCK = 0,
        GNI_SMSG_TYPE_MBOX_AUTO_RETRANSMIT = 2,
    }
    gni_post_state_t {
        GNI_POST_PENDING = 0,
        GNI_POST_COMPLETED = 1,
        GNI_POST_TIMEOUT = 3,
        GNI_POST_REMOTE_DATA = 5,
    }
    gni_post_type_t {
        GNI_POST_RDMA_PUT = 1,
        GNI_POST_RDMA_GET = 2,
        GNI_POST_FMA_PUT = 3,
        GNI_POST_FMA_GET = 5,
        GNI_POST_AMO = 6,
    }
    gni_fma_cmd_type_t {
        GNI_FMA_ATOMIC_FADD = 0x008,
        GNI_FMA_ATOMIC_FAND = 0x009,
        GNI_FMA_ATOMIC_FOR = 0x00a,
        GNI_FMA_ATOMIC_FXOR = 0x00b,
        GNI_FMA_ATOMIC_FAX = 0x00c,
        GNI_FMA_ATOMIC_CSWAP = 0x00d,
        GNI_FMA_ATOMIC2_FAND_S = 0x240,
        GNI_FMA_ATOMIC2_FOR_S = 0x242,
        GNI_FMA_ATOMIC2_FXOR_S = 0x244,
        GNI_FMA_ATOMIC2_FSWAP_S = 0x246,
        GNI_FMA_ATOMIC2_FCSWAP_S = 0x24a,
        GNI_FMA_ATOMIC2_FIADD_S = 0x254,
    }
    u16 {
        GNI_CQMODE_GLOBAL_EVENT = 0x2,
        GNI_CQMODE_REMOTE_EVENT = 0x4,
        GNI_DLVMODE_PERFORMANCE = 0,
    }
    u64 {
        GNI_CQ_EVENT_TYPE_POST = 0,
        GNI_CQ_EVENT_TYPE_SMSG = 1,
    }
    usize {
        GNI_DATAGRAM_MAXSIZE = 128,
    }
}

structs! {
    gni_mem_handle_t {
        qword1: u64,
        qword2: u64,
    }
    gni_smsg_attr_t {
        msg_type: gni_smsg_type_t,
        msg_buffer: *mut c_void,
        buff_size: u32,
        mem_hndl: gni_mem_handle_t,
        mbox_offset: u32,
        mbox_maxcredit: u16,
        msg_maxsize: u32,
    }
    gni_post_descriptor_t {
        next_descr: *mut c_void,
        prev_descr: *mut c_void,
        post_id: u64,
        status: u64,
        cq_mode_complete: u16,
        r#type: gni_post_type_t,
        cq_mode: u16,
        dlvr_mode: u16,
        local_addr: u64,
        local_mem_hndl: gni_mem_handle_t,
        remote_addr: u64,
        remote_mem_hndl: gni_mem_handle_t,
        length: u64,
        rdma_mode: u16,
        src_cq_hndl: gni_cq_handle_t,
        sync_flag_value: u64,
        sync_flag_addr: u64,
        amo_cmd: gni_fma_cmd_type_t,
        first_operand: u64,
        second_operand: u64,
        cqwrite_value: u64,
        ce_cmd: gni_ce_cmd_type_t,
        ce_mode: u32,
        ce_red_id: u64,
    }
}

functions! {
    gni_return_t {
        GNI_GetNumLocalDevices(*mut c_int);
        GNI_GetLocalDeviceIds(c_int, *mut c_int);
        GNI_GetDeviceType(*mut gni_nic_device_t);
        GNI_GetPtag(u32, u32, *mut u8);
        GNI_CdmCreate(u32, u8, u32, u32, *mut gni_cdm_handle_t);
        GNI_CdmAttach(gni_cdm_handle_t, u32, *mut u32, *mut gni_nic_handle_t);
        GNI_CdmDestroy(gni_cdm_handle_t);
        GNI_MemRegister(gni_nic_handle_t, u64, u64, gni_cq_handle_t, u32, u32, *mut gni_mem_handle_t);
        GNI_MemDeregister(gni_nic_handle_t, *mut gni_mem_handle_t);
        GNI_CqCreate(gni_nic_handle_t, u32, u32, gni_cq_mode_t, event_handler, *mut c_void, *mut gni_cq_handle_t);
        GNI_CqDestroy(gni_cq_handle_t);
        GNI_CqGetEvent(gni_cq_handle_t, *mut gni_cq_entry_t);
        GNI_CqErrorStr(gni_cq_entry_t, *mut c_void, u32);
        GNI_CqErrorRecoverable(gni_cq_entry_t, *mut u32);
        GNI_GetCompleted(gni_cq_handle_t, gni_cq_entry_t, *mut *mut gni_post_descriptor_t);
        GNI_EpCreate(gni_nic_handle_t, gni_cq_handle_t, *mut gni_ep_handle_t);
        GNI_EpBind(gni_ep_handle_t, u32, u32);
        GNI_EpSetEventData(gni_ep_handle_t, u32, u32);
        GNI_EpUnbind(gni_ep_handle_t);
        GNI_EpDestroy(gni_ep_handle_t);
        GNI_EpPostDataWId(gni_ep_handle_t, *mut c_void, u16, *mut c_void, u16, u64);
        GNI_EpPostDataTestById(gni_ep_handle_t, u64, *mut gni_post_state_t, *mut u32, *mut u32);
        GNI_EpPostDataCancelById(gni_ep_handle_t, u64);
        GNI_PostDataProbeById(gni_nic_handle_t, *mut u64);
        GNI_PostFma(gni_ep_handle_t, *mut gni_post_descriptor_t);
        GNI_PostRdma(gni_ep_handle_t, *mut gni_post_descriptor_t);
        GNI_SmsgSetMaxRetrans(gni_nic_handle_t, u16);
        GNI_SmsgBufferSizeNeeded(*mut gni_smsg_attr_t, *mut u32);
        GNI_SmsgInit(gni_ep_handle_t, *mut gni_smsg_attr_t, *mut gni_smsg_attr_t);
        GNI_SmsgSend(gni_ep_handle_t, *mut c_void, u32, *mut c_void, u32, u32);
        GNI_SmsgGetNext(gni_ep_handle_t, *mut *mut c_void);
        GNI_SmsgRelease(gni_ep_handle_t);
    }
    u64 {
        gni_cq_get_type(gni_cq_entry_t);
        gni_cq_get_inst_id(gni_cq_entry_t);
        gni_cq_get_msg_id(gni_cq_entry_t);
        gni_cq_overrun(gni_cq_entry_t);
    }
}
