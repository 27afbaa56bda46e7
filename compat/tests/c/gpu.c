/* CUDA memory through the C layer, with its type found and with it stated. */
#include "pair.h"

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *);
int cuDeviceGet(int *, int), cuMemAlloc_v2(void **, size_t);

enum { LONGEST = 3 << 20 };
static char sent[LONGEST], got[LONGEST];

static void move(void *to, const ucp_request_param_t *into, void *from, const ucp_request_param_t *of, size_t length)
{
    void *receive = ucp_tag_recv_nbx(far, to, length, 1, EXACT, into);
    OK(finish(ucp_tag_send_nbx(out, from, length, 1, of)));
    OK(finish(receive));
}

int main(void)
{
    void *primary, *first, *second;
    int device;
    CHECK(!cuInit(0) && !cuDeviceGet(&device, 0));
    CHECK(!cuDevicePrimaryCtxRetain(&primary, device) && !cuCtxPushCurrent_v2(primary));
    CHECK(!cuMemAlloc_v2(&first, LONGEST) && !cuMemAlloc_v2(&second, LONGEST));
    start();
    ucp_context_attr_t offered = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(context, &offered));
    CHECK(offered.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA));
    CHECK(!(offered.memory_types & UCS_BIT(UCS_MEMORY_TYPE_ROCM)));

    ucp_request_param_t stated = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_CUDA};
    for (size_t length = 3; length <= LONGEST; length *= 32) {
        for (size_t index = 0; index < length; index++)
            sent[index] = index % 251 + length % 7;
        move(first, &plain, sent, &plain, length);
        move(second, &stated, first, &stated, length);
        move(got, &plain, second, &plain, length);
        CHECK(!memcmp(sent, got, length));
    }

    ucp_mem_h memory;
    ucp_mem_map_params_t range = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = first,
        .length = LONGEST,
    };
    ucp_mem_attr_t found = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_map(context, &range, &memory));
    OK(ucp_mem_query(memory, &found));
    CHECK(found.mem_type == UCS_MEMORY_TYPE_CUDA);
    OK(ucp_mem_unmap(context, memory));

    stated.memory_type = UCS_MEMORY_TYPE_ROCM;
    CHECK(finish(ucp_tag_send_nbx(out, first, 8, 1, &stated)) != UCS_OK);
    stop();
}
