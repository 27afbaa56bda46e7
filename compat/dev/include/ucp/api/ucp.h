/* Polyrail's declarations of UCP, the C interface of UCX 1.22. Generated from compat/src/abi.
 *
 * A structure that starts with a mask has only the fields whose bits are set. A call that gives a
 * ucs_status_ptr_t gives NULL if the operation has ended, an error, or a request. A request ends
 * during ucp_worker_progress, and its buffer is the library's until then. */
#ifndef UCP_H_
#define UCP_H_

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/types.h>

#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif

BEGIN_C_DECLS

#define UCS_BIT(n) (1ul << (n))
#define UCS_MASK(n) ((n) < 64 ? UCS_BIT((n) & 63) - 1 : ~0ul)
#define UCS_S_PACKED __attribute__((packed))
#define UCS_V_UNUSED __attribute__((unused))
#define UCS_STATIC_ASSERT(condition) { (void)sizeof(char[(condition) ? 1 : -1]); }
#define UCS_PTR_BYTE_OFFSET(pointer, bytes) ((void *)((intptr_t)(pointer) + (intptr_t)(bytes)))
#define ucs_likely(condition) __builtin_expect(condition, 1)
#define ucs_unlikely(condition) __builtin_expect(condition, 0)

/* The version of the interface. */
#define UCP_API_MAJOR 1
#define UCP_API_MINOR 22
#define UCP_VERSION_MAJOR_SHIFT 24
#define UCP_VERSION_MINOR_SHIFT 16

/* The room for a name, with its terminator, and the number of CPUs in a set. */
#define UCP_ENTITY_NAME_MAX 32
#define UCS_CPU_SETSIZE 1024

/* How a call ended. Errors are negative. */
typedef enum {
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
    UCS_ERR_LAST = -100
} UCS_S_PACKED ucs_status_t;

/* Who may call a worker: one thread, one at a time, or many at once. */
typedef enum ucs_thread_mode {
    UCS_THREAD_MODE_SINGLE = 0,
    UCS_THREAD_MODE_SERIALIZED = 1,
    UCS_THREAD_MODE_MULTI = 2,
    UCS_THREAD_MODE_LAST = 3
} ucs_thread_mode_t;

/* Where a buffer lives. */
typedef enum ucs_memory_type {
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
    UCS_MEMORY_TYPE_UNKNOWN = 10
} ucs_memory_type_t;

/* What ucp_config_print includes. */
typedef enum ucs_config_print_flags {
    UCS_CONFIG_PRINT_CONFIG = 1 << 0,
    UCS_CONFIG_PRINT_HEADER = 1 << 1,
    UCS_CONFIG_PRINT_DOC = 1 << 2,
    UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4
} ucs_config_print_flags_t;

/* What a program means to use. */
enum ucp_feature {
    UCP_FEATURE_TAG = 1 << 0,
    UCP_FEATURE_RMA = 1 << 1,
    UCP_FEATURE_AMO32 = 1 << 2,
    UCP_FEATURE_AMO64 = 1 << 3,
    UCP_FEATURE_WAKEUP = 1 << 4,
    UCP_FEATURE_STREAM = 1 << 5,
    UCP_FEATURE_AM = 1 << 6,
    UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
    UCP_FEATURE_DEVICE = 1 << 8
};

/* Options of a worker. */
typedef enum ucp_worker_flags {
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0
} ucp_worker_flags_t;

/* Leaves what only serves this machine out of an address. */
typedef enum ucp_worker_address_flags {
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0
} ucp_worker_address_flags_t;

/* What should raise a worker's descriptor. */
typedef enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA = 1 << 0,
    UCP_WAKEUP_AMO = 1 << 1,
    UCP_WAKEUP_TAG_SEND = 1 << 2,
    UCP_WAKEUP_TAG_RECV = 1 << 3,
    UCP_WAKEUP_TX = 1 << 10,
    UCP_WAKEUP_RX = 1 << 11,
    UCP_WAKEUP_EDGE = 1 << 16
} ucp_wakeup_event_t;

/* Whether a program wants to hear of a peer's failure. */
typedef enum ucp_err_handling_mode {
    UCP_ERR_HANDLING_MODE_NONE = 0,
    UCP_ERR_HANDLING_MODE_PEER = 1,
    UCP_ERR_HANDLING_MODE_FAILOVER = 2
} ucp_err_handling_mode_t;

/* Options of an endpoint. */
enum ucp_ep_params_flags_field {
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2
};

/* Closes without waiting for sends. */
typedef enum ucp_ep_close_flags {
    UCP_EP_CLOSE_FLAG_FORCE = 1 << 0
} ucp_ep_close_flags_t;

/* The same choice, for ucp_ep_close_nb. */
enum ucp_ep_close_mode {
    UCP_EP_CLOSE_MODE_FORCE = 0,
    UCP_EP_CLOSE_MODE_FLUSH = 1
};

/* The low bits of a datatype are its class. */
enum ucp_dt_type {
    UCP_DATATYPE_CONTIG = 0,
    UCP_DATATYPE_STRIDED = 1,
    UCP_DATATYPE_IOV = 2,
    UCP_DATATYPE_SGL = 4,
    UCP_DATATYPE_GENERIC = 7,
    UCP_DATATYPE_SHIFT = 3,
    UCP_DATATYPE_CLASS_MASK = 7
};

/* Options of ucp_mem_map. */
enum ucp_mem_map_flags {
    UCP_MEM_MAP_NONBLOCK = 1 << 0,
    UCP_MEM_MAP_ALLOCATE = 1 << 1,
    UCP_MEM_MAP_FIXED = 1 << 2,
    UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
    UCP_MEM_MAP_LOCK = 1 << 4
};

/* Who may do what with mapped memory. */
enum ucp_mem_map_prot {
    UCP_MEM_MAP_PROT_LOCAL_READ = 1 << 0,
    UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
    UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
    UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9
};

/* How mapped memory will be used. */
typedef enum ucp_mem_advice {
    UCP_MADV_NORMAL = 0,
    UCP_MADV_WILLNEED = 1
} ucp_mem_advice_t;

/* Packs a handle for ucp_mem_map to import, in place of a remote key. */
enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0
};

/* Options of a handler of active messages. */
enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
    UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1
};

/* Options of an active message. */
enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY = 1 << 0,
    UCP_AM_SEND_FLAG_EAGER = 1 << 1,
    UCP_AM_SEND_FLAG_RNDV = 1 << 2,
    UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
    UCP_AM_SEND_REPLY = 1 << 0
};

/* What a handler is told: there is a reply endpoint, the data may be kept, or it must be fetched. */
typedef enum ucp_am_recv_attr {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
    UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
    UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17
} ucp_am_recv_attr_t;

/* Tells an older handler that it may keep the data. */
enum ucp_cb_param_flags {
    UCP_CB_PARAM_FLAG_DATA = 1 << 0
};

/* Ends a stream receive only when its buffer is full. */
typedef enum ucp_stream_recv_flags {
    UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0
} ucp_stream_recv_flags_t;

/* The operations of ucp_atomic_op_nbx. */
typedef enum ucp_atomic_op {
    UCP_ATOMIC_OP_ADD = 0,
    UCP_ATOMIC_OP_SWAP = 1,
    UCP_ATOMIC_OP_CSWAP = 2,
    UCP_ATOMIC_OP_AND = 3,
    UCP_ATOMIC_OP_OR = 4,
    UCP_ATOMIC_OP_XOR = 5,
    UCP_ATOMIC_OP_LAST = 6
} ucp_atomic_op_t;

/* The operations of ucp_atomic_post. */
typedef enum ucp_atomic_post_op {
    UCP_ATOMIC_POST_OP_ADD = 0,
    UCP_ATOMIC_POST_OP_AND = 1,
    UCP_ATOMIC_POST_OP_OR = 2,
    UCP_ATOMIC_POST_OP_XOR = 3,
    UCP_ATOMIC_POST_OP_LAST = 4
} ucp_atomic_post_op_t;

/* The operations of ucp_atomic_fetch_nb. */
typedef enum ucp_atomic_fetch_op {
    UCP_ATOMIC_FETCH_OP_FADD = 0,
    UCP_ATOMIC_FETCH_OP_SWAP = 1,
    UCP_ATOMIC_FETCH_OP_CSWAP = 2,
    UCP_ATOMIC_FETCH_OP_FAND = 3,
    UCP_ATOMIC_FETCH_OP_FOR = 4,
    UCP_ATOMIC_FETCH_OP_FXOR = 5,
    UCP_ATOMIC_FETCH_OP_LAST = 6
} ucp_atomic_fetch_op_t;

/* Which fields of ucp_request_param_t are set, and when the operation may end. */
typedef enum ucp_op_attr {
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
    UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19
} ucp_op_attr_t;

#define UCP_VERSION(major, minor) ((major) << UCP_VERSION_MAJOR_SHIFT | (minor) << UCP_VERSION_MINOR_SHIFT)
#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID NULL

/* The last hundred addresses stand for errors. */
typedef void *ucs_status_ptr_t;
#define UCS_STATUS_PTR(status) ((void *)(intptr_t)(status))
#define UCS_PTR_IS_ERR(pointer) ((uintptr_t)(pointer) >= (uintptr_t)UCS_ERR_LAST)
#define UCS_PTR_IS_PTR(pointer) ((uintptr_t)(pointer) - 1 < (uintptr_t)UCS_ERR_LAST - 1)
#define UCS_PTR_RAW_STATUS(pointer) ((ucs_status_t)(intptr_t)(pointer))
#define UCS_PTR_STATUS(pointer) (UCS_PTR_IS_PTR(pointer) ? UCS_INPROGRESS : UCS_PTR_RAW_STATUS(pointer))
#define UCS_STATUS_IS_ERR(status) ((status) < 0)
#define UCS_IS_LINK_ERROR(status) ((status) >= UCS_ERR_LAST_LINK_FAILURE && (status) <= UCS_ERR_FIRST_LINK_FAILURE)
#define UCS_IS_ENDPOINT_ERROR(status) \
    ((status) >= UCS_ERR_LAST_ENDPOINT_FAILURE && (status) <= UCS_ERR_FIRST_ENDPOINT_FAILURE)

/* A set of CPUs. */
typedef struct {
    uint64_t ucs_bits[UCS_CPU_SETSIZE / 64];
} ucs_cpu_set_t;
#define UCS_CPU_ZERO(set) ((void)memset(set, 0, sizeof(ucs_cpu_set_t)))
#define UCS_CPU_SET(cpu, set) \
    ((void)((size_t)(cpu) < UCS_CPU_SETSIZE && ((set)->ucs_bits[(cpu) / 64] |= UCS_BIT((cpu) % 64))))
#define UCS_CPU_CLR(cpu, set) \
    ((void)((size_t)(cpu) < UCS_CPU_SETSIZE && ((set)->ucs_bits[(cpu) / 64] &= ~UCS_BIT((cpu) % 64))))

/* A count is of elements of this size, of ucp_dt_iov_t, or of the entries of an SGL. */
typedef uint64_t ucp_datatype_t;
#define ucp_dt_make_contig(size) ((ucp_datatype_t)(size) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG)
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

typedef uint64_t ucp_tag_t;
typedef struct ucp_address ucp_address_t;
typedef struct ucp_config ucp_config_t;
typedef struct ucp_conn_request *ucp_conn_request_h;
typedef struct ucp_context *ucp_context_h;
typedef struct ucp_device_local_mem_list *ucp_device_local_mem_list_h;
typedef struct ucp_device_remote_mem_list *ucp_device_remote_mem_list_h;
typedef struct ucp_ep *ucp_ep_h;
typedef struct ucp_listener *ucp_listener_h;
typedef struct ucp_mem *ucp_mem_h;
typedef struct ucp_rkey *ucp_rkey_h;
typedef struct ucp_worker *ucp_worker_h;
typedef struct ucp_recv_desc *ucp_tag_message_h;
typedef struct ucp_params ucp_params_t;
typedef struct ucp_lib_attr ucp_lib_attr_t;
typedef struct ucp_context_attr ucp_context_attr_t;
typedef struct ucp_worker_params ucp_worker_params_t;
typedef struct ucp_worker_attr ucp_worker_attr_t;
typedef struct ucp_worker_address_attr ucp_worker_address_attr_t;
typedef struct ucs_sock_addr ucs_sock_addr_t;
typedef struct ucp_err_handler ucp_err_handler_t;
typedef struct ucp_ep_params ucp_ep_params_t;
typedef struct ucp_transport_entry ucp_transport_entry_t;
typedef struct ucp_transports ucp_transports_t;
typedef struct ucp_ep_attr ucp_ep_attr_t;
typedef struct ucp_ep_evaluate_perf_param ucp_ep_evaluate_perf_param_t;
typedef struct ucp_ep_evaluate_perf_attr ucp_ep_evaluate_perf_attr_t;
typedef struct ucp_listener_accept_handler ucp_listener_accept_handler_t;
typedef struct ucp_listener_conn_handler ucp_listener_conn_handler_t;
typedef struct ucp_listener_params ucp_listener_params_t;
typedef struct ucp_listener_attr ucp_listener_attr_t;
typedef struct ucp_conn_request_attr ucp_conn_request_attr_t;
typedef struct ucp_mem_map_params ucp_mem_map_params_t;
typedef struct ucp_mem_attr ucp_mem_attr_t;
typedef struct ucp_mem_advise_params ucp_mem_advise_params_t;
typedef struct ucp_memh_pack_params ucp_memh_pack_params_t;
typedef struct ucp_dt_iov ucp_dt_iov_t;
typedef struct ucp_dt_local_sgl ucp_dt_local_sgl_t;
typedef struct ucp_dt_remote_sgl ucp_dt_remote_sgl_t;
typedef struct ucp_generic_dt_ops ucp_generic_dt_ops_t;
typedef struct ucp_datatype_attr ucp_datatype_attr_t;
typedef struct ucp_tag_recv_info ucp_tag_recv_info_t;
typedef struct ucp_request_param ucp_request_param_t;
typedef struct ucp_request_attr ucp_request_attr_t;
typedef struct ucp_am_handler_param ucp_am_handler_param_t;
typedef struct ucp_am_recv_param ucp_am_recv_param_t;
typedef struct ucp_stream_poll_ep ucp_stream_poll_ep_t;

/* These run once for the program's area of each request that is allocated, not for each use. */
typedef void (*ucp_request_init_callback_t)(void *request);
typedef void (*ucp_request_cleanup_callback_t)(void *request);

/* These say that an operation has ended. The older calls take those without user_data. */
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
    void *user_data);
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request, ucs_status_t status, size_t length, void *user_data);
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request, ucs_status_t status, size_t length, void *user_data);
typedef union {
    ucp_send_nbx_callback_t send;
    ucp_tag_recv_nbx_callback_t recv;
    ucp_stream_recv_nbx_callback_t recv_stream;
    ucp_am_recv_data_nbx_callback_t recv_am;
} ucp_request_callback_t;

typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h request, void *arg);

/* A handler of active messages returns UCS_INPROGRESS to keep the data, and else UCS_OK. */
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg, const void *header, size_t header_length, void *data,
    size_t length, const ucp_am_recv_param_t *param);
typedef ucs_status_t (*ucp_am_callback_t)(void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags);

/* What ucp_init is asked for. */
struct ucp_params {
    uint64_t field_mask;
    uint64_t features; /* UCP_PARAM_FIELD_FEATURES */
    size_t request_size; /* UCP_PARAM_FIELD_REQUEST_SIZE */
    ucp_request_init_callback_t request_init; /* UCP_PARAM_FIELD_REQUEST_INIT */
    ucp_request_cleanup_callback_t request_cleanup; /* UCP_PARAM_FIELD_REQUEST_CLEANUP */
    uint64_t tag_sender_mask; /* UCP_PARAM_FIELD_TAG_SENDER_MASK */
    int mt_workers_shared; /* UCP_PARAM_FIELD_MT_WORKERS_SHARED */
    size_t estimated_num_eps; /* UCP_PARAM_FIELD_ESTIMATED_NUM_EPS */
    size_t estimated_num_ppn; /* UCP_PARAM_FIELD_ESTIMATED_NUM_PPN */
    const char *name; /* UCP_PARAM_FIELD_NAME */
    size_t node_local_id; /* UCP_PARAM_FIELD_NODE_LOCAL_ID */
};
enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES = 1 << 0,
    UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
    UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
    UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
    UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4,
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 1 << 7,
    UCP_PARAM_FIELD_NAME = 1 << 8,
    UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9
};

/* What ucp_lib_query fills in. */
struct ucp_lib_attr {
    uint64_t field_mask;
    ucs_thread_mode_t max_thread_level; /* UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL */
};
enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0
};

/* What ucp_context_query fills in. */
struct ucp_context_attr {
    uint64_t field_mask;
    size_t request_size; /* UCP_ATTR_FIELD_REQUEST_SIZE */
    ucs_thread_mode_t thread_mode; /* UCP_ATTR_FIELD_THREAD_MODE */
    uint64_t memory_types; /* UCP_ATTR_FIELD_MEMORY_TYPES */
    char name[UCP_ENTITY_NAME_MAX]; /* UCP_ATTR_FIELD_NAME */
    size_t device_counter_size; /* UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE */
};
enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
    UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
    UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
    UCP_ATTR_FIELD_NAME = 1 << 3,
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4
};

/* What ucp_worker_create is asked for. */
struct ucp_worker_params {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode; /* UCP_WORKER_PARAM_FIELD_THREAD_MODE */
    ucs_cpu_set_t cpu_mask; /* UCP_WORKER_PARAM_FIELD_CPU_MASK */
    uint32_t events; /* UCP_WORKER_PARAM_FIELD_EVENTS */
    void *user_data; /* UCP_WORKER_PARAM_FIELD_USER_DATA */
    int event_fd; /* UCP_WORKER_PARAM_FIELD_EVENT_FD */
    uint64_t flags; /* UCP_WORKER_PARAM_FIELD_FLAGS */
    const char *name; /* UCP_WORKER_PARAM_FIELD_NAME */
    size_t am_alignment; /* UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT */
    uint64_t client_id; /* UCP_WORKER_PARAM_FIELD_CLIENT_ID */
};
enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
    UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
    UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
    UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8
};

/* What ucp_worker_query fills in. The caller sets address_flags. */
struct ucp_worker_attr {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode; /* UCP_WORKER_ATTR_FIELD_THREAD_MODE */
    uint32_t address_flags; /* UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS */
    ucp_address_t *address; /* UCP_WORKER_ATTR_FIELD_ADDRESS */
    size_t address_length; /* UCP_WORKER_ATTR_FIELD_ADDRESS */
    size_t max_am_header; /* UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER */
    char name[UCP_ENTITY_NAME_MAX]; /* UCP_WORKER_ATTR_FIELD_NAME */
    size_t max_debug_string; /* UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING */
};
enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
    UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5
};

/* What ucp_worker_address_query fills in. */
struct ucp_worker_address_attr {
    uint64_t field_mask;
    uint64_t worker_uid; /* UCP_WORKER_ADDRESS_ATTR_FIELD_UID */
};
enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0
};

/* A socket address and its length. */
struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t addrlen;
};

/* Called when an endpoint fails. */
struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void *arg;
};

/* An endpoint's peer is a worker address, a socket address or a connection request. */
struct ucp_ep_params {
    uint64_t field_mask;
    const ucp_address_t *address; /* UCP_EP_PARAM_FIELD_REMOTE_ADDRESS */
    ucp_err_handling_mode_t err_mode; /* UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE */
    ucp_err_handler_t err_handler; /* UCP_EP_PARAM_FIELD_ERR_HANDLER */
    void *user_data; /* UCP_EP_PARAM_FIELD_USER_DATA */
    uint32_t flags; /* UCP_EP_PARAM_FIELD_FLAGS */
    ucs_sock_addr_t sockaddr; /* UCP_EP_PARAM_FIELD_SOCK_ADDR */
    ucp_conn_request_h conn_request; /* UCP_EP_PARAM_FIELD_CONN_REQUEST */
    const char *name; /* UCP_EP_PARAM_FIELD_NAME */
    ucs_sock_addr_t local_sockaddr; /* UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR */
};
enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
    UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
    UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
    UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
    UCP_EP_PARAM_FIELD_NAME = 1 << 7,
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8
};

/* One lane of an endpoint. */
struct ucp_transport_entry {
    const char *transport_name;
    const char *device_name;
};

/* The caller's array of lanes. num_entries comes back as the number filled in. */
struct ucp_transports {
    ucp_transport_entry_t *entries;
    uint32_t num_entries;
    size_t entry_size;
};

/* What ucp_ep_query fills in. */
struct ucp_ep_attr {
    uint64_t field_mask;
    char name[UCP_ENTITY_NAME_MAX]; /* UCP_EP_ATTR_FIELD_NAME */
    struct sockaddr_storage local_sockaddr; /* UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR */
    struct sockaddr_storage remote_sockaddr; /* UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR */
    ucp_transports_t transports; /* UCP_EP_ATTR_FIELD_TRANSPORTS */
    void *user_data; /* UCP_EP_ATTR_FIELD_USER_DATA */
};
enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = 1 << 0,
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
    UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
    UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4
};

/* What ucp_ep_evaluate_perf is asked about. */
struct ucp_ep_evaluate_perf_param {
    uint64_t field_mask;
    size_t message_size; /* UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE */
};
typedef enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0
} ucp_ep_perf_param_field_t;

/* Its answer, in seconds. */
struct ucp_ep_evaluate_perf_attr {
    uint64_t field_mask;
    double estimated_time; /* UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME */
};
typedef enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0
} ucp_ep_perf_attr_field_t;

/* Gets the endpoint of each client, already accepted. */
struct ucp_listener_accept_handler {
    ucp_listener_accept_callback_t cb;
    void *arg;
};

/* Gets each client's request, to accept or reject. */
struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void *arg;
};

/* Where to listen, and one of the two handlers. */
struct ucp_listener_params {
    uint64_t field_mask;
    ucs_sock_addr_t sockaddr; /* UCP_LISTENER_PARAM_FIELD_SOCK_ADDR */
    ucp_listener_accept_handler_t accept_handler; /* UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER */
    ucp_listener_conn_handler_t conn_handler; /* UCP_LISTENER_PARAM_FIELD_CONN_HANDLER */
};
enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2
};

/* What ucp_listener_query fills in. */
struct ucp_listener_attr {
    uint64_t field_mask;
    struct sockaddr_storage sockaddr; /* UCP_LISTENER_ATTR_FIELD_SOCKADDR */
};
enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0
};

/* What ucp_conn_request_query fills in. */
struct ucp_conn_request_attr {
    uint64_t field_mask;
    struct sockaddr_storage client_address; /* UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR */
    uint64_t client_id; /* UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID */
};
enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1
};

/* Memory to open to peers, to allocate, or to import. */
struct ucp_mem_map_params {
    uint64_t field_mask;
    void *address; /* UCP_MEM_MAP_PARAM_FIELD_ADDRESS */
    size_t length; /* UCP_MEM_MAP_PARAM_FIELD_LENGTH */
    uint32_t flags; /* UCP_MEM_MAP_PARAM_FIELD_FLAGS */
    uint32_t prot; /* UCP_MEM_MAP_PARAM_FIELD_PROT */
    ucs_memory_type_t memory_type; /* UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE */
    const void *exported_memh_buffer; /* UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER */
};
enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
    UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5
};

/* What ucp_mem_query fills in. */
struct ucp_mem_attr {
    uint64_t field_mask;
    void *address; /* UCP_MEM_ATTR_FIELD_ADDRESS */
    size_t length; /* UCP_MEM_ATTR_FIELD_LENGTH */
    ucs_memory_type_t mem_type; /* UCP_MEM_ATTR_FIELD_MEM_TYPE */
};
enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
    UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2
};

/* A part of mapped memory, and how it will be used. */
struct ucp_mem_advise_params {
    uint64_t field_mask;
    void *address; /* UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS */
    size_t length; /* UCP_MEM_ADVISE_PARAM_FIELD_LENGTH */
    ucp_mem_advice_t advice; /* UCP_MEM_ADVISE_PARAM_FIELD_ADVICE */
};
enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1 << 1,
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 1 << 2
};

/* Options of ucp_memh_pack. */
struct ucp_memh_pack_params {
    uint64_t field_mask;
    uint64_t flags; /* UCP_MEMH_PACK_PARAM_FIELD_FLAGS */
};
enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1 << 0
};

/* One piece of a buffer of the IOV datatype. */
struct ucp_dt_iov {
    void *buffer;
    size_t length;
};

/* The local side of many puts, with an entry for each in every array. */
struct ucp_dt_local_sgl {
    uint64_t field_mask;
    void *const *buffers; /* UCP_DT_LOCAL_SGL_FIELD_BUFFERS */
    const size_t *lengths; /* UCP_DT_LOCAL_SGL_FIELD_LENGTHS */
    const ucp_mem_h *memhs; /* UCP_DT_LOCAL_SGL_FIELD_MEMHS */
    const size_t *counts; /* UCP_DT_LOCAL_SGL_FIELD_COUNTS */
    const size_t *strides; /* UCP_DT_LOCAL_SGL_FIELD_STRIDES */
};
enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4
};

/* Their remote side. */
struct ucp_dt_remote_sgl {
    uint64_t field_mask;
    const uint64_t *remote_addrs; /* UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS */
    const size_t *lengths; /* UCP_DT_REMOTE_SGL_FIELD_LENGTHS */
    const ucp_rkey_h *rkeys; /* UCP_DT_REMOTE_SGL_FIELD_RKEYS */
};
enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2
};

/* How a generic datatype is packed. The start calls give the state that the others take. */
struct ucp_generic_dt_ops {
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    size_t (*pack)(void *state, size_t offset, void *target, size_t room);
    ucs_status_t (*unpack)(void *state, size_t offset, const void *source, size_t length);
    void (*finish)(void *state);
};

/* ucp_dt_query fills in the packed size of this buffer and count. */
struct ucp_datatype_attr {
    uint64_t field_mask;
    size_t packed_size; /* UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE */
    const void *buffer; /* UCP_DATATYPE_ATTR_FIELD_BUFFER */
    size_t count; /* UCP_DATATYPE_ATTR_FIELD_COUNT */
};
enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
    UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
    UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2
};

/* A tagged message's tag and length. */
struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t length;
};

/* The options of an operation. ucp_op_attr_t has the bits of its mask. */
struct ucp_request_param {
    uint32_t op_attr_mask;
    uint32_t flags; /* UCP_OP_ATTR_FIELD_FLAGS */
    void *request; /* UCP_OP_ATTR_FIELD_REQUEST */
    ucp_request_callback_t cb; /* UCP_OP_ATTR_FIELD_CALLBACK */
    ucp_datatype_t datatype; /* UCP_OP_ATTR_FIELD_DATATYPE */
    void *user_data; /* UCP_OP_ATTR_FIELD_USER_DATA */
    void *reply_buffer; /* UCP_OP_ATTR_FIELD_REPLY_BUFFER */
    ucs_memory_type_t memory_type; /* UCP_OP_ATTR_FIELD_MEMORY_TYPE */
    union { size_t *length; ucp_tag_recv_info_t *tag_info; } recv_info; /* UCP_OP_ATTR_FIELD_RECV_INFO */
    ucp_mem_h memh; /* UCP_OP_ATTR_FIELD_MEMH */
    ucp_datatype_t remote_datatype; /* UCP_OP_ATTR_FIELD_REMOTE_DATATYPE */
    const void *remote; /* UCP_OP_ATTR_FIELD_REMOTE */
    size_t remote_count; /* UCP_OP_ATTR_FIELD_REMOTE_COUNT */
};

/* What ucp_request_query fills in. */
struct ucp_request_attr {
    uint64_t field_mask;
    char *debug_string; /* UCP_REQUEST_ATTR_FIELD_INFO_STRING */
    size_t debug_string_size; /* UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE */
    ucs_status_t status; /* UCP_REQUEST_ATTR_FIELD_STATUS */
    ucs_memory_type_t mem_type; /* UCP_REQUEST_ATTR_FIELD_MEM_TYPE */
};
typedef enum {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
    UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3
} ucp_req_attr_field;

/* The handler of the active messages with one id. */
struct ucp_am_handler_param {
    uint64_t field_mask;
    uint32_t id; /* UCP_AM_HANDLER_PARAM_FIELD_ID */
    uint32_t flags; /* UCP_AM_HANDLER_PARAM_FIELD_FLAGS */
    ucp_am_recv_callback_t cb; /* UCP_AM_HANDLER_PARAM_FIELD_CB */
    void *arg; /* UCP_AM_HANDLER_PARAM_FIELD_ARG */
};
enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
    UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
    UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3
};

/* What a handler is told of a message. */
struct ucp_am_recv_param {
    uint64_t recv_attr;
    ucp_ep_h reply_ep;
};

/* An endpoint whose stream has bytes waiting. */
struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void *user_data;
    uint32_t flags;
    uint8_t reserved[16];
};

/* These have no fields yet. */
typedef struct ucp_rkey_compare_params {
    uint64_t field_mask;
} ucp_rkey_compare_params_t;
typedef struct ucp_memh_buffer_release_params {
    uint64_t field_mask;
} ucp_memh_buffer_release_params_t;

/* The library. The names of memory types are in libucs. */
const char *ucs_status_string(ucs_status_t status);
extern const char *ucs_memory_type_names[];
void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release);
const char *ucp_get_version_string(void);
ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

/* Settings, by UCX's names. The prefix and the file may be NULL. */
ucs_status_t ucp_config_read(const char *prefix, const char *file, ucp_config_t **config);
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);
void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title, ucs_config_print_flags_t flags);
void ucp_config_release(ucp_config_t *config);

/* A context holds the devices and the mapped memory. With no config it reads the settings itself. */
ucs_status_t ucp_init_version(unsigned major, unsigned minor, const ucp_params_t *params,
    const ucp_config_t *config, ucp_context_h *context);
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config, ucp_context_h *context)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context);
}
ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);
void ucp_context_print_info(ucp_context_h context, FILE *stream);
void ucp_cleanup(ucp_context_h context);

/* A worker has an address, and moves the operations of its endpoints. */
ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params, ucp_worker_h *worker);
ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);
ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address, size_t *length);
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);
unsigned ucp_worker_progress(ucp_worker_h worker);
void ucp_worker_destroy(ucp_worker_h worker);

/* To sleep, progress until nothing happens, arm, and wait for the descriptor. UCS_ERR_BUSY from
 * arming means that there is more to progress. Any thread may signal. */
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);
ucs_status_t ucp_worker_arm(ucp_worker_h worker);
ucs_status_t ucp_worker_wait(ucp_worker_h worker);
void ucp_worker_wait_mem(ucp_worker_h worker, void *address);
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

/* A listener takes clients by socket address. ucp_ep_create accepts a request. */
ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
    ucp_listener_h *listener);
ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);
ucs_status_t ucp_conn_request_query(ucp_conn_request_h request, ucp_conn_request_attr_t *attr);
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h request);
void ucp_listener_destroy(ucp_listener_h listener);

/* An endpoint leads to one worker. Its handle is gone as soon as a close is called. */
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep);
ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
    ucp_ep_evaluate_perf_attr_t *attr);
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

/* A flush ends when the peer has what was started before it. A fence only orders. */
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

/* A request that is freed early goes on. One that is cancelled must still be freed. */
ucs_status_t ucp_request_check_status(void *request);
ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length);
void ucp_request_cancel(ucp_worker_h worker, void *request);
void ucp_request_free(void *request);

/* A receive takes the oldest message whose tag has the same bits under the mask. A synchronous send
 * ends only once it is matched. A message that a probe removes must be received by its handle. */
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
    const ucp_request_param_t *param);
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
    const ucp_request_param_t *param);
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
    ucp_tag_t tag_mask, const ucp_request_param_t *param);
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask, int remove,
    ucp_tag_recv_info_t *info);
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_message_h message,
    const ucp_request_param_t *param);

/* An active message runs a handler. Data that it keeps is later received or released. */
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker, const ucp_am_handler_param_t *param);
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
    const void *buffer, size_t count, const ucp_request_param_t *param);
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *data, void *buffer, size_t count,
    const ucp_request_param_t *param);
void ucp_am_data_release(ucp_worker_h worker, void *data);

/* A stream is bytes in order, with no bounds between sends. recv_data lends them where they are. */
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
    const ucp_request_param_t *param);
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
    const ucp_request_param_t *param);
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);
void ucp_stream_data_release(ucp_ep_h ep, void *data);
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *ready, size_t room, unsigned flags);

/* The owner maps memory and packs its key; a peer unpacks the key to reach it. */
ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memh);
ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);
void ucp_mem_print_info(const char *size, ucp_context_h context, FILE *stream);
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);
ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **packed, size_t *length);
void ucp_memh_buffer_release(void *packed, const ucp_memh_buffer_release_params_t *params);
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *packed, ucp_rkey_h *rkey);
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t remote_addr, void **local);
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h first, ucp_rkey_h second,
    const ucp_rkey_compare_params_t *params, int *order);
void ucp_rkey_destroy(ucp_rkey_h rkey);

/* A put ends when its buffer is free. An atomic with a reply buffer fetches the earlier value. */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
    const ucp_request_param_t *param);
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
    const ucp_request_param_t *param);
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer, size_t count,
    uint64_t remote_addr, ucp_rkey_h rkey, const ucp_request_param_t *param);

/* Datatypes that the program packs itself. */
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context, ucp_datatype_t *datatype);
ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);
void ucp_dt_destroy(ucp_datatype_t datatype);

/* Older forms of the calls above. Those in _nb give a request, those in _nbr use the caller's, and
 * those in _nbi are waited for by a flush. The other operations block. */
void *ucp_request_alloc(ucp_worker_h worker);
int ucp_request_is_completed(void *request);
ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info);
void ucp_request_release(void *request);
ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params);
ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode);
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);
void ucp_ep_destroy(ucp_ep_h ep);
ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t cb);
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags, ucp_send_callback_t cb);
ucs_status_t ucp_ep_flush(ucp_ep_h ep);
ucs_status_t ucp_worker_flush(ucp_worker_h worker);
ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype,
    ucp_tag_t tag, ucp_send_callback_t cb);
ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype,
    ucp_tag_t tag, void *request);
ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype,
    ucp_tag_t tag, ucp_send_callback_t cb);
ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t datatype,
    ucp_tag_t tag, ucp_tag_t tag_mask, ucp_tag_recv_callback_t cb);
ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t datatype,
    ucp_tag_t tag, ucp_tag_t tag_mask, void *request);
ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t datatype,
    ucp_tag_message_h message, ucp_tag_recv_callback_t cb);
ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t cb, void *arg,
    uint32_t flags);
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
    ucp_datatype_t datatype, ucp_send_callback_t cb, unsigned flags);
ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype,
    ucp_send_callback_t cb, unsigned flags);
ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count, ucp_datatype_t datatype,
    ucp_stream_recv_callback_t cb, size_t *length, unsigned flags);
ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **packed, size_t *length);
void ucp_rkey_buffer_release(void *packed);
ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
    ucp_send_callback_t cb);
ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey);
ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey);
ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
    ucp_send_callback_t cb);
ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey);
ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey);
ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t opcode, uint64_t value, size_t size,
    uint64_t remote_addr, ucp_rkey_h rkey);
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t opcode, uint64_t value, void *result,
    size_t size, uint64_t remote_addr, ucp_rkey_h rkey, ucp_send_callback_t cb);
ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey);
ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey, uint32_t *result);
ucs_status_t ucp_atomic_swap32(ucp_ep_h ep, uint32_t swap, uint64_t remote_addr, ucp_rkey_h rkey, uint32_t *result);
ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep, uint32_t compare, uint32_t swap, uint64_t remote_addr,
    ucp_rkey_h rkey, uint32_t *result);
ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey);
ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey, uint64_t *result);
ucs_status_t ucp_atomic_swap64(ucp_ep_h ep, uint64_t swap, uint64_t remote_addr, ucp_rkey_h rkey, uint64_t *result);
ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep, uint64_t compare, uint64_t swap, uint64_t remote_addr,
    ucp_rkey_h rkey, uint64_t *result);

END_C_DECLS

#endif
