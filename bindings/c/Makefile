# `make install` builds the C library, and installs it with its header and the files that
# pkg-config and CMake look for. Those use relative paths, so the installed tree can be moved.

PREFIX ?= /usr/local
PROFILE ?= release

version := $(shell sed -n 's/^version = "\(.*\)"$$/\1/p' ../../Cargo.toml)
soname := libcuvmm.so.1
# The shell expands these, so a path can have spaces and quotes.
export root := $(DESTDIR)$(PREFIX)
export target := $(or $(CARGO_TARGET_DIR),../../target)

.PHONY: build install

build:
	cargo build --profile $(PROFILE) --locked --package cuvmm-c --target-dir "$$target"

# Under sudo there is often no cargo, so the library must have been built by then.
install: $(if $(SUDO_USER),,build)
	install -D -m 755 "$$target/$(PROFILE:dev=debug)/libcuvmm.so" "$$root/lib/$(soname)"
	ln -sf $(soname) "$$root/lib/libcuvmm.so"
	install -D -m 644 include/cuvmm.h "$$root/include/cuvmm.h"
	for file in pkgconfig/cuvmm.pc cmake/cuvmm/cuvmm-config.cmake cmake/cuvmm/cuvmm-config-version.cmake; do \
	    sed 's/@VERSION@/$(version)/' "package/$${file##*/}" | install -D -m 644 /dev/stdin "$$root/lib/$$file" || exit; \
	done
