// Each warp runs as far as it can before the next one starts, so warps drift as far apart as the
// barriers allow and a missing barrier shows in the results.
#include "grid.h"

#include <setjmp.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "fiber.h"
#include "meter.h"
#include "sanitizers.h"

namespace stand_in {

constexpr size_t shared_margin_bytes = 256;  // watched for writes past the dynamic shared memory

Index thread_index, block_index, block_shape, grid_shape;
alignas(128) unsigned char dynamic_shared[opt_in_shared_bytes + shared_margin_bytes];

namespace {

struct Thread {
  enum State { ready, at_block_barrier, at_warp_barrier, finished };

  Fiber fiber;
  State state;
  Index index;
  int barrier_line;
  bool vote;
  unsigned mask, source_lane, ballot;
  unsigned long offered, received;
};

// The launch in progress.
struct {
  const Kernel* kernel;
  void* const* arguments;
  unsigned n_threads, dynamic_shared_bytes;
  Fiber scheduler;
  sigjmp_buf escape;
  cudaError_t error;
  const char* complaint;
} launch;

// The block in progress.
struct {
  unsigned n_barriers, n_votes;
  size_t shared_bytes;
  std::vector<const volatile void*> shared_variables;
  Ordering start, finish;
  Ordering barriers[2];  // alternate, as a thread may reach one before another has left the last
} block;

Thread threads[max_block_threads];
unsigned n_started_fibers = 0;
Thread* running;
Thread** next_in_line;  // null-terminated
thread_local bool is_running_kernel = false;

// The order of `n` things: natural, or drawn afresh from the seed's SplitMix64 sequence.
void draw_order(unsigned* order, size_t n) {
  std::iota(order, order + n, 0);
  if (settings.shuffle_seed < 0) return;
  static uint64_t state = settings.shuffle_seed;
  for (; n > 1; --n) {
    uint64_t bits = state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    std::swap(order[n - 1], order[(bits >> 32) * n >> 32]);
  }
}

Index unravel(unsigned flat, Index shape) {
  return {flat % shape.x, flat / shape.x % shape.y, flat / shape.x / shape.y};
}

// Hands over to the next thread in line, or to the scheduler after the last.
void pass_on(Fiber& from) {
  Thread* next = *next_in_line++;
  if (!next) return from.switch_to(launch.scheduler);
  running = next;
  thread_index = next->index;
  from.switch_to(next->fiber);
}

void suspend(Thread::State state) {
  running->state = state;
  pass_on(running->fiber);
}

void thread_main() {
  for (;;) {
    block.start.acquire();
    launch.kernel->run_thread(launch.arguments);
    block.barriers[block.n_barriers % 2].release();  // to exit is to arrive at the next barrier
    block.finish.release();
    suspend(Thread::finished);
  }
}

// Completes the warp-level operations for which every named lane has arrived or exited.
// Returns false if no lane was waiting.
bool release_lanes(Thread* lanes, unsigned n_lanes) {
  unsigned waiting = 0, alive = 0, votes = 0;
  for (unsigned i = 0; i < n_lanes; ++i) {
    waiting |= unsigned(lanes[i].state == Thread::at_warp_barrier) << i;
    alive |= unsigned(lanes[i].state != Thread::finished) << i;
    votes |= unsigned(lanes[i].vote) << i;
  }
  if (!waiting) return false;

  bool progressed = false;
  for (unsigned i = 0; i < n_lanes; ++i) {
    Thread& thread = lanes[i];
    const unsigned partners = thread.mask & alive;
    if (!(waiting >> i & 1) || partners & ~waiting) continue;
    const bool source_takes_part = partners >> thread.source_lane & 1;
    thread.received = source_takes_part ? lanes[thread.source_lane].offered : ~0ul;
    thread.ballot = votes & partners;
    thread.state = Thread::ready;
    progressed = true;
  }
  if (!progressed) {
    abandon_kernel(cudaErrorLaunchFailure, "waits in a warp operation for lanes that never come");
  }
  return true;
}

void run_warp(unsigned warp) {
  Thread* lanes = threads + warp * warp_size;
  const unsigned n_lanes = std::min(warp_size, launch.n_threads - warp * warp_size);
  do {
    unsigned order[warp_size];
    draw_order(order, n_lanes);
    Thread* line[warp_size + 1];
    Thread** end = line;
    for (unsigned i = 0; i < n_lanes; ++i) {
      if (lanes[order[i]].state == Thread::ready) *end++ = &lanes[order[i]];
    }
    if (end == line) return;
    *end = nullptr;
    next_in_line = line;
    pass_on(launch.scheduler);
    meter::settle_warp();
  } while (release_lanes(lanes, n_lanes));
}

// Lets the threads through the barrier. Returns false if all have finished instead.
bool release_block() {
  const Thread* first = nullptr;
  block.n_votes = 0;
  for (Thread* thread = threads; thread < threads + launch.n_threads; ++thread) {
    if (thread->state == Thread::finished) continue;
    if (!first) first = thread;
    if (thread->barrier_line != first->barrier_line) {
      abandon_kernel(cudaErrorLaunchFailure, "has threads waiting at different __syncthreads");
    }
    block.n_votes += thread->vote;
    thread->state = Thread::ready;
  }
  block.n_barriers += 1;
  if (first) meter::count_barrier();
  return first != nullptr;
}

void run_as_fibers() {
  for (; n_started_fibers < launch.n_threads; ++n_started_fibers) {
    threads[n_started_fibers].fiber.restart(thread_main);
  }
  for (unsigned i = 0; i < launch.n_threads; ++i) threads[i].state = Thread::ready;
  const unsigned n_warps = (launch.n_threads + warp_size - 1) / warp_size;
  block.start.release();
  do {
    unsigned order[max_block_threads / warp_size];
    draw_order(order, n_warps);
    std::for_each(order, order + n_warps, run_warp);
  } while (release_block());
  block.finish.acquire();
}

void run_as_calls() {
  unsigned order[max_block_threads];
  draw_order(order, launch.n_threads);
  for (unsigned i = 0; i < launch.n_threads; ++i) {
    thread_index = threads[order[i]].index;
    launch.kernel->run_thread(launch.arguments);
  }
}

void run_block() {
  block.shared_variables.clear();
  block.shared_bytes = launch.dynamic_shared_bytes;
  unsigned char* margin = dynamic_shared + launch.dynamic_shared_bytes;
  unpoison(dynamic_shared, sizeof dynamic_shared);
  memset(dynamic_shared, nan_byte, launch.dynamic_shared_bytes + shared_margin_bytes);
  poison(margin, std::end(dynamic_shared) - margin);

  if (launch.kernel->cooperates || under_tsan() || meter::is_on()) {
    run_as_fibers();
  } else {
    run_as_calls();
  }

  unsigned char common_bits = nan_byte;
  for (size_t i = 0; i < shared_margin_bytes; ++i) common_bits &= margin[i];
  if (common_bits != nan_byte) {
    abandon_kernel(cudaErrorIllegalAddress, "wrote past the end of its dynamic shared memory");
  }
}

Thread& meet_warp(unsigned mask) {
  if (!(mask >> lane() & 1)) {
    abandon_kernel(cudaErrorLaunchFailure, "left the calling lane out of a warp operation's mask");
  }
  running->mask = mask;
  suspend(Thread::at_warp_barrier);
  return *running;
}

}  // namespace

void run_grid(const Kernel& kernel, const char* name, Geometry geometry, void* const* arguments) {
  grid_shape = geometry.grid;
  block_shape = geometry.block;
  launch.kernel = &kernel;
  launch.arguments = arguments;
  launch.n_threads = volume(block_shape);
  launch.dynamic_shared_bytes = geometry.dynamic_shared_bytes;
  launch.scheduler.adopt_caller();
  for (unsigned i = 0; i < launch.n_threads; ++i) threads[i].index = unravel(i, block_shape);
  static std::vector<unsigned> order;  // static, as a local might not survive the jump below
  order.resize(volume(grid_shape));
  draw_order(order.data(), order.size());

  if (sigsetjmp(launch.escape, false)) {
    is_running_kernel = false;
    n_started_fibers = 0;
    fail(launch.error, "kernel %s %s, in block (%u, %u, %u)", name, launch.complaint,
         block_index.x, block_index.y, block_index.z);
  }
  meter::begin_launch(name, order.size());
  is_running_kernel = true;
  for (unsigned flat : order) {
    block_index = unravel(flat, grid_shape);
    run_block();
  }
  is_running_kernel = false;
}

bool inside_kernel() { return is_running_kernel; }

bool is_shared_memory(const void* address) {
  return address >= std::begin(dynamic_shared) && address < std::end(dynamic_shared);
}

void abandon_kernel(cudaError_t code, const char* what_it_did) {
  if (under_asan() || under_tsan()) {  // they cannot follow a jump from one stack to another
    fprintf(stderr, "CUDA stand-in: a kernel %s\n", what_it_did);
    abort();
  }
  launch.error = code;
  launch.complaint = what_it_did;
  siglongjmp(launch.escape, 1);
}

unsigned lane() { return (running - threads) % warp_size; }

unsigned block_barrier(int line, bool vote) {
  Ordering& barrier = block.barriers[block.n_barriers % 2];
  running->barrier_line = line;
  running->vote = vote;
  barrier.release();
  suspend(Thread::at_block_barrier);
  barrier.acquire();
  return block.n_votes;
}

void warp_barrier(unsigned mask) {
  static Ordering orderings[max_block_threads / warp_size];
  Ordering& barrier = orderings[(running - threads) / warp_size];
  barrier.release();
  meet_warp(mask);
  barrier.acquire();
  if (under_tsan()) meet_warp(mask);  // no lane releases again before all have acquired
}

unsigned warp_ballot(unsigned mask, bool vote) {
  running->vote = vote;
  return meet_warp(mask).ballot;
}

unsigned long warp_exchange(unsigned mask, unsigned long bits, unsigned source_lane) {
  running->offered = bits;
  running->source_lane = source_lane;
  return meet_warp(mask).received;
}

bool claim_shared(const volatile void* variable, unsigned long bytes) {
  auto& claimed = block.shared_variables;
  if (!is_running_kernel || std::count(claimed.begin(), claimed.end(), variable)) return false;
  claimed.push_back(variable);
  block.shared_bytes += bytes;
  if (block.shared_bytes - launch.dynamic_shared_bytes > default_shared_bytes ||
      block.shared_bytes > opt_in_shared_bytes) {
    abandon_kernel(cudaErrorLaunchOutOfResources, "uses more shared memory than a block may have");
  }
  memset(const_cast<void*>(variable), nan_byte, bytes);
  return true;
}

void fail_assertion(const char* condition, int line) {
  fprintf(stderr, "CUDA stand-in: line %d: assert(%s) failed\n", line, condition);
  abandon_kernel(cudaErrorAssert, "failed an assertion");
}

}  // namespace stand_in
