/* bare_tcp CPU CPU: the jobs of driver.h with no library, as a floor for TCP over loopback.
 *
 * One busy-polled socket carries only the payload, and a window of messages moves in one call.
 */
#include "driver.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

static int connection;

static struct parts {
    size_t count;
    struct iovec list[MAX_WINDOW];
} sends, receives;

static inline void post_send(const void *data, size_t size)
{
    sends.list[sends.count++] = (struct iovec){(void *)data, size};
}

static inline void post_receive(void *data, size_t size)
{
    receives.list[receives.count++] = (struct iovec){data, size};
}

static inline ssize_t move_some(struct iovec *list, size_t count, bool sending)
{
    struct msghdr message = {.msg_iov = list, .msg_iovlen = count};
    if (count > 1)
        return sending ? sendmsg(connection, &message, MSG_DONTWAIT)
                       : recvmsg(connection, &message, MSG_DONTWAIT);
    return sending ? send(connection, list->iov_base, list->iov_len, MSG_DONTWAIT)
                   : recv(connection, list->iov_base, list->iov_len, MSG_DONTWAIT);
}

static inline void move_all(struct parts *parts, bool sending)
{
    for (struct iovec *next = parts->list; parts->count > 0;) {
        ssize_t moved = move_some(next, parts->count, sending);
        if (moved == 0 || (moved < 0 && errno != EAGAIN))
            err(1, "the connection broke");
        for (; moved > 0 && (size_t)moved >= next->iov_len; parts->count--)
            moved -= next++->iov_len;
        if (moved > 0)
            *next = (struct iovec){(char *)next->iov_base + moved, next->iov_len - moved};
    }
}

static inline void wait_sends(void)
{
    move_all(&sends, true);
}

static inline void wait_receives(void)
{
    move_all(&receives, false);
}

/* Puts are a stream, and an operation with a result is a round trip. */
static double own_test(const struct job *job)
{
    struct job windows = {STREAM, job->size, 0, job->batches * window(job) / MAX_WINDOW};
    if (window(job) > MAX_WINDOW)
        return stream(&windows);
    return window(job) > 1 ? stream(job) : 2 * ping_pong(job);
}

/* Within a machine the system's congestion control, often BBR, only slows a socket down. */
static int new_socket(void)
{
    int made = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (made < 0 || setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) ||
        setsockopt(made, IPPROTO_TCP, TCP_CONGESTION, "reno", 4))
        err(1, "socket");
    return made;
}

int main(int count, char **arguments)
{
    if (count != 3)
        errx(2, "usage: bare_tcp CPU CPU");
    struct sockaddr_in local = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *address = (struct sockaddr *)&local;
    socklen_t length = sizeof local;
    int orders[2], listener = new_socket(), ends[2] = {new_socket()};
    if (pipe(orders) || bind(listener, address, length) || listen(listener, 1) ||
        getsockname(listener, address, &length) || connect(ends[0], address, length) ||
        (ends[1] = accept(listener, NULL, NULL)) < 0)
        err(1, "cannot connect over loopback");
    multiply(2);
    close(orders[rank]);
    pin(arguments[1 + rank]);
    connection = ends[rank];
    serve(orders[1 - rank], "-", 0);
    wait(NULL);
    return 0;
}
