/* Using the library leaves the process's signals, code, threads and standard output as they were. */
#include "pair.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

/* The values of the lines of /proc/self/status that start so. */
static void status(char *text, const char *const *names)
{
    char line[256];
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file))
        for (const char *const *name = names; *name; name++)
            if (!strncmp(line, *name, strlen(*name)))
                strcat(text, line);
    fclose(file);
}

/* A patched page is a private copy, which counts as anonymous. */
static long patched_code_kib(void)
{
    char line[512], rights[5];
    long total = 0, kib;
    bool is_code = false;
    FILE *file = fopen("/proc/self/smaps", "r");
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "%*x-%*x %4s", rights) == 1)
            is_code = rights[2] == 'x';
        else if (is_code && sscanf(line, "Anonymous: %ld", &kib) == 1)
            total += kib;
    fclose(file);
    return total;
}

int main(void)
{
    static char buffer[1 << 20], text[512];
    start();
    void *receive = ucp_tag_recv_nbx(far, buffer, sizeof buffer, 0, 0, &plain);
    OK(finish(ucp_tag_send_nbx(out, buffer, sizeof buffer, 0, &plain)));
    OK(finish(receive));
    /* SIGPIPE would end the process here. */
    ucp_worker_destroy(far);
    far = near;
    while (finish(ucp_tag_send_nbx(out, buffer, 1000, 0, &plain)) == UCS_OK)
        ucp_worker_progress(near);
    status(text, (const char *[]){"Threads:", "SigBlk:", "SigCgt:", NULL});
    CHECK(!strcmp(text, "Threads:\t1\nSigBlk:\t0000000000000000\nSigCgt:\t0000000000000000\n"));
    CHECK(signal(SIGPIPE, SIG_DFL) == SIG_DFL && patched_code_kib() == 0);
}
