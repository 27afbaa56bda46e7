//! The constants of `ucp.h` by their C enum, but for the bits that cover fields.

/// `ucs_status_t`, which is a packed enum.
pub type Code = i8;

constants! {
    /// The version of the interface.
    define: u32 {
        UCP_API_MAJOR = 1,
        UCP_API_MINOR = 22,
        UCP_VERSION_MAJOR_SHIFT = 24,
        UCP_VERSION_MINOR_SHIFT = 16,
    }
    /// The room for a name, with its terminator, and the number of CPUs in a set.
    define: usize {
        UCP_ENTITY_NAME_MAX = 32,
        UCS_CPU_SETSIZE = 1024,
    }
    /// How a call ended. Errors are negative.
    ucs_status_t: Code {
        UCS_OK = 0,
        UCS_INPROGRESS = 1,
        UCS_ERR_NO_MESSAGE = -1,
        UCS_ERR_NO_RESOURCE = -2,
        UCS_ERR_IO_ERROR = -3,
        UCS_ERR_NO_MEMORY = -4,
        UCS_ERR_INVALID_PARAM = -5,
        UCS_ERR_UNREACHABLE = -6,
        UCS_ERR_INVALID_ADDR = -7,
        UCS_ERR_NOT_IMPLEMENTED = -8,
        UCS_ERR_MESSAGE_TRUNCATED = -9,
        UCS_ERR_NO_PROGRESS = -10,
        UCS_ERR_BUFFER_TOO_SMALL = -11,
        UCS_ERR_NO_ELEM = -12,
        UCS_ERR_SOME_CONNECTS_FAILED = -13,
        UCS_ERR_NO_DEVICE = -14,
        UCS_ERR_BUSY = -15,
        UCS_ERR_CANCELED = -16,
        UCS_ERR_SHMEM_SEGMENT = -17,
        UCS_ERR_ALREADY_EXISTS = -18,
        UCS_ERR_OUT_OF_RANGE = -19,
        UCS_ERR_TIMED_OUT = -20,
        UCS_ERR_EXCEEDS_LIMIT = -21,
        UCS_ERR_UNSUPPORTED = -22,
        UCS_ERR_REJECTED = -23,
        UCS_ERR_NOT_CONNECTED = -24,
        UCS_ERR_CONNECTION_RESET = -25,
        UCS_ERR_FIRST_LINK_FAILURE = -40,
        UCS_ERR_LAST_LINK_FAILURE = -59,
        UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
        UCS_ERR_ENDPOINT_TIMEOUT = -80,
        UCS_ERR_LAST_ENDPOINT_FAILURE = -89,
        UCS_ERR_LAST = -100,
    }
    /// Who may call a worker: one thread, one at a time, or many at once.
    ucs_thread_mode_t: u32 {
        UCS_THREAD_MODE_SINGLE = 0,
        UCS_THREAD_MODE_SERIALIZED = 1,
        UCS_THREAD_MODE_MULTI = 2,
        UCS_THREAD_MODE_LAST = 3,
    }
    /// Where a buffer lives.
    ucs_memory_type_t: u32 {
        UCS_MEMORY_TYPE_HOST = 0,
        UCS_MEMORY_TYPE_CUDA = 1,
        UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
        UCS_MEMORY_TYPE_ROCM = 3,
        UCS_MEMORY_TYPE_ROCM_MANAGED = 4,
        UCS_MEMORY_TYPE_RDMA = 5,
        UCS_MEMORY_TYPE_ZE_HOST = 6,
        UCS_MEMORY_TYPE_ZE_DEVICE = 7,
        UCS_MEMORY_TYPE_ZE_MANAGED = 8,
        UCS_MEMORY_TYPE_GAUDI = 9,
        UCS_MEMORY_TYPE_LAST = 10,
        UCS_MEMORY_TYPE_UNKNOWN = 10,
    }
    /// What `ucp_config_print` includes.
    ucs_config_print_flags_t: u32 {
        UCS_CONFIG_PRINT_CONFIG = 1 << 0,
        UCS_CONFIG_PRINT_HEADER = 1 << 1,
        UCS_CONFIG_PRINT_DOC = 1 << 2,
        UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
        UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4,
    }
    /// What a program means to use.
    ucp_feature: u64 {
        UCP_FEATURE_TAG = 1 << 0,
        UCP_FEATURE_RMA = 1 << 1,
        UCP_FEATURE_AMO32 = 1 << 2,
        UCP_FEATURE_AMO64 = 1 << 3,
        UCP_FEATURE_WAKEUP = 1 << 4,
        UCP_FEATURE_STREAM = 1 << 5,
        UCP_FEATURE_AM = 1 << 6,
        UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
        UCP_FEATURE_DEVICE = 1 << 8,
    }
    /// Options of a worker.
    ucp_worker_flags_t: u64 {
        UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0,
    }
    /// Leaves what only serves this machine out of an address.
    ucp_worker_address_flags_t: u32 {
        UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0,
    }
    /// What should raise a worker's descriptor.
    ucp_wakeup_event_t: u32 {
        UCP_WAKEUP_RMA = 1 << 0,
        UCP_WAKEUP_AMO = 1 << 1,
        UCP_WAKEUP_TAG_SEND = 1 << 2,
        UCP_WAKEUP_TAG_RECV = 1 << 3,
        UCP_WAKEUP_TX = 1 << 10,
        UCP_WAKEUP_RX = 1 << 11,
        UCP_WAKEUP_EDGE = 1 << 16,
    }
    /// Whether a program wants to hear of a peer's failure.
    ucp_err_handling_mode_t: u32 {
        UCP_ERR_HANDLING_MODE_NONE = 0,
        UCP_ERR_HANDLING_MODE_PEER = 1,
        UCP_ERR_HANDLING_MODE_FAILOVER = 2,
    }
    /// Options of an endpoint.
    ucp_ep_params_flags_field: u32 {
        UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
        UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
        UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
    }
    /// Closes without waiting for sends.
    ucp_ep_close_flags_t: u32 {
        UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
    }
    /// The same choice, for `ucp_ep_close_nb`.
    ucp_ep_close_mode: u32 {
        UCP_EP_CLOSE_MODE_FORCE = 0,
        UCP_EP_CLOSE_MODE_FLUSH = 1,
    }
    /// The low bits of a datatype are its class.
    ucp_dt_type: u64 {
        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_STRIDED = 1,
        UCP_DATATYPE_IOV = 2,
        UCP_DATATYPE_SGL = 4,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
    }
    /// Options of `ucp_mem_map`.
    ucp_mem_map_flags: u32 {
        UCP_MEM_MAP_NONBLOCK = 1 << 0,
        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        UCP_MEM_MAP_FIXED = 1 << 2,
        UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
        UCP_MEM_MAP_LOCK = 1 << 4,
    }
    /// Who may do what with mapped memory.
    ucp_mem_map_prot: u32 {
        UCP_MEM_MAP_PROT_LOCAL_READ = 1 << 0,
        UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
        UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
    }
    /// How mapped memory will be used.
    ucp_mem_advice_t: u32 {
        UCP_MADV_NORMAL = 0,
        UCP_MADV_WILLNEED = 1,
    }
    /// Packs a handle for `ucp_mem_map` to import, in place of a remote key.
    ucp_memh_pack_flags: u64 {
        UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0,
    }
    /// Options of a handler of active messages.
    ucp_am_cb_flags: u32 {
        UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
        UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
    }
    /// Options of an active message.
    ucp_send_am_flags: u32 {
        UCP_AM_SEND_FLAG_REPLY = 1 << 0,
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        UCP_AM_SEND_FLAG_RNDV = 1 << 2,
        UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
        UCP_AM_SEND_REPLY = 1 << 0,
    }
    /// What a handler is told: there is a reply endpoint, the data may be kept, or it must be fetched.
    ucp_am_recv_attr_t: u64 {
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
    }
    /// Tells an older handler that it may keep the data.
    ucp_cb_param_flags: u32 {
        UCP_CB_PARAM_FLAG_DATA = 1 << 0,
    }
    /// Ends a stream receive only when its buffer is full.
    ucp_stream_recv_flags_t: u32 {
        UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0,
    }
    /// The operations of `ucp_atomic_op_nbx`.
    ucp_atomic_op_t: u32 {
        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
        UCP_ATOMIC_OP_LAST = 6,
    }
    /// The operations of `ucp_atomic_post`.
    ucp_atomic_post_op_t: u32 {
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
        UCP_ATOMIC_POST_OP_LAST = 4,
    }
    /// The operations of `ucp_atomic_fetch_nb`.
    ucp_atomic_fetch_op_t: u32 {
        UCP_ATOMIC_FETCH_OP_FADD = 0,
        UCP_ATOMIC_FETCH_OP_SWAP = 1,
        UCP_ATOMIC_FETCH_OP_CSWAP = 2,
        UCP_ATOMIC_FETCH_OP_FAND = 3,
        UCP_ATOMIC_FETCH_OP_FOR = 4,
        UCP_ATOMIC_FETCH_OP_FXOR = 5,
        UCP_ATOMIC_FETCH_OP_LAST = 6,
    }
    /// Which fields of `ucp_request_param_t` are set, and when the operation may end.
    ucp_op_attr_t: u32 {
        UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
        UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
        UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
        UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
        UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
        UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
        UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
        UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19,
    }
}
