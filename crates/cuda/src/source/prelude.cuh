// What every generated kernel starts from. It includes no header, so NVRTC needs no toolkit.

typedef int i32;
typedef long long i64;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

#define METHOD __device__ __forceinline__
#define INLINE static METHOD
#define UNROLL _Pragma("unroll")
// The compiler would move each load down to its use. A division or a square root has a branch, so loads
// that lie on both sides of one would wait for memory one after the other.
#define PIN_LOADS asm volatile("" ::: "memory")

// Whatever needs PTX. The tests' emulator has its own versions.
#ifdef __CUDACC_RTC__
template <int N> struct Pointers { void* at[N]; };
#define DYNAMIC_SHARED(name) extern __shared__ __align__(16) char name[]

// A kernel may be started while those that it depends on still run, once they all have released it.
INLINE void await_dependencies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
INLINE void release_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE f32 widen(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
INLINE f16 to_f16(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
#if __CUDA_ARCH__ >= 800
#define HAS_BF16
// The instruction for a pair runs at four times the rate of that for one.
INLINE bf16 to_bf16(f32 x) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"(x));
  return {(unsigned short)pair};
}
#endif
INLINE u64 nanoseconds() { u64 t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); return t; }

// Tensor cores, from sm_80 on. The whole warp adds the product of 16 x 8 and 8 x 8 elements to its sums.
#if __CUDA_ARCH__ >= 800
INLINE u32 to_tf32(f32 x) {
  u32 y;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));
#endif
  return y;
}
INLINE void multiply_fragments(f32* sums, const u32* a, const u32* b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#else
INLINE u32 to_tf32(f32 x);
INLINE void multiply_fragments(f32* sums, const u32* a, const u32* b);
#endif

// Starts a copy into shared memory, of zeros unless `inside`.
template <int BYTES> INLINE void start_copy(void* to, const void* from, bool inside) {
#if __CUDA_ARCH__ >= 800
  const u32 target = (u32)__cvta_generic_to_shared(to), size = inside ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(from), "r"(size));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(from), "n"(BYTES), "r"(size));
#else
  struct alignas(BYTES) Words { u32 at[BYTES / 4]; };
  *(Words*)to = inside ? *(const Words*)from : Words{};
#endif
}
INLINE void end_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int PENDING> INLINE void await_copy_groups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
#endif

// Casts.

INLINE f32 widen(f32 x) { return x; }
INLINE f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
#ifndef HAS_BF16
INLINE bf16 to_bf16(f32 x) {
  const u32 bits = __float_as_uint(x);
  return {(unsigned short)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
#endif
// Rounds to odd, after which rounding to a 16-bit type gives what a single rounding would.
INLINE f32 narrow(f64 x) {
  const f32 y = (f32)x;
  return y == x || x != x ? y : __uint_as_float((__float_as_uint(y) - (fabs((f64)y) > fabs(x))) | 1);
}
template <class I, class F> INLINE I saturate(F x) {
  const I highest = (I)(~0ull >> (65 - 8 * sizeof(I)));
  return x != x ? 0 : x >= (F)highest ? highest : x <= (F)~highest ? ~highest : (I)x;
}

// The scalar functions, as `op_` and their name in the kernel IR.

#define UNARY(name, T, result) INLINE T op_##name(T a) { return result; }
#define BINARY(name, T, result) INLINE T op_##name(T a, T b) { return result; }
#define FLOATS(T, f) \
  UNARY(neg, T, -a) UNARY(abs, T, fabs##f(a)) UNARY(floor, T, floor##f(a)) UNARY(ceil, T, ceil##f(a)) \
  UNARY(round, T, rint##f(a)) UNARY(trunc, T, trunc##f(a)) UNARY(sqrt, T, sqrt##f(a)) \
  UNARY(exp, T, exp##f(a)) UNARY(expm1, T, expm1##f(a)) UNARY(log, T, log##f(a)) \
  UNARY(log1p, T, log1p##f(a)) UNARY(tanh, T, tanh##f(a)) UNARY(erf, T, erf##f(a)) \
  UNARY(sin, T, sin##f(a)) UNARY(cos, T, cos##f(a)) \
  BINARY(add, T, a + b) BINARY(sub, T, a - b) BINARY(mul, T, a * b) BINARY(div, T, a / b) \
  BINARY(rem, T, fmod##f(a, b)) BINARY(pow, T, pow##f(a, b)) BINARY(atan2, T, atan2##f(a, b)) \
  INLINE T multiply_add(T a, T b, T c) { return fma##f(a, b, c); }
#define INTEGERS(T, U) \
  UNARY(neg, T, -(U)a) UNARY(abs, T, a < 0 ? op_neg(a) : a) UNARY(not, T, ~a) \
  BINARY(add, T, (U)a + (U)b) BINARY(sub, T, (U)a - (U)b) BINARY(mul, T, (U)a * (U)b) \
  BINARY(div, T, b == 0 ? 0 : b == -1 ? op_neg(a) : a / b) BINARY(rem, T, b == 0 || b == -1 ? 0 : a % b) \
  BINARY(shift_left, T, (U)a << (U)b % (8 * sizeof(T))) BINARY(shift_right, T, (U)a >> (U)b % (8 * sizeof(T)))
FLOATS(f32, f)
FLOATS(f64, )
INTEGERS(i32, u32)
INTEGERS(i64, u64)
UNARY(not, bool, !a)
#if __CUDA_ARCH__ >= 800
INLINE f32 op_max(f32 a, f32 b) { f32 y; asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#endif
template <class T> BINARY(max, T, a > b || a != a ? a : b)
template <class T> BINARY(min, T, a < b || a != a ? a : b)
template <class T> BINARY(and, T, a & b)
template <class T> BINARY(or, T, a | b)
template <class T> BINARY(xor, T, a ^ b)
template <class T> INLINE bool op_eq(T a, T b) { return a == b; }
template <class T> INLINE bool op_ne(T a, T b) { return a != b; }
template <class T> INLINE bool op_lt(T a, T b) { return a < b; }
template <class T> INLINE bool op_le(T a, T b) { return a <= b; }
template <class T> INLINE T clamp_index(T index, i64 extent) {
  return index < 0 ? 0 : index >= extent ? (T)(extent - 1) : index;
}

// Aligned access to N neighbouring elements at once.

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };
// Whole words move, since the compiler would split an access to half floats that it sees one by one.
template <class T, int N> using Words = Pack<u32, (sizeof(T) * N + 3) / 4>;
template <int N, class T> INLINE void load(T* to, const T* from) {
  if constexpr (sizeof(T) == 2 && N > 1) {
    const Words<T, N> words = *(const Words<T, N>*)from;
    UNROLL for (int l = 0; l < N; l++) to[l].bits = words.at[l / 2] >> l % 2 * 16;
  } else {
    const Pack<T, N> pack = *(const Pack<T, N>*)from;
    UNROLL for (int l = 0; l < N; l++) to[l] = pack.at[l];
  }
}
template <int N, class T> INLINE void store(T* to, const T* from) {
  if constexpr (sizeof(T) == 2 && N > 1) {
    Words<T, N> words;
    UNROLL for (int l = 0; l < N; l += 2) words.at[l / 2] = from[l].bits | (u32)from[l + 1].bits << 16;
    *(Words<T, N>*)to = words;
  } else {
    Pack<T, N> pack;
    UNROLL for (int l = 0; l < N; l++) pack.at[l] = from[l];
    *(Pack<T, N>*)to = pack;
  }
}

// Combines each of N values, in a fixed order, over groups of COUNT threads that lie STRIDE apart.
// The whole block must call it. The result reaches all of a group if EVERYONE, else its first thread.
template <int STRIDE, int COUNT, bool EVERYONE, int N, class T, class F>
INLINE void combine(T* values, F op) {
  constexpr int SPAN = STRIDE * COUNT, STEP = STRIDE < 32 ? 32 : STRIDE;
  UNROLL for (int distance = STRIDE; distance < SPAN && distance < 32; distance *= 2)
    UNROLL for (int l = 0; l < N; l++) values[l] = op(values[l], __shfl_xor_sync(~0u, values[l], distance));
  if constexpr (SPAN > STEP) {
    DYNAMIC_SHARED(bytes);
    T* const shared = (T*)bytes;
    const u32 thread = threadIdx.x, first = thread / SPAN * SPAN + thread % STEP;
    __syncthreads();
    store<N>(shared + thread * N, values);
    __syncthreads();
    if (EVERYONE || thread % SPAN < STRIDE) {
      load<N>(values, shared + first * N);
      UNROLL for (int other = STEP; other < SPAN; other += STEP) {
        T theirs[N];
        load<N>(theirs, shared + (first + other) * N);
        UNROLL for (int l = 0; l < N; l++) values[l] = op(values[l], theirs[l]);
      }
    }
  }
}
