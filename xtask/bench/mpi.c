/* mpiexec -n 2 mpi CPU CPU: the tagged jobs of driver.h through MPI, on one machine. */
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

static double one_sided(const struct job *job)
{
    errx(1, "no test %s over MPI", test_names[job->test]);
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
