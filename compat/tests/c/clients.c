/* What MPI libraries and other programs count on. It passes on UCX too. */
#include "pair.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/mman.h>

enum { LONG = 300000 };
static char sent[LONG], got[LONG];

static void open_mpi_polls_a_request_on_its_stack(void)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    for (int early = 0; early < 2; early++) {
        _Alignas(16) char room[attr.request_size];
        ucp_request_param_t own = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = room + sizeof room};
        ucp_tag_recv_info_t info;
        memset(room, 0xa5, sizeof room);
        void *send = ucp_tag_send_nbx(out, sent, 5, 0x21, &plain);
        UNTIL(!early || ucp_tag_probe_nb(far, 0x20, 0xf0, 0, &info));
        ucp_tag_recv_nbx(far, got, 9, 0x20, 0xf0, &own);
        memset(&info, 0, sizeof info);
        UNTIL(ucp_request_test(own.request, &info) != UCS_INPROGRESS);
        CHECK(info.sender_tag == 0x21 && info.length == 5);
        OK(finish(send));
    }
}

static ucs_status_t last_status;
static ucp_tag_recv_info_t last_info;

static void note_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    ((struct area *)request)->calls++;
    last_status = status;
    if (status != UCS_ERR_CANCELED)
        last_info = *info;
}

static void a_truncated_receive_tells_its_tag_and_a_cancelled_one_its_callback(void)
{
    void *send = ucp_tag_send_nbx(out, sent, 100, 7, &plain);
    struct area *receive = ucp_tag_recv_nb(far, got, 10, ucp_dt_make_contig(1), 0, 0, note_receive);
    CHECK(UCS_PTR_IS_PTR(receive) && receive->initialisations == 1);
    CHECK(finish(receive) == UCS_ERR_MESSAGE_TRUNCATED && last_info.sender_tag == 7);
    OK(finish(send));
    receive = ucp_tag_recv_nb(far, got, 10, ucp_dt_make_contig(1), 0, 0, note_receive);
    ucp_request_cancel(far, receive);
    CHECK(finish(receive) == UCS_ERR_CANCELED && last_status == UCS_ERR_CANCELED);
}

static int sends_ended;

static void note_send(void *request, ucs_status_t status)
{
    OK(status);
    sends_ended++;
}

static void mpich_releases_a_send_in_flight_and_gets_its_callback_later(void)
{
    void *send = ucp_tag_send_sync_nb(out, sent, LONG, ucp_dt_make_contig(1), 3, note_send);
    CHECK(UCS_PTR_IS_PTR(send) && sends_ended == 0);
    ucp_request_release(send);
    ucp_tag_message_h message;
    UNTIL((message = ucp_tag_probe_nb(far, 3, EXACT, 1, &last_info)));
    OK(finish(ucp_tag_msg_recv_nbx(far, got, LONG, message, &plain)));
    UNTIL(sends_ended == 1);
    CHECK(!memcmp(got, sent, LONG));
}

static int packings;

static void *begin_pack(void *context, const void *buffer, size_t count)
{
    return packings++, (void *)buffer;
}

static void *begin_unpack(void *context, void *buffer, size_t count)
{
    return packings++, buffer;
}

static size_t packed_size(void *state)
{
    return LONG;
}

/* It gives less than was asked, as MPICH's does. */
static size_t pack(void *state, size_t offset, void *target, size_t room)
{
    size_t length = room > 1000 ? room - 7 : room;
    length = length < LONG - offset ? length : LONG - offset;
    return memcpy(target, (char *)state + offset, length), length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *source, size_t length)
{
    return memcpy((char *)state + offset, source, length), UCS_OK;
}

static void end_packing(void *state)
{
    packings--;
}

static void generic_datatypes_meet_gather_lists(void)
{
    ucp_generic_dt_ops_t ops = {begin_pack, begin_unpack, packed_size, pack, unpack, end_packing};
    ucp_request_param_t generic = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE}, list = generic;
    OK(ucp_dt_create_generic(&ops, NULL, &generic.datatype));
    list.datatype = ucp_dt_make_iov();
    for (int packs = 0; packs < 2; packs++) {
        char *base = packs ? got : sent;
        ucp_dt_iov_t pieces[] = {{base, 11}, {base + 11, 0}, {base + 11, LONG - 11}};
        memset(got, 0, LONG);
        void *send = packs ? ucp_tag_send_nbx(out, sent, 1, 4, &generic) : ucp_tag_send_nbx(out, pieces, 3, 4, &list);
        OK(finish(packs ? ucp_tag_recv_nbx(far, pieces, 3, 4, EXACT, &list) : ucp_tag_recv_nbx(far, got, 1, 4, EXACT, &generic)));
        OK(finish(send));
        CHECK(!memcmp(got, sent, LONG) && packings == 0);
    }
    ucp_dt_destroy(generic.datatype);
    ucp_dt_destroy(ucp_dt_make_contig(4));
}

static void *kept;
static ucp_am_recv_param_t kept_param;

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    CHECK(header_length == 4 && !memcmp(header, "head", 4) && length == LONG);
    kept = data, kept_param = *param;
    return UCS_INPROGRESS;
}

static ucs_status_t take_whole(void *arg, void *data, size_t length, ucp_ep_h reply, unsigned flags)
{
    *(bool *)arg = length == LONG && !memcmp(data, sent, LONG);
    return UCS_OK;
}

static void active_messages_are_fetched_later_or_come_whole(void)
{
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = 5, .cb = keep};
    ucp_request_param_t waiting = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_REPLY};
    OK(ucp_worker_set_am_recv_handler(far, &handler));
    void *send = ucp_am_send_nbx(out, 5, "head", 4, sent, LONG, &waiting);
    UNTIL(kept);
    CHECK(kept_param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV && kept_param.reply_ep == back);
    memset(got, 0, LONG);
    OK(finish(ucp_am_recv_data_nbx(far, kept, got, LONG, &plain)));
    OK(finish(send));
    CHECK(!memcmp(got, sent, LONG));

    bool whole = false;
    OK(ucp_worker_set_am_handler(far, 6, take_whole, &whole, UCP_AM_FLAG_WHOLE_MSG));
    OK(finish(ucp_am_send_nb(out, 6, sent, LONG, ucp_dt_make_contig(1), note_send, 0)));
    UNTIL(whole);
}

static void openshmem_maps_its_heap_over_a_reservation(void)
{
    uint64_t *heap = mmap(NULL, 1 << 21, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), word = 40, earlier = 9;
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = heap, .length = 1 << 21, .flags = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED};
    ucp_request_param_t fetch = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(8), .reply_buffer = &earlier};
    ucp_mem_h memory;
    ucp_rkey_h key;
    void *packed;
    size_t length;
    OK(ucp_mem_map(context, &params, &memory));
    OK(ucp_rkey_pack(context, memory, &packed, &length));
    /* MPICH keeps keys at any alignment. */
    OK(ucp_ep_rkey_unpack(out, memcpy(got + 1, packed, length), &key));
    ucp_rkey_buffer_release(packed);
    OK(finish(ucp_put_nbx(out, &word, 8, (uintptr_t)heap, key, &plain)));
    OK(finish(ucp_worker_flush_nbx(near, &plain)));
    OK(finish(ucp_atomic_op_nbx(out, UCP_ATOMIC_OP_CSWAP, &word, 1, (uintptr_t)heap, key, &fetch)));
    CHECK(earlier == 40 && *heap == 9);
    OK(finish(ucp_atomic_op_nbx(out, UCP_ATOMIC_OP_ADD, &word, 1, (uintptr_t)heap, key, &fetch)));
    OK(finish(ucp_get_nbx(out, &word, 8, (uintptr_t)heap, key, &plain)));
    CHECK(earlier == 9 && word == 49);
    ucp_rkey_destroy(key);
    OK(ucp_mem_unmap(context, memory));
}

static void a_sleeper_is_woken_by_a_message(void)
{
    struct pollfd watched = {.events = POLLIN};
    OK(ucp_worker_get_efd(far, &watched.fd));
    void *receive = ucp_tag_recv_nbx(far, got, 1, 8, EXACT, &plain);
    UNTIL(ucp_worker_arm(far) == UCS_OK);
    void *send = ucp_tag_send_nbx(out, sent, 1, 8, &plain);
    while (poll(&watched, 1, 1) == 0)
        ucp_worker_progress(near);
    OK(finish(receive));
    OK(finish(send));
}

static void note_request(ucp_conn_request_h request, void *place)
{
    *(ucp_conn_request_h *)place = request;
}

static void note_failure(void *place, ucp_ep_h endpoint, ucs_status_t status)
{
    *(ucs_status_t *)place = status;
}

static void a_client_streams_to_a_server_that_then_hears_of_its_close(void)
{
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_conn_request_h request = NULL;
    ucs_status_t failure = UCS_OK;
    ucp_listener_params_t listening = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&any, sizeof any}, .conn_handler = {note_request, &request}};
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener;
    ucp_ep_h client, server;
    OK(ucp_listener_create(far, &listening, &listener));
    OK(ucp_listener_query(listener, &bound));
    ucp_ep_params_t dialling = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, .sockaddr = {(struct sockaddr *)&bound.sockaddr, sizeof any}};
    OK(ucp_ep_create(near, &dialling, &client));
    UNTIL(request);
    ucp_ep_params_t accepting = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                 .conn_request = request, .err_handler = {note_failure, &failure}};
    OK(ucp_ep_create(far, &accepting, &server));
    ucp_request_param_t all = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    size_t length;
    memset(got, 0, LONG);
    void *send = ucp_stream_send_nbx(client, sent, LONG, &plain);
    OK(finish(ucp_stream_recv_nbx(server, got, LONG, &length, &all)));
    OK(finish(send));
    CHECK(!memcmp(got, sent, LONG));
    void *closing = ucp_ep_close_nbx(client, &plain);
    UNTIL(failure == UCS_ERR_CONNECTION_RESET);
    finish(ucp_ep_close_nbx(server, &plain));
    OK(finish(closing));
    ucp_listener_destroy(listener);
}

int main(void)
{
    UCS_STATIC_ASSERT(sizeof(ucp_datatype_t) == sizeof(uint64_t)); /* as Open MPI does */
    for (int index = 0; index < LONG; index++)
        sent[index] = index % 251;
    start();
    open_mpi_polls_a_request_on_its_stack();
    a_truncated_receive_tells_its_tag_and_a_cancelled_one_its_callback();
    mpich_releases_a_send_in_flight_and_gets_its_callback_later();
    generic_datatypes_meet_gather_lists();
    active_messages_are_fetched_later_or_come_whole();
    openshmem_maps_its_heap_over_a_reservation();
    a_sleeper_is_woken_by_a_message();
    a_client_streams_to_a_server_that_then_hears_of_its_close();
    stop();
}
