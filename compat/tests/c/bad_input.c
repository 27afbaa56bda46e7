/* bad_input FILE: wrong arguments give errors. FILE holds the address of one of UCX's workers.
 * With no such file, it writes its own worker's address there. */
#include "pair.h"

static ucs_status_t connect_to(const void *address)
{
    ucp_ep_h endpoint;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    return ucp_ep_create(near, &params, &endpoint);
}

int main(int count, char **arguments)
{
    static char bytes[8192];
    ucp_address_t *address;
    size_t length;
    start();
    OK(ucp_worker_get_address(far, &address, &length));
    FILE *file = fopen(arguments[1], "r");
    if (!file)
        return fwrite(address, length, 1, fopen(arguments[1], "w")) != 1;
    CHECK(fread(bytes, 1, sizeof bytes, file) > 8 && connect_to(bytes) == UCS_ERR_INVALID_ADDR);
    for (size_t place = 0; place < length; place++) {
        ((char *)memcpy(bytes, address, length))[place] ^= 0x10;
        CHECK(connect_to(bytes) == UCS_ERR_INVALID_ADDR);
    }
    CHECK(connect_to(NULL) != UCS_OK);

    ucp_mem_map_params_t mapping = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                    .length = 64, .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_h memory;
    ucp_rkey_h key;
    void *packed;
    OK(ucp_mem_map(context, &mapping, &memory));
    OK(ucp_rkey_pack(context, memory, &packed, &length));
    for (size_t place = 0; place < length; place++) {
        ((char *)memcpy(bytes, packed, length))[place] ^= 0x10;
        CHECK(ucp_ep_rkey_unpack(out, bytes, &key) == UCS_ERR_INVALID_PARAM);
    }
    OK(ucp_ep_rkey_unpack(out, packed, &key));
    CHECK(finish(ucp_put_nbx(out, bytes, 8, 16, key, &plain)) == UCS_ERR_INVALID_ADDR);
    CHECK(finish(ucp_tag_send_nbx(NULL, bytes, 8, 0, &plain)) == UCS_ERR_INVALID_PARAM);
    CHECK(finish(ucp_tag_send_nbx(out, NULL, 8, 0, &plain)) == UCS_ERR_INVALID_PARAM);

    /* Only the thread mode and bits that mean nothing are set; every other field is garbage. */
    ucp_worker_params_t params;
    ucp_worker_h worker;
    memset(&params, 0xa5, sizeof params);
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | 0xffffull << 40;
    params.thread_mode = UCS_THREAD_MODE_MULTI;
    OK(ucp_worker_create(context, &params, &worker));

    ucp_config_t *config;
    OK(ucp_config_read("MINE", NULL, &config));
    OK(ucp_config_modify(config, "RNDV_THRESH", "12k"));
    OK(ucp_config_modify(config, "ZCOPY_THRESH", "1"));
    CHECK(ucp_config_modify(config, "RNDV_THRESH", "soon") == UCS_ERR_INVALID_PARAM);
    ucp_config_print(config, stdout, NULL, UCS_CONFIG_PRINT_CONFIG);
}
