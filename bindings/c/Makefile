# `make install` builds the C library, and installs it with its header and the files that
# pkg-config and CMake look for. Those use relative paths, so the installed tree can be moved.

PREFIX ?= /usr/local
PROFILE ?= release

version := $(shell sed -n 's/^version = "\(.*\)"$$/\1/p' ../../Cargo.toml)
soname := libcuvmm.so.1
# The shell expands these, so a path can have spaces and quotes.
export root := $(DESTDIR)$(PREFIX)
export target := $(or $(CARGO_TARGET_DIR),$(abspath ../../target))
export built := $(target)/$(CARGO_BUILD_TARGET)/$(PROFILE:dev=debug)/libcuvmm.so

# make has changed its folder, and no shell has expanded a `~`.
$(foreach name,PREFIX DESTDIR CARGO_TARGET_DIR,$(if $(filter-out /%,$(firstword $($(name)))),\
    $(error $(name) must be an absolute path, and is `$($(name))`)))

.PHONY: build install

build:
	cargo build --profile $(PROFILE) --locked --package cuvmm-c --target-dir "$$target"

# Under sudo there is often no cargo, so the library must have been built by then.
install: $(if $(and $(SUDO_USER),$(shell command -v cargo >/dev/null || echo none)),,build)
	install -D -m 755 "$$built" "$$root/lib/$(soname)"
	ln -sf $(soname) "$$root/lib/libcuvmm.so"
	install -D -m 644 include/cuvmm.h "$$root/include/cuvmm.h"
	for file in pkgconfig/cuvmm.pc cmake/cuvmm/cuvmm-config.cmake cmake/cuvmm/cuvmm-config-version.cmake; do \
	    sed 's/@VERSION@/$(version)/' "package/$${file##*/}" | install -D -m 644 /dev/stdin "$$root/lib/$$file" || exit; \
	done
