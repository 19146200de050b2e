
INLINE void add_to(i64* target, i64 value) { atomicAdd((u64*)target, (u64)value); }
template <class T> INLINE void add_to(T* target, T value) { atomicAdd(target, value); }

// The sum of `count` over the earlier threads of the block, and over all of them.
template <int THREADS> INLINE void prefix_sum(u32 count, u32& before, u32& total) {
  __shared__ u32 warps[THREADS / 32];
  before = 0;
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_xor_sync(~0u, count, distance);
    before += threadIdx.x & distance ? other : 0;
    count += other;
  }
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = count;
  __syncthreads();
  total = 0;
  UNROLL for (int warp = 0; warp < THREADS / 32; warp++) {
    before += warp < threadIdx.x / 32 ? warps[warp] : 0;
    total += warps[warp];
  }
  __syncthreads();
}

// A scatter divided by destination. The block owns the rows that are its number modulo `owners`, in
// WIDTH columns, and within it one thread owns each element. That thread adds in a fixed order, so
// the sums are repeatable; its additions are atomic only so that it need not wait for them.
// Updates of one row that follow each other are merged first, since one index, such as padding's, may fill a batch.
// A thread looks at SHARE indices at a time.
template <int THREADS, int WIDTH, int SHARE, class Index, class T, class RowOf, class Merge, class Combine>
INLINE void scatter(u32 owners, Index count, bool live, RowOf row_of, Merge merge, Combine combine, T* target, Index row_stride, const T* updates, Index update_stride) {
  constexpr int GROUPS = THREADS / WIDTH, BATCH = 128;
  __shared__ unsigned short owned[SHARE * THREADS];
  __shared__ Index rows[BATCH];
  __shared__ T values[BATCH][WIDTH];
  // For each group, a bit for each entry of the batch that it must add.
  __shared__ u32 due[BATCH / 32][GROUPS];
  const u32 owner = blockIdx.x % owners, column = threadIdx.x % WIDTH, group = threadIdx.x / WIDTH;
  for (Index window = 0; window < count; window += SHARE * THREADS) {
    u32 matches = 0, before, total;
    UNROLL for (int i = 0; i < SHARE; i++) {
      const Index at = window + i * THREADS + (int)threadIdx.x;
      matches |= (u32)((u32)row_of(at < count ? at : 0) % owners == owner & at < count) << i;
    }
    prefix_sum<THREADS>(__popc(matches), before, total);
    for (; matches; matches &= matches - 1) owned[before++] = (__ffs(matches) - 1) * THREADS + threadIdx.x;
    for (u32 first = 0; first < total; first += BATCH) {
      const u32 size = op_min<u32>(BATCH, total - first);
      __syncthreads();
      if (column == 0) UNROLL for (int word = 0; word < BATCH / 32; word++) due[word][group] = 0;
      UNROLL for (int listed = 0; listed < BATCH; listed += GROUPS) {
        const u32 entry = listed + group;
        if (entry < size && live) {
          const Index at = window + owned[first + entry];
          values[entry][column] = updates[at * update_stride];
          if (column == 0) rows[entry] = row_of(at);
        }
      }
      __syncthreads();
      if (threadIdx.x < size) atomicOr(&due[threadIdx.x / 32][(u32)rows[threadIdx.x] / owners % GROUPS], 1u << threadIdx.x % 32);
      __syncthreads();
      Index row = -1;
      T merged;
      UNROLL for (int word = 0; word < BATCH / 32; word++) {
        const auto take = [&](u32 entry) {
          const Index next = rows[entry];
          const T value = values[entry][column];
          if (next != row && row >= 0) combine(target + row * row_stride, merged);
          merged = next == row ? merge(merged, value) : value, row = next;
        };
        u32 bits = live ? due[word][group] : 0;
        if (bits == ~0u) UNROLL for (int bit = 0; bit < 32; bit++) take(word * 32 + bit);
        else for (; bits; bits &= bits - 1) take(word * 32 + __ffs(bits) - 1);
      }
      if (row >= 0) combine(target + row * row_stride, merged);
    }
  }
}
