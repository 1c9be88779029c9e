/* Sends what the guest describes: a `struct weft_send`, and 16 bytes of header. */
#include <weft.h>

WEFT_ON_QUEUE int send_anything(void)
{
    struct weft_send send;
    char header[16];

    if (weft_data_read(0, &send, sizeof(send)) ||
        weft_data_read(sizeof(send), header, sizeof(header)))
        return WEFT_DROP;

    long result = weft_send(&send, header, sizeof(header));

    weft_push(0, &result, sizeof(result), 0, 0);
    return WEFT_DONE;
}
