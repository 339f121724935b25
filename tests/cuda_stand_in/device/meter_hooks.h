// Under -fsanitize=thread, g++ calls these at every load and store. They report to the meter.
#pragma once

namespace stand_in::meter {
[[gnu::visibility("default")]] void touch(const void* address, unsigned bytes, bool writes,
                                          const void* site);
}

#define STAND_IN_HOOK extern "C" [[gnu::no_sanitize_thread, gnu::noinline, gnu::used]] void
#define STAND_IN_TOUCH(bytes, writes) \
  { stand_in::meter::touch(address, bytes, writes, __builtin_return_address(0)); }
#define STAND_IN_HOOKS(bytes)                                                  \
  STAND_IN_HOOK __tsan_read##bytes(void* address) STAND_IN_TOUCH(bytes, false) \
  STAND_IN_HOOK __tsan_write##bytes(void* address) STAND_IN_TOUCH(bytes, true)

STAND_IN_HOOKS(1)
STAND_IN_HOOKS(2)
STAND_IN_HOOKS(4)
STAND_IN_HOOKS(8)
STAND_IN_HOOKS(16)
STAND_IN_HOOK __tsan_read_range(void* address, unsigned long bytes) STAND_IN_TOUCH(bytes, false)
STAND_IN_HOOK __tsan_write_range(void* address, unsigned long bytes) STAND_IN_TOUCH(bytes, true)
STAND_IN_HOOK __tsan_init() {}
