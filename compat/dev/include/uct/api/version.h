/* Polyrail has no UCT. Open MPI's configure takes a prefix without this file for too old a UCX. */
#include <ucp/api/ucp_version.h>
