// Annotations for a preloaded sanitizer. The symbols are weak, so one build serves every mode.
// The driver itself is never instrumented: only what kernels do is checked.
#pragma once

#include <cstddef>

#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);
[[gnu::weak]] void __tsan_acquire(void*);
[[gnu::weak]] void __tsan_release(void*);
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void __tsan_switch_to_fiber(void*, unsigned flags);
}
#pragma GCC visibility pop

namespace stand_in {

inline bool under_asan() { return __asan_poison_memory_region != nullptr; }
inline bool under_tsan() { return __tsan_acquire != nullptr; }

inline void poison(const void* start, size_t bytes) {
  if (under_asan()) __asan_poison_memory_region(start, bytes);
}

inline void unpoison(const void* start, size_t bytes) {
  if (under_asan()) __asan_unpoison_memory_region(start, bytes);
}

// Tells ThreadSanitizer that all before a release() happens before all after a later acquire().
class Ordering {
 public:
  void release() {
    if (under_tsan()) __tsan_release(&token_);
  }
  void acquire() {
    if (under_tsan()) __tsan_acquire(&token_);
  }

 private:
  long token_;
};

}  // namespace stand_in
