// A gradient as products over stored rows, which deferral.py plans. thread_block.cuh comes first.

struct Term {
  int row_set, source, delta;
};

struct Piece {
  int first_patch, start, n_in, n_out, first_term, stop_term;
};

// SIDE by SIDE sums of a piece, from input k0 and output n0, held by 16 by 16 threads.
template <class T, int SIDE, int DEPTH>
struct Patch {
  static constexpr int LANES = 16, THREADS = LANES * LANES, GAP = LANES * QUAD, QUADS = SIDE / GAP;
  static constexpr int LOADS = DEPTH * SIDE / THREADS;
  using Panel = Tile<T, SIDE>;

  Piece piece;
  int k0, n0;
  T sums[QUADS * QUAD][QUADS * QUAD];

  // The first input and output of this thread's sums. Its other quads follow at each GAP.
  INLINE static int down() { return threadIdx.x / LANES * QUAD; }
  INLINE static int across() { return threadIdx.x % LANES * QUAD; }

  // This thread's part of DEPTH rows from `row`, with zeros beyond the edges. Null is all ones.
  INLINE static void fetch(T* next, const T* rows, int width, int first, int row, int stop) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int r = row + threadIdx.x / SIDE + i * (THREADS / SIDE), c = first + threadIdx.x % SIDE;
      next[i] = r >= stop || c >= width ? T(0) : rows ? __ldg(rows + 1LL * r * width + c) : T(1);
    }
  }

  // sums += source' delta, over rows `start` to `stop`. The next rows wait in registers.
  INLINE void add(const T* source, const T* delta, int start, int stop, unsigned char* shared) {
    const Panel sources{shared}, deltas{shared + DEPTH * SIDE * sizeof(T)};
    T next_source[LOADS], next_delta[LOADS];
    fetch(next_source, source, piece.n_in, k0, start, stop);
    fetch(next_delta, delta, piece.n_out, n0, start, stop);
#pragma unroll 1
    for (int row = start; row < stop; row += DEPTH) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        sources(0, threadIdx.x + i * THREADS) = next_source[i];
        deltas(0, threadIdx.x + i * THREADS) = next_delta[i];
      }
      __syncthreads();
      fetch(next_source, source, piece.n_in, k0, row + DEPTH, stop);
      fetch(next_delta, delta, piece.n_out, n0, row + DEPTH, stop);
      if (k0 + down() >= piece.n_in) continue;
#pragma unroll 2
      for (int r = 0; r < DEPTH; ++r) {
        Quad<T> a[QUADS], b[QUADS];
#pragma unroll
        for (int q = 0; q < QUADS; ++q) {
          a[q] = sources.quad(r, down() + q * GAP, SIDE);
          b[q] = deltas.quad(r, across() + q * GAP, SIDE);
        }
#pragma unroll
        for (int i = 0; i < QUADS * QUAD; ++i) {
#pragma unroll
          for (int j = 0; j < QUADS * QUAD; ++j) {
            sums[i][j] += a[i / QUAD].at[i % QUAD] * b[j / QUAD].at[j % QUAD];
          }
        }
      }
    }
  }

  // The sums leave through shared memory, so that neighbouring threads write neighbours.
  INLINE void store(T* gradient, bool adds, unsigned char* shared) const {
    static_assert(2 * DEPTH >= LANES, "the two panels hold a line for each row of threads");
    const Panel lines{shared};
#pragma unroll
    for (int i = 0; i < QUADS * QUAD; ++i) {
      __syncthreads();
#pragma unroll
      for (int q = 0; q < QUADS; ++q) {
        Quad<T> own;
#pragma unroll
        for (int j = 0; j < QUAD; ++j) own.at[j] = sums[i][q * QUAD + j];
        *(Quad<T>*)&lines(down() / QUAD, across() + q * GAP) = own;
      }
      __syncthreads();
#pragma unroll 1
      for (int at = threadIdx.x; at < LANES * SIDE; at += THREADS) {
        const int k = k0 + i / QUAD * GAP + at / SIDE * QUAD + i % QUAD, n = n0 + at % SIDE;
        if (k >= piece.n_in || n >= piece.n_out) continue;
        T& sum = gradient[piece.start + k * piece.n_out + n];
        sum = adds ? sum + lines(0, at) : lines(0, at);
      }
    }
  }
};

// Patch `number` of the gradient, over run `split` of the `n_splits` in each set of rows.
// `stored` has room for `capacity` rows, and `count(row_set)` says how many it holds.
template <int SIDE, int DEPTH, int PIECES, class T, class Count>
INLINE void form_patch(const Piece (&pieces)[PIECES], const Term* terms, int number, int split,
                       int n_splits, const T* stored, long long capacity, Count count, T* gradient,
                       bool adds, unsigned char* shared) {
  int index = 0;
  while (index + 1 < PIECES && pieces[index + 1].first_patch <= number) ++index;
  const Piece piece = pieces[index];
  const int own = number - piece.first_patch, columns = ceil_div(piece.n_out, SIDE);
  Patch<T, SIDE, DEPTH> patch{piece, own / columns * SIDE, own % columns * SIDE, {}};
  for (int i = piece.first_term; i < piece.stop_term; ++i) {
    const Term term = terms[i];
    const int n_rows = count(term.row_set), run = ceil_div(n_rows, n_splits * DEPTH) * DEPTH;
    patch.add(term.source < 0 ? nullptr : stored + term.source * capacity,
              stored + term.delta * capacity, split * run, smaller(split * run + run, n_rows), shared);
  }
  patch.store(gradient, adds, shared);
}

// Copies a tile's rows to consecutive rows in global memory.
template <int WIDTH, class Block, class Source, class T>
INLINE void store_rows(const Block& thread_block, Source tile, T* rows) {
  thread_block.template each<WIDTH>([&](int r, int c) { rows[r * WIDTH + c] = tile(r, c); });
}
