/* An MPI job with every byte checked: `crowd all` sends from each rank to each, short and long, and
 * `crowd one` has all ranks flood the first. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? 0 : (fprintf(stderr, "line %d\n", __LINE__), MPI_Abort(MPI_COMM_WORLD, 1)))

enum { LONG = 1 << 15, FLOOD = 200, PIECE = 256 };
static int rank, ranks;

static int word(int from, int to, int index) { return (index * ranks + from) * ranks + to; }

/* The ranks share one emulated CPU, so one that spins starves the one that it waits for. */
static void await(MPI_Request *request, MPI_Status *status)
{
    for (int is_done = 0, tries = 1; MPI_Test(request, &is_done, status), !is_done; tries++)
        if (tries % 4 == 0)
            usleep(200000);
}

static void all_to_all(int count)
{
    int *sent = malloc(sizeof(int) * count * ranks), *got = malloc(sizeof(int) * count * ranks);
    MPI_Request *requests = malloc(sizeof(MPI_Request) * 2 * ranks);
    for (int peer = 0; peer < ranks; peer++) {
        for (int index = 0; index < count; index++)
            sent[peer * count + index] = word(rank, peer, index);
        MPI_Irecv(got + peer * count, count, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[peer]);
        MPI_Isend(sent + peer * count, count, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[ranks + peer]);
    }
    for (int index = 0; index < 2 * ranks; index++)
        await(&requests[index], MPI_STATUS_IGNORE);
    for (int index = 0; index < count * ranks; index++)
        CHECK(got[index] == word(index / count, rank, index % count));
    free(sent), free(got), free(requests);
}

static void all_to_one(void)
{
    int piece[PIECE], *next = calloc(ranks, sizeof(int));
    MPI_Request request;
    for (int round = 0; rank > 0 && round < FLOOD; round++) {
        for (int index = 0; index < PIECE; index++)
            piece[index] = word(rank, 0, round + index);
        MPI_Isend(piece, PIECE, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
        await(&request, MPI_STATUS_IGNORE);
    }
    for (int count = 0; rank == 0 && count < FLOOD * (ranks - 1); count++) {
        MPI_Status status;
        MPI_Irecv(piece, PIECE, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &request);
        await(&request, &status);
        int from = status.MPI_SOURCE, round = next[from]++;
        for (int index = 0; index < PIECE; index++)
            CHECK(piece[index] == word(from, 0, round + index));
    }
    free(next);
}

int main(int count, char **words)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (count > 1 && !strcmp(words[1], "one"))
        all_to_one();
    else
        all_to_all(2), all_to_all(LONG);
    MPI_Request barrier;
    MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
    await(&barrier, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
