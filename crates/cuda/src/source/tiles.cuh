
// Products of 64 x 64 tiles of half floats on tensor cores, by a warpgroup, which is four warps.
//
// A tile lies in shared memory at a multiple of 1024 bytes, in rows of eight 16-byte chunks. The chunks of each
// row are permuted, so that those of a column fall in different banks.

constexpr int TILE = 64, WARPGROUP = 128, TILE_BYTES = TILE * TILE * 2;
INLINE u32 place_of(u32 row, u32 chunk) { return row * 128 + (chunk ^ row) % 8 * 16; }
INLINE char* shared_tiles() {
  DYNAMIC_SHARED(bytes);
  return bytes + (0 - (u32)__cvta_generic_to_shared(bytes)) % 1024;
}

// A thread has 32 of a product's sums, in two rows. Packed in pairs, they can be the left side of another.
typedef f32 TileSums[32];
typedef u32 TilePairs[16];
INLINE int row_of(int i) { return threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
INLINE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <class T> constexpr bool IS_BF16 = false;
template <> constexpr bool IS_BF16<bf16> = true;

// Each product adds 16 terms, those from 16 * `step` on, to `sums`:
//   times_rows:    left[row][term] * right[column][term], or replaces `sums` unless it `adds`
//   times_columns: left[row][term] * right[term][column]
// Products stand between `start_products` and `finish_products`, and their sums may be used after `pin`.
#ifndef __CUDACC_RTC__
#include "tiles.h"
#else

INLINE f32 power_of_two(f32 x) { f32 y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

template <class T> INLINE u32 pair_of(f32 first, f32 second) {
#if __CUDA_ARCH__ < 800
  static_assert(!IS_BF16<T>);
  return to_f16(first).bits | (u32)to_f16(second).bits << 16;
#else
  u32 pair;
  if constexpr (IS_BF16<T>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
#endif
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Hopper's products read shared memory by themselves, and must be told of what threads have written there.
INLINE void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void start_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void finish_products() { asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory"); }
INLINE void pin(TileSums& sums) { UNROLL for (int i = 0; i < 32; i++) asm volatile("" : "+f"(sums[i])::"memory"); }
INLINE void pin(int& value) { asm volatile("" : "+r"(value)); }
INLINE void pin(TilePairs& pairs) { UNROLL for (int i = 0; i < 16; i++) asm volatile("" : "+r"(pairs[i])::"memory"); }

// An address and the stride of eight rows, in units of 16 bytes, and the permutation's code.
INLINE u64 descriptor(const char* start) { return (u32)__cvta_generic_to_shared(start) % (1 << 18) / 16 | 64ull << 32 | 1ull << 62; }

#define FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PRODUCT(T) "wgmma.mma_async.sync.aligned.m64n64k16.f32." #T "." #T " {" FIRST_32 "}, "
#define FOUR(of, i) "+f"(of[i]), "+f"(of[i + 1]), "+f"(of[i + 2]), "+f"(of[i + 3])
#define SUMS(of) FOUR(of, 0), FOUR(of, 4), FOUR(of, 8), FOUR(of, 12), FOUR(of, 16), FOUR(of, 20), FOUR(of, 24), FOUR(of, 28)

template <class T> INLINE void times_rows(TileSums& sums, const char* left, const char* right, int step, bool adds) {
  const u64 a = descriptor(left) + step * 2, b = descriptor(right) + step * 2;
#define TIMES_ROWS(T) asm volatile("{.reg .pred adds; setp.ne.b32 adds, %34, 0;\n" PRODUCT(T) "%32, %33, adds, 1, 1, 0, 0;}" \
  : SUMS(sums) : "l"(a), "l"(b), "r"((int)adds))
  if constexpr (IS_BF16<T>) TIMES_ROWS(bf16); else TIMES_ROWS(f16);
}

template <class T> INLINE void times_columns(TileSums& sums, const TilePairs& left, const char* right, int step) {
  const u32* const a = left + step * 4;
  const u64 b = descriptor(right) + step * 128;
#define TIMES_COLUMNS(T) asm volatile(PRODUCT(T) "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;" \
  : SUMS(sums) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (IS_BF16<T>) TIMES_COLUMNS(bf16); else TIMES_COLUMNS(f16);
}

#else

INLINE void publish_tiles() {}
INLINE void start_products() {}
INLINE void finish_products() {}
template <class Registers> INLINE void pin(Registers&) {}

// Four blocks of 8 x 8 elements, of which each thread names one row.
template <bool TRANSPOSED> INLINE void load_blocks(u32 (&to)[4], const char* row) {
#define LOAD_BLOCKS(how) asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
  : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"((u32)__cvta_generic_to_shared(row)) : "memory")
  if constexpr (TRANSPOSED) LOAD_BLOCKS(".trans"); else LOAD_BLOCKS("");
}

// A warp's 16 rows by 16 columns.
template <class T> INLINE void multiply_blocks(f32* sums, const u32* a, const u32* b) {
#if __CUDA_ARCH__ < 800
  // Turing takes eight terms at a time. The first eight are in the first half of each side's registers.
  UNROLL for (int half = 0; half < 2; half++, sums += 4, b += 2)
    UNROLL for (int part = 0; part < 2; part++)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[2 * part]), "r"(a[2 * part + 1]), "r"(b[part]));
#else
#define MULTIPLY_BLOCKS(T) asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
  : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  UNROLL for (int half = 0; half < 2; half++, sums += 4, b += 2)
    if constexpr (IS_BF16<T>) MULTIPLY_BLOCKS(bf16); else MULTIPLY_BLOCKS(f16);
#endif
}

template <class T> INLINE void times_rows(TileSums& sums, const char* left, const char* right, int step, bool adds) {
  const u32 lane = threadIdx.x % 32;
  u32 a[4], b[4];
  UNROLL for (int i = 0; i < 32; i++) sums[i] = adds ? sums[i] : 0;
  load_blocks<false>(a, left + place_of(threadIdx.x % WARPGROUP / 32 * 16 + lane % 16, step * 2 + lane / 16));
  UNROLL for (int j = 0; j < 4; j++) {
    load_blocks<false>(b, right + place_of(j * 16 + lane / 16 * 8 + lane % 8, step * 2 + lane / 8 % 2));
    multiply_blocks<T>(sums + j * 8, a, b);
  }
}

template <class T> INLINE void times_columns(TileSums& sums, const TilePairs& left, const char* right, int step) {
  const u32 lane = threadIdx.x % 32;
  UNROLL for (int j = 0; j < 4; j++) {
    u32 b[4];
    load_blocks<true>(b, right + place_of(step * 16 + lane % 16, j * 2 + lane / 16));
    multiply_blocks<T>(sums + j * 8, left + step * 4, b);
  }
}

#endif
#endif
