/*
 * Polyrail's plugin ABI, version 1. SPDX-License-Identifier: BSD-3-Clause
 *
 * Generated from plugin-api/abi by `cargo xtask abi`. docs/plugins.md is its manual.
 *
 * A plugin is a file libpolyrail_NAME.so that defines POLYRAIL_PLUGIN(NAME, id, transport) and links
 * no Polyrail library. A released table never changes: the ABI grows by new table ids.
 *
 * - A pointer argument is valid only during the call, unless its field says otherwise.
 * - A call that returns a negative status first writes one line to its error text.
 * - Calls on a transport may come from any threads at once. Calls on an interface come one at a
 *   time, though not always from the same thread.
 * - No function pointer in a table may be null.
 */
#ifndef POLYRAIL_PLUGIN_H
#define POLYRAIL_PLUGIN_H

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
