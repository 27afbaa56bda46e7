/* OpenSHMEM's put, get, atomics, quiet and barrier, on the heap and on static data. */
#include <shmem.h>
#include <stdio.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), shmem_global_exit(1)))

enum { COUNT = 100000, ADDS = 1000 };
static long data[COUNT + 3], own[COUNT];

static void exercise(long *array)
{
    int self = shmem_my_pe(), all = shmem_n_pes(), next = (self + 1) % all, earlier = (self + all - 1) % all;
    long *counter = array + COUNT, *flag = counter + 1, *owner = counter + 2;
    *counter = *flag = 0, *owner = -1;
    shmem_barrier_all();
    for (long index = 0; index < COUNT; index++)
        own[index] = index * all + self;
    shmem_long_put_nbi(array, own, COUNT, next);
    shmem_quiet();
    shmem_long_p(flag, 1, next);
    shmem_long_wait_until(flag, SHMEM_CMP_EQ, 1);
    for (long index = 0; index < COUNT; index++)
        CHECK(array[index] == index * all + earlier);
    shmem_long_get(own, array, COUNT, next);
    CHECK(own[COUNT - 1] == (COUNT - 1L) * all + self);

    for (long add = 0, last = -1; add < ADDS; add++) {
        long found = shmem_long_atomic_fetch_add(counter, 1, 0);
        CHECK(found > last);
        last = found;
        shmem_long_atomic_inc(counter, 0);
    }
    long winner = shmem_long_atomic_compare_swap(owner, -1, self, 0);
    shmem_barrier_all();
    CHECK(shmem_long_atomic_fetch(counter, 0) == 2L * ADDS * all);
    CHECK(shmem_long_g(owner, 0) == (winner == -1 ? self : winner));
    shmem_barrier_all();
}

int main(void)
{
    shmem_init();
    exercise(shmem_malloc(sizeof data));
    exercise(data);
    shmem_finalize();
}
