// What the Python package uses to set the stand-in up, read its counts and inject faults.
#include "gate.h"

using namespace stand_in;

EXPORT Settings* stand_in_settings() { return &settings; }
EXPORT Counts* stand_in_counts() { return &counts; }
EXPORT MatmulMode* stand_in_last_matmul() { return &last_matmul; }

EXPORT void stand_in_limit_memory(size_t bytes) {
  locked([&] { faults.memory_limit = bytes; });
}

EXPORT void stand_in_fail_now(cudaError_t code) {
  locked([&] { faults.sticky = code; });
}

EXPORT void stand_in_fail_at_launch(cudaError_t code, long nth) {
  locked([&] {
    faults.planned = code;
    faults.launches_until_planned = nth;
  });
}

// The rest first finish the queued work, which was submitted under the old faults.

EXPORT void stand_in_corrupt_kernels(const char* name_contains) {
  locked([&] {
    finish_all_devices();
    faults.corrupt_kernels = name_contains;
  });
}

EXPORT void stand_in_corrupt_matmul() {
  locked([] {
    finish_all_devices();
    faults.corrupt_matmul = true;
  });
}

EXPORT void stand_in_clear_faults() {
  locked([] {
    finish_all_devices();
    faults = {};
  });
}
