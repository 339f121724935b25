#include "fiber.h"

#include <sys/mman.h>

#include "process.h"
#include "sanitizers.h"

#ifndef __x86_64__
#error "The CUDA stand-in switches stacks in x86-64 assembly; port switch_stacks to go on."
#endif

// Saves the System V callee-saved registers on this stack and restores them from the other.
extern "C" void switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .type switch_stacks, @function
switch_stacks:
  .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
  .endr
  ret
  .popsection
)");

namespace stand_in {
namespace {

constexpr int saved_registers = 6;
constexpr size_t stack_bytes = 512 << 10;  // CUDA's limit on a thread's local memory
constexpr size_t stack_guard_bytes = 4096;
constexpr unsigned tsan_switch_without_ordering = 1;

char* map_stack() {
  void* start = mmap(nullptr, stack_guard_bytes + stack_bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (start == MAP_FAILED) fail(cudaErrorLaunchOutOfResources, "no memory for a thread's stack");
  mprotect(start, stack_guard_bytes, PROT_NONE);
  return static_cast<char*>(start) + stack_guard_bytes + stack_bytes;
}

// Stacks that all began on a page boundary would compete for the same few cache sets.
size_t next_stagger() {
  static size_t n_stacks = 0;
  return n_stacks++ * 5 % 64 * 64;
}

}  // namespace

void Fiber::adopt_caller() {
  if (under_tsan()) tsan_fiber_ = __tsan_get_current_fiber();
}

void Fiber::restart(void (*entry)()) {
  if (stack_top_) {
    unpoison(stack_top_ - stack_bytes, stack_bytes);  // abandoned frames leave their red zones
  } else {
    stack_top_ = map_stack();
    if (under_tsan()) tsan_fiber_ = __tsan_create_fiber(0);
  }
  void** frame = reinterpret_cast<void**>(stack_top_ - next_stagger());
  *--frame = nullptr;  // entry's return address, where unwinders stop
  *--frame = reinterpret_cast<void*>(entry);
  stack_pointer_ = frame - saved_registers;
}

void Fiber::switch_to(Fiber& next) {
  if (under_tsan()) __tsan_switch_to_fiber(next.tsan_fiber_, tsan_switch_without_ordering);
  switch_stacks(&stack_pointer_, next.stack_pointer_);
}

}  // namespace stand_in
