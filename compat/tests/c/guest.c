/* Using the library leaves the process's signals, code and standard output as they were, and adds one thread. */
#include "pair.h"

#include <dirent.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#define THE_C_LIBRARYS (3ull << 31)

/* A mask of a thread's status, without signals 32 and 33, which the C library keeps for its threads. */
static uint64_t signals(const char *thread, const char *format)
{
    char line[320];
    uint64_t mask = 0;
    snprintf(line, sizeof line, "/proc/self/task/%s/status", thread);
    FILE *file = fopen(line, "r");
    while (fgets(line, sizeof line, file) && sscanf(line, format, &mask) != 1)
        ;
    fclose(file);
    return mask & ~THE_C_LIBRARYS;
}

/* Counts the library's threads, none of which may take a signal that was meant for the program. */
static int other_threads(void)
{
    const uint64_t unblockable = 1ull << (SIGKILL - 1) | 1ull << (SIGSTOP - 1);
    int count = 0;
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *it; (it = readdir(threads));) {
        if (it->d_name[0] == '.')
            continue;
        bool is_mine = atoi(it->d_name) == getpid();
        CHECK(signals(it->d_name, "SigCgt: %lx") == 0);
        CHECK(signals(it->d_name, "SigBlk: %lx") == (is_mine ? 0 : ~(THE_C_LIBRARYS | unblockable)));
        count += !is_mine;
    }
    closedir(threads);
    return count;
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
    static char buffer[1 << 20];
    start();
    void *receive = ucp_tag_recv_nbx(far, buffer, sizeof buffer, 0, 0, &plain);
    OK(finish(ucp_tag_send_nbx(out, buffer, sizeof buffer, 0, &plain)));
    OK(finish(receive));
    /* SIGPIPE would end the process here. */
    ucp_worker_destroy(far);
    far = near;
    while (finish(ucp_tag_send_nbx(out, buffer, 1000, 0, &plain)) == UCS_OK)
        ucp_worker_progress(near);
    CHECK(other_threads() == 1);
    CHECK(signal(SIGPIPE, SIG_DFL) == SIG_DFL && patched_code_kib() == 0);
}
