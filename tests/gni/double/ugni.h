/* The part of uGNI's interface that the double has. A test holds the plugin's declarations to it. */
#pragma once
#include <stdint.h>

typedef uint32_t gni_return_t, gni_nic_device_t, gni_post_state_t, gni_post_type_t;
typedef uint32_t gni_fma_cmd_type_t, gni_ce_cmd_type_t, gni_smsg_type_t, gni_cq_mode_t;
typedef uint64_t gni_cq_entry_t;
typedef struct domain *gni_cdm_handle_t, *gni_nic_handle_t;
typedef struct queue *gni_cq_handle_t;
typedef struct endpoint *gni_ep_handle_t;

enum {
    GNI_RC_SUCCESS, GNI_RC_NOT_DONE, GNI_RC_INVALID_PARAM, GNI_RC_ERROR_RESOURCE, GNI_RC_TIMEOUT,
    GNI_RC_PERMISSION_ERROR, GNI_RC_DESCRIPTOR_ERROR, GNI_RC_ALIGNMENT_ERROR, GNI_RC_INVALID_STATE,
    GNI_RC_NO_MATCH, GNI_RC_SIZE_ERROR, GNI_RC_TRANSACTION_ERROR, GNI_RC_ILLEGAL_OP, GNI_RC_ERROR_NOMEM,
};
enum { GNI_DEVICE_GEMINI, GNI_DEVICE_ARIES };
enum {
    GNI_POST_PENDING, GNI_POST_COMPLETED, GNI_POST_ERROR, GNI_POST_TIMEOUT, GNI_POST_TERMINATED,
    GNI_POST_REMOTE_DATA,
};
enum { GNI_POST_RDMA_PUT = 1, GNI_POST_RDMA_GET, GNI_POST_FMA_PUT, GNI_POST_FMA_GET = 5, GNI_POST_AMO };
enum {
    GNI_FMA_ATOMIC_FADD = 0x008, GNI_FMA_ATOMIC_FAND, GNI_FMA_ATOMIC_FOR, GNI_FMA_ATOMIC_FXOR,
    GNI_FMA_ATOMIC_FAX, GNI_FMA_ATOMIC_CSWAP,
    GNI_FMA_ATOMIC2_FAND_S = 0x240, GNI_FMA_ATOMIC2_FOR_S = 0x242, GNI_FMA_ATOMIC2_FXOR_S = 0x244,
    GNI_FMA_ATOMIC2_FSWAP_S = 0x246, GNI_FMA_ATOMIC2_FCSWAP_S = 0x24a, GNI_FMA_ATOMIC2_FIADD_S = 0x254,
};
enum {
    GNI_CDM_MODE_FORK_FULLCOPY = 0x2, GNI_CDM_MODE_ERR_NO_KILL = 0x8,
    GNI_CDM_MODE_FAST_DATAGRAM_POLL = 0x20, GNI_CDM_MODE_FMA_SHARED = 0x20000,
    GNI_MEM_READWRITE = 0, GNI_MEM_READ_ONLY = 1, GNI_CQ_NOBLOCK = 0,
    GNI_SMSG_TYPE_MBOX_AUTO_RETRANSMIT = 2, GNI_DATAGRAM_MAXSIZE = 128,
    GNI_CQMODE_GLOBAL_EVENT = 0x2, GNI_CQMODE_REMOTE_EVENT = 0x4, GNI_DLVMODE_PERFORMANCE = 0,
    GNI_CQ_EVENT_TYPE_POST = 0, GNI_CQ_EVENT_TYPE_SMSG = 1,
};

typedef struct {
    uint64_t qword1, qword2;
} gni_mem_handle_t;

typedef struct {
    gni_smsg_type_t msg_type;
    void *msg_buffer;
    uint32_t buff_size;
    gni_mem_handle_t mem_hndl;
    uint32_t mbox_offset;
    uint16_t mbox_maxcredit;
    uint32_t msg_maxsize;
} gni_smsg_attr_t;

typedef struct {
    void *next_descr, *prev_descr;
    uint64_t post_id, status;
    uint16_t cq_mode_complete;
    gni_post_type_t type;
    uint16_t cq_mode, dlvr_mode;
    uint64_t local_addr;
    gni_mem_handle_t local_mem_hndl;
    uint64_t remote_addr;
    gni_mem_handle_t remote_mem_hndl;
    uint64_t length;
    uint16_t rdma_mode;
    gni_cq_handle_t src_cq_hndl;
    uint64_t sync_flag_value, sync_flag_addr;
    gni_fma_cmd_type_t amo_cmd;
    uint64_t first_operand, second_operand, cqwrite_value;
    gni_ce_cmd_type_t ce_cmd;
    uint32_t ce_mode;
    uint64_t ce_red_id;
} gni_post_descriptor_t;

#pragma GCC visibility push(default)
gni_return_t GNI_GetNumLocalDevices(int *);
gni_return_t GNI_GetLocalDeviceIds(int, int *);
gni_return_t GNI_GetDeviceType(gni_nic_device_t *);
gni_return_t GNI_GetPtag(uint32_t, uint32_t, uint8_t *);
gni_return_t GNI_CdmCreate(uint32_t, uint8_t, uint32_t, uint32_t, gni_cdm_handle_t *);
gni_return_t GNI_CdmAttach(gni_cdm_handle_t, uint32_t, uint32_t *, gni_nic_handle_t *);
gni_return_t GNI_CdmDestroy(gni_cdm_handle_t);
gni_return_t GNI_MemRegister(gni_nic_handle_t, uint64_t, uint64_t, gni_cq_handle_t, uint32_t, uint32_t,
                             gni_mem_handle_t *);
gni_return_t GNI_MemDeregister(gni_nic_handle_t, gni_mem_handle_t *);
gni_return_t GNI_CqCreate(gni_nic_handle_t, uint32_t, uint32_t, gni_cq_mode_t,
                          void (*)(gni_cq_entry_t *, void *), void *, gni_cq_handle_t *);
gni_return_t GNI_CqDestroy(gni_cq_handle_t);
gni_return_t GNI_CqGetEvent(gni_cq_handle_t, gni_cq_entry_t *);
gni_return_t GNI_CqErrorStr(gni_cq_entry_t, void *, uint32_t);
gni_return_t GNI_CqErrorRecoverable(gni_cq_entry_t, uint32_t *);
gni_return_t GNI_GetCompleted(gni_cq_handle_t, gni_cq_entry_t, gni_post_descriptor_t **);
gni_return_t GNI_EpCreate(gni_nic_handle_t, gni_cq_handle_t, gni_ep_handle_t *);
gni_return_t GNI_EpBind(gni_ep_handle_t, uint32_t, uint32_t);
gni_return_t GNI_EpSetEventData(gni_ep_handle_t, uint32_t, uint32_t);
gni_return_t GNI_EpUnbind(gni_ep_handle_t);
gni_return_t GNI_EpDestroy(gni_ep_handle_t);
gni_return_t GNI_EpPostDataWId(gni_ep_handle_t, void *, uint16_t, void *, uint16_t, uint64_t);
gni_return_t GNI_EpPostDataTestById(gni_ep_handle_t, uint64_t, gni_post_state_t *, uint32_t *, uint32_t *);
gni_return_t GNI_EpPostDataCancelById(gni_ep_handle_t, uint64_t);
gni_return_t GNI_PostDataProbeById(gni_nic_handle_t, uint64_t *);
gni_return_t GNI_PostFma(gni_ep_handle_t, gni_post_descriptor_t *);
gni_return_t GNI_PostRdma(gni_ep_handle_t, gni_post_descriptor_t *);
gni_return_t GNI_SmsgSetMaxRetrans(gni_nic_handle_t, uint16_t);
gni_return_t GNI_SmsgBufferSizeNeeded(gni_smsg_attr_t *, uint32_t *);
gni_return_t GNI_SmsgInit(gni_ep_handle_t, gni_smsg_attr_t *, gni_smsg_attr_t *);
gni_return_t GNI_SmsgSend(gni_ep_handle_t, void *, uint32_t, void *, uint32_t, uint32_t);
gni_return_t GNI_SmsgGetNext(gni_ep_handle_t, void **);
gni_return_t GNI_SmsgRelease(gni_ep_handle_t);
uint64_t gni_cq_get_type(gni_cq_entry_t);
uint64_t gni_cq_get_inst_id(gni_cq_entry_t);
uint64_t gni_cq_get_msg_id(gni_cq_entry_t);
uint64_t gni_cq_overrun(gni_cq_entry_t);
#pragma GCC visibility pop
