/* What Open MPI calls to tell the library of unmapped memory. Polyrail needs no telling, so these
 * do nothing, and the tests succeed. */
#ifndef UCM_H_
#define UCM_H_

#include <ucp/api/ucp.h>

BEGIN_C_DECLS

typedef enum ucm_event_type {
    UCM_EVENT_NONE = 0,
    UCM_EVENT_VM_MAPPED = 1 << 16,
    UCM_EVENT_VM_UNMAPPED = 1 << 17
} ucm_event_type_t;

ucs_status_t ucm_test_events(int events);
ucs_status_t ucm_test_external_events(int events);
void ucm_set_external_event(int events);
void ucm_vm_munmap(void *address, size_t length);

END_C_DECLS

#endif
