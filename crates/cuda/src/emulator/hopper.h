// What `hopper.cuh` defines. Blocks run one after another, so each copies its own tiles. A copy lands only when it is awaited.

constexpr bool HAS_CLUSTERS = false;
struct TiledMatrix { u64 lines, length, stride, tile_lines; };
struct TileMaps { const unsigned short** starts; const TiledMatrix* matrices; };

struct TileCopy { char* to; const unsigned short* start; TiledMatrix matrix; int line, along; };
struct PhasedBarrier {
  u32 count, arrived, phases, changes, copy_count;
  int awaited_bytes;
  TileCopy copies[8];
};

static PhasedBarrier& state_of(u64* barrier) {
  static PhasedBarrier all[32];
  return all[(u64)barrier / 8 % 32];
}

static void make_barrier(u64* barrier, u32 count) { *barrier = 0, state_of(barrier) = {count}; }

static void arrive_expecting(u64* barrier, u32 bytes) {
  PhasedBarrier& it = state_of(barrier);
  if (++it.arrived > it.count) __builtin_trap();
  it.awaited_bytes += bytes, it.changes++;
  if (it.arrived == it.count && !it.awaited_bytes) it.arrived = 0, it.phases++;
}
INLINE void arrive(u64* barrier) { arrive_expecting(barrier, 0); }
INLINE void arrive_in_block(u64* barrier, u32) { arrive(barrier); }

template <int BLOCKS> static void copy_tile(char* to, const TileMaps& maps, int operand, int line, int along, u64* barrier) {
  PhasedBarrier& it = state_of(barrier);
  const TiledMatrix matrix = maps.matrices[operand];
  if ((u64)to % 1024 || (u64)maps.starts[operand] % 16 || matrix.stride % 8 || matrix.tile_lines > 256) __builtin_trap();
  __builtin_memset(to, 0xff, matrix.tile_lines * 128);
  it.copies[it.copy_count++] = {to, maps.starts[operand], matrix, line, along};
  it.awaited_bytes -= matrix.tile_lines * 128, it.changes++;
}

static void await_phase(u64* barrier, u32 parity) {
  for (PhasedBarrier& it = state_of(barrier); it.phases % 2 == parity;) {
    if (it.arrived < it.count || it.awaited_bytes) {
      await_change(&it.changes);
      continue;
    }
    for (; it.copy_count; it.copy_count--) {
      const auto [to, start, matrix, top, left] = it.copies[it.copy_count - 1];
      for (u64 row = 0; row < matrix.tile_lines; row++)
        for (u64 column = 0; column < TILE; column++) {
          const bool inside = top + row < matrix.lines && left + column < matrix.length;
          ((unsigned short*)(to + place_of(row, column / 8)))[column % 8] = inside ? start[(top + row) * matrix.stride + left + column] : 0;
        }
    }
    it.arrived = 0, it.phases++;
  }
}

template <int BLOCKS> INLINE void publish_barriers() { __syncthreads(); }
INLINE void __syncwarp() { exchange(0, 0); }
INLINE bool is_elected() { return threadIdx.x % 32 == 0; }
template <int FROM, int TO> INLINE void take_registers() {}
INLINE void prefetch(const void*) {}
INLINE void end_products() {}
template <int PENDING> INLINE void await_products() { __syncwarp(); }

template <class T, int TILES, bool LEFT_ALONG, bool RIGHT_ALONG>
static void times_tiles(TileSums* all, const char* left, const char* right, int step, bool adds) {
  const auto term = [](const char* tile, bool along, int line, int k) { return along ? element_of<T>(tile, line, k) : element_of<T>(tile, k, line); };
  for (int tile = 0; tile < TILES; tile++)
    for (int i = 0; i < 32; i++) {
      f32& sum = all[tile][i] = adds ? all[tile][i] : 0;
      for (int k = step * 16; k < step * 16 + 16; k++)
        sum += term(left, LEFT_ALONG, row_of(i), k) * term(right + tile * TILE_BYTES, RIGHT_ALONG, column_of(i), k);
    }
}

static void store_pairs(char* tile, const TilePairs& pairs) {
  for (int i = 0; i < 32; i += 2) *(u32*)(tile + place_of(row_of(i), i / 4) + threadIdx.x % 4 * 4) = pairs[i / 2];
}
