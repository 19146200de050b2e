
// Attention's products, for each kind of element. A matrix of 64 rows lies in tiles, each with 128 bytes of every row.
//
//   dot_rows:    sums[row][column] = left[row][term] * right[column][term], over TERMS terms
//   add_product: sums[row][column] += left[row][term] * right[term][column], over 64 terms, for WIDTH columns
//   pack:        makes the first's sums the second's left side
//   spill:       lays the second's sums out as a matrix, with a factor for each of a thread's two rows

template <class Element> struct HalfProducts {
  typedef Element T;
  typedef TilePairs Left;
  // A smaller score is scaled and shifted by one instruction, whose error is far below a half float's.
  static constexpr f32 LARGE_SCORE = 1024;

  INLINE void start() { start_products(); }
  template <class... Registers> INLINE void finish(Registers&... used) { finish_products(), (pin_all(used), ...); }
  template <class Registers> INLINE void pin_all(Registers& registers) { pin(registers); }
  template <int PANELS> INLINE void pin_all(TileSums (&sums)[PANELS]) { UNROLL for (int panel = 0; panel < PANELS; panel++) pin(sums[panel]); }

  template <int TERMS> INLINE void dot_rows(TileSums& sums, const char* left, const char* right) {
    UNROLL for (int step = 0; step * 16 < TERMS; step++)
      times_rows<T>(sums, left + step / 4 * TILE_BYTES, right + step / 4 * TILE_BYTES, step % 4, step > 0);
  }

  template <int WIDTH, int PANELS> INLINE void add_product(TileSums (&sums)[PANELS], const Left& left, const char* right) {
    UNROLL for (int step = 0; step < 4; step++)
      UNROLL for (int panel = 0; panel * TILE < WIDTH; panel++) times_columns<T>(sums[panel], left, right + panel * TILE_BYTES, step);
  }

  INLINE void pack(Left& pairs, const TileSums& sums) {
    UNROLL for (int i = 0; i < 16; i++) pairs[i] = pair_of<T>(sums[2 * i], sums[2 * i + 1]);
    pin(pairs);
  }

  template <int WIDTH, int PANELS> INLINE void spill(char* tiles, const TileSums (&sums)[PANELS], const f32 (&factors)[2]) {
    UNROLL for (int panel = 0; panel * TILE < WIDTH; panel++)
      UNROLL for (int i = 0; i < 32; i += 2)
        *(u32*)(tiles + panel * TILE_BYTES + place_of(row_of(i), i / 4) + threadIdx.x % 4 * 4) =
            pair_of<T>(sums[panel][i] * factors[i / 2 % 2], sums[panel][i + 1] * factors[i / 2 % 2]);
  }
};

// Unless it may round to TF32, each factor is split into two such numbers, and three products keep the precision of f32.
// Terms and columns are taken in the order that lets a thread read whole chunks, with no two from one bank.
template <bool ROUNDS> struct FloatProducts {
  typedef f32 T;
  typedef TileSums Left;
  static constexpr f32 LARGE_SCORE = 0;

  INLINE void start() {}
  template <class... Registers> INLINE void finish(Registers&...) {}
  template <class Registers> INLINE void pin_all(Registers&) {}

  // A thread's share of 16 terms, in two fragments of N numbers.
  template <int N> struct Factors {
    u32 high[2][N], low[2][N];

    METHOD void set(int term, int line, f32 x) {
      const int fragment = term / 2, at = term % 2 * (N / 2) + line;
      high[fragment][at] = ROUNDS ? to_tf32(x) : __float_as_uint(x) + 0x1000 & 0xffffe000;
      low[fragment][at] = __float_as_uint(x - __uint_as_float(high[fragment][at]));
    }
  };

  // Tensor cores truncate their sums, so an exact product starts from zero, and is added outside them.
  INLINE void add_block(f32* sums, const Factors<4>& a, const Factors<2>& b) {
    f32 part[4] = {};
    if constexpr (!ROUNDS)
      UNROLL for (int f = 0; f < 2; f++) multiply_fragments(part, a.low[f], b.high[f]), multiply_fragments(part, a.high[f], b.low[f]);
    UNROLL for (int f = 0; f < 2; f++) multiply_fragments(ROUNDS ? sums : part, a.high[f], b.high[f]);
    if constexpr (!ROUNDS) UNROLL for (int l = 0; l < 4; l++) sums[l] += part[l];
  }

  INLINE Pack<f32, 4> chunk_of(const char* tile, int row, int chunk) { return *(const Pack<f32, 4>*)(tile + place_of(row, chunk)); }

  template <int TERMS> INLINE void dot_rows(TileSums& sums, const char* left, const char* right) {
    UNROLL for (int i = 0; i < 32; i++) sums[i] = 0;
    _Pragma("unroll 1") for (int step = 0; step < (TERMS + 31) / 32 * 2; step++) {
      const auto take = [&](auto& factors, int line, const char* tiles, int row) {
        const Pack<f32, 4> terms = chunk_of(tiles + step / 2 * TILE_BYTES, row, threadIdx.x % 4 * 2 + step % 2);
        UNROLL for (int term = 0; term < 4; term++) factors.set(term, line, terms.at[term]);
      };
      Factors<4> a;
      take(a, 0, left, row_of(0)), take(a, 1, left, row_of(2));
      UNROLL for (int block = 0; block < 8; block++) {
        Factors<2> b;
        take(b, 0, right, block * 8 + threadIdx.x % 32 / 4);
        add_block(sums + block * 4, a, b);
      }
    }
  }

  // Block `j` of a tile's four has every fourth column, from `j` on.
  template <int WIDTH, int PANELS> INLINE void add_product(TileSums (&sums)[PANELS], const Left& left, const char* right) {
    UNROLL for (int first = 0; first < 32; first += 8) {
      const auto sum_of = [&](int term) { return first + term / 2 * 4 + term % 2; };
      Factors<4> a;
      UNROLL for (int l = 0; l < 8; l++) a.set(l / 2, l % 2, left[sum_of(l / 2) + l % 2 * 2]);
      UNROLL for (int tile = 0; tile * 32 < WIDTH; tile++) {
        Factors<2> b[4];
        UNROLL for (int term = 0; term < 4; term++) {
          const Pack<f32, 4> columns = chunk_of(right + tile * TILE_BYTES, column_of(sum_of(term)), threadIdx.x % 32 / 4);
          UNROLL for (int j = 0; j < 4; j++) b[j].set(term, 0, columns.at[j]);
        }
        UNROLL for (int j = 0; j < 4; j++) add_block(sums[tile / 2] + tile % 2 * 16 + j * 4, a, b[j]);
      }
    }
  }

  INLINE void pack(Left& left, const TileSums& sums) { UNROLL for (int i = 0; i < 32; i++) left[i] = sums[i]; }

  template <int WIDTH, int PANELS> INLINE void spill(char* tiles, const TileSums (&sums)[PANELS], const f32 (&factors)[2]) {
    UNROLL for (int tile = 0; tile * 32 < WIDTH; tile++)
      UNROLL for (int i = 0; i < 4; i++) {
        f32 columns[4];
        UNROLL for (int j = 0; j < 4; j++) columns[j] = sums[tile / 2][tile % 2 * 16 + j * 4 + i] * factors[i / 2];
        store<4>((f32*)(tiles + tile * TILE_BYTES + place_of(row_of(i), threadIdx.x % 4 * 2 + i % 2)), columns);
      }
  }
};
