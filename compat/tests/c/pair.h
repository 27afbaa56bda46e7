/* Two workers of one process, and checks that end it with the line that failed. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))
#define OK(call) CHECK((call) == UCS_OK)
#define UNTIL(holds) while (!(holds)) ucp_worker_progress(near), ucp_worker_progress(far)
#define EXACT UINT64_MAX

static ucp_context_h context;
static ucp_worker_h near, far;
static ucp_ep_h out, back;
static const ucp_request_param_t plain;

/* A request's user area. */
struct area {
    int initialisations, calls;
};

static void set_up_area(void *area)
{
    *(struct area *)area = (struct area){1, 0};
}

static inline ucs_status_t finish(void *request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    UNTIL(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

static inline ucp_ep_h join(ucp_worker_h from, ucp_worker_h to)
{
    ucp_ep_h endpoint;
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(to, &address, &length));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    OK(ucp_ep_create(from, &params, &endpoint));
    ucp_worker_release_address(to, address);
    return endpoint;
}

static inline void start(void)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 |
                    UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP,
        .request_size = sizeof(struct area),
        .request_init = set_up_area,
    };
    ucp_worker_params_t worker = {0};
    OK(ucp_init(&params, NULL, &context));
    OK(ucp_worker_create(context, &worker, &near));
    OK(ucp_worker_create(context, &worker, &far));
    out = join(near, far);
    back = join(far, near);
}

static inline void stop(void)
{
    OK(finish(ucp_ep_close_nbx(out, &plain)));
    OK(finish(ucp_ep_close_nbx(back, &plain)));
    ucp_worker_destroy(near);
    ucp_worker_destroy(far);
    ucp_cleanup(context);
}
