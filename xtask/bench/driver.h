/* What the benchmark programs share: two pinned processes that time jobs.
 *
 * A program prints "ready BYTES_PER_PAIR LIBRARY" after its first round trip. It then reads lines
 * of "TEST SIZE REWRITE SECONDS" and answers each with "took SECONDS", for one message, one way.
 * Between jobs both processes sleep, so several programs can take turns on the same two CPUs.
 *
 * Each program defines the five functions declared below, and calls serve().
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MAX_SIZE ((size_t)64 << 20)
#define MAX_WINDOW 64
/* A transfer is one window of so many messages, with no warm-up. */
#define TRANSFER_MESSAGES 4
/* The operations that a transfer library such as NIXL posts before it flushes. */
#define BATCH 10000
#define LIMIT_SECONDS 300

/* The first four are run here. A program runs those of the others that it has. */
enum test {
    LATENCY, STREAM, FLOOD, TRANSFER, CONNECT, PUT, PUT_REGISTERED, GET, FETCH_ADD, PUT_BATCH, GET_BATCH,
    EXCHANGE, STRIDED, ALLREDUCE, ALLTOALL, EARLY, BLOCKING,
    /* In each round of these, one side spends ABSENCE seconds outside the library. */
    SENDER_COMPUTES, BURST, LONG_BURST, PASSIVE, SENDER_SLEEPS, RECEIVER_SLEEPS, TESTS
};
static const char *const test_names[TESTS] = {
    "latency", "stream", "flood", "transfer", "connect",
    "put", "put-registered", "get", "fetch-add", "put-batch", "get-batch",
    "exchange", "strided", "allreduce", "alltoall", "early", "blocking",
    "sender-computes", "burst", "long-burst", "passive", "sender-sleeps", "receiver-sleeps",
};
#define ABSENCE 2e-3

struct job {
    enum test test;
    size_t size;
    /* Each message is written before it is sent, and read when it has arrived. */
    int rewrite;
    uint64_t batches;
};

static inline void post_send(const void *data, size_t size);
static inline void wait_sends(void);
static inline void post_receive(void *data, size_t size);
static inline void wait_receives(void);
/* Runs any other job on both sides, and returns the leader's seconds. */
static double own_test(const struct job *job);

/* Rank 0 leads and rank 1 follows. */
static int rank;
static unsigned char *outgoing, *incoming;

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline void *map(size_t size, int sharing)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        err(1, "mmap");
    return memory;
}

static inline void pin(const char *cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(atoi(cpu), &set);
    if (sched_setaffinity(0, sizeof set, &set))
        err(1, "CPU %s", cpu);
}

/* The file that this process took a function from. */
static inline const char *library_of(const char *function)
{
    Dl_info found;
    void *address = dlsym(RTLD_DEFAULT, function);
    return address && dladdr(address, &found) ? found.dli_fname : "-";
}

static inline void child_ended(int signal)
{
    int status;
    while (waitpid(-1, &status, WNOHANG) > 0)
        if (status != 0)
            _exit(128 + signal);
}

/* Becomes `count` processes, none of which outlives a failure of another. */
static inline void multiply(int count)
{
    struct sigaction action = {.sa_handler = child_ended, .sa_flags = SA_RESTART};
    sigaction(SIGCHLD, &action, NULL);
    for (int next = 1; next < count && rank == 0; next++) {
        pid_t child = fork();
        if (child < 0)
            err(1, "fork");
        if (child == 0)
            rank = next;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(LIMIT_SECONDS);
}

/* A round trip that the follower starts, so that the leader knows it to be awake. */
static inline void meet(void)
{
    static char sent, received;
    post_receive(&received, 1);
    if (rank == 0)
        wait_receives();
    post_send(&sent, 1);
    wait_sends();
    wait_receives();
}

/* The messages of one batch. Those of a window are 64, but no more than 64 MiB. */
static inline size_t window(const struct job *job)
{
    size_t fitting = MAX_SIZE / job->size;
    switch (job->test) {
    case STREAM: case FLOOD: case PUT: case PUT_REGISTERED: case EARLY: case BLOCKING:
        return fitting < MAX_WINDOW ? fitting : MAX_WINDOW;
    case PUT_BATCH: case GET_BATCH:
        return BATCH;
    case TRANSFER:
        return TRANSFER_MESSAGES;
    default:
        return 1;
    }
}

static inline void check(const unsigned char *data, size_t size, unsigned char expected)
{
    unsigned char difference = 0;
    for (size_t index = 0; index < size; index++)
        difference |= data[index] ^ expected;
    if (difference)
        errx(1, "wrong data in %zu bytes", size);
}

/* The byte that fills the messages of a job that does not rewrite them. */
#define FILL 0xa5

static double ping_pong(const struct job *job)
{
    const size_t size = job->size;
    if (rank == 1) {
        meet();
        post_receive(incoming, size);
        for (uint64_t left = job->batches; left > 0; left--) {
            wait_receives();
            if (job->rewrite) {
                check(incoming, size, left);
                memset(outgoing, left, size);
            }
            if (left > 1)
                post_receive(incoming, size);
            post_send(outgoing, size);
            wait_sends();
        }
        return 0;
    }
    meet();
    double start = now();
    for (uint64_t left = job->batches; left > 0; left--) {
        post_receive(incoming, size);
        if (job->rewrite)
            memset(outgoing, left, size);
        post_send(outgoing, size);
        wait_sends();
        wait_receives();
        if (job->rewrite)
            check(incoming, size, left);
    }
    return (now() - start) / 2;
}

/* The receiver posts a window of receives, then asks for their messages. */
static double stream(const struct job *job)
{
    const size_t size = job->size, count = window(job), pitch = job->rewrite ? size : 0;
    static char request;
    meet();
    double start = now();
    for (uint64_t left = job->batches; left > 0; left--) {
        if (rank == 0) {
            post_receive(&request, 1);
            wait_receives();
            for (size_t slot = 0; slot < count; slot++) {
                if (job->rewrite)
                    memset(outgoing + slot * pitch, left, size);
                post_send(outgoing + slot * pitch, size);
            }
            wait_sends();
        } else {
            for (size_t slot = 0; slot < count; slot++)
                post_receive(incoming + slot * pitch, size);
            post_send(&request, 1);
            wait_sends();
            wait_receives();
            if (job->rewrite)
                check(incoming, count * size, left);
        }
    }
    meet();
    return now() - start;
}

/* The sender waits for each send, and never for the receiver, which posts a window at a time. */
static double flood(const struct job *job)
{
    meet();
    double start = now();
    for (uint64_t left = job->batches; left > 0; left--) {
        for (size_t slot = 0; slot < window(job); slot++) {
            if (rank == 0)
                post_send(outgoing, job->size);
            else
                post_receive(incoming, job->size);
            wait_sends();
        }
        wait_receives();
    }
    meet();
    return now() - start;
}

static double run(const struct job *job)
{
    alarm(LIMIT_SECONDS);
    size_t extent = job->rewrite ? window(job) * job->size : job->size;
    memset(outgoing, FILL, extent);
    memset(incoming, 0, extent);
    bool streams = job->test == STREAM || job->test == FLOOD || job->test == TRANSFER;
    double seconds = job->test == LATENCY ? ping_pong(job)
                     : job->test == FLOOD ? flood(job)
                     : streams            ? stream(job)
                                          : own_test(job);
    meet();
    bool received = job->test == LATENCY || (rank == 0 ? job->test == GET : streams);
    if (received && !job->rewrite)
        check(incoming, job->size, FILL);
    alarm(0);
    return seconds;
}

/* Growing runs warm up and show how many batches fill the time. The last run counts. */
static double measure(struct job job, double seconds, int orders)
{
    bool last = job.test == TRANSFER;
    for (job.batches = 1;;) {
        if (write(orders, &job, sizeof job) != sizeof job)
            err(1, "the follower has gone");
        double took = run(&job);
        if (last)
            return took / job.batches / window(&job);
        if (job.test >= SENDER_COMPUTES)
            took += job.batches * ABSENCE;
        /* One slow batch may only have opened a connection or registered memory. */
        last = took >= seconds / (job.batches == 1 ? 2 : 10);
        job.batches = last ? job.batches * seconds / took + 1 : job.batches * 4;
    }
}

/* `orders` is a pipe from the leader to the follower. Returns at the end of standard input. */
static void serve(int orders, const char *library, double bytes_per_pair)
{
    struct job job = {0};
    outgoing = map(MAX_SIZE, MAP_PRIVATE);
    incoming = map(MAX_SIZE, MAP_PRIVATE);
    meet();
    alarm(0);
    if (rank == 1) {
        while (read(orders, &job, sizeof job) == sizeof job)
            run(&job);
        return;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("ready %.0f %s\n", bytes_per_pair, library);
    char name[32];
    double seconds;
    while (scanf("%31s %zu %d %lf", name, &job.size, &job.rewrite, &seconds) == 4) {
        for (job.test = 0; job.test < TESTS && strcmp(name, test_names[job.test]);)
            job.test++;
        if (job.test == TESTS || job.size < 1 || job.size > MAX_SIZE)
            errx(1, "no test %s of %zu bytes", name, job.size);
        printf("took %.6e\n", measure(job, seconds, orders));
    }
    close(orders);
}
