//! The structures that programs pass and get.

use crate::abi::constants::Code;
use crate::mapping::Mapping;
use crate::pointer::{
    Callback, Data, Handle, Masked, Name, Opaque, Packed, Request, Slot, Structure, Text,
};
use libc::sockaddr_storage;
use polyrail::ConnectionRequest;
use std::ffi::{c_char, c_int};

/// `ucp_ep_h`, where it only goes out to the program.
pub type EndpointHandle = Opaque;
pub type RequestHook = extern "C" fn(Request);
pub type ActiveCallback =
    extern "C" fn(Opaque, *const u8, usize, *mut u8, usize, &ActiveParams) -> Code;
pub type OldActiveCallback = extern "C" fn(Opaque, *mut u8, usize, EndpointHandle, u32) -> Code;
type CpuSet = [u64; 16];
type Reserved = [u8; 16];

structures! {
    /// What `ucp_init` is asked for.
    Params = ucp_params_t, ucp_params_field {
        field_mask: u64;
        features: u64, if UCP_PARAM_FIELD_FEATURES = 0;
        request_size: usize, if UCP_PARAM_FIELD_REQUEST_SIZE = 1;
        request_init: Option<RequestHook> as "ucp_request_init_callback_t", if UCP_PARAM_FIELD_REQUEST_INIT = 2;
        request_cleanup: Option<RequestHook> as "ucp_request_cleanup_callback_t", if UCP_PARAM_FIELD_REQUEST_CLEANUP = 3;
        tag_sender_mask: u64, if UCP_PARAM_FIELD_TAG_SENDER_MASK = 4;
        mt_workers_shared: c_int, if UCP_PARAM_FIELD_MT_WORKERS_SHARED = 5;
        estimated_num_eps: usize, if UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 6;
        estimated_num_ppn: usize, if UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 7;
        name: Text, if UCP_PARAM_FIELD_NAME = 8;
        node_local_id: usize, if UCP_PARAM_FIELD_NODE_LOCAL_ID = 9;
    }
    /// What `ucp_lib_query` fills in.
    LibAttr = ucp_lib_attr_t, ucp_lib_attr_field {
        field_mask: u64;
        max_thread_level: u32 as "ucs_thread_mode_t", if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 0;
    }
    /// What `ucp_context_query` fills in.
    ContextAttr = ucp_context_attr_t, ucp_context_attr_field {
        field_mask: u64;
        request_size: usize, if UCP_ATTR_FIELD_REQUEST_SIZE = 0;
        thread_mode: u32 as "ucs_thread_mode_t", if UCP_ATTR_FIELD_THREAD_MODE = 1;
        memory_types: u64, if UCP_ATTR_FIELD_MEMORY_TYPES = 2;
        name: Name, if UCP_ATTR_FIELD_NAME = 3;
        device_counter_size: usize, if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 4;
    }
    /// What `ucp_worker_create` is asked for.
    WorkerParams = ucp_worker_params_t, ucp_worker_params_field {
        field_mask: u64;
        thread_mode: u32 as "ucs_thread_mode_t", if UCP_WORKER_PARAM_FIELD_THREAD_MODE = 0;
        cpu_mask: CpuSet as "ucs_cpu_set_t", if UCP_WORKER_PARAM_FIELD_CPU_MASK = 1;
        events: u32, if UCP_WORKER_PARAM_FIELD_EVENTS = 2;
        user_data: Opaque, if UCP_WORKER_PARAM_FIELD_USER_DATA = 3;
        event_fd: c_int, if UCP_WORKER_PARAM_FIELD_EVENT_FD = 4;
        flags: u64, if UCP_WORKER_PARAM_FIELD_FLAGS = 5;
        name: Text, if UCP_WORKER_PARAM_FIELD_NAME = 6;
        am_alignment: usize, if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 7;
        client_id: u64, if UCP_WORKER_PARAM_FIELD_CLIENT_ID = 8;
    }
    /// What `ucp_worker_query` fills in. The caller sets `address_flags`.
    WorkerAttr = ucp_worker_attr_t, ucp_worker_attr_field {
        field_mask: u64;
        thread_mode: u32 as "ucs_thread_mode_t", if UCP_WORKER_ATTR_FIELD_THREAD_MODE = 0;
        address_flags: u32, if UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 2;
        address: Packed as "ucp_address_t *", if UCP_WORKER_ATTR_FIELD_ADDRESS = 1;
        address_length: usize, if UCP_WORKER_ATTR_FIELD_ADDRESS = 1;
        max_am_header: usize, if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 3;
        name: Name, if UCP_WORKER_ATTR_FIELD_NAME = 4;
        max_debug_string: usize, if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 5;
    }
    /// What `ucp_worker_address_query` fills in.
    AddressAttr = ucp_worker_address_attr_t, ucp_worker_address_attr_field {
        field_mask: u64;
        worker_uid: u64, if UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 0;
    }
    /// A socket address and its length.
    SocketAddress = ucs_sock_addr_t {
        addr: Data as "const struct sockaddr *";
        addrlen: libc::socklen_t as "socklen_t";
    }
    /// Called when an endpoint fails.
    ErrorHandler = ucp_err_handler_t {
        cb: Option<extern "C" fn(Opaque, EndpointHandle, Code)> as "ucp_err_handler_cb_t";
        arg: Opaque;
    }
    /// An endpoint's peer is a worker address, a socket address or a connection request.
    EndpointParams = ucp_ep_params_t, ucp_ep_params_field {
        field_mask: u64;
        address: Packed as "const ucp_address_t *", if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 0;
        err_mode: u32 as "ucp_err_handling_mode_t", if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1;
        err_handler: ErrorHandler, if UCP_EP_PARAM_FIELD_ERR_HANDLER = 2;
        user_data: Opaque, if UCP_EP_PARAM_FIELD_USER_DATA = 3;
        flags: u32, if UCP_EP_PARAM_FIELD_FLAGS = 5;
        sockaddr: SocketAddress, if UCP_EP_PARAM_FIELD_SOCK_ADDR = 4;
        conn_request: Handle<ConnectionRequest> as "ucp_conn_request_h", if UCP_EP_PARAM_FIELD_CONN_REQUEST = 6;
        name: Text, if UCP_EP_PARAM_FIELD_NAME = 7;
        local_sockaddr: SocketAddress, if UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 8;
    }
    /// One lane of an endpoint.
    TransportEntry = ucp_transport_entry_t {
        transport_name: *const c_char as "const char *";
        device_name: *const c_char as "const char *";
    }
    /// The caller's array of lanes. `num_entries` comes back as the number filled in.
    Transports = ucp_transports_t {
        entries: Data as "ucp_transport_entry_t *";
        num_entries: u32;
        entry_size: usize;
    }
    /// What `ucp_ep_query` fills in.
    EndpointAttr = ucp_ep_attr_t, ucp_ep_attr_field {
        field_mask: u64;
        name: Name, if UCP_EP_ATTR_FIELD_NAME = 0;
        local_sockaddr: sockaddr_storage, if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1;
        remote_sockaddr: sockaddr_storage, if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 2;
        transports: Transports, if UCP_EP_ATTR_FIELD_TRANSPORTS = 3;
        user_data: Opaque, if UCP_EP_ATTR_FIELD_USER_DATA = 4;
    }
    /// What `ucp_ep_evaluate_perf` is asked about.
    PerfParams = ucp_ep_evaluate_perf_param_t, ucp_ep_perf_param_field_t {
        field_mask: u64;
        message_size: usize, if UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 0;
    }
    /// Its answer, in seconds.
    PerfAttr = ucp_ep_evaluate_perf_attr_t, ucp_ep_perf_attr_field_t {
        field_mask: u64;
        estimated_time: f64, if UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 0;
    }
    /// Gets the endpoint of each client, already accepted.
    AcceptHandler = ucp_listener_accept_handler_t {
        cb: Option<extern "C" fn(EndpointHandle, Opaque)> as "ucp_listener_accept_callback_t";
        arg: Opaque;
    }
    /// Gets each client's request, to accept or reject.
    ConnectionHandler = ucp_listener_conn_handler_t {
        cb: Option<extern "C" fn(Handle<ConnectionRequest>, Opaque)> as "ucp_listener_conn_callback_t";
        arg: Opaque;
    }
    /// Where to listen, and one of the two handlers.
    ListenerParams = ucp_listener_params_t, ucp_listener_params_field {
        field_mask: u64;
        sockaddr: SocketAddress, if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 0;
        accept_handler: AcceptHandler, if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1;
        conn_handler: ConnectionHandler, if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 2;
    }
    /// What `ucp_listener_query` fills in.
    ListenerAttr = ucp_listener_attr_t, ucp_listener_attr_field {
        field_mask: u64;
        sockaddr: sockaddr_storage, if UCP_LISTENER_ATTR_FIELD_SOCKADDR = 0;
    }
    /// What `ucp_conn_request_query` fills in.
    ConnectionAttr = ucp_conn_request_attr_t, ucp_conn_request_attr_field {
        field_mask: u64;
        client_address: sockaddr_storage, if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 0;
        client_id: u64, if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1;
    }
    /// Memory to open to peers, to allocate, or to import.
    MapParams = ucp_mem_map_params_t, ucp_mem_map_params_field {
        field_mask: u64;
        address: Data, if UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 0;
        length: usize, if UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1;
        flags: u32, if UCP_MEM_MAP_PARAM_FIELD_FLAGS = 2;
        prot: u32, if UCP_MEM_MAP_PARAM_FIELD_PROT = 3;
        memory_type: u32 as "ucs_memory_type_t", if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 4;
        exported_memh_buffer: Packed as "const void *", if UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 5;
    }
    /// What `ucp_mem_query` fills in.
    MemoryAttr = ucp_mem_attr_t, ucp_mem_attr_field {
        field_mask: u64;
        address: *mut u8, if UCP_MEM_ATTR_FIELD_ADDRESS = 0;
        length: usize, if UCP_MEM_ATTR_FIELD_LENGTH = 1;
        mem_type: u32 as "ucs_memory_type_t", if UCP_MEM_ATTR_FIELD_MEM_TYPE = 2;
    }
    /// A part of mapped memory, and how it will be used.
    AdviseParams = ucp_mem_advise_params_t, ucp_mem_advise_params_field {
        field_mask: u64;
        address: Data, if UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 0;
        length: usize, if UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1;
        advice: u32 as "ucp_mem_advice_t", if UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 2;
    }
    /// Options of `ucp_memh_pack`.
    PackParams = ucp_memh_pack_params_t, ucp_memh_pack_params_field {
        field_mask: u64;
        flags: u64, if UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 0;
    }
    /// One piece of a buffer of the IOV datatype.
    Iov = ucp_dt_iov_t {
        buffer: Data;
        length: usize;
    }
    /// The local side of many puts, with an entry for each in every array.
    LocalList = ucp_dt_local_sgl_t, ucp_dt_local_sgl_field {
        field_mask: u64;
        buffers: Data as "void *const *", if UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 0;
        lengths: Data as "const size_t *", if UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1;
        memhs: Data as "const ucp_mem_h *", if UCP_DT_LOCAL_SGL_FIELD_MEMHS = 2;
        counts: Data as "const size_t *", if UCP_DT_LOCAL_SGL_FIELD_COUNTS = 3;
        strides: Data as "const size_t *", if UCP_DT_LOCAL_SGL_FIELD_STRIDES = 4;
    }
    /// Their remote side.
    RemoteList = ucp_dt_remote_sgl_t, ucp_dt_remote_sgl_field {
        field_mask: u64;
        remote_addrs: Data as "const uint64_t *", if UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 0;
        lengths: Data as "const size_t *", if UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1;
        rkeys: Data as "const ucp_rkey_h *", if UCP_DT_REMOTE_SGL_FIELD_RKEYS = 2;
    }
    /// How a generic datatype is packed. The `start` calls give the state that the others take.
    GenericOps = ucp_generic_dt_ops_t {
        start_pack: Option<extern "C" fn(Opaque, Data, usize) -> Opaque> as "void *(*@)(void *context, const void *buffer, size_t count)";
        start_unpack: Option<extern "C" fn(Opaque, Data, usize) -> Opaque> as "void *(*@)(void *context, void *buffer, size_t count)";
        packed_size: Option<extern "C" fn(Opaque) -> usize> as "size_t (*@)(void *state)";
        pack: Option<extern "C" fn(Opaque, usize, *mut u8, usize) -> usize> as "size_t (*@)(void *state, size_t offset, void *target, size_t room)";
        unpack: Option<extern "C" fn(Opaque, usize, *const u8, usize) -> Code> as "ucs_status_t (*@)(void *state, size_t offset, const void *source, size_t length)";
        finish: Option<extern "C" fn(Opaque)> as "void (*@)(void *state)";
    }
    /// `ucp_dt_query` fills in the packed size of this buffer and count.
    DatatypeAttr = ucp_datatype_attr_t, ucp_datatype_attr_field {
        field_mask: u64;
        packed_size: usize, if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 0;
        buffer: Data as "const void *", if UCP_DATATYPE_ATTR_FIELD_BUFFER = 1;
        count: usize, if UCP_DATATYPE_ATTR_FIELD_COUNT = 2;
    }
    /// A tagged message's tag and length.
    TagInfo = ucp_tag_recv_info_t {
        sender_tag: u64 as "ucp_tag_t";
        length: usize;
    }
    /// The options of an operation. `ucp_op_attr_t` has the bits of its mask.
    RequestParams = ucp_request_param_t {
        op_attr_mask: u32;
        flags: u32, if UCP_OP_ATTR_FIELD_FLAGS = 4;
        request: Request as "void *", if UCP_OP_ATTR_FIELD_REQUEST = 0;
        cb: Callback as "ucp_request_callback_t", if UCP_OP_ATTR_FIELD_CALLBACK = 1;
        datatype: u64 as "ucp_datatype_t", if UCP_OP_ATTR_FIELD_DATATYPE = 3;
        user_data: Opaque, if UCP_OP_ATTR_FIELD_USER_DATA = 2;
        reply_buffer: Data, if UCP_OP_ATTR_FIELD_REPLY_BUFFER = 5;
        memory_type: u32 as "ucs_memory_type_t", if UCP_OP_ATTR_FIELD_MEMORY_TYPE = 6;
        recv_info: Data as "union { size_t *length; ucp_tag_recv_info_t *tag_info; }", if UCP_OP_ATTR_FIELD_RECV_INFO = 7;
        memh: Handle<Mapping> as "ucp_mem_h", if UCP_OP_ATTR_FIELD_MEMH = 8;
        remote_datatype: u64 as "ucp_datatype_t", if UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 9;
        remote: Data as "const void *", if UCP_OP_ATTR_FIELD_REMOTE = 10;
        remote_count: usize, if UCP_OP_ATTR_FIELD_REMOTE_COUNT = 11;
    }
    /// What `ucp_request_query` fills in.
    RequestAttr = ucp_request_attr_t, ucp_req_attr_field {
        field_mask: u64;
        debug_string: Data as "char *", if UCP_REQUEST_ATTR_FIELD_INFO_STRING = 0;
        debug_string_size: usize, if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1;
        status: Code, if UCP_REQUEST_ATTR_FIELD_STATUS = 2;
        mem_type: u32 as "ucs_memory_type_t", if UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 3;
    }
    /// The handler of the active messages with one id.
    HandlerParams = ucp_am_handler_param_t, ucp_am_handler_param_field {
        field_mask: u64;
        id: u32, if UCP_AM_HANDLER_PARAM_FIELD_ID = 0;
        flags: u32, if UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1;
        cb: Option<ActiveCallback> as "ucp_am_recv_callback_t", if UCP_AM_HANDLER_PARAM_FIELD_CB = 2;
        arg: Opaque, if UCP_AM_HANDLER_PARAM_FIELD_ARG = 3;
    }
    /// What a handler is told of a message.
    ActiveParams = ucp_am_recv_param_t {
        recv_attr: u64;
        reply_ep: EndpointHandle;
    }
    /// An endpoint whose stream has bytes waiting.
    ReadyStream = ucp_stream_poll_ep_t {
        ep: EndpointHandle;
        user_data: Opaque;
        flags: u32;
        reserved: Reserved as "uint8_t @[16]";
    }
}
