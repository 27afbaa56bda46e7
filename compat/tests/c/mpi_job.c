/* Messages of many sizes between all ranks, collectives and a window, all checked. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(holds) ((holds) ? 0 : (fprintf(stderr, "line %d\n", __LINE__), MPI_Abort(MPI_COMM_WORLD, 1)))

enum { LONGEST = 1 << 18, ROUNDS = 300 };
static int sent[LONGEST], got[LONGEST];

int main(void)
{
    int rank, ranks, *cells, one = 1;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int step = 1; step < ranks; step++)
        for (int count = 1; count <= LONGEST; count *= 8) {
            int to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;
            for (int index = 0; index < count; index++)
                sent[index] = index * ranks + rank;
            MPI_Sendrecv(sent, count, MPI_INT, to, 0, got, count, MPI_INT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            for (int index = 0; index < count; index++)
                CHECK(got[index] == index * ranks + from);
        }

    double start = MPI_Wtime();
    for (int round = 0; round < ROUNDS; round++) {
        int sum = 0, word = rank == round % ranks ? round : -1;
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        MPI_Bcast(&word, 1, MPI_INT, round % ranks, MPI_COMM_WORLD);
        MPI_Alltoall(sent, 1, MPI_INT, got, 1, MPI_INT, MPI_COMM_WORLD);
        CHECK(sum == ranks * (ranks - 1) / 2 && word == round && got[0] == rank * ranks);
    }
    if (rank == 0)
        printf("a round of three collectives took %.0f us\n", (MPI_Wtime() - start) / ROUNDS * 1e6);

    MPI_Win window;
    MPI_Win_allocate(2 * sizeof(int), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &cells, &window);
    cells[0] = cells[1] = 0;
    MPI_Win_fence(0, window);
    MPI_Put(&rank, 1, MPI_INT, (rank + 1) % ranks, 0, 1, MPI_INT, window);
    for (int target = 0; target < ranks; target++)
        MPI_Accumulate(&one, 1, MPI_INT, target, 1, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(0, window);
    CHECK(cells[0] == (rank + ranks - 1) % ranks && cells[1] == ranks);
    MPI_Win_free(&window);
    MPI_Finalize();
}
