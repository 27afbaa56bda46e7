# Needs Polyrail's polyrail.pc on PKG_CONFIG_PATH: PREFIX/share/pkgconfig.
CFLAGS ?= -O2 -Wall -Wextra
PLUGIN_DIR ?= $(shell pkg-config --variable=plugindir polyrail)

libpolyrail_cuds.so: cuds.c
	$(CC) $(CFLAGS) $$(pkg-config --cflags polyrail) -shared -fPIC -fvisibility=hidden $< -o $@

install: libpolyrail_cuds.so
	install -D -m 644 $< "$(DESTDIR)$(PLUGIN_DIR)/$<"

.PHONY: install
