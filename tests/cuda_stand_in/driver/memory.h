// Device and pinned memory: who owns an address, and who may touch it.
#pragma once

#include <cstddef>

namespace stand_in {

constexpr int pinned_host = -1;
constexpr int pageable_host = -2;

// The device whose address range holds `address`, allocated or not; else pageable_host.
// Safe in a signal handler.
int arena_of(const void* address);

// A device number, pinned_host or pageable_host.
int owner_of(const void* address);

// Whether the range lies inside one live device or pinned allocation.
bool is_allocated(const void* start, size_t bytes);

// Fails unless code on `device` may use the range. `user` names that code in the message.
void require_reachable(int device, const void* start, size_t bytes, const char* user);

size_t free_bytes(int device);
void* allocate_device(int device, size_t bytes);
void free_device(void* start);
void pin(void* start, size_t bytes);
void unpin(void* start);

// Device memory faults when touched, but for the devices whose bits were last given here.
void expose(unsigned devices);
inline unsigned device_bit(int owner) { return owner < 0 ? 0 : 1u << owner; }

}  // namespace stand_in
