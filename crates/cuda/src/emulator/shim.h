// Lets g++ compile generated CUDA source. It includes no header, which keeps each compilation short.

template <int N> struct Pointers {
  void** at;
};
struct Position { unsigned x, y; };
extern Position threadIdx, blockIdx;
extern char dynamic_shared[];
void __syncthreads();
void await_change(const unsigned* counter);
unsigned long long exchange(unsigned long long bits, int lane_mask);
void queue_copy(void* to, const void* from, int bytes, bool inside);
void end_copy_group();
void finish_copy_groups(int pending);
unsigned long long nanoseconds();

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ static
#define DYNAMIC_SHARED(name) char* const name = dynamic_shared
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __threadfence_system()
#define await_dependencies()
#define release_dependents()

#define MATH(name, ...) float name##f(__VA_ARGS__(float)) noexcept; double name(__VA_ARGS__(double)) noexcept;
#define ONE(T) T
#define TWO(T) T, T
#define THREE(T) T, T, T
extern "C" {
MATH(fabs, ONE) MATH(floor, ONE) MATH(ceil, ONE) MATH(rint, ONE) MATH(trunc, ONE) MATH(sqrt, ONE)
MATH(exp, ONE) MATH(expm1, ONE) MATH(log, ONE) MATH(log1p, ONE) MATH(tanh, ONE) MATH(erf, ONE)
MATH(exp2, ONE) MATH(fmax, TWO) MATH(sin, ONE) MATH(cos, ONE) MATH(fmod, TWO) MATH(pow, TWO) MATH(atan2, TWO) MATH(fma, THREE)
}

template <class T> static T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = exchange(bits, lane_mask);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
static inline bool __any_sync(unsigned, bool holds) {
  for (int distance = 1; distance < 32; distance *= 2) holds |= __shfl_xor_sync(~0u, holds, distance);
  return holds;
}
// Kernels use it only to tell the compiler that a value is the same in the whole warp.
#define __shfl_sync(threads, value, lane) (value)
#define __cvta_generic_to_shared(pointer) ((unsigned long long)(pointer))
// Nothing is rounded to TF32, so that the tensor cores' layouts can be tested to full precision.
#define to_tf32 __float_as_uint
static inline void multiply_fragments(float* sums, const unsigned* a, const unsigned* b) {
  static float lefts[32][16][8], rights[32][8][8];
  const unsigned warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) lefts[warp][group + i % 2 * 8][member + i / 2 * 4] = __uint_as_float(a[i]);
  for (int i = 0; i < 2; i++) rights[warp][member + i * 4][group] = __uint_as_float(b[i]);
  exchange(0, 0);
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++) sums[i] += lefts[warp][group + i / 2 * 8][k] * rights[warp][k][member * 2 + i % 2];
  exchange(0, 0);
}
template <class T> static void atomicAdd(T* target, T value) { *target += value; }
static inline void atomicOr(unsigned* target, unsigned bits) { *target |= bits; }
static inline void atomicMax(int* target, int value) { *target = *target < value ? value : *target; }
template <int BYTES> static void start_copy(void* to, const void* from, bool inside) { queue_copy(to, from, BYTES, inside); }
template <int PENDING> static void await_copy_groups() { finish_copy_groups(PENDING); }

// The prelude defines the half types later, so these convert through a type of their own.
struct Half {
  unsigned short bits;
  template <class T> operator T() const { return {bits}; }
};
template <class T> static float widen(T x) { return __builtin_bit_cast(_Float16, x.bits); }
static inline Half to_f16(float x) { return {__builtin_bit_cast(unsigned short, (_Float16)x)}; }
