/*
 * A plugin built from the frozen header, which every host must load. It starts, describes a device
 * and declines all else, and it has a table that no host knows.
 */
#include <polyrail/plugin.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

typedef PolyrailTransportState *Transport;
typedef PolyrailInterfaceState *Interface;
typedef PolyrailErrorText *Error;

/* The state is not a pointer, but the value of the setting. */
static PolyrailStatus start(const PolyrailStartup *startup, Transport *transport, Error error)
{
    *transport = (Transport)(uintptr_t)polyrail_setting_number(startup, "max_payload");
    return POLYRAIL_STATUS_OK;
}

static void stop(Transport transport) {}

static uint32_t count(Transport transport)
{
    return 1;
}

static PolyrailStatus describe(Transport transport, uint32_t device, PolyrailDeviceInfo *info,
                               Error error)
{
    PolyrailDeviceInfo found = {POLYRAIL_TEXT("ice0"), POLYRAIL_TEXT("0000:3b:00.0"),
                                POLYRAIL_DEVICE_FLAGS_INTRA_NODE, (uintptr_t)transport,
                                {0, 0, 0, 0, 0}};
    *info = found;
    return POLYRAIL_STATUS_OK;
}

static PolyrailStatus decline(Transport transport, uint32_t device, Interface *opened, Error error)
{
    return polyrail_fail(error, POLYRAIL_STATUS_UNAVAILABLE, "device %u is frozen", device);
}

/* With no interface ever open, nothing calls this. */
static void never(void)
{
    abort();
}

#define NEVER(name) (__typeof__(((PolyrailTransportTable *)0)->name))never

static const PolyrailTransportTable transport_table = {
    start,          stop,         count,          describe,          decline,     NEVER(close),
    NEVER(address), NEVER(reach), NEVER(connect), NEVER(disconnect), NEVER(send), NEVER(progress),
};

static const PolyrailSettingInfo setting = {POLYRAIL_TEXT("max_payload"), POLYRAIL_SETTING_KIND_SIZE,
                                            POLYRAIL_TEXT("4 KiB"),
                                            POLYRAIL_TEXT("What the device claims.")};
static const PolyrailBytes name = POLYRAIL_TEXT("frozen");
static const PolyrailModuleTable module = {POLYRAIL_TEXT("frozen"), POLYRAIL_TEXT("1.0.0"),
                                           &setting, 1, &name, 1};
static const uint64_t future_table[3] = {0, 0, 0};

POLYRAIL_PLUGIN(frozen, id, transport)
{
    switch (id) {
    case POLYRAIL_TABLE_ID_MODULE:
        return POLYRAIL_TABLE(module);
    case POLYRAIL_TABLE_ID_TRANSPORT:
        return POLYRAIL_TABLE(transport_table);
    case 0x80000001:
        return POLYRAIL_TABLE(future_table);
    default:
        return POLYRAIL_NO_TABLE;
    }
}
