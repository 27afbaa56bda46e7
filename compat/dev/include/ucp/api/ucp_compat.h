/* Polyrail declares all of UCP in one header. */
#include <ucp/api/ucp.h>
