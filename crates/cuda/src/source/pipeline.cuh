
// A matmul of half floats whose epilogue runs beside it. A block stays on its multiprocessor, and takes one tile of
// 128 rows after another. The copy engine fills a ring of stages with the operands. Two warpgroups multiply them, and leave the
// rounded results in shared memory. From there the other warpgroups take them through the epilogue, while the next are summed.
//
// A block keeps its columns until it has come to the last row. The blocks of a cluster have the same, and each copies a part.
//
// To skip the tiles of rows, or of terms, in which a mask has nothing live, each block first puts the live ones before the others.
// So the blocks get equal shares of them. Rows and terms are then counted in that order, until they are fetched or stored.
enum Skips { NOTHING, DEAD_ROWS, DEAD_TERMS };
template <class T, int PANELS, int STAGES, int BUFFERS, int CLUSTER, bool A_ALONG_K, bool B_ALONG_K, Skips SKIPS> struct Pipeline {
  static constexpr int ROWS = 2 * TILE, COLUMNS = PANELS * TILE, SUMMING_WARPS = 2 * WARPGROUP / 32;
  static constexpr int STAGE_BYTES = (2 + PANELS) * TILE_BYTES, RESULT_BYTES = 2 * PANELS * TILE_BYTES;
  static constexpr int PEERS = HAS_CLUSTERS ? CLUSTER : 1;

  // A place in a ring, and the parity of the rounds that have been made.
  template <int LENGTH> struct Turn {
    int at = 0;
    u32 parity = 0;
    METHOD void advance() { if (++at == LENGTH) at = 0, parity ^= 1; }
  };
  struct Barriers { u64 filled[STAGES], drained[STAGES], summed[BUFFERS], taken[BUFFERS]; };
  static constexpr int MOST_SORTED = 2048;
  struct Sorted { u32 is_live[MOST_SORTED / 4]; unsigned short tiles[MOST_SORTED]; };

  int m, n, k;
  // The block's first tile, how far its tiles lie apart, and the end of its rows, which gives a cluster's blocks equally many.
  int first_top, first_left, down, across, bottom;
  // The ends of the rows and the terms that are multiplied.
  int live_bottom, live_k;
  char* ring;
  Turn<BUFFERS> buffer;

  METHOD char* results() const { return ring + STAGES * STAGE_BYTES + buffer.at * RESULT_BYTES; }
  METHOD Barriers& barriers() const { return *(Barriers*)(ring + STAGES * STAGE_BYTES + BUFFERS * RESULT_BYTES); }
  METHOD Sorted& sorted() const { return *(Sorted*)(&barriers() + 1); }
  METHOD int top_of(int top) const { return SKIPS == DEAD_ROWS && top < m ? sorted().tiles[top / ROWS] * ROWS : top; }
  METHOD int term_of(int term) const { return SKIPS == DEAD_TERMS ? sorted().tiles[term / TILE] * TILE : term; }
  INLINE int warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

  // The blocks stand in a grid of `high` by `wide`.
  METHOD Pipeline(int m, int n, int k, int high, int wide, int epilogue_warps, const bool* live)
      : m(m), n(n), k(k), down(high * ROWS), across(wide * COLUMNS) {
    const int rank = blockIdx.x % CLUSTER, cluster = blockIdx.x / CLUSTER;
    first_top = (cluster / wide * CLUSTER + rank) * ROWS, first_left = cluster % wide * COLUMNS, bottom = m + rank * ROWS;
    ring = shared_tiles();
    const int threads = (SUMMING_WARPS + epilogue_warps) * 32;
    live_bottom = SKIPS == DEAD_ROWS ? sort_tiles(live, m, ROWS, threads) + rank * ROWS : bottom;
    live_k = SKIPS == DEAD_TERMS ? sort_tiles(live, k, TILE, threads) : k;
    if (threadIdx.x == 0) {
      for (int at = 0; at < STAGES; at++) make_barrier(barriers().filled + at, 1), make_barrier(barriers().drained + at, SUMMING_WARPS * PEERS);
      for (int at = 0; at < BUFFERS; at++) make_barrier(barriers().summed + at, SUMMING_WARPS), make_barrier(barriers().taken + at, epilogue_warps);
    }
    publish_barriers<PEERS>();
  }

  // Gives the length of the live tiles together. Their order can be read after the next barrier.
  METHOD int sort_tiles(const bool* live, int length, int tile_length, int threads) const {
    constexpr int AT_ONCE = 8;
    const int tiles = (length + tile_length - 1) / tile_length;
    unsigned char* const is_live = (unsigned char*)sorted().is_live;
    for (int tile = threadIdx.x; tile < tiles; tile += threads) is_live[tile] = 0;
    __syncthreads();
    for (int first = threadIdx.x; first < length; first += AT_ONCE * threads) {
      bool found[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) found[i] = first + i * threads < length && live[first + i * threads];
      UNROLL for (int i = 0; i < AT_ONCE; i++) if (found[i]) is_live[(first + i * threads) / tile_length] = 1;
    }
    __syncthreads();
    const auto live_before = [&](int tile) {
      int count = tile % 4 ? __popc(sorted().is_live[tile / 4] << (32 - tile % 4 * 8)) : 0;
      for (int word = 0; word < tile / 4; word++) count += __popc(sorted().is_live[word]);
      return count;
    };
    const int all = live_before(tiles);
    for (int tile = threadIdx.x; tile < tiles; tile += threads) {
      const int before = live_before(tile);
      sorted().tiles[is_live[tile] ? before : all + tile - before] = tile;
    }
    return __shfl_sync(~0u, all * tile_length, 0);
  }

  template <bool ALONG_K, int TILES, int BLOCKS>
  INLINE void fetch_operand(char* to, const TileMaps& maps, int operand, int line, int term, u64* barrier) {
    if constexpr (ALONG_K) {
      copy_tile<BLOCKS>(to, maps, operand, line, term, barrier);
    } else {
      UNROLL for (int tile = 0; tile < TILES; tile++) copy_tile<BLOCKS>(to + tile * TILE_BYTES, maps, operand, term, line + tile * TILE, barrier);
    }
  }

  METHOD void fetch(const TileMaps& maps, int stage, int top, int left, int term) const {
    constexpr int SHARE = PANELS / CLUSTER;
    char* const to = ring + stage * STAGE_BYTES;
    u64* const barrier = barriers().filled + stage;
    arrive_expecting(barrier, STAGE_BYTES);
    fetch_operand<A_ALONG_K, 2, 1>(to, maps, 0, top, term, barrier);
    UNROLL for (int part = 0; part < CLUSTER; part += PEERS) {
      const int first = (part + blockIdx.x % PEERS) * SHARE;
      fetch_operand<B_ALONG_K, SHARE, PEERS>(to + (2 + first) * TILE_BYTES, maps, 1, left + first * TILE, term, barrier);
    }
  }

  // All that the two summing warpgroups do. One of their warps also starts the copies.
  template <bool HAS_BIAS> METHOD void multiply(const TileMaps& maps, const T* bias) {
    // One product of 256 columns needs more registers than a thread of this block starts with.
    constexpr int AT_ONCE = PANELS > 1 ? 2 : 1;
    const int warp = this->warp(), lane = threadIdx.x % 32;
    int next_top = first_top, next_left = !SKIPS || (first_top < live_bottom && live_k) ? first_left : n, next_term = 0;
    const auto fetch_next = [&](int stage, u32 parity) {
      if (warp == SUMMING_WARPS - 1) {
        await_phase(barriers().drained + stage, parity);
        if (is_elected()) fetch(maps, stage, top_of(next_top), next_left, term_of(next_term));
        __syncwarp();
      }
      if ((next_term += TILE) < live_k) return;
      next_term = 0;
      if ((next_top += down) >= live_bottom) next_top = first_top, next_left += across;
    };
    // Nothing is said of a stage that is not needed again, since a peer may have ended by then.
    const auto recycle = [&](Turn<STAGES> stage) {
      if (next_left >= n) return;
      if (lane < PEERS) PEERS > 1 ? arrive_in_block(barriers().drained + stage.at, lane) : arrive(barriers().drained + stage.at);
      fetch_next(stage.at, stage.parity);
    };
    _Pragma("unroll 1") for (int stage = 0; stage < STAGES && next_left < n; stage++) fetch_next(stage, 1);

    TileSums sums[PANELS];
    const auto pin_sums = [&] { UNROLL for (int panel = 0; panel < PANELS; panel++) pin(sums[panel]); };
    Turn<STAGES> stage, last;
    _Pragma("unroll 1") for (int left = first_left; left < n; left += across) {
      _Pragma("unroll 1") for (int top = first_top; top < bottom; top += down) {
        if constexpr (HAS_BIAS) {
          // The compiler would keep every address from tile to tile, and spill them.
          int first = left;
          pin(first);
          UNROLL for (int chunk = 0; chunk < COLUMNS / 8; chunk++) {
            T pair[2];
            load<2>(pair, bias + op_min(first + chunk * 8, n - 8) + lane % 4 * 2);
            UNROLL for (int i = 0; i < 4; i++) sums[chunk / 8][chunk % 8 * 4 + i] = widen(pair[i % 2]);
          }
        } else if constexpr (SKIPS != NOTHING) {
          UNROLL for (int i = 0; i < PANELS * 32; i++) sums[i / 32][i % 32] = 0;
        }
        pin_sums();
        const int depth = !SKIPS || top < live_bottom ? live_k : 0;
        _Pragma("unroll 1") for (int term = 0; term < depth; term += TILE) {
          const char* const tiles = ring + stage.at * STAGE_BYTES;
          await_phase(barriers().filled + stage.at, stage.parity);
          pin_sums(), start_products();
          UNROLL for (int step = 0; step < 4; step++)
            UNROLL for (int panel = 0; panel < PANELS; panel += AT_ONCE)
              times_tiles<T, AT_ONCE, A_ALONG_K, B_ALONG_K>(sums + panel, tiles + warp / 4 * TILE_BYTES, tiles + (2 + panel) * TILE_BYTES, step,
                                                            HAS_BIAS || SKIPS || term > 0 || step > 0);
          end_products(), await_products<1>();
          if (term > 0) recycle(last);
          last = stage, stage.advance();
        }
        await_products<0>(), pin_sums();
        if (!SKIPS || depth) recycle(last);
        await_phase(barriers().taken + buffer.at, buffer.parity ^ 1);
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
          TilePairs pairs;
          UNROLL for (int i = 0; i < 16; i++) pairs[i] = pair_of<T>(sums[panel][2 * i], sums[panel][2 * i + 1]);
          store_pairs(results() + (2 * panel + warp / 4) * TILE_BYTES, pairs);
        }
        pass_on(barriers().summed);
      }
    }
  }

  METHOD void pass_on(u64* to) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(to + buffer.at);
    buffer.advance();
  }

  // For the epilogue: a tile's results can be read from `await_results` until `release_results`, eight at a time.
  METHOD void await_results() const { await_phase(barriers().summed + buffer.at, buffer.parity); }
  METHOD void release_results() { pass_on(barriers().taken); }
  METHOD void read(T* to, int row, int chunk) const { load<8>(to, (const T*)(results() + chunk / 8 * 2 * TILE_BYTES + place_of(row, chunk))); }
};
