// The ways into the driver. Each takes the lock, runs a body, and returns the error it raised.
#pragma once

#include "memory.h"
#include "process.h"
#include "streams.h"

namespace stand_in {

// Starts CUDA if need be, and raises if this process cannot have it.
void require_started();
int n_visible_devices();

template <class Body>
cudaError_t locked(Body body) {
  std::lock_guard lock(driver_mutex);
  cudaError_t status = cudaSuccess;
  try {
    body();
  } catch (Error error) {
    status = error.code;
  }
  expose(0);
  return status;
}

// For questions about the hardware, which are answered even after a sticky error.
template <class Body>
cudaError_t inquiry(Body body) {
  return locked([&] {
    require_started();
    body();
  });
}

// For ordinary calls.
template <class Body>
cudaError_t call(Body body) {
  return inquiry([&] {
    raise_sticky_error();
    body();
    raise_sticky_error();
  });
}

// For what destructors call: it still works after a sticky error and does nothing in a forked
// child, so that the one fault under test is not buried in "Exception ignored" reports.
template <class Body>
cudaError_t cleanup(Body body) {
  const cudaError_t status = inquiry(body);
  return status == cudaErrorInitializationError ? cudaSuccess : status;
}

}  // namespace stand_in
