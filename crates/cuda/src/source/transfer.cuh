
// Each block makes the copy that one entry of a table in host memory asks for. An entry has four
// words: the source, the destination, the size, and a flag that REPORT raises when it is done.
template <int THREADS, bool REPORT> INLINE void transfer(u64* table) {
  __shared__ u64 words[4];
  volatile u64* const entry = table + blockIdx.x * 4;
  if (threadIdx.x < 3) words[threadIdx.x] = entry[threadIdx.x];
  __syncthreads();
  const char* const from = (const char*)words[0];
  char* const to = (char*)words[1];
  typedef Pack<u32, 4> Wide;
  const u64 bytes = words[2], wide = (words[0] | words[1]) % 16 == 0 ? bytes / 16 : 0;
  for (u64 at = threadIdx.x; at < wide; at += THREADS) ((Wide*)to)[at] = ((const Wide*)from)[at];
  for (u64 at = wide * 16 + threadIdx.x; at < bytes; at += THREADS) to[at] = from[at];
  if (REPORT) {
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence_system();
      entry[3] = 1;
    }
  }
}
