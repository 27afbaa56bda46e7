//! The `ucp_request_param_t` of a call, and what the older calls put in its place.

use crate::abi::*;
use crate::pointer::{Callback, Data, Handle, Masked, Opaque, Request};

pub type Call<'a> = Masked<'a, RequestParams>;

/// `ucp_dt_make_contig(1)`, the default.
pub const BYTE: u64 = 1 << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG;

impl RequestParams {
    pub const NONE: Self = Self {
        op_attr_mask: 0,
        flags: 0,
        request: Request::DONE,
        cb: Callback::NONE,
        datatype: 0,
        user_data: Opaque(0),
        reply_buffer: Data::NULL,
        memory_type: 0,
        recv_info: Data::NULL,
        memh: Handle::NULL,
        remote_datatype: 0,
        remote: Data::NULL,
        remote_count: 0,
    };

    /// What the arguments of an older call mean.
    #[inline(always)]
    pub fn old(datatype: u64, cb: Callback, flags: u32) -> Self {
        Self {
            op_attr_mask: UCP_OP_ATTR_FIELD_DATATYPE
                | UCP_OP_ATTR_FIELD_CALLBACK
                | UCP_OP_ATTR_FIELD_FLAGS,
            datatype,
            cb,
            flags,
            ..Self::NONE
        }
    }

    /// For an older call on plain bytes, or on none.
    #[inline(always)]
    pub fn calling(cb: Callback) -> Self {
        Self::old(BYTE, cb, 0)
    }

    #[inline(always)]
    pub fn in_request(mut self, request: Request) -> Self {
        self.op_attr_mask |= UCP_OP_ATTR_FIELD_REQUEST;
        Self { request, ..self }
    }

    #[inline(always)]
    pub fn never_immediate(mut self) -> Self {
        self.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        self
    }

    #[inline(always)]
    pub fn masked(&mut self) -> Call<'_> {
        Masked::of(self)
    }
}

impl Call<'_> {
    #[inline(always)]
    pub fn has(self, flag: u32) -> bool {
        self.mask() & u64::from(flag) != 0
    }

    /// Whether its buffer has the addresses of another process.
    #[inline(always)]
    pub fn is_imported(self) -> bool {
        let handle = self.memh().or(Handle::NULL);
        handle.optional().is_some_and(|it| it.import.is_some())
    }
}
