// A stack of its own for each CUDA thread, switched without a system call.
#pragma once

namespace stand_in {

class Fiber {
 public:
  // Makes this object stand for the calling thread, so that fibers can switch back to it.
  void adopt_caller();

  // Has the next switch to this fiber call `entry`, which must never return.
  void restart(void (*entry)());

  // Suspends this fiber, which must be the running one, and resumes `next`.
  void switch_to(Fiber& next);

 private:
  void* stack_pointer_ = nullptr;
  char* stack_top_ = nullptr;
  void* tsan_fiber_ = nullptr;
};

}  // namespace stand_in
