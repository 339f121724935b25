// Kernels for the stand-in's own tests; some are wrong on purpose.

struct Affine {
  float scale;
  double shift;
  long long n;
};

__device__ __forceinline__ float warp_sum(float x) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2) x += __shfl_down_sync(0xffffffffu, x, step);
  return x;
}

__device__ __noinline__ double shifted(double x, const Affine& map) { return x + map.shift; }

// out[block] = scale * sum(x[block, :]) + shift, or NaN if the row has a negative number.
extern "C" __global__ void __launch_bounds__(128, 2)
    row_sums(const float* __restrict__ x, double* __restrict__ out, Affine map) {
  extern __shared__ __align__(16) unsigned char scratch[];
  float* partial = reinterpret_cast<float*>(scratch);
  const float4 v = __ldg(reinterpret_cast<const float4*>(x + blockIdx.x * map.n) + threadIdx.x);
  const float sum = warp_sum(v.x + v.y + v.z + v.w);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  const bool negative = __syncthreads_or(fminf(fminf(v.x, v.y), fminf(v.z, v.w)) < 0);
  if (threadIdx.x >= 32) return;
  float total = partial[threadIdx.x % 4];
  total += __shfl_xor_sync(0xffffffffu, total, 1);
  total += __shfl_xor_sync(0xffffffffu, total, 2);
  if (threadIdx.x == 0) {
    out[blockIdx.x] = negative ? __longlong_as_double(-1) : shifted(map.scale * total, map);
  }
}

extern "C" __global__ void functions(float* out, float x) {
  const float results[] = {expf(x), expm1f(x),  log1pf(x),        tanhf(x),    erfcf(x),
                           sinf(x), rsqrtf(x),  copysignf(x, -1), fmaf(x, x, x),
                           float(isfinite(__int_as_float(0x7f800000)))};
  out[threadIdx.x] = results[threadIdx.x];
}

// Overruns x by one element when n is its length plus one.
extern "C" __global__ void add_one(float* x, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] += 1;
}

extern "C" __global__ void copy(const float* from, float* to) {
  to[threadIdx.x] = from[threadIdx.x];
}

// Each thread reads what the one before it wrote. Without the barrier that is a race, although in
// the natural order of threads the result is right.
extern "C" __global__ void shift(float* out, int with_barrier) {
  __shared__ float line[64];
  line[threadIdx.x] = threadIdx.x;
  if (with_barrier) __syncthreads();
  out[threadIdx.x] = line[threadIdx.x ? threadIdx.x - 1 : 0];
}

extern "C" __global__ void read_fresh_shared(float* out) {
  __shared__ __align__(16) float tile[2][2], flag;
  extern __shared__ float dynamic[];
  out[blockIdx.x] = isnan(tile[1][1]) && isnan(flag) && isnan(dynamic[0]);
  tile[1][1] = flag = dynamic[0] = 0;
}

extern "C" __global__ void write_shared(int position) {
  extern __shared__ float dynamic[];
  dynamic[position] = 0;
}

extern "C" __global__ void divergent_barrier() {
  if (threadIdx.x < 32) __syncthreads();
  __syncthreads();
}

struct Hidden {
  float* pointer;
};

extern "C" __global__ void write_through(Hidden hidden) { *hidden.pointer = 0; }
