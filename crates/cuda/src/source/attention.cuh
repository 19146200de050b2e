
// Attention without its scores in memory. A block is one warpgroup. It keeps one tile of queries, or of keys, and the
// tiles of the other kind stream past it. Every result has one writer, so the backward pass is two kernels, or three.

constexpr f32 LOG2_E = 1.4426950408889634f;
#define HIDDEN_SCORE __uint_as_float(0xff800000)

// What a mask does to a tile of scores.
enum Visibility { HIDDEN, MIXED, PLAIN };

INLINE f32 masked(f32 score, bool mask) { return mask ? score : HIDDEN_SCORE; }
template <class T> INLINE f32 masked(f32 score, T mask) { return score + widen(mask); }

// A matrix for each head of a group. If PACKED, its rows are made of aligned chunks of 16 bytes.
template <class T, class Index, bool PACKED = false> struct Heads {
  static constexpr int CHUNK = 16 / sizeof(T), TILE_COLUMNS = 8 * CHUNK;
  T* start;
  Index head_stride, row_stride, column_stride;

  METHOD T& at(Index head, Index row, Index column) const {
    return start[head * head_stride + row * row_stride + column * (PACKED ? 1 : column_stride)];
  }

  // A chunk of a row. What lies outside the matrix is zero.
  template <int WIDTH> METHOD void read(T* to, Index head, Index row, int column, bool inside) const {
    UNROLL for (int l = 0; l < CHUNK; l++) to[l] = {};
    if constexpr (PACKED) {
      if (inside && column < WIDTH) load<CHUNK>(to, &at(head, row, column));
    } else {
      UNROLL for (int l = 0; l < CHUNK; l++) if (inside && column + l < WIDTH) to[l] = at(head, row, column + l);
    }
  }

  // Has the block copy 64 rows into tiles.
  template <int WIDTH> METHOD void fetch(char* tiles, Index head, Index top, Index rows) const {
    const int own_row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const T* const from = &at(head, top + own_row, chunk * CHUNK);
    UNROLL for (int tile = 0; tile * TILE_COLUMNS < WIDTH; tile++)
      UNROLL for (int down = 0; down < TILE; down += WARPGROUP / 8) {
        char* const to = tiles + tile * TILE_BYTES + down * 128 + place_of(own_row, chunk);
        const Index row = top + down + own_row;
        const int column = tile * TILE_COLUMNS + chunk * CHUNK;
        if constexpr (PACKED) {
          start_copy<16>(to, from + ((i64)down * row_stride + tile * TILE_COLUMNS), row < rows && column < WIDTH);
        } else {
          T elements[CHUNK];
          read<WIDTH>(elements, head, row, column, row < rows);
          store<CHUNK>((T*)to, elements);
        }
      }
  }

  // Has the block store its sums, by way of its tiles, with a factor for each of a thread's two rows.
  template <class Products, int WIDTH, int PANELS>
  METHOD void write(char* tiles, TileSums (&sums)[PANELS], const f32 (&factors)[2], Index head, Index top, Index rows) const {
    Products::template spill<WIDTH>(tiles, sums, factors);
    __syncthreads();
    UNROLL for (int tile = 0; tile * TILE_COLUMNS < WIDTH; tile++)
      UNROLL for (int down = 0; down < TILE; down += WARPGROUP / 8) {
        const int row = down + threadIdx.x / 8, chunk = threadIdx.x % 8, column = tile * TILE_COLUMNS + chunk * CHUNK;
        if (top + row >= rows || column >= WIDTH) continue;
        T elements[CHUNK];
        load<CHUNK>(elements, (const T*)(tiles + tile * TILE_BYTES + place_of(row, chunk)));
        if constexpr (PACKED) {
          store<CHUNK>(&at(head, top + row, column), elements);
        } else {
          UNROLL for (int l = 0; l < CHUNK; l++) if (column + l < WIDTH) at(head, top + row, column + l) = elements[l];
        }
      }
  }
};

// Has a warpgroup find the visibility of one tile of a mask.
template <class Mask, class Index> INLINE void classify(i32* to, Mask mask, Index top, Index left, Index rows, Index columns) {
  u32 seen = 0;
  const Index column = left + threadIdx.x % TILE;
  _Pragma("unroll 8") for (Index row = top + threadIdx.x / TILE; row < op_min<Index>(rows, top + TILE); row += WARPGROUP / TILE) {
    if (column >= columns) break;
    const f32 score = masked(0, mask.at(0, row, column));
    seen |= (score != HIDDEN_SCORE) | (score != 0) << 1;
  }
  combine<1, WARPGROUP, false, 1>(&seen, [](u32 a, u32 b) { return a | b; });
  if (threadIdx.x == 0) *to = seen == 1 ? PLAIN : seen == 2 ? HIDDEN : MIXED;
}

struct NoMask {};
template <class Elements, class Visibilities> struct Mask {
  Elements elements;
  Visibilities tiles;
};
template <class E, class V> INLINE Mask<E, V> mask_of(E elements, V tiles) { return {elements, tiles}; }

// The hash takes longer than the rest of a tile's work, so one kernel may leave its bits for later ones: a word for each
// thread of each tile.
enum Bits { DRAWN, DRAWN_AND_SAVED, SAVED };

struct NoDropout {
  static constexpr Bits BITS = DRAWN;
  static constexpr f32 scale = 1;
  METHOD bool keeps(u32, u32) const { return true; }
};

// The numbers of `anfora_core::uniform`, before they become floats.
template <Bits HOW> struct Dropout {
  static constexpr Bits BITS = HOW;
  u32 low, high, threshold;
  f32 scale;
  u32* words;

  INLINE u64 mix(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
  }

  METHOD Dropout(u64 key, u64 site, u32 threshold, f32 scale, void* words) : threshold(threshold), scale(scale), words((u32*)words) {
    const u64 stream = mix(mix(key + 1) + site);
    low = (u32)stream ^ (u32)stream >> 16, high = stream >> 32;
  }

  // The position is the sum of the two, which have no bit in common. The second is small.
  METHOD bool keeps(u32 start, u32 offset) const {
    u32 x = (start ^ start >> 16 ^ low ^ offset) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    x = (x ^ x >> 16) + high;
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    // The hash ends with `x ^ x >> 16`, whose lower half counts only where the upper equals the threshold's.
    return (x ^ threshold >> 16) >= threshold;
  }
};

// The thread's bits of a saved tile, for sums that have keys for rows. That of sum `i` is `transposed_bit(i)`.
INLINE u32 transposed_bits(const u32* tile) {
  const u32 lane = threadIdx.x % 32, first = threadIdx.x / 32 * 8 + lane / 4 % 2;
  u32 bits = 0;
  UNROLL for (int byte = 0; byte < 4; byte++) {
    const u32* const pair = tile + byte * 32 + lane % 4 * 8 + lane / 8;
    bits |= (pair[0] >> first & 0x55 | pair[4] >> first << 1 & 0xaa) << byte * 8;
  }
  return bits;
}
INLINE int transposed_bit(int i) { return i & ~6 | (i & 2) * 2 | (i & 4) / 2; }

// One item of the batch. `Shape` has the types and the sizes that the code depends on.
template <class Shape, class Masking, class Dropping> struct Attention : Shape {
  typedef typename Shape::Products P;
  typedef typename P::T T;
  typedef typename Shape::Index Index;
  using Shape::WIDTH, Shape::VALUE_WIDTH, Shape::CAUSAL, Shape::STAGES;
  static constexpr int WIDEST = WIDTH > VALUE_WIDTH ? WIDTH : VALUE_WIDTH, PANELS = (WIDEST + TILE - 1) / TILE;
  static constexpr int OPERAND_BYTES = (WIDEST * sizeof(T) + 127) / 128 * TILE_BYTES;
  static constexpr bool IS_MASKED = sizeof(Masking) > 1, DROPS = sizeof(Dropping) > 1;
  // What the kernel for queries leaves for that for keys, for each query: the `shift` and the `bias` of its weights,
  // and the dot product of its output with that output's gradient. Dropout's scale is left to the results.
  static constexpr int NOTES = 3 * TILE;

  Index item, group, queries, keys;
  f32 scale;
  Masking mask;
  Dropping dropout;

  INLINE Index tiles(Index count) { return (count + TILE - 1) / TILE; }

  // Visits `count` pairs of tiles, while the next are on their way into a ring of stages. A single stage waits for each.
  template <class Fetch, class Visit> INLINE void stream(Index count, Fetch fetch, Visit visit) {
    UNROLL for (int ahead = 0; ahead < STAGES - 1; ahead++) {
      if (ahead < count) fetch(ahead);
      end_copy_group();
    }
    int stage = 0, free = STAGES - 1;
    _Pragma("unroll 1") for (Index at = 0; at < count; at++) {
      if constexpr (STAGES == 1) __syncthreads(), fetch(0), end_copy_group();
      await_copy_groups<(STAGES > 2 ? STAGES - 2 : 0)>();
      publish_tiles();
      __syncthreads();
      if (STAGES > 1 && at + STAGES - 1 < count) fetch(free);
      end_copy_group();
      visit(stage);
      free = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;
    }
    if constexpr (STAGES == 1) end_copy_group();
    await_copy_groups<0>();
    __syncthreads();
  }

  // Streams the keys and values that the block's queries, from `top` on, can see.
  template <class Key, class Value, class Visit>
  METHOD void stream_keys(char* ring, Key key, Value value, Index head, Index top, Visit visit) const {
    Index fetched = 0, left = 0;
    const auto fetch = [&](int stage) {
      key.template fetch<WIDTH>(ring + stage * 2 * OPERAND_BYTES, 0, fetched, keys);
      value.template fetch<VALUE_WIDTH>(ring + (stage * 2 + 1) * OPERAND_BYTES, 0, fetched, keys);
      fetched += TILE;
    };
    stream(tiles(CAUSAL ? op_min<Index>(keys, top + TILE) : keys), fetch, [&](int stage) {
      const char* const pair = ring + stage * 2 * OPERAND_BYTES;
      visit(pair, pair + OPERAND_BYTES, left, visibility(head, top, left));
      left += TILE;
    });
  }

  METHOD int visibility(Index head, Index top, Index left) const {
    int seen = PLAIN;
    if constexpr (IS_MASKED) seen = __shfl_sync(~0u, mask.tiles.at(head, top / TILE, left / TILE), 0);
    return seen == PLAIN && (CAUSAL && left == top || left + TILE > keys) ? MIXED : seen;
  }

  // Applies the masks to dot products, and gives the positive factor that makes scores of them. With BY_KEYS, the tile's
  // rows are keys, and those past the end need no hiding, as they reach no result.
  template <bool BY_KEYS> METHOD f32 apply_masks(TileSums& sums, int seen, Index head, Index top, Index left) const {
    const bool scales = !(scale > 0) || IS_MASKED && seen != PLAIN;
    if (scales) UNROLL for (int i = 0; i < 32; i++) sums[i] *= scale;
    if (seen != PLAIN) {
      UNROLL for (int i = 0; i < 32; i++) {
        const Index query = top + (BY_KEYS ? column_of(i) : row_of(i)), key = left + (BY_KEYS ? row_of(i) : column_of(i));
        if constexpr (IS_MASKED) sums[i] = masked(sums[i], mask.elements.at(head, op_min(query, queries - 1), op_min(key, keys - 1)));
        // With a constant on the left and its row's limit on the right, each test is one instruction.
        const int own = column_of(0), other = column_of(i) - own;
        if (BY_KEYS ? CAUSAL && other < key - top - own : other > (CAUSAL ? op_min(query, keys - 1) : keys - 1) - left - own) sums[i] = HIDDEN_SCORE;
      }
    }
    return scales ? 1 : scale;
  }

  // Makes each sum the exponential of its score less `shift(i)`, times two to the power of `bias(i)`.
  // Shifts are zero unless the scores are large, and the bias then holds them.
  template <class Shift, class Bias> INLINE void exponentiate(TileSums& sums, f32 factor, bool shifts, Shift shift, Bias bias) {
    if (shifts) {
      UNROLL for (int i = 0; i < 32; i++) sums[i] = sums[i] * factor - shift(i);
      factor = 1;
    }
    UNROLL for (int i = 0; i < 32; i++) sums[i] = power_of_two(fmaf(sums[i], factor * LOG2_E, bias(i)));
  }

  INLINE void split(f32 largest, f32& shift, f32& bias) {
    shift = fabsf(largest) < P::LARGE_SCORE ? 0 : largest;
    bias = (shift - largest) * LOG2_E;
  }

  template <bool BY_KEYS> METHOD bool keeps(int i, Index head, Index top, Index left) const {
    const u32 offset = !BY_KEYS && keys % TILE == 0 ? column_of(i) - column_of(0) : 0;
    const u32 query = top + (BY_KEYS ? column_of(i) : row_of(i)), key = left + (BY_KEYS ? row_of(i) : column_of(i));
    return dropout.keeps((((u32)item * group + head) * queries + query) * keys + key - offset, offset);
  }

  METHOD u32* saved_bits(Index head, Index top, Index left) const {
    return dropout.words + (((item * group + head) * tiles(queries) + top / TILE) * tiles(keys) + left / TILE) * WARPGROUP;
  }

  // Combines a value over the four threads that share a row.
  template <class F> INLINE f32 over_row(f32 value, F op) {
    combine<1, 4, true, 1>(&value, op);
    return value;
  }
  INLINE f32 row_sum(f32 value) { return over_row(value, [](f32 a, f32 b) { return a + b; }); }

  template <class Q, class K, class V, class Y, class Terms>
  METHOD void forward(Index head, Index top, Q query, K key, V value, Y output, Terms largest, Terms rest) const {
    char* const own = shared_tiles();
    query.template fetch<WIDTH>(own, head, top, queries);
    TileSums mixed[PANELS] = {};
    f32 most[2] = {HIDDEN_SCORE, HIDDEN_SCORE}, total[2] = {};
    stream_keys(own + OPERAND_BYTES, key, value, head, top, [&](const char* keys, const char* values, Index left, int seen) {
      if (seen == HIDDEN) return;
      TileSums scores;
      P::start(), P::template dot_rows<WIDTH>(scores, own, keys), P::finish(scores);
      const f32 factor = apply_masks<false>(scores, seen, head, top, left);
      f32 shift[2], bias[2], decay[2];
      UNROLL for (int row = 0; row < 2; row++) {
        f32 now = HIDDEN_SCORE;
        UNROLL for (int i = row * 2; i < 32; i += 4) now = fmaxf(now, fmaxf(scores[i], scores[i + 1]));
        now = fmaxf(most[row], factor * over_row(now, [](f32 a, f32 b) { return fmaxf(a, b); }));
        const f32 finite = now == HIDDEN_SCORE ? 0 : now;
        split(finite, shift[row], bias[row]);
        decay[row] = power_of_two((most[row] - finite) * LOG2_E);
        most[row] = now, total[row] *= decay[row];
      }
      exponentiate(scores, factor, shift[0] || shift[1], [&](int i) { return shift[i / 2 % 2]; }, [&](int i) { return bias[i / 2 % 2]; });
      u32 word = 0;
      UNROLL for (int i = 0; i < 32; i++) {
        total[i / 2 % 2] += scores[i];
        if (keeps<false>(i, head, top, left)) word |= 1u << i; else scores[i] = 0;
        UNROLL for (int panel = 0; panel < PANELS; panel++) mixed[panel][i] *= decay[i / 2 % 2];
      }
      if constexpr (Dropping::BITS == DRAWN_AND_SAVED) saved_bits(head, top, left)[threadIdx.x] = word;
      typename P::Left weights;
      P::pack(weights, scores), P::pin_all(mixed);
      P::start(), P::template add_product<VALUE_WIDTH>(mixed, weights, values), P::finish(mixed, weights);
    });
    f32 factors[2];
    UNROLL for (int row = 0; row < 2; row++) {
      const f32 sum = row_sum(total[row]);
      const bool is_zero = Shape::ZERO_IF_MASKED && sum == 0;
      factors[row] = is_zero ? 0 : dropout.scale / sum;
      if (const Index at = top + row_of(row * 2); at < queries && threadIdx.x % 4 == 0)
        largest.at(head, at, 0) = is_zero ? 0 : most[row], rest.at(head, at, 0) = is_zero ? 0 : logf(sum);
    }
    output.template write<P, VALUE_WIDTH>(own, mixed, factors, head, top, queries);
  }

  template <class Q, class K, class V, class Y, class Terms, class DY, class DQ>
  METHOD void query_gradient(Index head, Index top, Q query, K key, V value, Y output, Terms largest, Terms rest,
                             DY d_output, f32* notes, DQ d_query) const {
    char* const own = shared_tiles();
    query.template fetch<WIDTH>(own, head, top, queries);
    d_output.template fetch<VALUE_WIDTH>(own + OPERAND_BYTES, head, top, queries);
    f32 shift[2], bias[2], dot[2];
    UNROLL for (int row = 0; row < 2; row++) {
      const Index at = top + row_of(row * 2);
      f32 sum = 0;
      UNROLL for (int column = 0; column < VALUE_WIDTH; column += 4 * Y::CHUNK) {
        T y[Y::CHUNK], dy[Y::CHUNK];
        output.template read<VALUE_WIDTH>(y, head, at, column + threadIdx.x % 4 * Y::CHUNK, at < queries);
        d_output.template read<VALUE_WIDTH>(dy, head, at, column + threadIdx.x % 4 * Y::CHUNK, at < queries);
        UNROLL for (int l = 0; l < Y::CHUNK; l++) sum = fmaf(widen(y[l]), widen(dy[l]), sum);
      }
      split(at < queries ? largest.at(head, at, 0) : 0, shift[row], bias[row]);
      // A query past the end gets no weight.
      bias[row] = at < queries ? fmaf(rest.at(head, at, 0), -LOG2_E, bias[row]) : HIDDEN_SCORE;
      dot[row] = row_sum(sum) * (dropout.scale ? 1 / dropout.scale : 0);
      if (threadIdx.x % 4 == 0) {
        f32* const note = notes + ((item * group + head) * tiles(queries) + top / TILE) * NOTES + row_of(row * 2);
        note[0] = shift[row], note[TILE] = bias[row], note[2 * TILE] = dot[row];
      }
    }
    const auto word_at = [&](Index left) -> u32 {
      if constexpr (Dropping::BITS == SAVED) if (left < keys) return saved_bits(head, top, left)[threadIdx.x];
      return 0;
    };
    TileSums sums[PANELS] = {};
    u32 next_word = word_at(0);
    stream_keys(own + 2 * OPERAND_BYTES, key, value, head, top, [&](const char* keys, const char* values, Index left, int seen) {
      u32 word = next_word;
      next_word = word_at(left + TILE);
      if (seen == HIDDEN) return;
      TileSums scores, slopes;
      P::start(), P::template dot_rows<WIDTH>(scores, own, keys), P::template dot_rows<VALUE_WIDTH>(slopes, own + OPERAND_BYTES, values);
      P::finish(scores, slopes);
      const f32 factor = apply_masks<false>(scores, seen, head, top, left);
      exponentiate(scores, factor, shift[0] || shift[1], [&](int i) { return shift[i / 2 % 2]; }, [&](int i) { return bias[i / 2 % 2]; });
      UNROLL for (int i = 0; i < 32; i++) {
        const bool is_kept = Dropping::BITS == SAVED ? word >> i & 1 : keeps<false>(i, head, top, left);
        if (Dropping::BITS == DRAWN_AND_SAVED && is_kept) word |= 1u << i;
        slopes[i] = scores[i] * ((is_kept ? slopes[i] : 0) - dot[i / 2 % 2]);
      }
      if constexpr (Dropping::BITS == DRAWN_AND_SAVED) saved_bits(head, top, left)[threadIdx.x] = word;
      typename P::Left pairs;
      P::pack(pairs, slopes), P::pin_all(sums);
      P::start(), P::template add_product<WIDTH>(sums, pairs, keys), P::finish(sums, pairs);
    });
    d_query.template write<P, WIDTH>(own, sums, {scale * dropout.scale, scale * dropout.scale}, head, top, queries);
  }

  // The gradient of the keys, that of the values, or both.
  template <bool OF_KEYS, bool OF_VALUES, class Q, class K, class V, class DY, class DK, class DV>
  METHOD void key_gradient(Index left, Q query, K key, V value, DY d_output, const f32* notes, DK d_key, DV d_value) const {
    char *const own = shared_tiles(), *const ring = own + 2 * OPERAND_BYTES;
    f32* const noted = (f32*)(ring + 2 * STAGES * OPERAND_BYTES);
    u32* const words = (u32*)(noted + STAGES * NOTES);
    const Index earliest = CAUSAL ? left : 0;
    key.template fetch<WIDTH>(own, 0, left, keys);
    if constexpr (OF_KEYS) value.template fetch<VALUE_WIDTH>(own + OPERAND_BYTES, 0, left, keys);
    struct Place { Index head, top; } fetched = {0, earliest}, visited = fetched;
    const auto advance = [&](Place& place) {
      if ((place.top += TILE) >= queries && group > 1) place = {place.head + 1, earliest};
    };
    const auto fetch = [&](int stage) {
      const auto [head, top] = fetched;
      query.template fetch<WIDTH>(ring + stage * 2 * OPERAND_BYTES, head, top, queries);
      d_output.template fetch<VALUE_WIDTH>(ring + (stage * 2 + 1) * OPERAND_BYTES, head, top, queries);
      const f32* const from = notes + ((item * group + head) * tiles(queries) + top / TILE) * NOTES;
      if (const int at = threadIdx.x * 4; at < NOTES) start_copy<16>(noted + stage * NOTES + at, from + at, true);
      if constexpr (Dropping::BITS == SAVED)
        start_copy<4>(words + stage * WARPGROUP + threadIdx.x, saved_bits(head, top, left) + threadIdx.x, true);
      advance(fetched);
    };
    TileSums of_keys[PANELS] = {}, of_values[PANELS] = {};
    stream(earliest < queries ? group * tiles(queries - earliest) : 0, fetch, [&](int stage) {
      const Index head = visited.head, top = visited.top;
      const int seen = visibility(head, top, left);
      advance(visited);
      if (seen == HIDDEN) return;
      const char *const queries = ring + stage * 2 * OPERAND_BYTES, *const gradients = queries + OPERAND_BYTES;
      const auto note = [&](int which, int i) {
        return ((const Pack<f32, 2>*)(noted + stage * NOTES + which * TILE + column_of(i & ~1)))->at[i % 2];
      };
      TileSums scores, slopes;
      P::start(), P::template dot_rows<WIDTH>(scores, own, queries);
      if constexpr (OF_KEYS) P::template dot_rows<VALUE_WIDTH>(slopes, own + OPERAND_BYTES, gradients);
      const f32* const shifts = noted + stage * NOTES + threadIdx.x % 32 * 2;
      const bool has_shifts = __any_sync(~0u, __float_as_uint(shifts[0]) | __float_as_uint(shifts[1]));
      const u32 word = Dropping::BITS == SAVED ? transposed_bits(words + stage * WARPGROUP) : 0;
      if constexpr (OF_KEYS) P::finish(scores, slopes); else P::finish(scores);
      const f32 factor = apply_masks<true>(scores, seen, head, top, left);
      exponentiate(scores, factor, has_shifts, [&](int i) { return note(0, i); }, [&](int i) { return note(1, i); });
      UNROLL for (int i = 0; i < 32; i++) {
        const bool is_kept = Dropping::BITS == SAVED ? word >> transposed_bit(i) & 1 : keeps<true>(i, head, top, left);
        const f32 weight = scores[i];
        scores[i] = is_kept ? weight : 0;
        if constexpr (OF_KEYS) slopes[i] = DROPS ? fmaf(scores[i], slopes[i], -weight * note(2, i)) : weight * (slopes[i] - note(2, i));
      }
      typename P::Left weights, pairs;
      if constexpr (OF_VALUES) P::pack(weights, scores);
      if constexpr (OF_KEYS) P::pack(pairs, slopes);
      if constexpr (OF_VALUES) P::pin_all(of_values);
      if constexpr (OF_KEYS) P::pin_all(of_keys);
      P::start();
      if constexpr (OF_VALUES) P::template add_product<VALUE_WIDTH>(of_values, weights, gradients);
      if constexpr (OF_KEYS) P::template add_product<WIDTH>(of_keys, pairs, queries);
      if constexpr (!OF_KEYS) P::finish(of_values, weights);
      else if constexpr (!OF_VALUES) P::finish(of_keys, pairs);
      else P::finish(of_values, of_keys, weights, pairs);
    });
    const f32 factor = scale * dropout.scale;
    if constexpr (OF_KEYS) d_key.template write<P, WIDTH>(own, of_keys, {factor, factor}, 0, left, keys);
    if constexpr (OF_VALUES) d_value.template write<P, VALUE_WIDTH>(own + OPERAND_BYTES, of_values, {dropout.scale, dropout.scale}, 0, left, keys);
  }
};

template <class Shape, class Index, class Masking, class Dropping>
INLINE Attention<Shape, Masking, Dropping> attention(Index item, Index group, Index queries, Index keys, f32 scale, Masking mask, Dropping dropout) {
  return {{}, item, group, queries, keys, scale, mask, dropout};
}

template <class OfElements, class Offset, int W, int VW, bool IS_CAUSAL, bool ZERO, int STAGE_COUNT> struct AttentionShape {
  typedef OfElements Products;
  typedef Offset Index;
  static constexpr int WIDTH = W, VALUE_WIDTH = VW, STAGES = STAGE_COUNT;
  static constexpr bool CAUSAL = IS_CAUSAL, ZERO_IF_MASKED = ZERO;
};
