
// One operand of a matmul: `lines` lines (rows of `a`, columns of `b`) of `length` elements, of which a block
// takes TILE and a thread OWN. A tile lies in shared memory as it does in global memory, so that it
// can be copied asynchronously, WIDTH elements at a time.
template <class T, class Index, bool ALONG_K, int WIDTH, int TILE, int OWN, int DEPTH, bool TF32>
struct Operand {
  const T* matrix;
  Index lines, length, line_stride, k_stride;

  static constexpr int LINES = TILE, PER_THREAD = OWN, GROUP = TILE / OWN;
  static constexpr bool FOR_TENSOR_CORES = TF32;
  static constexpr bool STRIDED = ALONG_K;  // Whether a thread's lines lie apart, or in fours.
  static constexpr int OUTER = ALONG_K ? TILE : DEPTH, INNER = ALONG_K ? DEPTH : TILE;
  // The padding puts neighbouring lines in different banks.
  static constexpr int PITCH = ALONG_K ? DEPTH + 4 : TILE + 8 * TF32, SIZE = OUTER * PITCH;

  template <int THREADS> METHOD void fetch(T* tile, Index first_line, Index first_k) const {
    constexpr int COPIES = OUTER * INNER / WIDTH;
    UNROLL for (int first = 0; first < COPIES; first += THREADS) {
      const u32 at = (first + threadIdx.x) * WIDTH, outer = at / INNER, inner = at % INNER;
      const Index line = first_line + (ALONG_K ? outer : inner), k = first_k + (ALONG_K ? inner : outer);
      const bool inside = (lines % TILE == 0 || line < lines) && (length % DEPTH == 0 || k < length);
      if (COPIES % THREADS == 0 || first + threadIdx.x < COPIES)
        start_copy<WIDTH * sizeof(T)>(tile + outer * PITCH + inner,
                                      matrix + (inside ? line * line_stride + k * k_stride : 0), inside);
    }
  }

  INLINE T at(const T* tile, int line, int k) { return tile[ALONG_K ? line * PITCH + k : k * PITCH + line]; }

  // Which line of the tile is the i-th of a member of the group.
  INLINE int line(int member, int i) { return ALONG_K ? member + i * GROUP : (i / 4 * GROUP + member) * 4 + i % 4; }

  // Reads four elements of each of a member's lines.
  INLINE void read(T (&to)[OWN][4], const T* tile, int member, int k) {
    UNROLL for (int i = 0; i < OWN; i++) {
      if constexpr (ALONG_K) {
        load<4>(to[i], tile + line(member, i) * PITCH + k);
      } else {
        T across[4];
        load<4>(across, tile + (k + i % 4) * PITCH + line(member, i / 4 * 4));
        UNROLL for (int l = 0; l < 4; l++) to[i / 4 * 4 + l][i % 4] = across[l];
      }
    }
  }
};

// A thread's sums, and the two ways to add to them. `add` takes the slice's share of one fetch.
template <class T, class A, class B, bool TF32 = A::FOR_TENSOR_CORES> struct Sums {
  static constexpr int M = A::PER_THREAD, N = B::PER_THREAD;
  T sums[M][N];

  template <int DEPTH, int SLICES> METHOD void add(const T* a, const T* b, int member, int slice) {
    UNROLL for (int k = 0; k < DEPTH; k += 4 * SLICES) {
      T left[M][4], right[N][4];
      A::read(left, a, member / B::GROUP, k + 4 * slice);
      B::read(right, b, member % B::GROUP, k + 4 * slice);
      UNROLL for (int l = 0; l < 4; l++)
        UNROLL for (int i = 0; i < M; i++)
          UNROLL for (int j = 0; j < N; j++) sums[i][j] = multiply_add(left[i][l], right[j][l], sums[i][j]);
    }
  }

  template <int PITCH> METHOD void write(T* to, int member) {
    const int y = member / B::GROUP, x = member % B::GROUP;
    UNROLL for (int i = 0; i < M; i++)
      UNROLL for (int j = 0; j < N; j += 4) {
        if constexpr (B::STRIDED) {
          UNROLL for (int l = j; l < j + 4; l++) to[A::line(y, i) * PITCH + B::line(x, l)] = sums[i][l];
        } else {
          store<4>(to + A::line(y, i) * PITCH + B::line(x, j), sums[i] + j);
        }
      }
  }
};

// A warp has M x N fragments of 16 x 8 results, in the layout of PTX's `mma.m16n8k8`.
template <class T, class A, class B> struct Sums<T, A, B, true> {
  static constexpr int M = A::PER_THREAD / 2, N = B::PER_THREAD / 2, WARPS_ACROSS = B::LINES / (8 * N);
  T sums[M][N][4];

  INLINE int top(int member) { return member / 32 / WARPS_ACROSS * 16 * M; }
  INLINE int left(int member) { return member / 32 % WARPS_ACROSS * 8 * N; }

  template <int DEPTH, int SLICES> METHOD void add(const T* a, const T* b, int member, int slice) {
    const int row = top(member) + member % 32 / 4, column = left(member) + member % 32 / 4;
    UNROLL for (int first = 0; first < DEPTH; first += 8 * SLICES) {
      const int k = first + 8 * slice + member % 4;
      u32 rows[M][4], columns[N][2];
      UNROLL for (int l = 0; l < 4 * M; l++) rows[l / 4][l % 4] = to_tf32(A::at(a, row + l / 4 * 16 + l % 2 * 8, k + l % 4 / 2 * 4));
      UNROLL for (int l = 0; l < 2 * N; l++) columns[l / 2][l % 2] = to_tf32(B::at(b, column + l / 2 * 8, k + l % 2 * 4));
      UNROLL for (int l = 0; l < M * N; l++) multiply_fragments(sums[l / N][l % N], rows[l / N], columns[l % N]);
    }
  }

  template <int PITCH> METHOD void write(T* to, int member) {
    to += (top(member) + member % 32 / 4) * PITCH + left(member) + member % 4 * 2;
    UNROLL for (int i = 0; i < 2 * M; i++)
      UNROLL for (int j = 0; j < N; j++) store<2>(to + i * 8 * PITCH + j * 8, sums[i / 2][j] + i % 2 * 2);
  }
};

// Computes one tile of a matmul. The block's threads form SLICES groups that share out `k`, and each
// leaves its sums in `shared`, as [SLICES][rows][columns + 4].
template <int DEPTH, int SLICES, int STAGES, class A, class B, class T, class Index>
INLINE void multiply(T* shared, const A a, const B b, Index first_row, Index first_column) {
  constexpr int GROUP = A::GROUP * B::GROUP, THREADS = GROUP * SLICES, STAGE = A::SIZE + B::SIZE;
  const Index steps = (a.length + DEPTH - 1) / DEPTH;
  const int member = threadIdx.x % GROUP, slice = threadIdx.x / GROUP;
  Sums<T, A, B> sums = {};
  // The first iterations only fill the pipeline.
  _Pragma("unroll 1") for (Index step = 1 - STAGES; step < steps; step++) {
    if (step >= 0) {
      await_copy_groups<STAGES - 2>();
      __syncthreads();
    }
    const Index ahead = step + STAGES - 1;
    if (ahead < steps) {
      T* const stage = shared + (u32)ahead % STAGES * STAGE;
      a.template fetch<THREADS>(stage, first_row, ahead * DEPTH);
      b.template fetch<THREADS>(stage + A::SIZE, first_column, ahead * DEPTH);
    }
    end_copy_group();
    if (step < 0) continue;
    const T* const stage = shared + (u32)step % STAGES * STAGE;
    sums.template add<DEPTH, SLICES>(stage, stage + A::SIZE, member, slice);
  }
  __syncthreads();
  sums.template write<B::LINES + 4>(shared + slice * A::LINES * (B::LINES + 4), member);
  __syncthreads();
}

// Adds up the slices' sums for LANES neighbouring elements of the tile.
template <int LANES, int ROWS, int COLUMNS, int SLICES, class T> INLINE void collect(T* to, const T* shared, u32 at) {
  const T* const first = shared + at / COLUMNS * (COLUMNS + 4) + at % COLUMNS;
  load<LANES>(to, first);
  UNROLL for (int slice = 1; slice < SLICES; slice++) {
    T part[LANES];
    load<LANES>(part, first + slice * ROWS * (COLUMNS + 4));
    UNROLL for (int l = 0; l < LANES; l++) to[l] += part[l];
  }
}
