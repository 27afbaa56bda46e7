/* Endpoints, datagrams and short messages. */
#include "fabric.h"

/* A mailbox is a line with the count that the peer has released, and then a slot for each credit. */
enum { LINE = 64 };

gni_return_t GNI_EpCreate(gni_nic_handle_t nic, gni_cq_handle_t queue, gni_ep_handle_t *endpoint)
{
    RULE(queue->domain == nic, "the queue is another domain's");
    *endpoint = calloc(1, sizeof **endpoint);
    (*endpoint)->queue = queue;
    queue->users++;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_EpBind(gni_ep_handle_t endpoint, uint32_t nic, uint32_t instance)
{
    RULE(!endpoint->peer, "it is bound already");
    if (nic != NIC_ADDRESS || !instance)
        return GNI_RC_INVALID_PARAM;
    endpoint->peer = instance;
    endpoint->signature = endpoint->queue->domain->instance;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_EpSetEventData(gni_ep_handle_t endpoint, uint32_t local, uint32_t remote)
{
    (void)local;
    endpoint->signature = remote;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_EpUnbind(gni_ep_handle_t endpoint)
{
    LOCKED;
    if (endpoint->in_flight || (endpoint->paired && by_chance()))
        return GNI_RC_NOT_DONE;
    *endpoint = (struct endpoint){.queue = endpoint->queue, .datagram = endpoint->datagram};
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_EpDestroy(gni_ep_handle_t endpoint)
{
    RULE(!endpoint->in_flight && !endpoint->datagram, "it has transactions or a datagram outstanding");
    endpoint->queue->users--;
    free(endpoint);
    return GNI_RC_SUCCESS;
}

static struct datagram *pending(uint32_t owner, uint32_t peer)
{
    for (struct datagram *each = fabric->datagrams; each < fabric->datagrams + DATAGRAMS; each++)
        if (each->owner && each->state == GNI_POST_PENDING && (!owner || each->owner == owner) &&
            each->peer == peer)
            return each;
    return NULL;
}

gni_return_t GNI_EpPostDataWId(gni_ep_handle_t endpoint, void *text, uint16_t length, void *answer,
                               uint16_t room, uint64_t id)
{
    LOCKED;
    RULE(length <= GNI_DATAGRAM_MAXSIZE && room == GNI_DATAGRAM_MAXSIZE, "a wrong length");
    uint32_t self = endpoint->queue->domain->instance, peer = endpoint->peer;
    RULE(!endpoint->datagram && !(peer && pending(self, peer)), "a second datagram to one peer");
    struct datagram *own = fabric->datagrams, *other = pending(peer, self);
    while (own->owner)
        if (++own == fabric->datagrams + DATAGRAMS)
            return GNI_RC_ERROR_RESOURCE;
    if (peer && by_chance())
        return GNI_RC_ERROR_RESOURCE;
    if (peer && !other)
        other = pending(peer, 0);
    *own = (struct datagram){.owner = self, .peer = peer, .id = id, .state = GNI_POST_PENDING};
    memcpy(own->text, text, length);
    if (other) {
        memcpy(own->answer, other->text, sizeof own->answer);
        memcpy(other->answer, own->text, sizeof own->answer);
        own->state = other->state = GNI_POST_COMPLETED;
        own->peer = other->owner;
        other->peer = self;
    } else if (peer && by_chance()) {
        own->state = GNI_POST_TIMEOUT;
    }
    endpoint->datagram = own;
    endpoint->answer = answer;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_EpPostDataTestById(gni_ep_handle_t endpoint, uint64_t id, gni_post_state_t *state,
                                    uint32_t *nic, uint32_t *instance)
{
    LOCKED;
    struct datagram *own = endpoint->datagram;
    if (!own || own->id != id)
        return GNI_RC_NO_MATCH;
    *state = own->state, *nic = NIC_ADDRESS, *instance = own->peer;
    if (own->state == GNI_POST_COMPLETED)
        memcpy(endpoint->answer, own->answer, sizeof own->answer);
    if (own->state != GNI_POST_PENDING)
        own->owner = 0, endpoint->datagram = NULL;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_EpPostDataCancelById(gni_ep_handle_t endpoint, uint64_t id)
{
    LOCKED;
    if (!endpoint->datagram || endpoint->datagram->id != id)
        return GNI_RC_NO_MATCH;
    if (endpoint->datagram->state == GNI_POST_PENDING)
        endpoint->datagram->state = GNI_POST_TERMINATED;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_PostDataProbeById(gni_nic_handle_t nic, uint64_t *id)
{
    LOCKED;
    for (struct datagram *each = fabric->datagrams; each < fabric->datagrams + DATAGRAMS; each++)
        if (each->owner == nic->instance && each->state != GNI_POST_PENDING)
            return *id = each->id, GNI_RC_SUCCESS;
    return GNI_RC_NO_MATCH;
}

/* A slot starts with the number of its message. */
static uint64_t stride(const gni_smsg_attr_t *mailbox)
{
    return (8 + mailbox->msg_maxsize + LINE - 1) / LINE * LINE;
}

static uint64_t start(const gni_smsg_attr_t *mailbox)
{
    return (uint64_t)mailbox->msg_buffer + mailbox->mbox_offset;
}

static uint64_t slot(const gni_smsg_attr_t *mailbox, uint64_t number)
{
    return start(mailbox) + LINE + number % mailbox->mbox_maxcredit * stride(mailbox);
}

gni_return_t GNI_SmsgBufferSizeNeeded(gni_smsg_attr_t *mailbox, uint32_t *size)
{
    RULE(mailbox->msg_type == GNI_SMSG_TYPE_MBOX_AUTO_RETRANSMIT, "an unknown kind of mailbox");
    RULE(mailbox->mbox_maxcredit > 0 && mailbox->msg_maxsize <= 65535, "an impossible mailbox");
    *size = LINE + mailbox->mbox_maxcredit * stride(mailbox);
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_SmsgInit(gni_ep_handle_t endpoint, gni_smsg_attr_t *here, gni_smsg_attr_t *there)
{
    LOCKED;
    uint32_t size;
    GNI_SmsgBufferSizeNeeded(here, &size);
    RULE(endpoint->peer && !endpoint->paired, "it is unbound, or has a mailbox");
    RULE(start(here) % LINE == 0 && here->buff_size >= size, "the mailbox is misaligned or short");
    RULE(region_of(here->mem_hndl, start(here), size), "the mailbox is not registered");
    RULE(here->mbox_maxcredit == there->mbox_maxcredit && here->msg_maxsize == there->msg_maxsize,
         "the mailboxes differ");
    endpoint->here = *here, endpoint->there = *there, endpoint->paired = true;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_SmsgSend(gni_ep_handle_t endpoint, void *header, uint32_t header_length, void *data,
                          uint32_t length, uint32_t id)
{
    LOCKED;
    const gni_smsg_attr_t *there = &endpoint->there;
    RULE(endpoint->paired && header_length + length <= there->msg_maxsize, "no mailbox can take it");
    if (endpoint->sent - *(uint64_t *)start(&endpoint->here) >= there->mbox_maxcredit)
        return GNI_RC_NOT_DONE;
    struct work *work = add_work(endpoint);
    if (!work)
        return GNI_RC_NOT_DONE;
    *work = (struct work){endpoint, NULL, id, {header, data}, {header_length, length}, 0, false};
    work->digest = digest(work);
    uint64_t place = slot(there, endpoint->sent++);
    work->failed = !(reach(there->mem_hndl, place + 8, header, header_length, true) &&
                     reach(there->mem_hndl, place + 8 + header_length, data, length, true) &&
                     reach(there->mem_hndl, place, &endpoint->sent, 8, true));
    if (!work->failed)
        notify(there->mem_hndl, endpoint->signature);
    ugni_controls.sends++;
    return GNI_RC_SUCCESS;
}

gni_return_t GNI_SmsgGetNext(gni_ep_handle_t endpoint, void **message)
{
    LOCKED;
    RULE(endpoint->paired && !endpoint->holding, "the last message was not released");
    uint64_t *place = (uint64_t *)slot(&endpoint->here, endpoint->received);
    endpoint->holding = *place == endpoint->received + 1;
    *message = place + 1;
    return endpoint->holding ? GNI_RC_SUCCESS : GNI_RC_NOT_DONE;
}

gni_return_t GNI_SmsgRelease(gni_ep_handle_t endpoint)
{
    LOCKED;
    const gni_smsg_attr_t *here = &endpoint->here, *there = &endpoint->there;
    RULE(endpoint->holding, "there is no message");
    memset((void *)slot(here, endpoint->received), 0xdd, stride(here));
    endpoint->holding = false;
    /* Credits go back in batches. */
    if (++endpoint->received % ((here->mbox_maxcredit + 1) / 2) == 0)
        reach(there->mem_hndl, start(there), &endpoint->received, 8, true);
    return GNI_RC_SUCCESS;
}
