// The part of cuBLAS that CuPy's matmul and dot reach, in float32 and float64.
#include <library_types.h>

#include <algorithm>

#include "gate.h"

using namespace stand_in;

namespace {

// From cublas_api.h, which comes only with the cuBLAS wheel.
enum Status { success = 0, not_initialized = 1, invalid_value = 7, failed = 13, unsupported = 15 };
enum ComputeType { compute_32f = 68, compute_32f_pedantic = 69, compute_64f = 70 };
constexpr int tensor_op_math = 1, tf32_tensor_op_math = 3, default_algorithm = -1;

struct Handle {
  int device;
  cudaStream_t stream = nullptr;
  int math_mode = 0;
  int scalars_on_device = false;
};

// A batch of column-major matrices, given by a stride or by a table of pointers on the device.
struct Operand {
  const void* start;
  int leading;
  int transposed = false;
  long long stride = 0;
  bool is_table = false;

  template <class T>
  T* matrix(int index, int n_rows, int n_cols, int device) const {
    if (transposed) std::swap(n_rows, n_cols);
    if (is_table) require_reachable(device, start, (index + 1) * sizeof(T*), "cuBLAS");
    const T* first = is_table ? static_cast<T* const*>(start)[index]
                              : static_cast<const T*>(start) + index * stride;
    if (n_rows && n_cols) {
      const size_t n_spanned = size_t(n_cols - 1) * leading + n_rows;
      require_reachable(device, first, n_spanned * sizeof(T), "cuBLAS");
    }
    return const_cast<T*>(first);
  }
};

// C = alpha op(A) op(B) + beta C, where op(A) is m by k and op(B) is k by n.
struct Gemm {
  int m, n, k;
  const void *alpha, *beta;
  Operand a, b, c;
  int n_batches = 1;
};

// TF32 keeps 10 of float32's 23 mantissa bits.
float to_tf32(float x) {
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, x) & ~0x1fffu);
}

double to_tf32(double x) { return x; }

// op(X) as a dense column-major matrix.
template <class T>
std::vector<T> pack(const Operand& operand, int index, int n_rows, int n_cols, int device,
                    bool tf32) {
  const T* x = operand.matrix<T>(index, n_rows, n_cols, device);
  const size_t row_step = operand.transposed ? operand.leading : 1;
  const size_t col_step = operand.transposed ? 1 : operand.leading;
  std::vector<T> packed(size_t(n_rows) * n_cols);
  T* next = packed.data();
  for (int j = 0; j < n_cols; ++j) {
    for (int i = 0; i < n_rows; ++i) *next++ = x[i * row_step + j * col_step];
  }
  if (tf32) {
    for (T& element : packed) element = to_tf32(element);
  }
  return packed;
}

template <class T>
void multiply(const Gemm& gemm, T alpha, T beta, int device, bool tf32) {
  const size_t m = gemm.m, n = gemm.n, k = gemm.k;
  expose(device_bit(device));
  std::vector<T> column(m);
  for (int batch = 0; batch < gemm.n_batches; ++batch) {
    const auto a = pack<T>(gemm.a, batch, m, k, device, tf32);
    const auto b = pack<T>(gemm.b, batch, k, n, device, tf32);
    T* c = gemm.c.matrix<T>(batch, m, n, device);
    for (size_t j = 0; j < n; ++j, c += gemm.c.leading) {
      std::fill(column.begin(), column.end(), T(faults.corrupt_matmul));
      for (size_t p = 0; p < k; ++p) {
        const T factor = b[j * k + p];
#pragma omp simd
        for (size_t i = 0; i < m; ++i) column[i] += a[p * m + i] * factor;
      }
      for (size_t i = 0; i < m; ++i) c[i] = alpha * column[i] + (beta ? beta * c[i] : 0);
    }
  }
}

Status status_of(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return success;
    case cudaErrorInvalidValue: return invalid_value;
    case cudaErrorNotSupported: return unsupported;
    case cudaErrorInitializationError: return not_initialized;
    default: return failed;
  }
}

bool permits_tf32(int compute_type, int math_mode) {
  if (compute_type == compute_32f_pedantic || compute_type == CUDA_R_64F) return false;
  const bool plain = compute_type == compute_32f || compute_type == CUDA_R_32F;
  return !plain || math_mode == tensor_op_math || math_mode == tf32_tensor_op_math;
}

template <class T>
Status submit_gemm(Handle* handle, Gemm gemm,
                   int compute_type = sizeof(T) == 4 ? compute_32f : compute_64f,
                   int algorithm = default_algorithm) {
  return status_of(call([&] {
    const auto& [m, n, k, alpha, beta, a, b, c, n_batches] = gemm;
    require(m >= 0 && n >= 0 && k >= 0 && n_batches >= 0);
    require(a.leading >= std::max(1, a.transposed ? k : m));
    require(b.leading >= std::max(1, b.transposed ? n : k));
    require(c.leading >= std::max(1, m));
    require(!handle->scalars_on_device, cudaErrorNotSupported);
    require(handle->device == current_device, cudaErrorInvalidDevice);
    Stream& stream = Stream::from_handle(handle->stream);
    stream.require_current_device();

    const bool tf32 = sizeof(T) == 4 && permits_tf32(compute_type, handle->math_mode);
    counts.tf32_matmul += tf32;
    last_matmul = {compute_type, handle->math_mode, algorithm};
    stream.submit({Work::matmul, std::bind(multiply<T>, gemm, *static_cast<const T*>(alpha),
                                           *static_cast<const T*>(beta), handle->device, tf32)});
  }));
}

Status submit_typed_gemm(Handle* handle, Gemm gemm, cudaDataType a, cudaDataType b, cudaDataType c,
                         int compute_type, int algorithm) {
  if (a != c || b != c) return unsupported;
  if (c == CUDA_R_32F) return submit_gemm<float>(handle, gemm, compute_type, algorithm);
  if (c == CUDA_R_64F) return submit_gemm<double>(handle, gemm, compute_type, algorithm);
  return unsupported;
}

}  // namespace

EXPORT Status cublasCreate(Handle** handle) {
  return call([&] { *handle = new Handle{current_device}; }) ? not_initialized : success;
}

EXPORT Status cublasDestroy(Handle* handle) {
  delete handle;
  return success;
}

EXPORT Status cublasGetVersion(Handle*, int* version) {
  *version = 120901;
  return success;
}

#define HANDLE_PROPERTY(Name, member)                                               \
  EXPORT Status cublasSet##Name(Handle* handle, decltype(Handle::member) value) {   \
    handle->member = value;                                                         \
    return success;                                                                 \
  }                                                                                 \
  EXPORT Status cublasGet##Name(Handle* handle, decltype(Handle::member)* value) {  \
    *value = handle->member;                                                        \
    return success;                                                                 \
  }

HANDLE_PROPERTY(Stream, stream)                  // cublasSetStream, cublasGetStream
HANDLE_PROPERTY(MathMode, math_mode)             // cublasSetMathMode, cublasGetMathMode
HANDLE_PROPERTY(PointerMode, scalars_on_device)  // cublasSetPointerMode, cublasGetPointerMode

EXPORT Status cublasGemmStridedBatchedEx(Handle* handle, int a_op, int b_op, int m, int n, int k,
                                         const void* alpha, const void* a, cudaDataType a_type,
                                         int lda, long long a_stride, const void* b,
                                         cudaDataType b_type, int ldb, long long b_stride,
                                         const void* beta, void* c, cudaDataType c_type, int ldc,
                                         long long c_stride, int n_batches, int compute_type,
                                         int algorithm) {
  const Gemm gemm{m, n, k, alpha, beta, {a, lda, a_op, a_stride}, {b, ldb, b_op, b_stride},
                  {c, ldc, false, c_stride}, n_batches};
  return submit_typed_gemm(handle, gemm, a_type, b_type, c_type, compute_type, algorithm);
}

EXPORT Status cublasGemmBatchedEx(Handle* handle, int a_op, int b_op, int m, int n, int k,
                                  const void* alpha, const void* a, cudaDataType a_type, int lda,
                                  const void* b, cudaDataType b_type, int ldb, const void* beta,
                                  void* c, cudaDataType c_type, int ldc, int n_batches,
                                  int compute_type, int algorithm) {
  const Gemm gemm{m, n, k, alpha, beta, {a, lda, a_op, 0, true}, {b, ldb, b_op, 0, true},
                  {c, ldc, false, 0, true}, n_batches};
  return submit_typed_gemm(handle, gemm, a_type, b_type, c_type, compute_type, algorithm);
}

EXPORT Status cublasGemmEx(Handle* handle, int a_op, int b_op, int m, int n, int k,
                           const void* alpha, const void* a, cudaDataType a_type, int lda,
                           const void* b, cudaDataType b_type, int ldb, const void* beta, void* c,
                           cudaDataType c_type, int ldc, int compute_type, int algorithm) {
  const Gemm gemm{m, n, k, alpha, beta, {a, lda, a_op}, {b, ldb, b_op}, {c, ldc}};
  return submit_typed_gemm(handle, gemm, a_type, b_type, c_type, compute_type, algorithm);
}

#define TYPED_GEMMS(T, plain, batched, strided)                                                   \
  EXPORT Status plain(Handle* handle, int a_op, int b_op, int m, int n, int k, const T* alpha,    \
                      const T* a, int lda, const T* b, int ldb, const T* beta, T* c, int ldc) {   \
    return submit_gemm<T>(handle,                                                                 \
                          {m, n, k, alpha, beta, {a, lda, a_op}, {b, ldb, b_op}, {c, ldc}});      \
  }                                                                                               \
  EXPORT Status batched(Handle* handle, int a_op, int b_op, int m, int n, int k, const T* alpha,  \
                        const T* const* a, int lda, const T* const* b, int ldb, const T* beta,    \
                        T* const* c, int ldc, int n_batches) {                                    \
    return submit_gemm<T>(handle, {m, n, k, alpha, beta, {a, lda, a_op, 0, true},                 \
                                   {b, ldb, b_op, 0, true}, {c, ldc, false, 0, true}, n_batches}); \
  }                                                                                               \
  EXPORT Status strided(Handle* handle, int a_op, int b_op, int m, int n, int k, const T* alpha,  \
                        const T* a, int lda, long long a_stride, const T* b, int ldb,             \
                        long long b_stride, const T* beta, T* c, int ldc, long long c_stride,     \
                        int n_batches) {                                                          \
    return submit_gemm<T>(handle, {m, n, k, alpha, beta, {a, lda, a_op, a_stride},                \
                                   {b, ldb, b_op, b_stride}, {c, ldc, false, c_stride},           \
                                   n_batches});                                                   \
  }

TYPED_GEMMS(float, cublasSgemm, cublasSgemmBatched, cublasSgemmStridedBatched)
TYPED_GEMMS(double, cublasDgemm, cublasDgemmBatched, cublasDgemmStridedBatched)
