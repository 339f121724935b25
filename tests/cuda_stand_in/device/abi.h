// All that a compiled kernel and the driver know of each other.
#pragma once

namespace stand_in {

constexpr unsigned warp_size = 32;

struct Index {
  unsigned x, y, z;
};

struct Parameter {
  enum Kind { value, pointer, float_output, double_output };
  unsigned bytes;
  Kind kind;
};

struct Kernel {
  void (*run_thread)(void* const* arguments);
  const Parameter* parameters;  // ends with an entry of no bytes
  unsigned max_threads;
  bool cooperates;  // its threads may wait for each other, so each needs a stack
  bool made_by_cupy;
};

#pragma GCC visibility push(default)

extern Index thread_index, block_index, block_shape, grid_shape;
extern unsigned char dynamic_shared[];

unsigned lane();

// Waits for the block, and returns how many of its threads passed a true `vote`.
unsigned block_barrier(int line, bool vote);

// Each of these waits for the lanes in `mask`.
void warp_barrier(unsigned mask);
unsigned warp_ballot(unsigned mask, bool vote);
unsigned long warp_exchange(unsigned mask, unsigned long bits, unsigned source_lane);

// Announces a __shared__ variable, which the block's first such call fills with NaN.
bool claim_shared(const volatile void* variable, unsigned long bytes);

[[noreturn]] void fail_assertion(const char* condition, int line);

#pragma GCC visibility pop

}  // namespace stand_in
