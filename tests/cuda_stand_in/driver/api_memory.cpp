// Allocation, copies and fills. Which copies block follows "API synchronization behavior" in the
// CUDA runtime manual; where the manual leaves the choice open, they do not.
#include <cuda.h>

#include <cstdlib>
#include <cstring>

#include "gate.h"
#include "traps.h"

using namespace stand_in;

namespace {

bool reads_pageable_late = false;

struct Copy {
  void* target;
  size_t target_pitch;
  const void* source;
  size_t source_pitch, width, height;

  size_t span(size_t pitch) const { return (height - 1) * pitch + width; }

  void operator()() const {
    for (size_t row = 0; row < height; ++row) {
      memmove(static_cast<char*>(target) + row * target_pitch,
              static_cast<const char*>(source) + row * source_pitch, width);
    }
  }
};

void require_in_bounds(const void* start, size_t bytes, cudaError_t code) {
  if (!is_allocated(start, bytes)) fail(code, "%zu bytes at %p are in no allocation", bytes, start);
}

Work::Kind direction_of(int source, int target, cudaMemcpyKind declared) {
  const cudaMemcpyKind directions[2][2] = {{cudaMemcpyHostToHost, cudaMemcpyHostToDevice},
                                           {cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice}};
  const Work::Kind kinds[2][2] = {{Work::other, Work::h2d}, {Work::d2h, Work::d2d}};
  if (declared != cudaMemcpyDefault && declared != directions[source >= 0][target >= 0]) {
    fail(cudaErrorInvalidValue, "a copy's pointers contradict its direction");
  }
  return kinds[source >= 0][target >= 0];
}

// Reads a pageable source at once, as the driver does into its staging buffer.
std::shared_ptr<char[]> stage(Copy& copy) {
  std::shared_ptr<char[]> staged(new char[copy.width * copy.height]);
  Copy{staged.get(), copy.width, copy.source, copy.source_pitch, copy.width, copy.height}();
  copy.source = staged.get();
  copy.source_pitch = copy.width;
  return staged;
}

void submit_copy(Copy copy, cudaMemcpyKind declared, cudaStream_t handle, bool blocking) {
  if (copy.width == 0 || copy.height == 0) return;
  require(copy.width <= copy.source_pitch && copy.width <= copy.target_pitch,
          cudaErrorInvalidPitchValue);
  Stream& stream = Stream::from_handle(handle);
  const int source = owner_of(copy.source), target = owner_of(copy.target);
  const Work::Kind kind = direction_of(source, target, declared);
  const auto check_bounds = [=](cudaError_t code) {
    if (source != pageable_host) require_in_bounds(copy.source, copy.span(copy.source_pitch), code);
    if (target != pageable_host) require_in_bounds(copy.target, copy.span(copy.target_pitch), code);
  };
  check_bounds(cudaErrorInvalidValue);
  if (stream.capture && (source == pageable_host || target == pageable_host)) {
    stream.capture->invalidate("a copy to or from pageable memory");
  }

  blocking &= kind != Work::d2d;
  counts.sync += blocking;
  if (blocking) stream.fence("a blocking copy").reach();
  const auto staged = source == pageable_host && !reads_pageable_late ? stage(copy) : nullptr;
  const auto run = [=, keep_alive = staged] {
    check_bounds(cudaErrorIllegalAddress);  // a graph can outlive its buffers
    expose(device_bit(source) | device_bit(target));
    copy();
  };
  stream.submit({kind, run, copy.width * copy.height});
  const bool must_finish = target == pageable_host || kind == Work::other || (blocking && !staged);
  if (must_finish && !stream.capture) stream.end().reach();
}

}  // namespace

EXPORT void stand_in_read_pageable_late(bool late) {
  locked([&] {
    finish_all_devices();
    reads_pageable_late = late;
  });
}

// For one line of bytes between pinned memory and a device.
EXPORT CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                                     size_t n_after, const CUDA_MEMCPY3D* p, CUcontext context) {
  const bool up = p->srcMemoryType == CU_MEMORYTYPE_HOST;
  const void* source = up ? p->srcHost : reinterpret_cast<void*>(p->srcDevice);
  void* target = up ? reinterpret_cast<void*>(p->dstDevice) : p->dstHost;
  const size_t bytes = p->WidthInBytes;
  return CUresult(call([&] {
    require(context && p->Height == 1 && p->Depth == 1);
    require(p->dstMemoryType == (up ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST));
    require(owner_of(up ? source : target) == pinned_host);
    const int device = owner_of(up ? target : source);
    require(device >= 0);
    const auto run = [=] {
      require_in_bounds(source, bytes, cudaErrorIllegalAddress);
      require_in_bounds(target, bytes, cudaErrorIllegalAddress);
      expose(device_bit(device));
      memcpy(target, source, bytes);
    };
    *node = graph->add({up ? Work::h2d : Work::d2h, run, bytes}, after, n_after);
  }));
}

EXPORT cudaError_t cudaMalloc(void** start, size_t bytes) {
  return call([&] {
    require_relaxed_captures("cudaMalloc");
    install_traps();
    *start = bytes ? allocate_device(current_device, bytes) : nullptr;
  });
}

EXPORT cudaError_t cudaFree(void* start) {
  if (!start) return call([] {});  // the idiom for starting CUDA
  return cleanup([&] {
    require_relaxed_captures("cudaFree");
    finish_all_devices();
    free_device(start);
  });
}

EXPORT cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  return call([&] {
    require_relaxed_captures("cudaHostAlloc");
    require(posix_memalign(start, 4096, bytes) == 0, cudaErrorMemoryAllocation);
    memset(*start, nan_byte, bytes);
    pin(*start, bytes);
  });
}

EXPORT cudaError_t cudaFreeHost(void* start) {
  return cleanup([&] {
    if (!start) return;
    require_relaxed_captures("cudaFreeHost");
    finish_all_devices();
    unpin(start);
    free(start);
  });
}

EXPORT cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  return call([&] { pin(start, bytes); });
}

EXPORT cudaError_t cudaHostUnregister(void* start) {
  return cleanup([&] {
    finish_all_devices();
    unpin(start);
  });
}

EXPORT cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return call([&] {
    *available = free_bytes(current_device);
    *total = settings.memory_bytes;
  });
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* address) {
  return inquiry([&] {
    const int owner = owner_of(address);
    if (owner >= 0) {
      *attributes = {cudaMemoryTypeDevice, owner, address, nullptr};
    } else if (owner == pinned_host) {
      *attributes = {cudaMemoryTypeHost, current_device, address, address};
    } else {
      *attributes = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId, nullptr, address};
    }
  });
}

EXPORT cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                                     size_t source_pitch, size_t width, size_t height,
                                     cudaMemcpyKind kind, cudaStream_t stream) {
  const Copy copy{target, target_pitch, source, source_pitch, width, height};
  return call([&] { submit_copy(copy, kind, stream, /*blocking=*/false); });
}

EXPORT cudaError_t cudaMemcpy2D(void* target, size_t target_pitch, const void* source,
                                size_t source_pitch, size_t width, size_t height,
                                cudaMemcpyKind kind) {
  const Copy copy{target, target_pitch, source, source_pitch, width, height};
  return call([&] { submit_copy(copy, kind, cudaStreamLegacy, /*blocking=*/true); });
}

EXPORT cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes,
                                   cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(target, bytes, source, bytes, bytes, 1, kind, stream);
}

EXPORT cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpy2D(target, bytes, source, bytes, bytes, 1, kind);
}

EXPORT cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes,
                                       cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
}

// Unlike any other copy, this one is ordered with all the work of both devices.
EXPORT cudaError_t cudaMemcpyPeer(void* target, int, const void* source, int, size_t bytes) {
  return call([&] {
    finish_all_devices();
    submit_copy({target, bytes, source, bytes, bytes, 1}, cudaMemcpyDeviceToDevice,
                cudaStreamLegacy, /*blocking=*/false);
    finish_all_devices();
  });
}

EXPORT cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
  return call([&] {
    if (bytes == 0) return;
    require_in_bounds(start, bytes, cudaErrorInvalidValue);
    const auto run = [=] {
      require_in_bounds(start, bytes, cudaErrorIllegalAddress);
      expose(device_bit(owner_of(start)));
      memset(start, value, bytes);
    };
    Stream::from_handle(stream).submit({Work::other, run});
  });
}

EXPORT cudaError_t cudaMemset(void* start, int value, size_t bytes) {
  return cudaMemsetAsync(start, value, bytes, cudaStreamLegacy);
}
