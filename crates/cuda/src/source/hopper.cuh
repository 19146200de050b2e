
// What only Hopper has: a copy engine for tiles, barriers that count its bytes, and clusters of blocks.
#ifndef __CUDACC_RTC__
#include "hopper.h"
#else

// A cluster's blocks run at the same time.
constexpr bool HAS_CLUSTERS = true;
// The copy engine's description of each operand.
struct alignas(64) TileMaps { u64 words[2][16]; };

INLINE u32 in_shared(const void* at) { return (u32)__cvta_generic_to_shared(at); }

// A barrier ends a phase when `count` threads have arrived, and the bytes that they expect. Phases are even and odd in turn.
INLINE void make_barrier(u64* barrier, u32 count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(in_shared(barrier)), "r"(count)); }
INLINE void arrive(u64* barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(in_shared(barrier)) : "memory"); }
INLINE void arrive_in_block(u64* barrier, u32 block) {
  asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
               ::"r"(in_shared(barrier)), "r"(block) : "memory");
}
INLINE void arrive_expecting(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(in_shared(barrier)), "r"(bytes) : "memory");
}
// A new barrier counts as having ended an odd phase.
INLINE void await_phase(u64* barrier, u32 parity) {
  asm volatile("{.reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra AGAIN;}"
               ::"r"(in_shared(barrier)), "r"(parity) : "memory");
}
template <int BLOCKS> INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (BLOCKS > 1) asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
  else __syncthreads();
}

// Holds in one thread of the warp.
INLINE bool is_elected() {
  u32 is;
  asm volatile("{.reg .pred is; elect.sync _|is, 0xffffffff; selp.u32 %0, 1, 0, is;}" : "=r"(is));
  return is;
}

// Starts to copy 64 elements, from `along` on, of an operand's lines from `line` on, to the same place in each of BLOCKS blocks.
template <int BLOCKS> INLINE void copy_tile(char* to, const TileMaps& maps, int operand, int line, int along, u64* barrier) {
#define COPY_TILE(how, to_whom) asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" how \
  " [%0], [%1, {%2, %3}], [%4]" to_whom ";" ::"r"(in_shared(to)), "l"(maps.words[operand]), "r"(along), "r"(line), \
  "r"(in_shared(barrier)), "h"((unsigned short)((1 << BLOCKS) - 1)) : "memory")
  if constexpr (BLOCKS > 1) COPY_TILE(".multicast::cluster", ", %5"); else COPY_TILE("", "");
}

// Warpgroups trade the registers that they were launched with.
template <int FROM, int TO> INLINE void take_registers() {
  if constexpr (TO > FROM) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TO));
  if constexpr (TO < FROM) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(TO));
}

INLINE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Closes a group of products, and waits for all groups but the last PENDING.
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// As `times_rows`, for one tile of sums or two. The lines of either side's tiles run along the terms, or else across them.
template <class T, int TILES, bool LEFT_ALONG, bool RIGHT_ALONG>
INLINE void times_tiles(TileSums* all, const char* left, const char* right, int step, bool adds) {
  constexpr u64 NEXT_TILE = TILE_BYTES / 16 << 16;
  const u64 a = descriptor(left) + step * (LEFT_ALONG ? 2 : 128), b = (descriptor(right) | NEXT_TILE) + step * (RIGHT_ALONG ? 2 : 128);
#define TIMES_TILES(T, N, registers, a_at, b_at, adds_at, turns, ...) asm volatile("{.reg .pred adds; setp.ne.b32 adds, " adds_at ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T " {" registers "}, " a_at ", " b_at ", adds, 1, 1, " turns ";}" \
  : __VA_ARGS__ : "l"(a), "l"(b), "r"((int)adds), "n"((int)!LEFT_ALONG), "n"((int)!RIGHT_ALONG))
#define ONE_TILE(T) TIMES_TILES(T, 64, FIRST_32, "%32", "%33", "%34", "%35, %36", SUMS(all[0]))
#define TWO_TILES(T) TIMES_TILES(T, 128, FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63", "%64", "%65", "%66", "%67, %68", SUMS(all[0]), SUMS(all[1]))
  if constexpr (TILES == 1) { if constexpr (IS_BF16<T>) ONE_TILE(bf16); else ONE_TILE(f16); }
  else if constexpr (IS_BF16<T>) TWO_TILES(bf16); else TWO_TILES(f16);
}

// Has a warp store its 16 rows of a tile of sums.
INLINE void store_pairs(char* tile, const TilePairs& pairs) {
  const u32 lane = threadIdx.x % 32, row = threadIdx.x % WARPGROUP / 32 * 16 + lane % 16;
  UNROLL for (int i = 0; i < 16; i += 4)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(in_shared(tile + place_of(row, i / 2 + lane / 16))),
                 "r"(pairs[i]), "r"(pairs[i + 1]), "r"(pairs[i + 2]), "r"(pairs[i + 3]) : "memory");
}

#endif
