/* bare_shm CPU CPU: the jobs of driver.h with no library, as a floor for shared memory.
 *
 * A small message shares a cache line with the word that its receiver polls. A larger one goes
 * through a pipeline of two copies. One-sided operations are plain instructions.
 */
#include "driver.h"

#include <stdatomic.h>

#define LINES 256
#define CHUNKS 16
#define CHUNK 32768
#define MIN_CHUNK 2048
#define INLINE 56

static struct lane {
    struct line {
        _Atomic uint64_t number;
        unsigned char data[INLINE];
    } lines[LINES];
    _Alignas(256) _Atomic uint64_t consumed;
    _Alignas(4096) unsigned char chunks[CHUNKS][CHUNK];
} *sending, *receiving;

static unsigned char *target;
static uint64_t sent, known_consumed, received;
static struct {
    unsigned char *data;
    size_t size;
} posted[MAX_WINDOW];
static size_t posted_count;

/* A message of middling size is still cut in pieces, so that its two copies overlap. */
static inline size_t piece_of(size_t size, size_t done)
{
    size_t piece = size / 8 < MIN_CHUNK ? MIN_CHUNK : size / 8 > CHUNK ? CHUNK : size / 8;
    return size - done < piece ? size - done : piece;
}

static inline void copy(void *to, const void *from, size_t size)
{
    if (size == 8)
        memcpy(to, from, 8);
    else
        memcpy(to, from, size);
}

static inline void post_send(const void *data, size_t size)
{
    for (size_t done = 0, piece; done < size; done += piece) {
        piece = piece_of(size, done);
        while (sent - known_consumed >= (size <= INLINE ? LINES : CHUNKS))
            known_consumed = atomic_load_explicit(&sending->consumed, memory_order_acquire);
        struct line *line = &sending->lines[sent % LINES];
        unsigned char *place = size <= INLINE ? line->data : sending->chunks[sent % CHUNKS];
        copy(place, (const char *)data + done, piece);
        atomic_store_explicit(&line->number, ++sent, memory_order_release);
    }
}

static inline void wait_sends(void)
{
}

static inline void post_receive(void *data, size_t size)
{
    posted[posted_count].data = data;
    posted[posted_count++].size = size;
}

static inline void receive(unsigned char *data, size_t size)
{
    for (size_t done = 0, piece; done < size; done += piece) {
        piece = piece_of(size, done);
        struct line *line = &receiving->lines[received % LINES];
        while (atomic_load_explicit(&line->number, memory_order_acquire) != received + 1)
            ;
        copy(data + done, size <= INLINE ? line->data : receiving->chunks[received % CHUNKS], piece);
        if (++received % (CHUNKS / 4) == 0)
            atomic_store_explicit(&receiving->consumed, received, memory_order_release);
    }
}

static inline void wait_receives(void)
{
    for (size_t index = 0; index < posted_count; index++)
        receive(posted[index].data, posted[index].size);
    posted_count = 0;
}

static double own_test(const struct job *job)
{
    /* Only its owner can copy into registered memory. */
    if (job->test == PUT_REGISTERED)
        return stream(job);
    if (rank == 1)
        return 0;
    const size_t size = job->size;
    memset(target, FILL, size);
    double start = now();
    for (uint64_t left = job->batches * window(job); left > 0; left--) {
        if (job->test == FETCH_ADD)
            atomic_fetch_add((_Atomic uint64_t *)target, 1);
        else if (job->test == GET)
            copy(incoming, target, size);
        else
            copy(target, outgoing, size);
        atomic_signal_fence(memory_order_seq_cst);
    }
    return now() - start;
}

int main(int count, char **arguments)
{
    if (count != 3)
        errx(2, "usage: bare_shm CPU CPU");
    int orders[2];
    if (pipe(orders))
        err(1, "pipe");
    struct lane *lanes = map(2 * sizeof *lanes, MAP_SHARED);
    target = map(MAX_SIZE, MAP_SHARED);
    multiply(2);
    close(orders[rank]);
    pin(arguments[1 + rank]);
    sending = &lanes[rank];
    receiving = &lanes[1 - rank];
    serve(orders[1 - rank], "-", 0);
    wait(NULL);
    return 0;
}
