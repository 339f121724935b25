// What a thread block does together. Generated kernels are a sequence of calls to these.
// geometry.py chooses every template argument, and barriers.py the barriers between calls.
// The PRELUDE of expressions.py comes first.

constexpr int WARP = 32, QUAD = 4;
// Shared memory begins with a double for each warp, and the panel of weights follows.
constexpr int PANEL_OFFSET = 8 * WARP;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// An operand's lengths and strides. Its memory may hold only the rows from `first_row` on.
struct Shape {
  long long slots, rows, slot_stride, row_stride, first_row;
};

// An operand in global memory.
template <class T>
struct Array {
  T* data;
  Shape shape;

  INLINE T* at(long long slot, long long row = 0) const {
    return data + slot * shape.slot_stride + (row - shape.first_row) * shape.row_stride;
  }
};

template <class T>
struct __align__(16) Quad {
  T at[QUAD];
};

// A variable in shared memory, or spilled to global memory, from its feature START on.
template <class T, int STRIDE, int START = 0>
struct Tile {
  unsigned char* bytes;

  INLINE T& operator()(int r, int c = 0) const { return ((T*)bytes)[r * STRIDE + START + c]; }

  // The type keeps only what alignment depends on, so that more slices can share a routine.
  template <int FEATURE>
  INLINE Tile<T, STRIDE, FEATURE % QUAD> from() const {
    return {bytes + FEATURE / QUAD * QUAD * sizeof(T)};
  }

  // Features c to c + 3, for c a multiple of QUAD. Those from `width` on are arbitrary.
  INLINE Quad<T> quad(int r, int c, int width) const {
    if constexpr (STRIDE % QUAD == 0 && START % QUAD == 0) {
      return *(const Quad<T>*)&(*this)(r, c);
    } else {
      Quad<T> values;
#pragma unroll
      for (int j = 0; j < QUAD; ++j) values.at[j] = (*this)(r, smaller(c + j, width - 1));
      return values;
    }
  }
};

struct Sum {
  template <class T>
  INLINE T operator()(T a, T b) const { return a + b; }
};

struct Max {
  template <class T>
  INLINE T operator()(T a, T b) const { return a > b || a != a ? a : b; }
};

// Gives each of LANES neighbouring threads the same result, in the same order on every run.
template <int LANES, class T, class Op>
INLINE T across_lanes(T value, Op op) {
#pragma unroll
  for (int gap = LANES / 2; gap > 0; gap /= 2) value = op(value, __shfl_xor_sync(~0u, value, gap));
  return value;
}

// threadIdx.x, read afresh. Otherwise the compiler works out every product's addresses before the
// outermost loop, and spills registers to keep them all.
INLINE unsigned fresh_thread_index() {
  unsigned index = threadIdx.x;
#ifdef __CUDACC_VER_MAJOR__  // Only NVIDIA's compiler reads PTX.
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
#endif
  return index;
}

// Term k of sum n, in a matrix of K by N, or of N by K if TRANSPOSED.
template <int K, int N, bool TRANSPOSED, class T>
INLINE T weight(const T* w, int k, int n) {
  return __ldg(w + (TRANSPOSED ? n * K + k : k * N + n));
}

// THREADS threads on tiles of ROWS rows. Rows from `n_rows` on hold arbitrary values.
template <int ROWS, int THREADS>
struct ThreadBlock {
  unsigned char* shared;
  int n_rows;

  // Thread r takes row r.
  template <class F>
  INLINE void each_row(F f) const {
    if (int(threadIdx.x) < n_rows) f(threadIdx.x);
  }

  template <class F>
  INLINE bool any_row(F f) const {
    return __syncthreads_or(int(threadIdx.x) < n_rows && f(threadIdx.x));
  }

  // Neighbouring threads take neighbouring features, which coalesces global memory.
  template <int WIDTH, class F>
  INLINE void each(F f) const {
    // Unrolling a loop of a turn or two gains nothing, and costs registers.
#pragma unroll(ROWS * WIDTH <= 2 * THREADS ? 1 : 4)
    for (int i = threadIdx.x; i < n_rows * WIDTH; i += THREADS) {
      ROWS == 1 ? f(0, i) : f(unsigned(i) / WIDTH, unsigned(i) % WIDTH);
    }
  }

  // LANES threads share each row, and then `reduce` what they have gathered.
  template <int WIDTH, int LANES, class F>
  INLINE void each_by_row(F f) const {
    const int r = threadIdx.x / LANES;
    for (int c = threadIdx.x % LANES; r < n_rows && c < WIDTH; c += LANES) f(r, c);
  }

  template <int LANES, class T, class Op, class Target>
  INLINE void reduce(T value, Op op, Target target) const {
    value = combine<LANES>(value, op);
    const int r = threadIdx.x / LANES;
    if (threadIdx.x % LANES == 0 && r < n_rows) target(r) = value;
  }

  // As across_lanes, for up to the whole block.
  template <int LANES, class T, class Op>
  INLINE T combine(T value, Op op) const {
    if constexpr (LANES <= WARP) {
      return across_lanes<LANES>(value, op);
    } else {
      constexpr int WARPS = LANES / WARP;
      T* of_warp = (T*)shared;
      value = across_lanes<WARP>(value, op);
      __syncthreads();
      if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
      __syncthreads();
      return across_lanes<WARPS>(of_warp[threadIdx.x / LANES * WARPS + threadIdx.x % WARPS], op);
    }
  }

  // epilogue(r, n, sum over k of source(r, k) w(k, n)), for a few rows. Each weight is read once,
  // straight from global memory, and LANES threads share each sum.
  template <int K, int N, bool TRANSPOSED, int LANES, class Source, class T, class F>
  INLINE void direct_product(Source source, const T* w, F epilogue) const {
    const int lane = threadIdx.x % LANES;
#pragma unroll 1
    for (int first = 0; first < N; first += THREADS / LANES) {
      const int n = first + threadIdx.x / LANES;
      T z[ROWS] = {};
      if (n < N) {
#pragma unroll 8
        for (int k = lane; k < K; k += LANES) {
          const T factor = weight<K, N, TRANSPOSED>(w, k, n);
#pragma unroll
          for (int r = 0; r < ROWS; ++r) z[r] += source(r, k) * factor;
        }
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r) z[r] = across_lanes<LANES>(z[r], Sum());
#pragma unroll 1
      for (int r = lane; n < N && r < n_rows; r += LANES) {
        T own = z[0];  // To index z by r would move it out of registers.
#pragma unroll
        for (int i = 1; i < ROWS; ++i) own = i == r ? z[i] : own;
        epilogue(r, n, own);
      }
    }
  }

  // The same for many rows and few sums, which would leave most of a panel's threads idle. LANES
  // threads share each row.
  template <int K, int N, bool TRANSPOSED, int LANES, class Source, class T, class F>
  INLINE void narrow_product(Source source, const T* w, F epilogue) const {
    T z[N] = {};
    each_by_row<K, LANES>([&](int r, int k) {
#pragma unroll
      for (int n = 0; n < N; ++n) z[n] += source(r, k) * weight<K, N, TRANSPOSED>(w, k, n);
    });
    const int r = threadIdx.x / LANES;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      z[n] = across_lanes<LANES>(z[n], Sum());
      if (threadIdx.x % LANES == 0 && r < n_rows) epilogue(r, n, z[n]);
    }
  }

  // The same for many rows and many sums. Weights pass through a panel of DEPTH by WIDTH in shared
  // memory, the next one waiting in registers meanwhile, and a thread holds HEIGHT by QUAD sums.
  // It begins with a barrier.
  template <int K, int N, bool TRANSPOSED, int LANES, int DEPTH, class Source, class T, class F>
  INLINE void staged_product(Source source, const T* w, F epilogue) const {
    const unsigned thread = fresh_thread_index();
    constexpr int WIDTH = QUAD * LANES, LOADS = ceil_div(DEPTH * WIDTH, THREADS);
    constexpr int ROW_LANES = THREADS / LANES < ROWS ? THREADS / LANES : ROWS;
    constexpr int HEIGHT = ROWS / ROW_LANES;
    const Tile<T, WIDTH + QUAD> panel{shared + PANEL_OFFSET};
    // A warp is at most 8 quads across, so that it reads a line of the panel in one access.
    constexpr int ACROSS = LANES < 8 ? LANES : 8, DOWN = THREADS / LANES;
    const int row = thread / ACROSS % DOWN;
    const int column = (thread / (ACROSS * DOWN) * ACROSS + thread % ACROSS) * QUAD;

    // Neighbouring threads load weights that are neighbours in global memory.
    auto each_load = [&](auto f) {
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const unsigned at = thread + i * THREADS;
        if ((i + 1) * THREADS > DEPTH * WIDTH && at >= DEPTH * WIDTH) break;
        TRANSPOSED ? f(i, at % DEPTH, at / DEPTH) : f(i, at / WIDTH, at % WIDTH);
      }
    };
    T next[LOADS];
    auto fetch = [&](int k0, int n0) {
      each_load([&](int i, int k, int n) {
        next[i] = k0 + k < K && n0 + n < N ? weight<K, N, TRANSPOSED>(w, k0 + k, n0 + n) : 0;
      });
    };

    fetch(0, 0);
#pragma unroll 1
    for (int n0 = 0; n0 < N; n0 += WIDTH) {
      T z[HEIGHT][QUAD] = {};
#pragma unroll 1
      for (int k0 = 0; k0 < K; k0 += DEPTH) {
        __syncthreads();
        each_load([&](int i, int k, int n) { panel(k, n) = next[i]; });
        __syncthreads();
        const bool is_last = k0 + DEPTH >= K;
        if (!is_last || n0 + WIDTH < N) fetch(is_last ? 0 : k0 + DEPTH, is_last ? n0 + WIDTH : n0);
        if (row >= ROW_LANES) continue;

        auto add_terms = [&](int k, int n_terms) {
          Quad<T> b[QUAD];
#pragma unroll
          for (int t = 0; t < n_terms; ++t) b[t] = panel.quad(k + t, column, WIDTH);
#pragma unroll
          for (int i = 0; i < HEIGHT; ++i) {
            const Quad<T> a = source.quad(row + i * ROW_LANES, k0 + k, K);
#pragma unroll
            for (int t = 0; t < n_terms; ++t) {
#pragma unroll
              for (int j = 0; j < QUAD; ++j) z[i][j] += a.at[t] * b[t].at[j];
            }
          }
        };
        const int whole = smaller(DEPTH, K / QUAD * QUAD - k0);
#pragma unroll 1
        for (int k = 0; k < whole; k += QUAD) add_terms(k, QUAD);
        if (K % QUAD != 0 && is_last) add_terms(whole, K % QUAD);
      }
#pragma unroll
      for (int i = 0; i < HEIGHT; ++i) {
        const int r = row + i * ROW_LANES;
#pragma unroll
        for (int j = 0; j < QUAD; ++j) {
          const int n = n0 + column + j;
          if (row < ROW_LANES && r < n_rows && (N % WIDTH == 0 || n < N)) epilogue(r, n, z[i][j]);
        }
      }
    }
  }

  // target(r, c) = op over j of source(r, table[c][j]), where entry -1 stands for zero.
  template <int WIDTH, int TERMS, class T, int STRIDE, class Source, class Op>
  INLINE void gather(Tile<T, STRIDE> target, Source source, const long long* table, Op op) const {
    each<WIDTH>([&](int r, int c) {
      T value = 0;
      for (int j = 0; j < TERMS; ++j) {
        const int entry = __ldg(table + c * TERMS + j);
        const T term = entry < 0 ? T(0) : source(r, entry);
        value = j ? op(value, term) : term;
      }
      target(r, c) = value;
    });
  }

  // gradient(n) += sum over rows of delta(r, n).
  template <int N, class Delta, class T>
  INLINE void sum_rows(Delta delta, T* gradient) const {
    for (int n = threadIdx.x; n < N; n += THREADS) {
      T sum = 0;
#pragma unroll (ROWS <= QUAD ? 1 : 8)
      for (int r = 0; r < n_rows; ++r) sum += delta(r, n);
      gradient[n] += sum;
    }
  }

  // gradient(k, n) += sum over rows of source(r, k) delta(r, n), and the bias's after it. A cell
  // of HEIGHT by QUAD sums belongs to the same LANES threads in every call, so there is no race.
  // Its columns are interleaved with its neighbours', which coalesces the gradient.
  template <int K, int N, bool BIAS, int HEIGHT, int LANES, class Source, class Delta, class T>
  INLINE void accumulate(Source source, Delta delta, T* gradient) const {
    // With few rows or tall cells, NVRTC 12.9 spills more with a fresh index than without.
    const unsigned thread = ROWS <= QUAD || HEIGHT > QUAD ? threadIdx.x : fresh_thread_index();
    constexpr int COLUMNS = ceil_div(N, QUAD), CELLS = ceil_div(K, HEIGHT) * COLUMNS;
    // A lane takes TRIP rows at once, in runs so long that the lanes' rows lie in different banks.
    constexpr int TRIP = ROWS <= QUAD ? 1 : 64 / (HEIGHT * sizeof(T));
    constexpr int RUN = ceil_div(8, LANES) < TRIP ? ceil_div(8, LANES) : TRIP;
    const int lane = thread % LANES, whole = n_rows / (TRIP * LANES) * (TRIP * LANES);
    if constexpr (BIAS) sum_rows<N>(delta, gradient + K * N);
#pragma unroll 1
    for (int first = 0; first < CELLS; first += THREADS / LANES) {
      const unsigned cell = first + thread / LANES;
      const int k0 = cell / COLUMNS * HEIGHT, n0 = cell % COLUMNS;
      T sums[HEIGHT][QUAD] = {};
      auto add_row = [&](int r) {
        Quad<T> a[HEIGHT / QUAD];
#pragma unroll
        for (int q = 0; q < HEIGHT / QUAD; ++q) {
          a[q] = source.quad(r, smaller(k0 + q * QUAD, (K - 1) / QUAD * QUAD), K);
        }
#pragma unroll
        for (int j = 0; j < QUAD; ++j) {
          const T d = delta(r, N % QUAD ? smaller(n0 + j * COLUMNS, N - 1) : n0 + j * COLUMNS);
#pragma unroll
          for (int i = 0; i < HEIGHT; ++i) sums[i][j] += a[i / QUAD].at[i % QUAD] * d;
        }
      };
      if (cell < CELLS) {
#pragma unroll 1
        for (int r = lane * RUN; r < whole; r += TRIP * LANES) {
#pragma unroll
          for (int i = 0; i < TRIP; ++i) add_row(r + i / RUN * RUN * LANES + i % RUN);
        }
#pragma unroll 1
        for (int r = whole + lane; r < n_rows; r += LANES) add_row(r);
      }
      auto each_sum = [&](auto f) {
#pragma unroll
        for (int i = 0; i < HEIGHT; ++i) {
#pragma unroll
          for (int j = 0; j < QUAD; ++j) {
            const int n = n0 + j * COLUMNS;
            f(sums[i][j], (k0 + i) * N + n, lane == 0 && k0 + i < K && n < N);
          }
        }
      };
      // All loads go out before the first store, so that their waits overlap.
      each_sum([&](T& sum, int at, bool is_own) {
        sum = across_lanes<LANES>(sum, Sum());
        if (is_own) sum += gradient[at];
      });
      each_sum([&](T& sum, int at, bool is_own) {
        if (is_own) gradient[at] = sum;
      });
    }
  }
};

// One of `n_blocks` blocks that share a single row. Feature c is block c / THREADS % n_blocks's
// in every pass, and what the block reduces is its own part alone.
template <int THREADS>
struct SharingBlock : ThreadBlock<1, THREADS> {
  int block, n_blocks;

  template <int WIDTH, class F>
  INLINE void each(F f) const {
    for (int c = block * THREADS + threadIdx.x; c < WIDTH; c += n_blocks * THREADS) f(0, c);
  }

  // LANES is THREADS, or else at least WIDTH.
  template <int WIDTH, int LANES, class F>
  INLINE void each_by_row(F f) const { each<WIDTH>(f); }
};

// `op` over `count` values, in the first warp's threads.
template <class T, class Op>
INLINE T in_first_warp(const T* values, int count, T identity, Op op) {
  T result = identity;
  for (int i = threadIdx.x; i < count; i += WARP) result = op(result, values[i]);
  return across_lanes<WARP>(result, op);
}

// out[n] = the sum of `count` vectors of length N, for the WARP values of n from `first`. Each of
// WARPS warps sums some of the vectors, and then their sums are added in order.
template <int N, int WARPS, class T>
INLINE void sum_vectors(const T* vectors, int count, int first, T* out, T (*of_warp)[WARP]) {
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, n = first + lane;
  T sum = 0;
#pragma unroll 4
  for (long long i = warp; n < N && i < count; i += WARPS) sum += __ldg(vectors + i * N + n);
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp == 0 && n < N) {
    for (int i = 1; i < WARPS; ++i) sum += of_warp[i][lane];
    out[n] = sum;
  }
}
