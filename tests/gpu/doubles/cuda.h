/* What the files of libcuda's double share. */
#pragma once
#include "gpu.h"

extern bool initialized;
struct context *current(void);

#define STARTED                                                                                    \
    LOCKED;                                                                                        \
    if (!initialized)                                                                              \
    return NOT_INITIALIZED

#define IN_CONTEXT                                                                                 \
    STARTED;                                                                                       \
    if (!current())                                                                                \
        return INVALID_CONTEXT;                                                                    \
    if (!current()->id)                                                                            \
    return CONTEXT_IS_DESTROYED

enum { BY_FILE = 1, BY_FABRIC = 8 };

/* A physical allocation, or a pool. */
struct shareable {
    uint64_t id;
    /* The kinds of handle that it was made to allow. */
    unsigned types;
    int file, device, references;
    size_t length;
    bool imported, closed, exported;
};
