// The products of `tiles.cuh`, from their definitions. The warps of a warpgroup need not wait for each other here.

#define power_of_two exp2f
INLINE void publish_tiles() {}
INLINE void start_products() {}
INLINE void finish_products() {}
template <class Registers> INLINE void pin(Registers&) {}

template <class T> INLINE u32 pair_of(f32 first, f32 second) {
  if constexpr (IS_BF16<T>) return to_bf16(first).bits | (u32)to_bf16(second).bits << 16;
  return to_f16(first).bits | (u32)to_f16(second).bits << 16;
}

template <class T> INLINE f32 element_of(const char* tile, int row, int column) {
  if ((u64)tile % 1024) __builtin_trap();
  return widen(((const T*)(tile + place_of(row, column / 8)))[column % 8]);
}

template <class T> static void times_rows(TileSums& sums, const char* left, const char* right, int step, bool adds) {
  for (int i = 0; i < 32; i++) {
    sums[i] = adds ? sums[i] : 0;
    for (int k = step * 16; k < step * 16 + 16; k++) sums[i] += element_of<T>(left, row_of(i), k) * element_of<T>(right, column_of(i), k);
  }
}

template <class T> static void times_columns(TileSums& sums, const TilePairs& left, const char* right, int step) {
  static f32 lefts[1024 / WARPGROUP][TILE][TILE];
  const auto own = lefts[threadIdx.x / WARPGROUP];
  for (int i = step * 8; i < step * 8 + 8; i++) own[row_of(i)][column_of(i)] = widen(T{(unsigned short)(left[i / 2] >> i % 2 * 16)});
  exchange(0, 0);
  for (int i = 0; i < 32; i++)
    for (int k = step * 16; k < step * 16 + 16; k++) sums[i] += own[row_of(i)][k] * element_of<T>(right, k, column_of(i));
  exchange(0, 0);
}
