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

/** The longest handle of exported memory. */
#define POLYRAIL_MAX_HANDLE 160

/** To `allocate`: the calling thread's current accelerator, or else the first. */
#define POLYRAIL_CURRENT_ACCELERATOR 4294967295

/** The longest key. */
#define POLYRAIL_MAX_KEY 64

/** The type of the note that lists a module's transports. */
#define POLYRAIL_NOTE_TRANSPORTS 1

/** The `start` of a put whose remaining bytes never left, so that it needs no receipt. */
#define POLYRAIL_NOT_SENT UINT64_MAX

/** The most counters of one transport. */
#define POLYRAIL_MAX_COUNTERS 32

/** The length of a short message's header. */
#define POLYRAIL_SHORT_HEADER 16

/** The most short messages that one call takes. */
#define POLYRAIL_MAX_RUN 32

/** The longest header of a message. */
#define POLYRAIL_MAX_HEADER 64

/** The most parts in a message's gather list. */
#define POLYRAIL_MAX_PARTS 4

/** The longest address of an interface. */
#define POLYRAIL_MAX_ADDRESS 255

/** The least that PolyrailDeviceInfo.max_payload may be. */
#define POLYRAIL_MIN_PAYLOAD 512

/** Borrowed bytes, or UTF-8 text with no terminator. `data` may be null when `length` is 0. */
typedef struct PolyrailBytes {
  /** The first byte. */
  const uint8_t *data;
  /** The number of bytes. */
  size_t length;
} PolyrailBytes;

/** Describes an accelerator. Its text lives until `stop`. */
typedef struct PolyrailAcceleratorInfo {
  /** The product's name. */
  struct PolyrailBytes name;
  /** The PCI bus id, such as `0000:3b:00.0`, or empty. */
  struct PolyrailBytes pci_bus_id;
} PolyrailAcceleratorInfo;

/**
 * A plugin's state for its started accelerators. Opaque to the host.
 * Calls on it may come from any threads at once.
 */
typedef struct PolyrailAcceleratorState PolyrailAcceleratorState;

/** What a registration allows, as bits. The local device may always read. */
typedef uint32_t PolyrailAccess;
/** The local device may write, as a get does. */
#define POLYRAIL_ACCESS_LOCAL_WRITE 1
/** Peers may get. */
#define POLYRAIL_ACCESS_REMOTE_READ 2
/** Peers may put. */
#define POLYRAIL_ACCESS_REMOTE_WRITE 4
/** Peers may use the device's atomics. */
#define POLYRAIL_ACCESS_REMOTE_ATOMIC 8

/** A plugin's state for a registration, allocation or attachment. Opaque to the host. */
typedef struct PolyrailMemoryState PolyrailMemoryState;

/** Bytes that only the plugin understands. */
typedef struct PolyrailKey {
  /** How many of `bytes` are in use. */
  uint32_t length;
  /** The key. */
  uint8_t bytes[POLYRAIL_MAX_KEY];
} PolyrailKey;

/** Zeroed, page-aligned memory that other processes on this machine can map. */
typedef struct PolyrailAllocation {
  /** For `release`. */
  struct PolyrailMemoryState *state;
  /** Its first byte. */
  uint8_t *data;
  /** For a peer's `attach`. */
  struct PolyrailKey key;
} PolyrailAllocation;

/** An atomic operation, as one bit; or a set of them. */
typedef uint32_t PolyrailAtomicOps;
/** Wrapping addition. */
#define POLYRAIL_ATOMIC_OPS_ADD 1
/** Bitwise and. */
#define POLYRAIL_ATOMIC_OPS_AND 2
/** Bitwise or. */
#define POLYRAIL_ATOMIC_OPS_OR 4
/** Bitwise exclusive or. */
#define POLYRAIL_ATOMIC_OPS_XOR 8
/** Store the operand. */
#define POLYRAIL_ATOMIC_OPS_SWAP 16
/** Store the operand if the word equals `compare`. */
#define POLYRAIL_ATOMIC_OPS_COMPARE_SWAP 32

/** The host's name for an operation that may finish after its call returns. */
typedef uint64_t PolyrailToken;

/** An atomic operation on an aligned word. */
typedef struct PolyrailAtomic {
  /** One operation. */
  PolyrailAtomicOps op;
  /** The word's size: 4 or 8. */
  uint32_t width;
  /** The value to combine or store. */
  uint64_t operand;
  /** The expected value of a compare-swap. */
  uint64_t compare;
  /** The address in the peer's process. */
  uint64_t remote_address;
  /** The peer's key, which is untrusted. */
  struct PolyrailBytes remote_key;
  /** To hand back with the word's earlier value. */
  PolyrailToken token;
} PolyrailAtomic;

/** The atomics that a device has. */
typedef struct PolyrailAtomicInfo {
  /** Those on 32-bit words. */
  PolyrailAtomicOps ops32;
  /** Those on 64-bit words. */
  PolyrailAtomicOps ops64;
  /** Not 0 if they are also atomic with the CPU and with other devices. */
  uint32_t coherent;
} PolyrailAtomicInfo;

/** A plugin's state for one started transport. Opaque to the host. */
typedef struct PolyrailTransportState PolyrailTransportState;

/** The outcome of a call. Negative values are failures; treat an unknown one as `FAILED`. */
typedef int32_t PolyrailStatus;
/** Done. */
#define POLYRAIL_STATUS_OK 0
/** Accepted; its token comes back later through PolyrailEvents.completed. */
#define POLYRAIL_STATUS_PENDING 1
/** Nothing happened; try again after progress. */
#define POLYRAIL_STATUS_WOULD_BLOCK 2
/** A failure with no better code. */
#define POLYRAIL_STATUS_FAILED (-1)
/** A library, driver or device is missing. */
#define POLYRAIL_STATUS_UNAVAILABLE (-2)
/** The peer cannot be reached. */
#define POLYRAIL_STATUS_UNREACHABLE (-3)
/** The operation was abandoned because its connection or interface closed. */
#define POLYRAIL_STATUS_CANCELLED (-4)
/** The plugin's state is broken. The host stops using the interface and leaks its buffers. */
#define POLYRAIL_STATUS_PANICKED (-5)
/** An argument, address or key is malformed. */
#define POLYRAIL_STATUS_INVALID (-6)
/** Memory, descriptors or another limited resource ran out. */
#define POLYRAIL_STATUS_EXHAUSTED (-7)
/** The socket address is taken. */
#define POLYRAIL_STATUS_ADDRESS_IN_USE (-8)
/** The system or the memory's owner forbids the access. */
#define POLYRAIL_STATUS_DENIED (-9)

/** A plugin's state for one open interface. Opaque to the host. */
typedef struct PolyrailInterfaceState PolyrailInterfaceState;

/**
 * The host's name for a connection. Ids are small and dense within an interface, so they can index
 * an array. One is used again only after `disconnect`.
 */
typedef uint32_t PolyrailConnectionId;
/** Returned by PolyrailEvents.accepted to refuse a connection. */
#define POLYRAIL_CONNECTION_ID_REFUSED UINT32_MAX

/** Room for one line that names the cause of a failure and, where there is one, its fix. */
typedef struct PolyrailErrorText {
  /** UTF-8, ended by a zero byte. */
  uint8_t text[512];
} PolyrailErrorText;

/** Atomics done by the device. */
typedef struct PolyrailAtomicTable {
  /** Gives a device's atomics. */
  struct PolyrailAtomicInfo (*describe)(struct PolyrailTransportState *transport, uint32_t device);
  /** Starts an atomic: `PENDING`, `WOULD_BLOCK` or a failure. */
  PolyrailStatus (*atomic)(struct PolyrailInterfaceState *interface,
                           PolyrailConnectionId connection,
                           const struct PolyrailAtomic *atomic,
                           struct PolyrailErrorText *error);
} PolyrailAtomicTable;

/** A peer's allocation, mapped here. Its pointers are valid until `detach`, even after release. */
typedef struct PolyrailAttachment {
  /** For `detach`. */
  struct PolyrailMemoryState *state;
  /** Its first byte. */
  uint8_t *data;
  /** At least the length that was allocated. */
  size_t length;
  /** An aligned word that is not 0 until the owner releases the memory. */
  const uint64_t *alive;
} PolyrailAttachment;

/** The limits of a device's buffered put and get. */
typedef struct PolyrailBufferedInfo {
  /** The longest of either, or 0 if the device has none. */
  size_t max_length;
  /** Not 0 if a message is delivered only after the earlier puts of its connection have landed. */
  uint32_t orders_messages;
} PolyrailBufferedInfo;

/** A put or get, at any alignment. */
typedef struct PolyrailTransfer {
  /** The local memory. After `PENDING` it stays valid until the token is handed back. */
  uint8_t *local;
  /** The number of bytes, never 0. */
  size_t length;
  /** The local memory's key. */
  struct PolyrailBytes local_key;
  /** The address in the peer's process. */
  uint64_t remote_address;
  /** The peer's key, which is untrusted. */
  struct PolyrailBytes remote_key;
  /** To hand back, only if the call returns `PENDING`. */
  PolyrailToken token;
} PolyrailTransfer;

/**
 * Extends the one-sided table for local memory that is not registered. That is always the host's,
 * and its key is empty. Failures are as for that table. A put or get may also decline with
 * `UNAVAILABLE`, which does no harm: the host then uses messages.
 *
 * A put has *landed* when every reader of the peer's memory would see it. The puts and gets of one
 * connection, by either table, take effect after its earlier buffered puts and its complete ones.
 */
typedef struct PolyrailBufferedTable {
  /** Gives a device's limits. */
  struct PolyrailBufferedInfo (*describe)(struct PolyrailTransportState *transport, uint32_t device);
  /**
   * Copies the bytes and gives `OK`, or else `WOULD_BLOCK` or a failure; it keeps no token. The
   * put then lands with no further call, unless the connection is lost or disconnected first.
   */
  PolyrailStatus (*put)(struct PolyrailInterfaceState *interface,
                        PolyrailConnectionId connection,
                        const struct PolyrailTransfer *transfer,
                        struct PolyrailErrorText *error);
  /** Reads, and copies the bytes to the local memory before it completes. */
  PolyrailStatus (*get)(struct PolyrailInterfaceState *interface,
                        PolyrailConnectionId connection,
                        const struct PolyrailTransfer *transfer,
                        struct PolyrailErrorText *error);
  /**
   * Completes, by `OK` or by its token, once the connection's earlier buffered puts and its
   * complete ones have landed. It needs no call by the peer.
   */
  PolyrailStatus (*flush)(struct PolyrailInterfaceState *interface,
                          PolyrailConnectionId connection,
                          PolyrailToken token,
                          struct PolyrailErrorText *error);
} PolyrailBufferedTable;

/** How a device works, as bits. A network adapter has none of them. Unknown bits are ignored. */
typedef uint64_t PolyrailCapabilities;
/**
 * Registering pins nothing and is cheap, and deregistering stops a peer's access at once. The
 * host registers for each transfer, and caches nothing.
 */
#define POLYRAIL_CAPABILITIES_FREE_REGISTRATION 1
/**
 * The path cannot fail while the peer lives. The host adds no rails to it, and keeps no copies
 * for failover.
 */
#define POLYRAIL_CAPABILITIES_NEVER_CUT 2
/**
 * A message is not copied to a registered buffer first, although the transport registers
 * memory. The host adds no such copy to its costs.
 */
#define POLYRAIL_CAPABILITIES_NO_BOUNCE 4
/** The caller's CPU does a get, at a fixed cost above a message's. Short gets go by message. */
#define POLYRAIL_CAPABILITIES_CPU_GET 8
/**
 * The sender's CPU copies a payload in and the receiver's copies it out. The host cuts a long
 * one up, so that both copy at once.
 */
#define POLYRAIL_CAPABILITIES_CPU_COPY 16
/** It cannot register an accelerator's memory, so the host does not try. */
#define POLYRAIL_CAPABILITIES_HOST_MEMORY_ONLY 32
/** It is on no bus, so its costs do not depend on its distance from CPUs or accelerators. */
#define POLYRAIL_CAPABILITIES_NO_BUS 64
/**
 * The same as `CPU_GET` for a put, and neither needs a local key. The host uses them where a
 * peer is slow to answer messages, and a message again if one fails.
 */
#define POLYRAIL_CAPABILITIES_CPU_PUT 128
/**
 * Its keys also serve the devices of the same name and capability in the module's other
 * transports. The host registers lasting memory once for them all.
 */
#define POLYRAIL_CAPABILITIES_COMMON_KEYS 65536

/**
 * States each device's capabilities. Without it, an `INTRA_NODE` device has all but `CPU_GET`,
 * `CPU_PUT` and `COMMON_KEYS`, and any other has none.
 */
typedef struct PolyrailCapabilitiesTable {
  /** The capabilities of a usable device, which never change. */
  PolyrailCapabilities (*describe)(struct PolyrailTransportState *transport, uint32_t device);
} PolyrailCapabilitiesTable;

/** Says what PolyrailTableRef.layout points at. */
typedef uint32_t PolyrailLayoutFormat;
/** Nothing. This and any unknown format are checked by id and size only. */
#define POLYRAIL_LAYOUT_FORMAT_NONE 0
/** A `TypeLayout` of `abi_stable` 0.11. */
#define POLYRAIL_LAYOUT_FORMAT_ABI_STABLE_0_11 1

/** A table, with what is needed to check it. */
typedef struct PolyrailTableRef {
  /** The table, or null. */
  const uint8_t *table;
  /** Its size in bytes. */
  size_t size;
  /** The format of `layout`. */
  PolyrailLayoutFormat layout_format;
  /** A description of the table's type, or null. */
  const uint8_t *layout;
} PolyrailTableRef;

/** Names a table. Ids from `0x8000_0000` are free for private use. */
typedef uint32_t PolyrailTableId;
/** PolyrailModuleTable; required. */
#define POLYRAIL_TABLE_ID_MODULE 1
/** PolyrailTransportTable; required of each transport. */
#define POLYRAIL_TABLE_ID_TRANSPORT 2
/** PolyrailWakeupTable. */
#define POLYRAIL_TABLE_ID_WAKEUP 3
/** PolyrailManagerTable. */
#define POLYRAIL_TABLE_ID_MANAGER 4
/** PolyrailOneSidedTable. */
#define POLYRAIL_TABLE_ID_ONE_SIDED 5
/** PolyrailAtomicTable. */
#define POLYRAIL_TABLE_ID_ATOMIC 6
/** PolyrailRegistrationTable. */
#define POLYRAIL_TABLE_ID_REGISTRATION 7
/** PolyrailSharingTable. */
#define POLYRAIL_TABLE_ID_SHARING 8
/** PolyrailDeviceMemoryTable; of the whole module. */
#define POLYRAIL_TABLE_ID_DEVICE_MEMORY 9
/** PolyrailShortTable. */
#define POLYRAIL_TABLE_ID_SHORT 10
/** PolyrailKnockTable. */
#define POLYRAIL_TABLE_ID_KNOCK 11
/** PolyrailDeliveryTable. */
#define POLYRAIL_TABLE_ID_DELIVERY 20
/** PolyrailRecallTable. */
#define POLYRAIL_TABLE_ID_RECALL 21
/** PolyrailCapabilitiesTable. */
#define POLYRAIL_TABLE_ID_CAPABILITIES 22
/** PolyrailDevicePoolsTable; of the whole module. */
#define POLYRAIL_TABLE_ID_DEVICE_POOLS 40
/** PolyrailCountersTable. */
#define POLYRAIL_TABLE_ID_COUNTERS 30
/** PolyrailChecksTable; of the whole module. */
#define POLYRAIL_TABLE_ID_CHECKS 31
/** PolyrailFlowsTable. */
#define POLYRAIL_TABLE_ID_FLOWS 60
/** PolyrailEncryptionTable. */
#define POLYRAIL_TABLE_ID_ENCRYPTION 61
/** PolyrailBufferedTable. */
#define POLYRAIL_TABLE_ID_BUFFERED 70
/** PolyrailStallsTable. */
#define POLYRAIL_TABLE_ID_STALLS 71
/** PolyrailReceiptsTable. */
#define POLYRAIL_TABLE_ID_RECEIPTS 72
/** PolyrailLogTable; offered by the host. */
#define POLYRAIL_TABLE_ID_LOG 4097

/** The checked value of one declared setting. */
typedef struct PolyrailSettingValue {
  /** PolyrailSettingInfo.name. */
  struct PolyrailBytes name;
  /** The value, in the form that its PolyrailSettingKind gives. */
  struct PolyrailBytes value;
} PolyrailSettingValue;

/** What a plugin gets when it starts. */
typedef struct PolyrailStartup {
  /** Gives the host's tables. Callable from any thread for the life of the process. */
  struct PolyrailTableRef (*host_table)(PolyrailTableId id);
  /** A value for every declared setting, in the order of declaration. */
  const struct PolyrailSettingValue *settings;
  /** How many values there are. */
  size_t setting_count;
} PolyrailStartup;

/** How much a finding matters. */
typedef uint32_t PolyrailSeverity;
/** All is well. */
#define POLYRAIL_SEVERITY_OK 0
/** Worth knowing, and harmless for most jobs. */
#define POLYRAIL_SEVERITY_NOTE 1
/** Jobs run, but slowly. */
#define POLYRAIL_SEVERITY_SLOW 2
/** Jobs fail, and so does `polyrail doctor`. */
#define POLYRAIL_SEVERITY_BROKEN 3

/** Where a plugin's checks put what they find. */
typedef struct PolyrailFindings {
  /** The first argument of `add`. */
  uint8_t *state;
  /** Adds one line, which names the fix if there is one. */
  void (*add)(uint8_t *state, PolyrailSeverity severity, struct PolyrailBytes text);
} PolyrailFindings;

/** A module's own checks of the machine, which `polyrail doctor` runs. */
typedef struct PolyrailChecksTable {
  /**
   * Looks at the machine and changes nothing. It is called whether or not the module's
   * transports could start. A failure means that the checks themselves could not run.
   */
  PolyrailStatus (*run)(const struct PolyrailStartup *startup,
                        const struct PolyrailFindings *findings,
                        struct PolyrailErrorText *error);
} PolyrailChecksTable;

/** What messages cost on a device. Estimates serve: they rank lanes and place thresholds. */
typedef struct PolyrailCosts {
  /** The one-way time of a small message, in nanoseconds. */
  uint64_t latency_ns;
  /** The sender's CPU time for each message, in nanoseconds. */
  uint64_t overhead_ns;
  /** Bytes each second, for large messages. */
  uint64_t bandwidth;
  /** The time of a `progress` call that finds nothing, in nanoseconds. */
  uint64_t poll_ns;
  /** The latency added by each connected peer, in picoseconds. */
  uint64_t peer_latency_ps;
} PolyrailCosts;

/** How a counter's value moves. */
typedef uint32_t PolyrailCounterKind;
/** It only grows, as a count of retransmissions does. */
#define POLYRAIL_COUNTER_KIND_TOTAL 0
/** It goes up and down, as the depth of a queue does. */
#define POLYRAIL_COUNTER_KIND_LEVEL 1

/** Declares a counter. */
typedef struct PolyrailCounterInfo {
  /** Lower-case letters, digits and underscores. */
  struct PolyrailBytes name;
  /** How it moves. */
  PolyrailCounterKind kind;
  /** One sentence. */
  struct PolyrailBytes help;
} PolyrailCounterInfo;

/** A transport's own counters, which `polyrail stat` shows for each interface. */
typedef struct PolyrailCountersTable {
  /** Points `counters` at the declarations, which last until `stop`, and gives their number. */
  size_t (*list)(struct PolyrailTransportState *transport,
                 const struct PolyrailCounterInfo **counters);
  /**
   * Writes the first `count` values, in the order of `list`. It is called several times a
   * millisecond, so it should only copy numbers.
   */
  void (*read)(struct PolyrailInterfaceState *interface, uint64_t *values, size_t count);
} PolyrailCountersTable;

/**
 * How far a connection's messages have come. Both counters are in a unit of the plugin's choice,
 * such as bytes or packets, and only grow.
 */
typedef struct PolyrailPosition {
  /** The end of the last message that was taken, complete or not. Each message raises it. */
  uint64_t sent;
  /**
   * How far the peer's kernel, device or ring is known to have them, so that they arrive even if
   * this process exits or the link is cut now. At most `sent`.
   */
  uint64_t delivered;
} PolyrailPosition;

/** Lets a flush or a close wait for the peer's side. Without it, complete counts as delivered. */
typedef struct PolyrailDeliveryTable {
  /**
   * Answers from `connect`, `dial` or `accepted` until `disconnect`, for a lost connection too,
   * and never overstates. It does not wait, but may ask the peer's side for confirmation.
   * `delivered` must reach `sent` with calls to this and `progress` alone, and none by the peer's
   * program, as long as the peer's side has room. No descriptor need signal that it has.
   */
  struct PolyrailPosition (*position)(struct PolyrailInterfaceState *interface,
                                      PolyrailConnectionId connection);
} PolyrailDeliveryTable;

/** Which ends of a copy are an accelerator's memory, managed or not. */
typedef uint32_t PolyrailDirection;
/** The source. */
#define POLYRAIL_DIRECTION_TO_HOST 0
/** The destination. */
#define POLYRAIL_DIRECTION_FROM_HOST 1
/** Both. */
#define POLYRAIL_DIRECTION_ON_DEVICE 2

/** Where memory lives. */
typedef uint32_t PolyrailMemoryKind;
/** Ordinary memory. */
#define POLYRAIL_MEMORY_KIND_HOST 0
/** An accelerator's memory, which the CPU may not touch. */
#define POLYRAIL_MEMORY_KIND_DEVICE 1
/** Memory that migrates between the CPU and an accelerator. */
#define POLYRAIL_MEMORY_KIND_MANAGED 2

/** The whole allocation that holds an address. For host memory only `kind` has a meaning. */
typedef struct PolyrailExtent {
  /** Where it lives. */
  PolyrailMemoryKind kind;
  /** The accelerator that it belongs to. */
  uint32_t device;
  /** Its first byte. */
  size_t base;
  /** Its length. */
  size_t length;
  /** Differs from that of every earlier allocation at the same address. */
  uint64_t identity;
  /** The plugin's own word, such as the driver context that owns the memory. */
  uint64_t context;
} PolyrailExtent;

/** A copy. Both ranges stay valid until its token is handed back, and do not overlap. */
typedef struct PolyrailDeviceCopy {
  /** Where the bytes go. */
  size_t destination;
  /** Where they come from. */
  size_t source;
  /** How many there are, never 0. */
  size_t length;
  /** Which ends are an accelerator's. */
  PolyrailDirection direction;
  /** The allocation of one such end. The other may be a mapping that was imported beside it. */
  struct PolyrailExtent extent;
  /** For `poll` to hand back. */
  PolyrailToken token;
} PolyrailDeviceCopy;

/** Facts about a device, as bits. Unknown bits are ignored. */
typedef uint32_t PolyrailDeviceFlags;
/** It reaches only processes on this machine. */
#define POLYRAIL_DEVICE_FLAGS_INTRA_NODE 1
/**
 * A successful `connect` proves that the address's owner is at the other end, so the host
 * sends at once instead of waiting for a reply.
 */
#define POLYRAIL_DEVICE_FLAGS_CONNECT_PROVES 2
/** It serves only the connection manager, and is never part of a worker's address. */
#define POLYRAIL_DEVICE_FLAGS_MANAGER_ONLY 4
/** It seldom leads to other machines, as with a container bridge, so it ranks last. */
#define POLYRAIL_DEVICE_FLAGS_LAST_RESORT 8
/**
 * It has a route to a network that other devices may not reach, and costs little to keep open.
 * Unless the user limits the interfaces, the host opens it beyond the usual number.
 */
#define POLYRAIL_DEVICE_FLAGS_OWN_NETWORK 65536
/**
 * With `OWN_NETWORK`: a router lies behind it. The host keeps a place for one such device, and
 * tries those first for a peer that is on none of the machine's own networks.
 */
#define POLYRAIL_DEVICE_FLAGS_GATEWAY 131072

/** Names an allocation to the other processes of this machine. */
typedef struct PolyrailDeviceHandle {
  /** How many of `bytes` are in use. */
  uint32_t length;
  /** The handle. */
  uint8_t bytes[POLYRAIL_MAX_HANDLE];
} PolyrailDeviceHandle;

/** Describes a device. Its text lives until the transport stops. */
typedef struct PolyrailDeviceInfo {
  /** The name that users know, such as `eth0` or `mlx5_0:1`. */
  struct PolyrailBytes name;
  /** The PCI bus id, such as `0000:3b:00.0`, or empty. */
  struct PolyrailBytes pci_bus_id;
  /** Facts about it. */
  PolyrailDeviceFlags flags;
  /** The longest payload of a message, besides its header. */
  size_t max_payload;
  /** What messages cost. */
  struct PolyrailCosts costs;
} PolyrailDeviceInfo;

/** A peer's whole allocation, mapped here for copies only. */
typedef struct PolyrailDeviceMapping {
  /** For `release`. */
  struct PolyrailMemoryState *state;
  /** Its first byte. */
  size_t address;
  /** Its length, which the plugin has checked with its driver. */
  size_t length;
} PolyrailDeviceMapping;

/** How one accelerator reaches another's memory. Treat an unknown value as `PCI`. */
typedef uint32_t PolyrailPeerLink;
/** Only through host memory. */
#define POLYRAIL_PEER_LINK_NONE 0
/** Directly, over PCI. */
#define POLYRAIL_PEER_LINK_PCI 1
/** Over a link of their own, such as NVLink or xGMI. */
#define POLYRAIL_PEER_LINK_DEDICATED 2

/**
 * A plugin's state for one worker's copies. Opaque to the host.
 * Calls on it come one at a time, though not always from the same thread.
 */
typedef struct PolyrailQueueState PolyrailQueueState;

/**
 * Reaches the memory of one vendor's accelerators. It belongs to the whole module.
 *
 * No call changes the calling thread's driver context. Only `allocate`, and calls that are given
 * an accelerator's PolyrailExtent, may create one.
 */
typedef struct PolyrailDeviceMemoryTable {
  /** Starts the driver, or fails with `UNAVAILABLE` if it or every device is missing. */
  PolyrailStatus (*start)(const struct PolyrailStartup *startup,
                          struct PolyrailAcceleratorState **state,
                          struct PolyrailErrorText *error);
  /** Frees the state, after everything made from it is gone. */
  void (*stop)(struct PolyrailAcceleratorState *state);
  /** The number of accelerators, which never changes. */
  uint32_t (*device_count)(struct PolyrailAcceleratorState *state);
  /** Describes an accelerator. */
  struct PolyrailAcceleratorInfo (*describe)(struct PolyrailAcceleratorState *state, uint32_t device);
  /** How `device` reaches another accelerator, `peer`. */
  PolyrailPeerLink (*link)(struct PolyrailAcceleratorState *state, uint32_t device, uint32_t peer);
  /**
   * Finds the allocation that holds any address. One that the driver does not know is host
   * memory, unless `expected` says otherwise or the plugin knows it was freed: then this fails.
   */
  PolyrailStatus (*classify)(struct PolyrailAcceleratorState *state,
                             size_t address,
                             PolyrailMemoryKind expected,
                             struct PolyrailExtent *extent,
                             struct PolyrailErrorText *error);
  /** Allocates `length` bytes, never 0, of device or managed memory, with any content. */
  PolyrailStatus (*allocate)(struct PolyrailAcceleratorState *state,
                             PolyrailMemoryKind kind,
                             uint32_t device,
                             size_t length,
                             size_t *address,
                             struct PolyrailMemoryState **memory,
                             struct PolyrailErrorText *error);
  /**
   * Pins whole pages of host memory, so that copies with the accelerator of `beside` are fast
   * and never block. The pages stay mapped until `release`.
   */
  PolyrailStatus (*pin)(struct PolyrailAcceleratorState *state,
                        const struct PolyrailExtent *beside,
                        size_t address,
                        size_t length,
                        struct PolyrailMemoryState **memory,
                        struct PolyrailErrorText *error);
  /** Names a live allocation. On failure the host moves its bytes through host memory. */
  PolyrailStatus (*export_memory)(struct PolyrailAcceleratorState *state,
                                  const struct PolyrailExtent *extent,
                                  struct PolyrailDeviceHandle *handle,
                                  struct PolyrailErrorText *error);
  /**
   * Maps a live allocation of any local process, this one included, for copies with `beside`.
   * The handle is untrusted. Each transfer calls this, so a plugin should cache its mappings.
   */
  PolyrailStatus (*import_memory)(struct PolyrailAcceleratorState *state,
                                  const struct PolyrailExtent *beside,
                                  struct PolyrailBytes handle,
                                  struct PolyrailDeviceMapping *mapping,
                                  struct PolyrailErrorText *error);
  /** Ends what `allocate`, `pin` or `import_memory` began, once no copy uses it. */
  void (*release)(struct PolyrailAcceleratorState *state, struct PolyrailMemoryState *memory);
  /**
   * Opens a dma-buf of an allocation, for a NIC to register. The host closes the descriptor.
   * `offset` is where the allocation starts in it.
   */
  PolyrailStatus (*open_dmabuf)(struct PolyrailAcceleratorState *state,
                                const struct PolyrailExtent *extent,
                                int32_t *descriptor,
                                uint64_t *offset,
                                struct PolyrailErrorText *error);
  /** Opens a queue of copies. Each worker opens its own. */
  PolyrailStatus (*open_queue)(struct PolyrailAcceleratorState *state,
                               struct PolyrailQueueState **queue,
                               struct PolyrailErrorText *error);
  /** Waits until no copy touches memory, and frees the queue. Its tokens are forgotten. */
  void (*close_queue)(struct PolyrailQueueState *queue);
  /**
   * Starts a copy and returns `PENDING`. Copies may run in any order. One with host memory that
   * is not pinned may block. After a failure nothing touches the memory and no token comes back.
   */
  PolyrailStatus (*copy)(struct PolyrailQueueState *queue,
                         const struct PolyrailDeviceCopy *copy,
                         struct PolyrailErrorText *error);
  /**
   * Hands back the token of one copy that has ended, with its outcome, or says `WOULD_BLOCK`.
   * `PANICKED` names no token and ends the queue.
   */
  PolyrailStatus (*poll)(struct PolyrailQueueState *queue,
                         PolyrailToken *token,
                         struct PolyrailErrorText *error);
} PolyrailDeviceMemoryTable;

/**
 * Extends PolyrailDeviceMemoryTable, and works on its state.
 *
 * Where a range of addresses is mapped piece by piece, each piece is an allocation of its own.
 */
typedef struct PolyrailDevicePoolsTable {
  /**
   * 1 if an allocation that `classify` gave is still in place, and otherwise 0. The host asks
   * from a thread of its own, several times a second, so this must neither wait for the
   * accelerator nor make a context.
   */
  uint32_t (*is_live)(struct PolyrailAcceleratorState *state, const struct PolyrailExtent *extent);
  /**
   * Opens a dma-buf of `length` bytes at `address`. They start in `first`, and may go on through
   * the allocations that follow it. The host closes the descriptor. `offset` is where `address`
   * is in it.
   */
  PolyrailStatus (*open_dmabuf_range)(struct PolyrailAcceleratorState *state,
                                      const struct PolyrailExtent *first,
                                      size_t address,
                                      size_t length,
                                      int32_t *descriptor,
                                      uint64_t *offset,
                                      struct PolyrailErrorText *error);
} PolyrailDevicePoolsTable;

/**
 * A put that is not known to have landed. For each unit by which the receipt exceeds `start`,
 * `unit` more of its bytes have, from the front.
 */
typedef struct PolyrailDoubt {
  /** The address of the put's local memory, or 0 if it was buffered. */
  size_t local;
  /** Its address in the peer's process. */
  uint64_t remote_address;
  /** How many of its first bytes have landed whatever the receipt says. */
  size_t landed;
  /** Where the others begin, in the receipt's units; or POLYRAIL_NOT_SENT. */
  uint64_t start;
  /** The bytes in a unit. */
  size_t unit;
} PolyrailDoubt;

/** What a peer has proved about itself. Both parts are empty if it proved nothing. */
typedef struct PolyrailPeerIdentity {
  /** Text that names it, such as a certificate's subject. */
  struct PolyrailBytes name;
  /** Its X.509 certificate, in DER. */
  struct PolyrailBytes certificate;
} PolyrailPeerIdentity;

/**
 * Promises that every connection of the transport is encrypted and authenticated: `connect` reaches
 * only the owner of the address, and `dial` only a server that the settings trust. Where those lack
 * what that takes, `listen` and `dial` fail with `UNAVAILABLE`.
 *
 * The host starts such a transport only if it is asked for by name, or encryption is required.
 */
typedef struct PolyrailEncryptionTable {
  /**
   * The peer of a connection that was made by socket address and has delivered a message. The
   * bytes last until the next call on the interface.
   */
  struct PolyrailPeerIdentity (*peer)(struct PolyrailInterfaceState *interface,
                                      PolyrailConnectionId connection);
} PolyrailEncryptionTable;

/**
 * The function a plugin exports as `polyrail_plugin_<name>_v1`.
 *
 * `transport` indexes PolyrailModuleTable.transports and is 0 for tables of the
 * whole module. A table that the plugin lacks, or an id that it does not know, gives a null
 * PolyrailTableRef.table. Tables live as long as the process.
 */
typedef struct PolyrailTableRef (*PolyrailEntry)(PolyrailTableId id, uint32_t transport);

/** The host's state behind PolyrailEvents. Opaque to the plugin. */
typedef struct PolyrailEventsState PolyrailEventsState;

/** The host's name for a listening socket address. */
typedef uint32_t PolyrailListenerId;
/** The connection came to the interface's own address. */
#define POLYRAIL_LISTENER_ID_NONE UINT32_MAX

/** The host's advice after a message. */
typedef uint32_t PolyrailFlow;
/** Deliver more. */
#define POLYRAIL_FLOW_MORE 0
/** Later messages would cost a copy now, so best leave them for the next `progress`. */
#define POLYRAIL_FLOW_ENOUGH 1

/** Where a payload goes. The memory stays valid until the token is handed back. */
typedef struct PolyrailPlacement {
  /** Takes the first `length` bytes of the payload. */
  uint8_t *data;
  /** At most the payload's length. The plugin drops the rest. */
  size_t length;
  /** To hand back once the whole payload has passed, before the connection's next message. */
  PolyrailToken token;
} PolyrailPlacement;

/**
 * Callbacks that are valid only during the call that received them, on its thread.
 * They make no call on an interface, but may deregister, release or detach memory, or use device memory.
 */
typedef struct PolyrailEvents {
  /** The first argument of each callback. */
  struct PolyrailEventsState *state;
  /** A peer connected. Returns the connection's id, or POLYRAIL_CONNECTION_ID_REFUSED. */
  PolyrailConnectionId (*accepted)(struct PolyrailEventsState *state, PolyrailListenerId listener);
  /** A whole message arrived. */
  PolyrailFlow (*message)(struct PolyrailEventsState *state,
                          PolyrailConnectionId connection,
                          struct PolyrailBytes header,
                          struct PolyrailBytes payload);
  /** In place of `message`: a header arrived, and the host says where its payload goes. */
  struct PolyrailPlacement (*place)(struct PolyrailEventsState *state,
                                    PolyrailConnectionId connection,
                                    struct PolyrailBytes header,
                                    size_t payload_length);
  /** Hands a token back, exactly once. `value` is an atomic's result; `reason` explains a failure. */
  void (*completed)(struct PolyrailEventsState *state,
                    PolyrailToken token,
                    PolyrailStatus status,
                    uint64_t value,
                    struct PolyrailBytes reason);
  /**
   * The connection ended. Reported once, after every message that arrived on it. The host then
   * calls `disconnect`.
   */
  void (*lost)(struct PolyrailEventsState *state,
               PolyrailConnectionId connection,
               struct PolyrailBytes reason);
} PolyrailEvents;

/** What a connection's sending side is doing at one moment. Unknown values count as `BUSY`. */
typedef uint32_t PolyrailPressure;
/** Another connection to this peer can never add bandwidth, as within one machine. */
#define POLYRAIL_PRESSURE_SOLITARY 0
/** The peer's side has all that was sent. */
#define POLYRAIL_PRESSURE_IDLE 1
/** Bytes are on their way, or wait for the peer to read. */
#define POLYRAIL_PRESSURE_BUSY 2
/** Bytes wait for the network, though the peer has room for them. */
#define POLYRAIL_PRESSURE_HELD_BACK 3

/** A connection's sending side. */
typedef struct PolyrailFlowState {
  /** About how many bytes the peer's side has taken. It only grows. */
  uint64_t delivered;
  /** The round trip of the path with no queue, in nanoseconds, or 0 if that is unknown. */
  uint64_t round_trip_ns;
  /** What holds it up. */
  PolyrailPressure pressure;
} PolyrailFlowState;

/**
 * Lets the host stripe bulk data over several connections between the same two interfaces, for as
 * long as they add bandwidth.
 */
typedef struct PolyrailFlowsTable {
  /**
   * Answers until `disconnect`, and does not wait. The host asks about once a millisecond while
   * it measures bulk traffic. An open connection is `SOLITARY` always or never.
   */
  struct PolyrailFlowState (*state)(struct PolyrailInterfaceState *interface,
                                    PolyrailConnectionId connection);
} PolyrailFlowsTable;

/**
 * For a transport whose messages do not make the peer's descriptor readable unless it is armed.
 * Without it, a peer that has just stopped polling answers when its own timer next goes off.
 */
typedef struct PolyrailKnockTable {
  /**
   * Makes the wake-up descriptor of the connection's other end readable, armed or not. It sends
   * no message, reports no events, and does nothing on a connection that is not up.
   */
  void (*knock)(struct PolyrailInterfaceState *interface, PolyrailConnectionId connection);
  /**
   * Says that nobody relies on the last `arm` any longer, so that peers may stop paying for
   * wake-ups. It reports no events, and may do nothing.
   */
  void (*disarm)(struct PolyrailInterfaceState *interface);
} PolyrailKnockTable;

/** How much a log line matters. */
typedef uint32_t PolyrailLogLevel;
/** Something failed. */
#define POLYRAIL_LOG_LEVEL_ERROR 1
/** The user should act. Shown by default. */
#define POLYRAIL_LOG_LEVEL_WARN 2
/** A choice that was made. */
#define POLYRAIL_LOG_LEVEL_INFO 3
/** Detail for the plugin's author. */
#define POLYRAIL_LOG_LEVEL_DEBUG 4

/** Writes to the host's log. Callable from any thread. */
typedef struct PolyrailLogTable {
  /** Logs one line. */
  void (*log)(PolyrailLogLevel level, struct PolyrailBytes line);
} PolyrailLogTable;

/** An IP address and port. */
typedef struct PolyrailSocketAddress {
  /** 4 or 6; 0 for no address. */
  uint16_t ip_version;
  /** In the machine's byte order. */
  uint16_t port;
  /** The IPv6 scope. */
  uint32_t scope;
  /** In network order. IPv4 uses the first four bytes. */
  uint8_t ip[16];
} PolyrailSocketAddress;

/** Makes ordinary connections from socket addresses, whichever device the interface is on. */
typedef struct PolyrailManagerTable {
  /** Listens on `address`, and writes back the port that it bound. */
  PolyrailStatus (*listen)(struct PolyrailInterfaceState *interface,
                           PolyrailListenerId listener,
                           struct PolyrailSocketAddress *address,
                           struct PolyrailErrorText *error);
  /** Stops listening. Connections already reported stay open. */
  void (*stop_listening)(struct PolyrailInterfaceState *interface, PolyrailListenerId listener);
  /** As the transport's `connect`. `local` may be no address. */
  PolyrailStatus (*dial)(struct PolyrailInterfaceState *interface,
                         PolyrailConnectionId connection,
                         const struct PolyrailSocketAddress *remote,
                         const struct PolyrailSocketAddress *local,
                         struct PolyrailErrorText *error);
  /** Both ends of a connection made through this table, once it has carried a message. */
  PolyrailStatus (*ends)(struct PolyrailInterfaceState *interface,
                         PolyrailConnectionId connection,
                         struct PolyrailSocketAddress *local,
                         struct PolyrailSocketAddress *remote,
                         struct PolyrailErrorText *error);
} PolyrailManagerTable;

/** Options of a send, as bits. Unknown bits are ignored. */
typedef uint32_t PolyrailSendFlags;
/**
 * More may follow, so the message may wait, as `PENDING`, until the next `progress` or the
 * next send on this connection without this flag.
 */
#define POLYRAIL_SEND_FLAGS_MAY_BATCH 1

/** A message to send. */
typedef struct PolyrailMessage {
  /** From 1 to POLYRAIL_MAX_HEADER bytes, which arrive apart from the payload. */
  struct PolyrailBytes header;
  /**
   * The payload's parts. After `PENDING` the bytes they point at, but not this array, stay valid
   * until the token is handed back.
   */
  const struct PolyrailBytes *parts;
  /** At most POLYRAIL_MAX_PARTS. */
  size_t part_count;
  /** The sum of the parts' lengths. */
  size_t payload_length;
  /** To hand back, only if the send returns `PENDING`. */
  PolyrailToken token;
  /** Options. */
  PolyrailSendFlags flags;
} PolyrailMessage;

/** A setting's type, which also fixes the text that the plugin receives. */
typedef uint32_t PolyrailSettingKind;
/** Any text, as typed. An unknown kind is treated as this one. */
#define POLYRAIL_SETTING_KIND_TEXT 0
/** Received as `true` or `false`. */
#define POLYRAIL_SETTING_KIND_BOOL 1
/** Received as an unsigned decimal number. */
#define POLYRAIL_SETTING_KIND_INTEGER 2
/** Typed like `64k`; received as decimal bytes. */
#define POLYRAIL_SETTING_KIND_SIZE 3
/** Typed like `15s`; received as decimal nanoseconds. */
#define POLYRAIL_SETTING_KIND_DURATION 4

/** Declares a setting, which users know as `<module>.<name>`. */
typedef struct PolyrailSettingInfo {
  /** Lower-case letters, digits and underscores. */
  struct PolyrailBytes name;
  /** Its type. */
  PolyrailSettingKind kind;
  /** The default, as a user would type it. */
  struct PolyrailBytes default_value;
  /** One or two sentences for the manual. */
  struct PolyrailBytes help;
} PolyrailSettingInfo;

/** Describes a module. Everything it points at lives as long as the process. */
typedef struct PolyrailModuleTable {
  /** The module's name, as in its file name and entry function. */
  struct PolyrailBytes name;
  /** The module's own version, for people to read. */
  struct PolyrailBytes version;
  /** The settings it takes. */
  const struct PolyrailSettingInfo *settings;
  /** How many settings there are. */
  size_t setting_count;
  /** The names of its transports. */
  const struct PolyrailBytes *transports;
  /** How many transports there are. */
  size_t transport_count;
} PolyrailModuleTable;

/** Facts about a device's put and get, as bits. Unknown bits are ignored. */
typedef uint32_t PolyrailOneSidedFlags;
/** It can register an accelerator's memory by address. */
#define POLYRAIL_ONE_SIDED_FLAGS_DEVICE_MEMORY 1
/** It can register an accelerator's memory by dma-buf. */
#define POLYRAIL_ONE_SIDED_FLAGS_DMABUF 2

/** The limits and costs of a device's put and get. */
typedef struct PolyrailOneSidedInfo {
  /** The longest put, or 0 if there is none. */
  size_t max_put;
  /** The longest get, or 0 if there is none. */
  size_t max_get;
  /** The time of a small get, in nanoseconds. */
  uint64_t latency_ns;
  /** Bytes each second. */
  uint64_t bandwidth;
  /** Facts about them. */
  PolyrailOneSidedFlags flags;
} PolyrailOneSidedInfo;

/**
 * Reads and writes a peer's memory. Each call returns `OK`, `PENDING`, `WOULD_BLOCK` or a failure,
 * and is not ordered with any other. `UNREACHABLE`, and any other failure that breaks the
 * connection, is followed by `lost`.
 */
typedef struct PolyrailOneSidedTable {
  /** Gives a device's limits and costs. */
  struct PolyrailOneSidedInfo (*describe)(struct PolyrailTransportState *transport, uint32_t device);
  /** Writes. Complete means that the bytes are in the peer's memory. */
  PolyrailStatus (*put)(struct PolyrailInterfaceState *interface,
                        PolyrailConnectionId connection,
                        const struct PolyrailTransfer *transfer,
                        struct PolyrailErrorText *error);
  /** Reads. */
  PolyrailStatus (*get)(struct PolyrailInterfaceState *interface,
                        PolyrailConnectionId connection,
                        const struct PolyrailTransfer *transfer,
                        struct PolyrailErrorText *error);
} PolyrailOneSidedTable;

/** Options of a progress call, as bits. Unknown bits are ignored. */
typedef uint32_t PolyrailProgressFlags;
/**
 * Also do the checks too slow for every call: new connections, dead peers, timers. Set several
 * times a millisecond while the worker spins, and on the first call after `arm`.
 */
#define POLYRAIL_PROGRESS_FLAGS_HOUSEKEEPING 1

/** Names a connection's puts to the peer's plugin. The hosts carry it there by another rail. */
typedef struct PolyrailQuestion {
  /** The plugin's own. */
  uint64_t words[2];
} PolyrailQuestion;

/** How likely an address is to be reachable. */
typedef uint32_t PolyrailReach;
/** Perhaps, through a router. */
#define POLYRAIL_REACH_ROUTED 1
/** It looks to be on the same link or fabric. */
#define POLYRAIL_REACH_DIRECT 2

/**
 * Lets a cancel or a forced close end a request at once and keep the connection. Without it, the
 * memory stays lent until its token is back.
 */
typedef struct PolyrailRecallTable {
  /**
   * After `OK` the plugin never again touches the memory that was lent with `token`. The token
   * still comes back as usual, but not in this call.
   *
   * For a pending send, `target` is null: the plugin copies what it still needs, and goes on
   * sending. For a placement, it goes on writing at the same offsets from `target`, which is as
   * long as the placement and is now the memory lent with the token. If that is null, it drops
   * the rest.
   *
   * `WOULD_BLOCK` changes nothing. It is allowed only for a token that the connection does not
   * hold, for a put, get or atomic, and for a send that a device is reading or that there is no
   * memory to copy.
   */
  PolyrailStatus (*recall)(struct PolyrailInterfaceState *interface,
                           PolyrailConnectionId connection,
                           PolyrailToken token,
                           uint8_t *target);
} PolyrailRecallTable;

/**
 * Lets the host finish a lost connection's puts on another rail, and write no byte twice. Without
 * it, they fail.
 */
typedef struct PolyrailReceiptsTable {
  /**
   * Comes just before `disconnect`, for a lost connection too, and reports no events. It writes
   * the question, up to `room` doubts and how many there are; a second call gives the same.
   *
   * It lists each put whose token has failed with the connection or may yet, and in their order
   * the buffered puts from the first that may not have landed.
   */
  PolyrailStatus (*doubts)(struct PolyrailInterfaceState *interface,
                           PolyrailConnectionId connection,
                           struct PolyrailQuestion *question,
                           struct PolyrailDoubt *doubts,
                           size_t room,
                           size_t *count);
  /**
   * Answers a peer's question, which is untrusted, about a connection to `device`, whether or not
   * this end has disconnected it. Nothing more of those puts lands after `OK`, so the call may
   * break that connection. It fails if it cannot tell.
   */
  PolyrailStatus (*receipt)(struct PolyrailTransportState *transport,
                            uint32_t device,
                            const struct PolyrailQuestion *question,
                            uint64_t *receipt,
                            struct PolyrailErrorText *error);
} PolyrailReceiptsTable;

/** Memory to register. */
typedef struct PolyrailRegion {
  /** Its first byte. */
  size_t address;
  /** Its length, never 0. */
  size_t length;
  /** What to allow. */
  PolyrailAccess access;
  /** Where it lives. */
  PolyrailMemoryKind kind;
  /** A borrowed dma-buf descriptor for device memory, or -1. */
  int32_t dmabuf;
  /** Where the region starts in the dma-buf. */
  uint64_t dmabuf_offset;
} PolyrailRegion;

/** Registered memory. */
typedef struct PolyrailRegistration {
  /** For `deregister`. */
  struct PolyrailMemoryState *state;
  /** Given back with each local put or get on this memory. */
  struct PolyrailKey local_key;
  /** Given to peers, who pass it with each access. */
  struct PolyrailKey remote_key;
} PolyrailRegistration;

/** Registers memory for one-sided access. Without this table, one-sided calls get empty keys. */
typedef struct PolyrailRegistrationTable {
  /** Registers a region for every interface on one device. */
  PolyrailStatus (*register_memory)(struct PolyrailTransportState *transport,
                                    uint32_t device,
                                    const struct PolyrailRegion *region,
                                    struct PolyrailRegistration *registration,
                                    struct PolyrailErrorText *error);
  /** Ends a registration. Once it returns, no peer can touch the memory. */
  void (*deregister_memory)(struct PolyrailTransportState *transport,
                            struct PolyrailMemoryState *state);
} PolyrailRegistrationTable;

/** Shares memory, so that a local peer's put, get and atomics are plain instructions. */
typedef struct PolyrailSharingTable {
  /**
   * Allocates `length` bytes, never 0. An `address` other than 0 is page-aligned, and the
   * allocation replaces whatever is mapped there.
   */
  PolyrailStatus (*allocate)(struct PolyrailTransportState *transport,
                             size_t address,
                             size_t length,
                             struct PolyrailAllocation *allocation,
                             struct PolyrailErrorText *error);
  /** Unmaps an allocation and tells the peers that attached it. */
  void (*release)(struct PolyrailTransportState *transport, struct PolyrailMemoryState *state);
  /**
   * Maps a peer's allocation without its help. The key is untrusted. On failure the host reaches
   * the memory by messages.
   */
  PolyrailStatus (*attach)(struct PolyrailTransportState *transport,
                           struct PolyrailBytes key,
                           struct PolyrailAttachment *attachment,
                           struct PolyrailErrorText *error);
  /** Unmaps an attachment. */
  void (*detach)(struct PolyrailTransportState *transport, struct PolyrailMemoryState *state);
} PolyrailSharingTable;

/** The header of a short message, which is passed in registers. */
typedef struct PolyrailShortHeader {
  /** Its bytes. */
  uint8_t bytes[POLYRAIL_SHORT_HEADER];
} PolyrailShortHeader;

/** A short message that has arrived. */
typedef struct PolyrailShortMessage {
  /** Its header. */
  struct PolyrailShortHeader header;
  /** Valid until the next call on the interface. It is never null, even when empty. */
  struct PolyrailBytes payload;
} PolyrailShortMessage;

/** Room for the next short messages of one connection. It comes uninitialized. */
typedef struct PolyrailShortRun {
  /** Where they came from. */
  PolyrailConnectionId connection;
  /** How many there are. */
  uint32_t count;
  /** The first `count`, in order. */
  struct PolyrailShortMessage messages[POLYRAIL_MAX_RUN];
} PolyrailShortRun;

/**
 * Moves messages with no gather list, token or callback. It pays where a message costs tens of
 * nanoseconds. They are ordinary messages: they keep their order among the others, and the peer
 * may get them either way. Neither call fails: a fault waits for the next `send` or `progress`.
 * To decline, which is always allowed, `send` gives `WOULD_BLOCK` and `take` gives `PENDING`.
 */
typedef struct PolyrailShortTable {
  /**
   * As `send` without `MAY_BATCH`, for a payload that is never null and within `max_payload`.
   * `OK` if it is complete, and so behind all earlier sends. Otherwise it takes nothing and
   * gives `WOULD_BLOCK`, and the host calls `send`. No other status is allowed.
   */
  PolyrailStatus (*send)(struct PolyrailInterfaceState *interface,
                         PolyrailConnectionId connection,
                         struct PolyrailShortHeader header,
                         struct PolyrailBytes payload);
  /**
   * Stands in for a `progress` without `HOUSEKEEPING`, and may come at any time. `OK` delivers
   * from 1 to `most` messages, where `most` is from 1 to POLYRAIL_MAX_RUN. `WOULD_BLOCK` says that
   * such a `progress` would do nothing. `PENDING` asks for one now, as any other message, a
   * batched send or a completion needs. A stream of `OK` must not put that off for long.
   */
  PolyrailStatus (*take)(struct PolyrailInterfaceState *interface,
                         struct PolyrailShortRun *run,
                         uint32_t most);
} PolyrailShortTable;

/**
 * Lets a plugin wait out a long outage without holding up a peer that has another rail. The host
 * disconnects a stalled connection once another to the same peer has proved to work.
 */
typedef struct PolyrailStallsTable {
  /**
   * Writes up to `room` of the connections that are stalled now, and returns how many there are.
   * It comes after each `progress` with `HOUSEKEEPING`, so it must be cheap while there are none.
   * A new stall wakes a sleeping worker.
   */
  size_t (*list)(struct PolyrailInterfaceState *interface,
                 PolyrailConnectionId *connections,
                 size_t room);
  /**
   * Comes just before the `disconnect` of a connection whose messages the host sends again by
   * another rail. Those that have not arrived may be dropped, and `close` must not wait for them.
   * The host tells the peer of the loss itself.
   */
  void (*give_up)(struct PolyrailInterfaceState *interface, PolyrailConnectionId connection);
} PolyrailStallsTable;

/** The least a transport offers. No call may wait for a peer, except `close`. */
typedef struct PolyrailTransportTable {
  /** Starts the transport and finds its devices. Each context starts its own. */
  PolyrailStatus (*start)(const struct PolyrailStartup *startup,
                          struct PolyrailTransportState **transport,
                          struct PolyrailErrorText *error);
  /** Frees the transport, after everything made from it is gone. */
  void (*stop)(struct PolyrailTransportState *transport);
  /** The number of devices, which never changes. */
  uint32_t (*device_count)(struct PolyrailTransportState *transport);
  /** Describes a device. An unusable one fills in its name and fails with the reason. */
  PolyrailStatus (*describe)(struct PolyrailTransportState *transport,
                             uint32_t device,
                             struct PolyrailDeviceInfo *info,
                             struct PolyrailErrorText *error);
  /** Opens an interface, which from now on can be connected to. Each worker opens its own. */
  PolyrailStatus (*open)(struct PolyrailTransportState *transport,
                         uint32_t device,
                         struct PolyrailInterfaceState **interface,
                         struct PolyrailErrorText *error);
  /**
   * Disconnects everything, hands back every token and frees the interface. It waits until the
   * sends reported complete can arrive without this process, or their peer's machine is silent.
   */
  void (*close)(struct PolyrailInterfaceState *interface, const struct PolyrailEvents *events);
  /** What a peer needs to connect: at most POLYRAIL_MAX_ADDRESS bytes, valid until `close`. */
  struct PolyrailBytes (*address)(struct PolyrailInterfaceState *interface);
  /** Judges a peer's address without any traffic; fails with the reason if it is out of reach. */
  PolyrailStatus (*reach)(struct PolyrailInterfaceState *interface,
                          struct PolyrailBytes address,
                          PolyrailReach *reach,
                          struct PolyrailErrorText *error);
  /**
   * Starts a two-way connection. Sends may block until it is up; a later failure is a `lost`
   * event. After a failure here the id is free again.
   */
  PolyrailStatus (*connect)(struct PolyrailInterfaceState *interface,
                            PolyrailConnectionId connection,
                            struct PolyrailBytes address,
                            struct PolyrailErrorText *error);
  /**
   * Ends a connection, lost or not, handing back its tokens before it returns. Sends reported
   * complete still arrive, and then the peer sees the connection lost.
   */
  void (*disconnect)(struct PolyrailInterfaceState *interface,
                     PolyrailConnectionId connection,
                     const struct PolyrailEvents *events);
  /**
   * Sends reliably and in order. Complete, by `OK` or by its token, means that the message will
   * reach a live peer with no further call. `WOULD_BLOCK` takes nothing. A failure means that
   * the connection is broken, and a `lost` event follows.
   */
  PolyrailStatus (*send)(struct PolyrailInterfaceState *interface,
                         PolyrailConnectionId connection,
                         const struct PolyrailMessage *message,
                         struct PolyrailErrorText *error);
  /**
   * Does a bounded amount of work: `OK` if anything moved, else `WOULD_BLOCK`. A failure ends
   * the whole interface.
   */
  PolyrailStatus (*progress)(struct PolyrailInterfaceState *interface,
                             const struct PolyrailEvents *events,
                             PolyrailProgressFlags flags,
                             struct PolyrailErrorText *error);
} PolyrailTransportTable;

/** Lets a worker sleep. Without it the host wakes on a timer to poll. */
typedef struct PolyrailWakeupTable {
  /** A descriptor for `epoll`, owned by the interface and the same until `close`. */
  int32_t (*descriptor)(struct PolyrailInterfaceState *interface);
  /**
   * `WOULD_BLOCK` if `progress` has work now. After `OK`, the descriptor is readable as soon as it
   * has: a message, connection, loss or completion, or room for a send that would have blocked.
   */
  PolyrailStatus (*arm)(struct PolyrailInterfaceState *interface, struct PolyrailErrorText *error);
} PolyrailWakeupTable;

/* Helpers. They compile into the plugin and are not part of the ABI. */

#ifdef __cplusplus
#define POLYRAIL_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define POLYRAIL_EXPORT __attribute__((visibility("default")))
#endif

/** Starts the definition of the entry function of the module `name`, naming its two parameters. */
#define POLYRAIL_PLUGIN(name, id, transport)                                                  \
  POLYRAIL_EXPORT PolyrailTableRef polyrail_plugin_##name##_v1(PolyrailTableId, uint32_t);    \
  POLYRAIL_EXPORT PolyrailTableRef polyrail_plugin_##name##_v1(PolyrailTableId id, uint32_t transport)

/**
 * Says in the file which transports the module `name` has, as in POLYRAIL_TRANSPORTS(acme, "a,b"), so that a job which
 * allows none of them never loads it. A module with device memory lists its own name too.
 */
#define POLYRAIL_TRANSPORTS(name, list)                                                       \
  __attribute__((used, section(".note.polyrail"), aligned(4))) static const struct {          \
    uint32_t owner_length, text_length, type;                                                 \
    char owner[12], text[(sizeof(#name ":" list) + 3) / 4 * 4];                               \
  } polyrail_note_##name = {9, sizeof(#name ":" list), POLYRAIL_NOTE_TRANSPORTS, "Polyrail", #name ":" list}

/** What an entry function returns for a static table. */
#define POLYRAIL_TABLE(table) polyrail_table(&(table), sizeof(table))

/** What an entry function returns for any id that it does not offer. */
#define POLYRAIL_NO_TABLE polyrail_table(NULL, 0)

/** Initialises a PolyrailBytes from a string literal. */
#define POLYRAIL_TEXT(literal) {(const uint8_t *)("" literal), sizeof(literal) - 1}

static inline PolyrailTableRef polyrail_table(const void *table, size_t size) {
  PolyrailTableRef found = {(const uint8_t *)table, size, POLYRAIL_LAYOUT_FORMAT_NONE, NULL};
  return found;
}

/** Borrows `length` bytes. */
static inline PolyrailBytes polyrail_bytes(const void *data, size_t length) {
  PolyrailBytes bytes = {(const uint8_t *)data, length};
  return bytes;
}

/** Borrows a C string. */
static inline PolyrailBytes polyrail_text(const char *text) {
  return polyrail_bytes(text, strlen(text));
}

/** Whether `bytes` is exactly this C string. */
static inline int polyrail_equals(PolyrailBytes bytes, const char *text) {
  return bytes.length == strlen(text) && (!bytes.length || !memcmp(bytes.data, text, bytes.length));
}

/** Writes the reason for a failure, as `printf` would, and returns `status`. */
__attribute__((format(printf, 3, 4))) static inline PolyrailStatus
polyrail_fail(PolyrailErrorText *error, PolyrailStatus status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf((char *)error->text, sizeof error->text, format, arguments);
  va_end(arguments);
  return status;
}

/** The text of a setting, valid until `start` returns; empty if it was not declared. */
static inline PolyrailBytes polyrail_setting(const PolyrailStartup *startup, const char *name) {
  for (size_t i = 0; i < startup->setting_count; i++)
    if (polyrail_equals(startup->settings[i].name, name))
      return startup->settings[i].value;
  return polyrail_bytes(NULL, 0);
}

/** The value of an integer setting, a size in bytes, a duration in nanoseconds, or a bool as 0 or 1. */
static inline uint64_t polyrail_setting_number(const PolyrailStartup *startup, const char *name) {
  PolyrailBytes text = polyrail_setting(startup, name);
  uint64_t number = 0;
  for (size_t i = 0; i < text.length && text.data[i] >= '0' && text.data[i] <= '9'; i++)
    number = number * 10 + (uint64_t)(text.data[i] - '0');
  return polyrail_equals(text, "true") ? 1 : number;
}

#endif /* POLYRAIL_PLUGIN_H */
