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
