/* mpiexec -n 2 mpi CPU CPU: the jobs of driver.h through MPI, on one machine. */
#include "driver.h"

#include <fcntl.h>
#include <mpi.h>

static struct requests {
    int count;
    MPI_Request pending[MAX_WINDOW];
} sends, receives;

static inline void post_send(const void *data, size_t size)
{
    MPI_Isend(data, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, &sends.pending[sends.count++]);
}

static inline void post_receive(void *data, size_t size)
{
    MPI_Request *request = &receives.pending[receives.count++];
    MPI_Irecv(data, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, request);
}

static inline void finish_all(struct requests *requests)
{
    static MPI_Status statuses[MAX_WINDOW];
    MPI_Waitall(requests->count, requests->pending, statuses);
    requests->count = 0;
}

static inline void wait_sends(void)
{
    finish_all(&sends);
}

static inline void wait_receives(void)
{
    finish_all(&receives);
}

/* What the messages of a round are filled with. Rounds count down. */
static inline unsigned char mark(const struct job *job, uint64_t round)
{
    return job->rewrite ? round : FILL;
}

static inline void produce(const struct job *job, uint64_t round, void *data, size_t size)
{
    if (job->rewrite || round == job->batches)
        memset(data, mark(job, round), size);
}

static inline void consume(const struct job *job, uint64_t round, const void *data, size_t size)
{
    if (job->rewrite || round == 1)
        check(data, size, mark(job, round));
}

static void exchange(const struct job *job, uint64_t round)
{
    produce(job, round, outgoing, job->size);
    post_receive(incoming, job->size);
    post_send(outgoing, job->size);
    wait_sends();
    wait_receives();
    consume(job, round, incoming, job->size);
}

/* Blocks of this size, with as much between them, as the face of a grid has. */
#define BLOCK 64
static MPI_Datatype face;

static void strided(const struct job *job, uint64_t round)
{
    produce(job, round, outgoing, 2 * job->size);
    MPI_Sendrecv(outgoing, 1, face, 1 - rank, 0, incoming, 1, face, 1 - rank, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (size_t at = 0; at < 2 * job->size && (job->rewrite || round == 1); at += 2 * BLOCK)
        consume(job, round, incoming + at, BLOCK);
}

static void allreduce(const struct job *job, uint64_t round)
{
    produce(job, round, outgoing, job->size);
    MPI_Allreduce(outgoing, incoming, job->size / 8, MPI_UINT64_T, MPI_MAX, MPI_COMM_WORLD);
    consume(job, round, incoming, job->size);
}

static void alltoall(const struct job *job, uint64_t round)
{
    produce(job, round, outgoing, 2 * job->size);
    MPI_Alltoall(outgoing, job->size, MPI_BYTE, incoming, job->size, MPI_BYTE, MPI_COMM_WORLD);
    consume(job, round, incoming, 2 * job->size);
}

/* A window of messages, none of whose receives is posted until all have been announced. */
static void early(const struct job *job, uint64_t round)
{
    const size_t size = job->size, count = window(job);
    if (rank == 0) {
        produce(job, round, outgoing, count * size);
        for (size_t slot = 0; slot < count; slot++)
            post_send(outgoing + slot * size, size);
        MPI_Send(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD);
        wait_sends();
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        return;
    }
    MPI_Recv(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (size_t slot = 0; slot < count; slot++)
        post_receive(incoming + slot * size, size);
    wait_receives();
    consume(job, round, incoming, count * size);
    MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
}

/* Rank 0 sends so many messages with MPI_Send, and rank 1 takes them with MPI_Recv. */
static void one_by_one(const struct job *job, uint64_t round, size_t count)
{
    for (size_t slot = 0; slot < count; slot++) {
        if (rank == 0) {
            produce(job, round, outgoing, job->size);
            MPI_Send(outgoing, job->size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(incoming, job->size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            consume(job, round, incoming, job->size);
        }
    }
}

static void blocking(const struct job *job, uint64_t round)
{
    one_by_one(job, round, window(job));
    meet();
}

static void compute(void)
{
    for (double end = now() + ABSENCE; now() < end;)
        ;
}

/* The rounds below give the seconds that the leader waited in them. */

static double sender_computes(const struct job *job, uint64_t round)
{
    if (rank == 1) {
        produce(job, round, outgoing, job->size);
        MPI_Barrier(MPI_COMM_WORLD);
        post_send(outgoing, job->size);
        compute();
        wait_sends();
        return 0;
    }
    post_receive(incoming, job->size);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    wait_receives();
    double waited = now() - start;
    consume(job, round, incoming, job->size);
    return waited;
}

static double burst(const struct job *job, uint64_t round)
{
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1)
        compute();
    double start = now();
    one_by_one(job, round, job->test == BURST ? 32 : 250);
    return now() - start;
}

static MPI_Win exposed;

static double passive(const struct job *job, uint64_t round)
{
    produce(job, round, outgoing, job->size);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, exposed);
        MPI_Put(outgoing, job->size, MPI_BYTE, 1, 0, job->size, MPI_BYTE, exposed);
        MPI_Win_unlock(1, exposed);
    } else {
        compute();
    }
    double waited = now() - start;
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1)
        consume(job, round, incoming, job->size);
    return waited;
}

/* A sleep stands in for computing, since a transfer can hide behind that only with a spare core. */
static double overlap(const struct job *job, uint64_t round)
{
    const bool is_sender = rank == (job->test == SENDER_SLEEPS ? 0 : 1);
    const struct timespec absence = {.tv_nsec = 2 * ABSENCE * 1e9};
    produce(job, round, outgoing, job->size);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    if (is_sender)
        post_send(outgoing, job->size);
    else
        post_receive(incoming, job->size);
    double waited = now() - start;
    if (rank == 0)
        nanosleep(&absence, NULL);
    start = now();
    finish_all(is_sender ? &sends : &receives);
    waited += now() - start;
    if (!is_sender)
        consume(job, round, incoming, job->size);
    return waited;
}

static double own_test(const struct job *job)
{
    static void (*const patterns[TESTS])(const struct job *, uint64_t) = {
        [EXCHANGE] = exchange, [STRIDED] = strided, [ALLREDUCE] = allreduce,
        [ALLTOALL] = alltoall, [EARLY] = early, [BLOCKING] = blocking,
    };
    static double (*const waits[TESTS])(const struct job *, uint64_t) = {
        [SENDER_COMPUTES] = sender_computes, [BURST] = burst, [LONG_BURST] = burst,
        [PASSIVE] = passive, [SENDER_SLEEPS] = overlap, [RECEIVER_SLEEPS] = overlap,
    };
    if ((!patterns[job->test] && !waits[job->test]) || job->size > MAX_SIZE / 2)
        errx(1, "no test %s of %zu bytes over MPI", test_names[job->test], job->size);
    MPI_Type_vector(job->size / BLOCK, BLOCK, 2 * BLOCK, MPI_BYTE, &face);
    MPI_Type_commit(&face);
    if (job->test == PASSIVE)
        MPI_Win_create(incoming, job->size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed);
    meet();
    double start = now(), waited = 0;
    for (uint64_t round = job->batches; round > 0; round--) {
        if (patterns[job->test])
            patterns[job->test](job, round);
        else
            waited += waits[job->test](job, round);
    }
    double seconds = patterns[job->test] ? now() - start : waited;
    if (job->test == PASSIVE)
        MPI_Win_free(&exposed);
    MPI_Type_free(&face);
    return seconds;
}

int main(int count, char **arguments)
{
    if (count != 3)
        errx(2, "usage: mpiexec -n 2 mpi CPU CPU");
    alarm(LIMIT_SECONDS);
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    pin(arguments[1 + rank]);

    /* A rank that waited for its orders in MPI would spin while another program is measured. */
    int orders[2];
    char path[64];
    if (rank == 0 && pipe(orders))
        err(1, "pipe");
    if (rank == 0)
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), orders[0]);
    MPI_Bcast(path, sizeof path, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (rank == 1 && (orders[0] = open(path, O_RDONLY)) < 0)
        err(1, "%s", path);

    serve(orders[1 - rank], library_of("ucp_init_version"), 0);
    alarm(10);
    MPI_Finalize();
    return 0;
}
