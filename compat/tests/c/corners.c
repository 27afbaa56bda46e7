/* The less used parts of ucp.h, which need the headers of 1.22. */
#include "pair.h"
#include <sys/wait.h>
#include <unistd.h>

static ucp_mem_h map(ucp_context_h owner, void *address, size_t length)
{
    ucp_mem_h memory;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address, .length = length, .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE};
    OK(ucp_mem_map(owner, &params, &memory));
    return memory;
}

static char *address_of(ucp_mem_h memory)
{
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    OK(ucp_mem_query(memory, &attr));
    return attr.address;
}

static size_t export(ucp_mem_h memory, char *copy)
{
    void *packed;
    size_t length;
    ucp_memh_pack_params_t params = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT};
    OK(ucp_memh_pack(memory, &params, &packed, &length));
    memcpy(copy, packed, length);
    ucp_memh_buffer_release(packed, NULL);
    return length;
}

static ucs_status_t import(const void *packed, ucp_mem_h *memory)
{
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER,
                                   .exported_memh_buffer = packed};
    return ucp_mem_map(context, &params, memory);
}

static ucp_context_h new_context(void)
{
    ucp_context_h made;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_AM | UCP_FEATURE_EXPORTED_MEMH | UCP_FEATURE_DEVICE};
    OK(ucp_init(&params, NULL, &made));
    return made;
}

enum { LENGTH = 1 << 20, PACKED = 2048 };

/* Exports allocated memory and its own, and checks that the first half was copied to the second. */
static int exporter(int pipe_in, int pipe_out)
{
    static char packed[2][PACKED], own[64];
    ucp_context_h owner = new_context();
    /* After a fork, both processes would otherwise map the next memory at one address. */
    map(owner, NULL, 64 * LENGTH);
    ucp_mem_h memory = map(owner, NULL, 2 * LENGTH);
    char *bytes = address_of(memory), done;
    for (int n = 0; n < LENGTH; n++)
        bytes[n] = n % 251 + 1;
    export(memory, packed[0]);
    export(map(owner, own, sizeof own), packed[1]);
    CHECK(write(pipe_out, packed, sizeof packed) == sizeof packed && read(pipe_in, &done, 1) == 1);
    return memcmp(bytes, bytes + LENGTH, LENGTH) != 0;
}

static void copy_by_message(ucp_mem_h memory, char *from, char *to, size_t length)
{
    ucp_request_param_t within = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = memory};
    void *received = ucp_tag_recv_nbx(far, to, length, 1, EXACT, &within);
    OK(finish(ucp_tag_send_nbx(out, from, length, 1, &within)));
    OK(finish(received));
}

static void another_process_lends_its_memory(int pipe_in, int pipe_out)
{
    static char packed[2][PACKED];
    ucp_mem_h memory;
    int status;
    CHECK(read(pipe_in, packed, sizeof packed) == sizeof packed);
    CHECK(import(packed[1], &memory) == UCS_ERR_UNREACHABLE);
    OK(import(packed[0], &memory));
    char *theirs = address_of(memory);
    copy_by_message(memory, theirs, theirs + LENGTH, 8);
    copy_by_message(memory, theirs + 8, theirs + LENGTH + 8, LENGTH - 8);
    ucp_request_param_t within = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = memory};
    CHECK(finish(ucp_tag_send_nbx(out, theirs + 2 * LENGTH - 4, 8, 1, &within)) == UCS_ERR_INVALID_ADDR);
    OK(ucp_mem_unmap(context, memory));
    CHECK(write(pipe_out, "", 1) == 1 && wait(&status) > 0 && status == 0);
}

static void another_context_lends_its_memory(void)
{
    static char packed[PACKED], bytes[16] = "lent";
    ucp_context_h owner = new_context();
    ucp_mem_h lent = map(owner, bytes, sizeof bytes), memory;
    export(lent, packed);
    OK(import(packed, &memory));
    CHECK(address_of(memory) == bytes);
    copy_by_message(memory, bytes, bytes + 8, 8);
    CHECK(!strcmp(bytes + 8, "lent"));
    OK(ucp_mem_unmap(context, memory));
    packed[0] ^= 1;
    CHECK(import(packed, &memory) == UCS_ERR_INVALID_PARAM);
    OK(ucp_mem_unmap(owner, lent));
    ucp_cleanup(owner);
}

static void strided_blocks_arrive_end_to_end(void)
{
    static char target[16];
    ucp_mem_h memory = map(context, target, sizeof target);
    ucp_rkey_h key;
    void *packed;
    size_t length;
    OK(ucp_rkey_pack(context, memory, &packed, &length));
    OK(ucp_ep_rkey_unpack(out, packed, &key));
    size_t lengths[] = {2, 3}, counts[] = {3, 1}, strides[] = {5, 0};
    ucp_dt_local_sgl_t local = {
        UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS | UCP_DT_LOCAL_SGL_FIELD_COUNTS |
            UCP_DT_LOCAL_SGL_FIELD_STRIDES,
        (void *[]){"ab...cd...ef", "ghi"}, lengths, NULL, counts, strides};
    ucp_dt_remote_sgl_t remote = {
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        (uint64_t[]){(uintptr_t)target, (uintptr_t)target + 6}, lengths, (ucp_rkey_h[]){key, key}};
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE,
        .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(), .remote = &remote};
    OK(finish(ucp_put_nbx(out, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &params)));
    CHECK(!strcmp(target, "abcdefghi"));
    counts[0] = 9;
    CHECK(finish(ucp_put_nbx(out, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &params)) ==
          UCS_ERR_INVALID_PARAM);
    ucp_rkey_destroy(key);
    ucp_rkey_buffer_release(packed);
    OK(ucp_mem_unmap(context, memory));
}

static void endpoints_without_loopback_are_pairs(void)
{
    ucp_ep_h ends[2];
    ucp_address_t *address;
    size_t length;
    char got[2];
    OK(ucp_worker_get_address(near, &address, &length));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_FLAGS,
                              .address = address, .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    for (int n = 0; n < 2; n++) {
        OK(ucp_ep_create(near, &params, &ends[n]));
        OK(finish(ucp_stream_send_nbx(ends[n], &"ab"[n], 1, &plain)));
    }
    for (int n = 0; n < 2; n++)
        OK(finish(ucp_stream_recv_nbx(ends[n], &got[n], 1, &length, &plain)));
    CHECK(!memcmp(got, "ba", 2));
    for (int n = 0; n < 2; n++)
        OK(finish(ucp_ep_close_nbx(ends[n], &plain)));
    ucp_worker_release_address(near, address);
}

static void no_transport_is_no_device(void)
{
    ucp_config_t *config;
    ucp_context_h made;
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "TLS", "abcd"));
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    CHECK(ucp_init(&params, config, &made) == UCS_ERR_NO_DEVICE);
    ucp_config_release(config);
}

/* Bindings declare these from UCX's private headers. */
void ucs_log_dispatch(const char *file, unsigned line, const char *function, int level, void *component,
                      const char *format, ...);
ssize_t ucs_string_find_in_list(const char *text, const char **list, int case_sensitive);
ucs_status_t ucs_str_to_memunits(const char *text, void *size);

static void libucs_serves_bindings(void)
{
    size_t size;
    CHECK(!strcmp(ucs_status_string(UCS_ERR_MESSAGE_TRUNCATED), "Message truncated"));
    CHECK(ucs_string_find_in_list("ROCM", ucs_memory_type_names, 0) == UCS_MEMORY_TYPE_ROCM);
    CHECK(ucs_string_find_in_list("ROCM", ucs_memory_type_names, 1) == -1);
    CHECK(ucs_str_to_memunits("64kb", &size) == UCS_OK && size == 65536);
    CHECK(ucs_str_to_memunits("64q", &size) == UCS_ERR_INVALID_PARAM);
    ucs_log_dispatch("a/b.c", 7, "f", 2, NULL, "%s %.1f %d %zu %.2f 100%%", "logged", 1.5, -3, (size_t)4, 0.25);
}

int main(void)
{
    int down[2], up[2];
    CHECK(!pipe(down) && !pipe(up));
    pid_t child = fork();
    close(child ? up[1] : down[1]);
    if (!child)
        _exit(exporter(down[0], up[1]));
    start();
    another_process_lends_its_memory(up[0], down[1]);
    another_context_lends_its_memory();
    strided_blocks_arrive_end_to_end();
    endpoints_without_loopback_are_pairs();
    no_transport_is_no_device();
    libucs_serves_bindings();
    stop();
}
