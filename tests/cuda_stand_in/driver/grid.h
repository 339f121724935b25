// Runs a kernel: blocks one after another, and the threads of a block as fibers.
#pragma once

#include "../device/abi.h"
#include "process.h"

namespace stand_in {

struct Geometry {
  Index grid, block;
  unsigned dynamic_shared_bytes;
};

inline size_t volume(Index shape) { return size_t(shape.x) * shape.y * shape.z; }

// Throws Error if the kernel faults.
void run_grid(const Kernel& kernel, const char* name, Geometry geometry, void* const* arguments);

bool inside_kernel();

// Whether an address is in the dynamic shared memory.
bool is_shared_memory(const void* address);

// Leaves the running kernel for good, and has run_grid raise `code`. Safe in a signal handler.
[[noreturn]] void abandon_kernel(cudaError_t code, const char* what_it_did);

}  // namespace stand_in
