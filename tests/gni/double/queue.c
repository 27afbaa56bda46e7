/* Posts, and the queues that report them late and in any order. */
#include "fabric.h"

#include <stdio.h>

/* An entry is a 32-bit number and these. */
#define SMSG (1ull << 32)
#define PASSING (1ull << 33)
#define OVERRUN (1ull << 34)

gni_return_t GNI_CqCreate(gni_nic_handle_t nic, uint32_t depth, uint32_t delay, gni_cq_mode_t mode,
                          void (*handler)(gni_cq_entry_t *, void *), void *context, gni_cq_handle_t *queue)
{
    LOCKED;
    RULE(depth > 0 && !delay && mode == GNI_CQ_NOBLOCK && !handler && !context, "an unknown kind of queue");
    *queue = calloc(1, sizeof **queue + depth * sizeof(struct work));
    **queue = (struct queue){.domain = nic, .depth = depth, .arrivals = -1};
    nic->children++;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_CqDestroy(gni_cq_handle_t queue)
{
    LOCKED;
    RULE(queue->users == 0, "endpoints still use it");
    if (queue->arrivals >= 0)
        fabric->arrivals[queue->arrivals].used = false;
    queue->domain->children--;
    free(queue);
    return GNI_RC_SUCCESS;
}

struct work *add_work(struct endpoint *endpoint)
{
    struct queue *queue = endpoint->queue;
    RULE(queue->count < queue->depth, "more is in flight than its queue holds");
    if (queue->count > 0 && by_chance())
        return NULL;
    endpoint->in_flight++;
    return &queue->works[queue->count++];
}

uint64_t digest(const struct work *work)
{
    uint64_t sum = 0;
    for (int part = 0; part < 2; part++)
        for (uint32_t index = 0; index < work->lengths[part]; index++)
            sum = sum * 31 + ((const uint8_t *)work->parts[part])[index];
    return sum;
}

static bool is_put(const gni_post_descriptor_t *post)
{
    return post->type == GNI_POST_FMA_PUT || post->type == GNI_POST_RDMA_PUT;
}

static void check_local(const gni_post_descriptor_t *post)
{
    struct region *local = region_of(post->local_mem_hndl, post->local_addr, post->length);
    RULE(local && local->pid == getpid(), "the local memory is not registered");
    RULE(local->writable || is_put(post), "the local memory is read-only");
}

static gni_return_t start(struct endpoint *endpoint, gni_post_descriptor_t *post, uint64_t *bytes)
{
    LOCKED;
    uint64_t bits = post->local_addr | post->remote_addr | post->length;
    RULE(endpoint->peer && post->length > 0, "it is unbound, or moves nothing");
    RULE(post->cq_mode & GNI_CQMODE_GLOBAL_EVENT, "nothing would say that it has arrived");
    RULE(is_put(post) || bits % 4 == 0, "a get is not aligned to 4 bytes");
    if (post->type == GNI_POST_AMO) {
        bool is_short = post->amo_cmd >= GNI_FMA_ATOMIC2_FAND_S;
        RULE(is_aries() || !is_short, "Gemini has no such atomic");
        RULE(post->length == (is_short ? 4 : 8) && bits % post->length == 0, "a misaligned atomic");
    }
    check_local(post);
    struct work *work = add_work(endpoint);
    if (!work)
        return GNI_RC_ERROR_RESOURCE;
    *work = (struct work){.endpoint = endpoint, .post = post};
    *bytes += post->length;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_PostFma(gni_ep_handle_t endpoint, gni_post_descriptor_t *post)
{
    RULE(post->type >= GNI_POST_FMA_PUT, "it is the block transfer engine's");
    return start(endpoint, post, &ugni_controls.fma_bytes);
}

gni_return_t GNI_PostRdma(gni_ep_handle_t endpoint, gni_post_descriptor_t *post)
{
    RULE(post->type <= GNI_POST_RDMA_GET && post->length <= UINT32_MAX, "the engine cannot do it");
    RULE(post->src_cq_hndl == endpoint->queue, "it names no queue");
    return start(endpoint, post, &ugni_controls.bte_bytes);
}

static uint64_t updated(const gni_post_descriptor_t *post, uint64_t word)
{
    uint64_t first = post->first_operand, second = post->second_operand;
    switch (post->amo_cmd) {
    case GNI_FMA_ATOMIC_FADD: case GNI_FMA_ATOMIC2_FIADD_S: return word + first;
    case GNI_FMA_ATOMIC_FAND: case GNI_FMA_ATOMIC2_FAND_S: return word & first;
    case GNI_FMA_ATOMIC_FOR: case GNI_FMA_ATOMIC2_FOR_S: return word | first;
    case GNI_FMA_ATOMIC_FXOR: case GNI_FMA_ATOMIC2_FXOR_S: return word ^ first;
    case GNI_FMA_ATOMIC_FAX: return (word & first) ^ second;
    case GNI_FMA_ATOMIC2_FSWAP_S: return first;
    case GNI_FMA_ATOMIC_CSWAP: return word == first ? second : word;
    case GNI_FMA_ATOMIC2_FCSWAP_S: return word == (uint32_t)first ? second : word;
    }
    broken(__func__, "an unknown atomic");
}

static bool perform(const struct work *work)
{
    const gni_post_descriptor_t *post = work->post;
    void *local = (void *)post->local_addr;
    check_local(post);
    if (!reach(post->remote_mem_hndl, post->remote_addr, local, post->length, is_put(post)))
        return false;
    if (post->cq_mode & GNI_CQMODE_REMOTE_EVENT)
        notify(post->remote_mem_hndl, work->endpoint->signature);
    if (post->type != GNI_POST_AMO)
        return true;
    uint64_t wide = updated(post, post->length == 4 ? *(uint32_t *)local : *(uint64_t *)local);
    uint32_t narrow = wide;
    void *word = post->length == 4 ? (void *)&narrow : &wide;
    return reach(post->remote_mem_hndl, post->remote_addr, word, post->length, true);
}

static gni_return_t next_arrival(struct arrivals *queue, gni_cq_entry_t *entry)
{
    if (queue->count == 0) {
        bool overran = queue->overran;
        queue->overran = false;
        *entry = OVERRUN;
        return overran ? GNI_RC_ERROR_RESOURCE : GNI_RC_NOT_DONE;
    }
    *entry = queue->writers[queue->first++ % ARRIVALS];
    queue->count--;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_CqGetEvent(gni_cq_handle_t queue, gni_cq_entry_t *entry)
{
    LOCKED;
    RULE(!queue->reported, "the last post was not taken with GNI_GetCompleted");
    if (queue->arrivals >= 0)
        return next_arrival(&fabric->arrivals[queue->arrivals], entry);
    if (queue->count == 0 || by_chance())
        return GNI_RC_NOT_DONE;
    if (ugni_controls.overrun)
        return *entry = OVERRUN, GNI_RC_ERROR_RESOURCE;
    uint32_t index = by_chance() ? queue->count - 1 : 0;
    struct work work = queue->works[index];
    memmove(&queue->works[index], &queue->works[index + 1], (--queue->count - index) * sizeof work);
    work.endpoint->in_flight--;
    *entry = work.post ? 0 : SMSG | work.message;
    queue->reported = work.post;
    if (!work.post)
        RULE(digest(&work) == work.digest, "a message changed while it might be sent again");
    else if (ugni_controls.glitches)
        ugni_controls.glitches--, work.failed = true, *entry |= PASSING;
    else if (ugni_controls.failures)
        ugni_controls.failures--, work.failed = true;
    else
        work.failed = !perform(&work);
    if (work.post)
        work.post->status = work.failed;
    return work.failed ? GNI_RC_TRANSACTION_ERROR : GNI_RC_SUCCESS;
}

gni_return_t GNI_GetCompleted(gni_cq_handle_t queue, gni_cq_entry_t entry, gni_post_descriptor_t **post)
{
    RULE(queue->reported && !(entry & SMSG), "the entry is not a post's");
    *post = queue->reported;
    queue->reported = NULL;
    return (*post)->status ? GNI_RC_TRANSACTION_ERROR : GNI_RC_SUCCESS;
}

gni_return_t GNI_CqErrorStr(gni_cq_entry_t entry, void *text, uint32_t room)
{
    snprintf(text, room, entry & PASSING ? "a packet was lost" : "the target refused it");
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_CqErrorRecoverable(gni_cq_entry_t entry, uint32_t *recoverable)
{
    *recoverable = !!(entry & PASSING);
    return GNI_RC_SUCCESS;
}

uint64_t gni_cq_get_type(gni_cq_entry_t entry)
{
    return entry & SMSG ? GNI_CQ_EVENT_TYPE_SMSG : GNI_CQ_EVENT_TYPE_POST;
}

uint64_t gni_cq_get_inst_id(gni_cq_entry_t entry)
{
    return (uint32_t)entry;
}

uint64_t gni_cq_get_msg_id(gni_cq_entry_t entry)
{
    return (uint32_t)entry;
}

uint64_t gni_cq_overrun(gni_cq_entry_t entry)
{
    return !!(entry & OVERRUN);
}
