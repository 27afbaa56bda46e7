//! The structures that programs pass and get.

use super::UCP_ENTITY_NAME_MAX;
use crate::endpoint::Endpoint;
use crate::memory::Mapping;
use crate::pointer::{Data, Handle, Masked, Opaque, Packed, Slot, Text};
use crate::request::{Callback, Request};
use crate::status::Code;
use libc::sockaddr_storage;
use polyrail::ConnectionRequest;
use std::ffi::{c_char, c_int};

pub type Name = [u8; UCP_ENTITY_NAME_MAX];
pub type RequestHook = extern "C" fn(Request);
pub type ActiveCallback =
    extern "C" fn(Opaque, *const u8, usize, *mut u8, usize, &ActiveParams) -> Code;
pub type OldActiveCallback = extern "C" fn(Opaque, *mut u8, usize, Handle<Endpoint>, u32) -> Code;
type CpuSet = [u64; 16];
type Reserved = [u8; 16];

structures! {
    Params = ucp_params_t {
        field_mask: u64;
        features: u64, if UCP_PARAM_FIELD_FEATURES = 0;
        request_size: usize, if UCP_PARAM_FIELD_REQUEST_SIZE = 1;
        request_init: Option<RequestHook>, if UCP_PARAM_FIELD_REQUEST_INIT = 2;
        request_cleanup: Option<RequestHook>, if UCP_PARAM_FIELD_REQUEST_CLEANUP = 3;
        tag_sender_mask: u64, if UCP_PARAM_FIELD_TAG_SENDER_MASK = 4;
        mt_workers_shared: c_int, if UCP_PARAM_FIELD_MT_WORKERS_SHARED = 5;
        estimated_num_eps: usize, if UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 6;
        estimated_num_ppn: usize, if UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 7;
        name: Text, if UCP_PARAM_FIELD_NAME = 8;
        node_local_id: usize, if UCP_PARAM_FIELD_NODE_LOCAL_ID = 9;
    }
    LibAttr = ucp_lib_attr_t {
        field_mask: u64;
        max_thread_level: u32, if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 0;
    }
    ContextAttr = ucp_context_attr_t {
        field_mask: u64;
        request_size: usize, if UCP_ATTR_FIELD_REQUEST_SIZE = 0;
        thread_mode: u32, if UCP_ATTR_FIELD_THREAD_MODE = 1;
        memory_types: u64, if UCP_ATTR_FIELD_MEMORY_TYPES = 2;
        name: Name, if UCP_ATTR_FIELD_NAME = 3;
        device_counter_size: usize, if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 4;
    }
    WorkerParams = ucp_worker_params_t {
        field_mask: u64;
        thread_mode: u32, if UCP_WORKER_PARAM_FIELD_THREAD_MODE = 0;
        cpu_mask: CpuSet, if UCP_WORKER_PARAM_FIELD_CPU_MASK = 1;
        events: u32, if UCP_WORKER_PARAM_FIELD_EVENTS = 2;
        user_data: Opaque, if UCP_WORKER_PARAM_FIELD_USER_DATA = 3;
        event_fd: c_int, if UCP_WORKER_PARAM_FIELD_EVENT_FD = 4;
        flags: u64, if UCP_WORKER_PARAM_FIELD_FLAGS = 5;
        name: Text, if UCP_WORKER_PARAM_FIELD_NAME = 6;
        am_alignment: usize, if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 7;
        client_id: u64, if UCP_WORKER_PARAM_FIELD_CLIENT_ID = 8;
    }
    WorkerAttr = ucp_worker_attr_t {
        field_mask: u64;
        thread_mode: u32, if UCP_WORKER_ATTR_FIELD_THREAD_MODE = 0;
        address_flags: u32, if UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 2;
        address: Packed, if UCP_WORKER_ATTR_FIELD_ADDRESS = 1;
        address_length: usize, if UCP_WORKER_ATTR_FIELD_ADDRESS = 1;
        max_am_header: usize, if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 3;
        name: Name, if UCP_WORKER_ATTR_FIELD_NAME = 4;
        max_debug_string: usize, if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 5;
    }
    AddressAttr = ucp_worker_address_attr_t {
        field_mask: u64;
        worker_uid: u64, if UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 0;
    }
    SocketAddress = ucs_sock_addr_t {
        addr: Data;
        addrlen: libc::socklen_t;
    }
    ErrorHandler = ucp_err_handler_t {
        cb: Option<extern "C" fn(Opaque, Handle<Endpoint>, Code)>;
        arg: Opaque;
    }
    EndpointParams = ucp_ep_params_t {
        field_mask: u64;
        address: Packed, if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 0;
        err_mode: u32, if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1;
        err_handler: ErrorHandler, if UCP_EP_PARAM_FIELD_ERR_HANDLER = 2;
        user_data: Opaque, if UCP_EP_PARAM_FIELD_USER_DATA = 3;
        flags: u32, if UCP_EP_PARAM_FIELD_FLAGS = 5;
        sockaddr: SocketAddress, if UCP_EP_PARAM_FIELD_SOCK_ADDR = 4;
        conn_request: Handle<ConnectionRequest>, if UCP_EP_PARAM_FIELD_CONN_REQUEST = 6;
        name: Text, if UCP_EP_PARAM_FIELD_NAME = 7;
        local_sockaddr: SocketAddress, if UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 8;
    }
    TransportEntry = ucp_transport_entry_t {
        transport_name: *const c_char;
        device_name: *const c_char;
    }
    Transports = ucp_transports_t {
        entries: Data;
        num_entries: u32;
        entry_size: usize;
    }
    EndpointAttr = ucp_ep_attr_t {
        field_mask: u64;
        name: Name, if UCP_EP_ATTR_FIELD_NAME = 0;
        local_sockaddr: sockaddr_storage, if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1;
        remote_sockaddr: sockaddr_storage, if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 2;
        transports: Transports, if UCP_EP_ATTR_FIELD_TRANSPORTS = 3;
        user_data: Opaque, if UCP_EP_ATTR_FIELD_USER_DATA = 4;
    }
    PerfParams = ucp_ep_evaluate_perf_param_t {
        field_mask: u64;
        message_size: usize, if UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 0;
    }
    PerfAttr = ucp_ep_evaluate_perf_attr_t {
        field_mask: u64;
        estimated_time: f64, if UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 0;
    }
    AcceptHandler = ucp_listener_accept_handler_t {
        cb: Option<extern "C" fn(Handle<Endpoint>, Opaque)>;
        arg: Opaque;
    }
    ConnectionHandler = ucp_listener_conn_handler_t {
        cb: Option<extern "C" fn(Handle<ConnectionRequest>, Opaque)>;
        arg: Opaque;
    }
    ListenerParams = ucp_listener_params_t {
        field_mask: u64;
        sockaddr: SocketAddress, if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 0;
        accept_handler: AcceptHandler, if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1;
        conn_handler: ConnectionHandler, if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 2;
    }
    ListenerAttr = ucp_listener_attr_t {
        field_mask: u64;
        sockaddr: sockaddr_storage, if UCP_LISTENER_ATTR_FIELD_SOCKADDR = 0;
    }
    ConnectionAttr = ucp_conn_request_attr_t {
        field_mask: u64;
        client_address: sockaddr_storage, if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 0;
        client_id: u64, if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1;
    }
    MapParams = ucp_mem_map_params_t {
        field_mask: u64;
        address: Data, if UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 0;
        length: usize, if UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1;
        flags: u32, if UCP_MEM_MAP_PARAM_FIELD_FLAGS = 2;
        prot: u32, if UCP_MEM_MAP_PARAM_FIELD_PROT = 3;
        memory_type: u32, if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 4;
        exported_memh_buffer: Data, if UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 5;
    }
    MemoryAttr = ucp_mem_attr_t {
        field_mask: u64;
        address: *mut u8, if UCP_MEM_ATTR_FIELD_ADDRESS = 0;
        length: usize, if UCP_MEM_ATTR_FIELD_LENGTH = 1;
        mem_type: u32, if UCP_MEM_ATTR_FIELD_MEM_TYPE = 2;
    }
    AdviseParams = ucp_mem_advise_params_t {
        field_mask: u64;
        address: Data, if UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 0;
        length: usize, if UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1;
        advice: u32, if UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 2;
    }
    PackParams = ucp_memh_pack_params_t {
        field_mask: u64;
        flags: u64, if UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 0;
    }
    Iov = ucp_dt_iov_t {
        buffer: Data;
        length: usize;
    }
    LocalList = ucp_dt_local_sgl_t {
        field_mask: u64;
        buffers: Data, if UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 0;
        lengths: Data, if UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1;
        memhs: Data, if UCP_DT_LOCAL_SGL_FIELD_MEMHS = 2;
        counts: Data, if UCP_DT_LOCAL_SGL_FIELD_COUNTS = 3;
        strides: Data, if UCP_DT_LOCAL_SGL_FIELD_STRIDES = 4;
    }
    RemoteList = ucp_dt_remote_sgl_t {
        field_mask: u64;
        remote_addrs: Data, if UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 0;
        lengths: Data, if UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1;
        rkeys: Data, if UCP_DT_REMOTE_SGL_FIELD_RKEYS = 2;
    }
    GenericOps = ucp_generic_dt_ops_t {
        start_pack: Option<extern "C" fn(Opaque, Data, usize) -> Opaque>;
        start_unpack: Option<extern "C" fn(Opaque, Data, usize) -> Opaque>;
        packed_size: Option<extern "C" fn(Opaque) -> usize>;
        pack: Option<extern "C" fn(Opaque, usize, *mut u8, usize) -> usize>;
        unpack: Option<extern "C" fn(Opaque, usize, *const u8, usize) -> Code>;
        finish: Option<extern "C" fn(Opaque)>;
    }
    DatatypeAttr = ucp_datatype_attr_t {
        field_mask: u64;
        packed_size: usize, if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 0;
        buffer: Data, if UCP_DATATYPE_ATTR_FIELD_BUFFER = 1;
        count: usize, if UCP_DATATYPE_ATTR_FIELD_COUNT = 2;
    }
    TagInfo = ucp_tag_recv_info_t {
        sender_tag: u64;
        length: usize;
    }
    RequestParams = ucp_request_param_t {
        op_attr_mask: u32;
        flags: u32, if UCP_OP_ATTR_FIELD_FLAGS = 4;
        request: Request, if UCP_OP_ATTR_FIELD_REQUEST = 0;
        cb: Callback, if UCP_OP_ATTR_FIELD_CALLBACK = 1;
        datatype: u64, if UCP_OP_ATTR_FIELD_DATATYPE = 3;
        user_data: Opaque, if UCP_OP_ATTR_FIELD_USER_DATA = 2;
        reply_buffer: Data, if UCP_OP_ATTR_FIELD_REPLY_BUFFER = 5;
        memory_type: u32, if UCP_OP_ATTR_FIELD_MEMORY_TYPE = 6;
        recv_info: Data, if UCP_OP_ATTR_FIELD_RECV_INFO = 7;
        memh: Handle<Mapping>, if UCP_OP_ATTR_FIELD_MEMH = 8;
        remote_datatype: u64, if UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 9;
        remote: Data, if UCP_OP_ATTR_FIELD_REMOTE = 10;
        remote_count: usize, if UCP_OP_ATTR_FIELD_REMOTE_COUNT = 11;
    }
    RequestAttr = ucp_request_attr_t {
        field_mask: u64;
        debug_string: Data, if UCP_REQUEST_ATTR_FIELD_INFO_STRING = 0;
        debug_string_size: usize, if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1;
        status: Code, if UCP_REQUEST_ATTR_FIELD_STATUS = 2;
        mem_type: u32, if UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 3;
    }
    HandlerParams = ucp_am_handler_param_t {
        field_mask: u64;
        id: u32, if UCP_AM_HANDLER_PARAM_FIELD_ID = 0;
        flags: u32, if UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1;
        cb: Option<ActiveCallback>, if UCP_AM_HANDLER_PARAM_FIELD_CB = 2;
        arg: Opaque, if UCP_AM_HANDLER_PARAM_FIELD_ARG = 3;
    }
    ActiveParams = ucp_am_recv_param_t {
        recv_attr: u64;
        reply_ep: Handle<Endpoint>;
    }
    ReadyStream = ucp_stream_poll_ep_t {
        ep: Handle<Endpoint>;
        user_data: Opaque;
        flags: u32;
        reserved: Reserved;
    }
}
