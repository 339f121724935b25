// Each device is one reserved address range, so that a single call hides or exposes all of it:
// a write to the protection-key register where the CPU has one, and mprotect elsewhere.
#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "process.h"
#include "sanitizers.h"

namespace stand_in {
namespace {

constexpr size_t page_bytes = 4096;
constexpr int read_write = PROT_READ | PROT_WRITE;

using Allocations = std::map<char*, size_t>;

struct Arena {
  char* start = nullptr;
  size_t reserved_bytes = 0, used_bytes = 0;
  int protection_key = -1;
  Allocations allocations;
};

Arena arenas[max_devices];
Allocations pinned;
unsigned exposed_devices = 0;

// An allocation is followed by at least a page that belongs to nobody, for ASan to watch.
size_t footprint(size_t bytes) { return (bytes + 2 * page_bytes - 1) / page_bytes * page_bytes; }

bool holds(const Allocations& allocations, const void* address, size_t bytes) {
  char* start = static_cast<char*>(const_cast<void*>(address));
  auto after = allocations.upper_bound(start);
  if (after == allocations.begin()) return false;
  auto [base, size] = *--after;
  return bytes <= size && size_t(start - base) <= size - bytes;
}

void reserve(Arena& arena) {
  const size_t bytes = footprint(2 * settings.memory_bytes + (256 << 20));  // room to fragment
  void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fail(cudaErrorMemoryAllocation, "cannot reserve %zu bytes", bytes);
  arena.start = static_cast<char*>(start);
  arena.reserved_bytes = bytes;
  poison(start, page_bytes);

  const int key = settings.use_mprotect ? -1 : pkey_alloc(0, PKEY_DISABLE_ACCESS);
  if (key >= 0 && pkey_mprotect(start, bytes, read_write, key) == 0) arena.protection_key = key;
}

char* first_gap(const Arena& arena, size_t bytes) {
  char* gap = arena.start + page_bytes;
  for (auto [start, size] : arena.allocations) {
    if (gap + bytes <= start) break;
    gap = start + footprint(size);
  }
  require(gap + bytes <= arena.start + arena.reserved_bytes, cudaErrorMemoryAllocation);
  return gap;
}

}  // namespace

int arena_of(const void* address) {
  for (int device = 0; device < settings.n_devices; ++device) {
    const Arena& arena = arenas[device];
    if (uintptr_t(address) - uintptr_t(arena.start) < arena.reserved_bytes) return device;
  }
  return pageable_host;
}

int owner_of(const void* address) {
  return holds(pinned, address, 1) ? pinned_host : arena_of(address);
}

bool is_allocated(const void* start, size_t bytes) {
  const int device = arena_of(start);
  return holds(device >= 0 ? arenas[device].allocations : pinned, start, bytes);
}

void require_reachable(int device, const void* start, size_t bytes, const char* user) {
  const int home = arena_of(start);
  if (home >= 0 && home != device) {
    fail(cudaErrorIllegalAddress, "%s runs on device %d but was given memory of device %d", user,
         device, home);
  }
  if (is_allocated(start, bytes)) return;
  fail(cudaErrorIllegalAddress, "%s was given %p, which is %s", user, start,
       owner_of(start) == pageable_host ? "pageable host memory" : "freed or too short");
}

size_t free_bytes(int device) {
  const size_t capacity = std::min<size_t>(settings.memory_bytes, faults.memory_limit);
  return capacity - std::min(capacity, arenas[device].used_bytes);
}

void* allocate_device(int device, size_t bytes) {
  require(bytes <= free_bytes(device), cudaErrorMemoryAllocation);
  Arena& arena = arenas[device];
  if (!arena.start) reserve(arena);
  char* start = first_gap(arena, footprint(bytes));
  arena.allocations[start] = bytes;
  arena.used_bytes += bytes;
  counts.malloc += 1;
  counts.used_bytes += bytes;
  counts.peak_bytes = std::max(counts.peak_bytes, counts.used_bytes);

  expose(device_bit(device));
  unpoison(start, footprint(bytes));
  memset(start, nan_byte, footprint(bytes));
  poison(start + bytes, footprint(bytes) - bytes);
  return start;
}

void free_device(void* start) {
  const int device = arena_of(start);
  require(device >= 0);
  const auto entry = arenas[device].allocations.extract(static_cast<char*>(start));
  require(!entry.empty());
  const size_t bytes = entry.mapped();
  arenas[device].used_bytes -= bytes;
  counts.used_bytes -= bytes;
  madvise(start, footprint(bytes), MADV_DONTNEED);
  poison(start, footprint(bytes));
}

void pin(void* start, size_t bytes) {
  require(owner_of(start) == pageable_host, cudaErrorHostMemoryAlreadyRegistered);
  pinned[static_cast<char*>(start)] = bytes;
}

void unpin(void* start) {
  require(pinned.erase(static_cast<char*>(start)), cudaErrorHostMemoryNotRegistered);
}

void expose(unsigned devices) {
  for (int device = 0; device < settings.n_devices; ++device) {
    const Arena& arena = arenas[device];
    const unsigned bit = device_bit(device);
    if (!arena.start || (devices & bit) == (exposed_devices & bit)) continue;
    if (arena.protection_key >= 0) {
      pkey_set(arena.protection_key, devices & bit ? 0 : PKEY_DISABLE_ACCESS);
    } else {
      mprotect(arena.start, arena.reserved_bytes, devices & bit ? read_write : PROT_NONE);
    }
    exposed_devices ^= bit;
  }
}

}  // namespace stand_in
