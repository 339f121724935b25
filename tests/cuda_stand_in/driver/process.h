// What the whole process shares: settings, counts, injected faults, and how errors are raised.
#pragma once

#include <driver_types.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <optional>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace stand_in {

constexpr int max_devices = 8;
constexpr int multiprocessors = 4;
constexpr int max_block_threads = 1024;
constexpr int default_shared_bytes = 48 << 10;
constexpr int opt_in_shared_bytes = 99 << 10;
constexpr int nan_byte = 0xff;  // repeated, it is a NaN in every float format

// Mirrored in stand_in/library.py, as are Counts and MatmulMode.
struct Settings {
  int64_t n_devices, memory_bytes, shuffle_seed;  // a negative seed keeps the natural order
  int64_t has_driver, use_mprotect;
};

struct Counts {
  int64_t launch, graph_launch, h2d, d2h, sync, peak_bytes;
  int64_t graph_kernels, matmul, tf32_matmul, d2d, h2d_bytes, d2h_bytes, malloc, used_bytes;
};

struct MatmulMode {
  int64_t compute_type, math_mode, algorithm;
};

struct Faults {
  size_t memory_limit = SIZE_MAX;
  cudaError_t sticky = cudaSuccess;
  cudaError_t planned = cudaSuccess;
  long launches_until_planned = 0;
  std::optional<std::string> corrupt_kernels;  // a part of their names
  bool corrupt_matmul = false;
};

inline Settings settings;
inline Counts counts;
inline MatmulMode last_matmul;
inline Faults faults;
inline thread_local int current_device = 0;

// Held throughout every call into the driver, so nothing else needs a lock of its own.
inline std::mutex driver_mutex;

// Thrown inside the driver; the gates in gate.h turn it into a return code.
struct Error {
  cudaError_t code;
};

inline void require(bool condition, cudaError_t code = cudaErrorInvalidValue) {
  if (!condition) throw Error{code};
}

// Raises `code` and says why on stderr, since a CUDA error carries no detail.
[[noreturn, gnu::format(printf, 2, 3)]] inline void fail(cudaError_t code, const char* why, ...) {
  va_list values;
  va_start(values, why);
  fputs("CUDA stand-in: ", stderr);
  vfprintf(stderr, why, values);
  fputc('\n', stderr);
  va_end(values);
  throw Error{code};
}

}  // namespace stand_in
