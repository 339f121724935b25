// Thread indices, barriers, warp operations and atomics.
#pragma once

#define threadIdx (static_cast<const stand_in::Index&>(stand_in::thread_index))
#define blockIdx (static_cast<const stand_in::Index&>(stand_in::block_index))
#define blockDim (static_cast<const stand_in::Index&>(stand_in::block_shape))
#define gridDim (static_cast<const stand_in::Index&>(stand_in::grid_shape))
constexpr int warpSize = stand_in::warp_size;

#define __syncthreads() void(stand_in::block_barrier(__LINE__, false))
#define __syncthreads_count(vote) int(stand_in::block_barrier(__LINE__, vote))
#define __syncthreads_or(vote) int(stand_in::block_barrier(__LINE__, vote) != 0)
#define __syncthreads_and(vote) int(stand_in::block_barrier(__LINE__, !(vote)) == 0)

inline void __syncwarp(unsigned mask = ~0u) { stand_in::warp_barrier(mask); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return stand_in::warp_ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// One thread runs at a time, so every write is already visible.
inline void __threadfence() {}
inline void __threadfence_block() {}

template <class T>
[[gnu::always_inline]] inline T __ldg(const T* address) { return *address; }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  static_assert(sizeof(T) <= sizeof(long));
  const unsigned first_in_group = stand_in::lane() & -width;
  unsigned long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = stand_in::warp_exchange(mask, bits, first_in_group + (source & (width - 1)));
  memcpy(&value, &bits, sizeof value);
  return value;
}

// In these three, a lane whose source is outside its group of `width` keeps its own value.
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const unsigned self = stand_in::lane() % width;
  return __shfl_sync(mask, value, self + delta < unsigned(width) ? self + delta : self, width);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  const unsigned self = stand_in::lane() % width;
  return __shfl_sync(mask, value, delta <= self ? self - delta : self, width);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  const int self = stand_in::lane() % width;
  return __shfl_sync(mask, value, lane_mask < width ? self ^ lane_mask : self, width);
}

// Nothing can interrupt the update; the accesses are atomic so that ThreadSanitizer allows them.
#define STAND_IN_ATOMIC(name, updated)                    \
  template <class T, class Operand>                       \
  T name(T* address, Operand operand) {                   \
    const T value = operand;                              \
    T old;                                                \
    __atomic_load(address, &old, __ATOMIC_RELAXED);       \
    T result = updated;                                   \
    __atomic_store(address, &result, __ATOMIC_RELAXED);   \
    return old;                                           \
  }

STAND_IN_ATOMIC(atomicAdd, old + value)
STAND_IN_ATOMIC(atomicSub, old - value)
STAND_IN_ATOMIC(atomicExch, value)
STAND_IN_ATOMIC(atomicMin, min(old, value))
STAND_IN_ATOMIC(atomicMax, max(old, value))
STAND_IN_ATOMIC(atomicAnd, old & value)
STAND_IN_ATOMIC(atomicOr, old | value)
STAND_IN_ATOMIC(atomicXor, old ^ value)
STAND_IN_ATOMIC(atomicInc, old >= value ? 0 : old + 1)

template <class T, class Expected, class Desired>
T atomicCAS(T* address, Expected expected, Desired desired) {
  T old = expected;
  __atomic_compare_exchange_n(address, &old, T(desired), false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return old;
}
