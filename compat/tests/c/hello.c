/* One message, with everything released afterwards. */
#include "pair.h"

int main(void)
{
    char text[6] = "";
    start();
    void *receive = ucp_tag_recv_nbx(far, text, sizeof text, 1, EXACT, &plain);
    OK(finish(ucp_tag_send_nbx(out, "hello", sizeof text, 1, &plain)));
    OK(finish(receive));
    stop();
    puts(text);
}
