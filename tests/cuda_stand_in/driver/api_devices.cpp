// Devices, contexts, versions and the names of errors.
#include <cuda.h>

#include <cstring>

#include "../device/abi.h"
#include "gate.h"

using namespace stand_in;

namespace {

void require_device(int device) {
  require(device >= 0 && device < n_visible_devices(), cudaErrorInvalidDevice);
}

// A small Ampere card.
cudaDeviceProp properties_of(int device) {
  require_device(device);
  cudaDeviceProp p = {};
  strcpy(p.name, "CUDA stand-in (not a GPU)");
  memcpy(p.uuid.bytes, "cuda-stand-in-", 14);
  p.uuid.bytes[14] = char('0' + device);
  p.pciBusID = device + 1;
  p.major = 8;
  p.minor = 6;
  p.multiProcessorCount = multiprocessors;
  p.clockRate = p.memoryClockRate = 1'000'000;
  p.memoryBusWidth = 128;
  p.l2CacheSize = 2 << 20;
  p.totalGlobalMem = settings.memory_bytes;
  p.totalConstMem = 64 << 10;
  p.warpSize = warp_size;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = max_block_threads;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = 1536;
  p.maxBlocksPerMultiProcessor = 16;
  p.regsPerBlock = p.regsPerMultiprocessor = 64 << 10;
  p.sharedMemPerBlock = default_shared_bytes;
  p.sharedMemPerBlockOptin = opt_in_shared_bytes;
  p.reservedSharedMemPerBlock = 1 << 10;
  p.sharedMemPerMultiprocessor = p.sharedMemPerBlockOptin + p.reservedSharedMemPerBlock;
  p.singleToDoublePrecisionPerfRatio = 64;
  p.asyncEngineCount = 2;
  p.unifiedAddressing = p.canMapHostMemory = p.concurrentKernels = p.hostRegisterSupported = 1;
  return p;
}

int attribute_of(const cudaDeviceProp& p, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrAsyncEngineCount: return p.asyncEngineCount;
    case cudaDevAttrCanMapHostMemory: return p.canMapHostMemory;
    case cudaDevAttrClockRate: return p.clockRate;
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrComputeCapabilityMinor: return p.minor;
    case cudaDevAttrConcurrentKernels: return p.concurrentKernels;
    case cudaDevAttrGlobalMemoryBusWidth: return p.memoryBusWidth;
    case cudaDevAttrHostRegisterSupported: return p.hostRegisterSupported;
    case cudaDevAttrL2CacheSize: return p.l2CacheSize;
    case cudaDevAttrMaxBlockDimX: return p.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return p.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return p.maxThreadsDim[2];
    case cudaDevAttrMaxBlocksPerMultiprocessor: return p.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return p.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return p.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return p.maxGridSize[2];
    case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return p.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMemoryClockRate: return p.memoryClockRate;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrPciBusId: return p.pciBusID;
    case cudaDevAttrReservedSharedMemoryPerBlock: return p.reservedSharedMemPerBlock;
    case cudaDevAttrSingleToDoublePrecisionPerfRatio: return p.singleToDoublePrecisionPerfRatio;
    case cudaDevAttrTotalConstantMemory: return p.totalConstMem;
    case cudaDevAttrUnifiedAddressing: return p.unifiedAddressing;
    case cudaDevAttrWarpSize: return p.warpSize;
    default: return 0;
  }
}

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(intptr_t(device) + 1); }

// The driver API numbers these errors as the runtime API does.
const char* name_of(CUresult error) {
#define NAME(error) \
  case error: return #error
  switch (error) {
    NAME(CUDA_SUCCESS);
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_NOT_INITIALIZED);
    NAME(CUDA_ERROR_NO_DEVICE);
    NAME(CUDA_ERROR_INVALID_IMAGE);
    NAME(CUDA_ERROR_ECC_UNCORRECTABLE);
    NAME(CUDA_ERROR_INVALID_HANDLE);
    NAME(CUDA_ERROR_NOT_FOUND);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    NAME(CUDA_ERROR_LAUNCH_TIMEOUT);
    NAME(CUDA_ERROR_ASSERT);
    NAME(CUDA_ERROR_MISALIGNED_ADDRESS);
    NAME(CUDA_ERROR_LAUNCH_FAILED);
    NAME(CUDA_ERROR_NOT_SUPPORTED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    default: return "CUDA_ERROR_UNKNOWN";
  }
#undef NAME
}

}  // namespace

EXPORT cudaError_t cudaDriverGetVersion(int* version) {
  *version = settings.has_driver ? CUDA_VERSION : 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetLastError() {
  return locked(raise_sticky_error);
}

EXPORT cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return inquiry([&] { *count = n_visible_devices(); });
}

EXPORT cudaError_t cudaGetDevice(int* device) {
  return inquiry([&] { *device = current_device; });
}

EXPORT cudaError_t cudaSetDevice(int device) {
  return inquiry([&] {
    require_device(device);
    current_device = device;
  });
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return inquiry([&] { *properties = properties_of(device); });
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return inquiry([&] { *value = attribute_of(properties_of(device), attribute); });
}

EXPORT cudaError_t cudaDeviceGetPCIBusId(char* text, int capacity, int device) {
  return inquiry([&] {
    const int bus = properties_of(device).pciBusID;
    snprintf(text, capacity, "0000:%02x:00.0", bus);
  });
}

EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  return inquiry([&] { *can_access = false; });
}

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
  return CUresult(inquiry([&] { *context = context_of(current_device); }));
}

EXPORT CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
  return CUresult(cudaSetDevice(int(reinterpret_cast<intptr_t>(context)) - 1));
}

EXPORT CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return CUresult(inquiry([&] { *context = context_of(Stream::from_handle(stream).device); }));
}

EXPORT CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = name_of(error);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "raised by the CUDA stand-in";
  return CUDA_SUCCESS;
}
