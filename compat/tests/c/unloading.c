/* A program may close the library while the background thread runs, and after it has ended. */
#include <dlfcn.h>
#include <err.h>
#include <stdbool.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define FIND(function) ((__typeof__(&function))dlsym(library, #function))

static void use_and_close(bool cleans_up)
{
    void *library = dlopen("libucp.so.0", RTLD_NOW);
    const ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    const ucp_worker_params_t plain = {0};
    ucp_context_h context;
    ucp_worker_h worker;
    if (!library || FIND(ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &features, NULL, &context) ||
        FIND(ucp_worker_create)(context, &plain, &worker))
        errx(1, "no worker");
    if (cleans_up) {
        FIND(ucp_worker_destroy)(worker);
        FIND(ucp_cleanup)(context);
    }
    dlclose(library);
    /* The thread looks in several times meanwhile. */
    usleep(100000);
}

int main(void)
{
    use_and_close(true);
    use_and_close(false);
    use_and_close(true);
    return 0;
}
