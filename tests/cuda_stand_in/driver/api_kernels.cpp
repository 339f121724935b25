// Modules and launches. A module's "image" is the path of a shared object that g++ has built.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "gate.h"
#include "grid.h"

using namespace stand_in;

struct CUfunc_st {
  const Kernel* kernel;
  std::string name;
  int device;
  int max_dynamic_shared_bytes = default_shared_bytes;
};

struct CUmod_st {
  void* library;
  int device;
  std::map<std::string, CUfunc_st> functions = {};
};

namespace {

// A launch with its own copy of the arguments, since it runs after the caller's are gone.
class Launch {
 public:
  Launch(const CUfunc_st& function, Geometry geometry, void** arguments)
      : function_(function), geometry_(geometry) {
    for (const Parameter* parameter = function.kernel->parameters; parameter->bytes; ++parameter) {
      const char* value = static_cast<const char*>(*arguments++);
      values_.emplace_back(value, value + parameter->bytes);
    }
  }

  void operator()() {
    std::vector<void*> arguments;
    for (size_t i = 0; i < values_.size(); ++i) {
      arguments.push_back(values_[i].data());
      if (void* pointer = pointer_at(i)) require_reachable(function_.device, pointer, 0, name());
    }
    expose(device_bit(function_.device));
    run_grid(*function_.kernel, name(), geometry_, arguments.data());
    if (is_to_be_corrupted()) corrupt_outputs();
  }

 private:
  const char* name() const { return function_.name.c_str(); }
  Parameter::Kind kind_at(size_t i) const { return function_.kernel->parameters[i].kind; }

  void* pointer_at(size_t i) const {
    void* pointer = nullptr;
    if (kind_at(i) != Parameter::value) memcpy(&pointer, values_[i].data(), sizeof pointer);
    return pointer;
  }

  bool is_to_be_corrupted() const {
    return faults.corrupt_kernels && !function_.kernel->made_by_cupy &&
           function_.name.find(*faults.corrupt_kernels) != std::string::npos;
  }

  template <class T>
  static void corrupt(void* output) {
    if (is_allocated(output, sizeof(T))) *static_cast<T*>(output) += 1;
  }

  void corrupt_outputs() const {
    for (size_t i = 0; i < values_.size(); ++i) {
      if (kind_at(i) == Parameter::float_output) corrupt<float>(pointer_at(i));
      if (kind_at(i) == Parameter::double_output) corrupt<double>(pointer_at(i));
    }
  }

  CUfunc_st function_;
  Geometry geometry_;
  std::vector<std::vector<char>> values_;
};

void require_launchable(const CUfunc_st& function, Geometry geometry) {
  const auto [grid, block, shared_bytes] = geometry;
  const char* name = function.name.c_str();
  if (function.device != current_device) {
    fail(cudaErrorInvalidResourceHandle, "%s was loaded on device %d but device %d is current",
         name, function.device, current_device);
  }
  if (!volume(grid) || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    fail(cudaErrorInvalidValue, "%s cannot have a grid of (%u, %u, %u)", name, grid.x, grid.y,
         grid.z);
  }
  const unsigned max_threads = std::min<unsigned>(function.kernel->max_threads, max_block_threads);
  if (!volume(block) || volume(block) > max_threads || block.z > 64) {
    fail(cudaErrorInvalidValue, "%s cannot have a block of (%u, %u, %u); its limit is %u threads",
         name, block.x, block.y, block.z, max_threads);
  }
  if (shared_bytes > unsigned(function.max_dynamic_shared_bytes)) {
    fail(cudaErrorInvalidValue, "%s asks for %u bytes of shared memory but may have %d", name,
         shared_bytes, function.max_dynamic_shared_bytes);
  }
}

int attribute_of(const CUfunc_st& function, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return function.kernel->max_threads;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function.max_dynamic_shared_bytes;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return 32;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return 86;
    default: return 0;
  }
}

}  // namespace

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
  return CUresult(call([&] {
    if (!library) fail(cudaErrorInvalidKernelImage, "%s", dlerror());
    *module = new CUmod_st{library, current_device};
  }));
}

// The library stays loaded, as queued work and graphs may still call into it.
EXPORT CUresult cuModuleUnload(CUmodule module) {
  return CUresult(cleanup([&] { delete module; }));
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* symbol = dlsym(module->library, (std::string("stand_in_kernel_") + name).c_str());
  return CUresult(call([&] {
    require(symbol, cudaErrorSymbolNotFound);
    const CUfunc_st found{static_cast<const Kernel*>(symbol), name, module->device};
    *function = &module->functions.emplace(name, found).first->second;
  }));
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute,
                                   CUfunction function) {
  return CUresult(call([&] { *value = attribute_of(*function, attribute); }));
}

EXPORT CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return CUresult(call([&] {
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
    require(value >= 0 && value <= opt_in_shared_bytes);
    function->max_dynamic_shared_bytes = value;
  }));
}

// Registers are unknown here, so only threads and shared memory limit the answer.
EXPORT CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* n_blocks, CUfunction,
                                                            int n_threads, size_t shared_bytes) {
  return CUresult(call([&] {
    require(n_threads > 0);
    const int by_shared = (opt_in_shared_bytes + 1024) / (shared_bytes + 1024);
    *n_blocks = std::min({16, 1536 / n_threads, by_shared});
  }));
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                               unsigned grid_z, unsigned block_x, unsigned block_y,
                               unsigned block_z, unsigned shared_bytes, CUstream handle,
                               void** arguments, void**) {
  const Geometry geometry{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes};
  return CUresult(call([&] {
    require_launchable(*function, geometry);
    Stream& stream = Stream::from_handle(handle);
    stream.require_current_device();
    stream.submit({Work::kernel, Launch(*function, geometry, arguments)});
  }));
}

#undef cuGraphAddKernelNode  // the header adds a version to the name that the hooks look for
EXPORT CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                                     size_t n_after, const CUDA_KERNEL_NODE_PARAMS* p) {
  const Geometry geometry{{p->gridDimX, p->gridDimY, p->gridDimZ},
                          {p->blockDimX, p->blockDimY, p->blockDimZ},
                          p->sharedMemBytes};
  return CUresult(call([&] {
    require_launchable(*p->func, geometry);
    *node = graph->add({Work::kernel, Launch(*p->func, geometry, p->kernelParams)}, after, n_after);
  }));
}
