// Runs a grid on one CPU thread, with a coroutine for each CUDA thread.
//
// It is as unkind as the hardware may be, so that a missing barrier shows: each warp runs as far as it
// can before the next starts, shared memory starts full of NaNs, and asynchronous copies land only
// when they are awaited.

#undef _FORTIFY_SOURCE  // It forbids jumps between stacks.
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Position { unsigned x, y; } threadIdx, blockIdx;
constexpr int WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 64 << 10, GUARD_BYTES = 4096, MOST_COPIES = 256;
alignas(16) char dynamic_shared[(256 << 10) + GUARD_BYTES];

struct Barrier { unsigned arrived, generation; };
struct Copy { void* to; const void* from; int bytes, group; };
static struct Thread {
  jmp_buf resume;
  bool exists, finished;
  const unsigned* awaited;
  unsigned seen, exchanges;
  unsigned long long offered[2];
  int groups, copies_started, copies_done;
  Copy copies[MOST_COPIES];
} threads[MOST_THREADS];
static Barrier block_barrier, warp_barriers[MOST_THREADS / WARP];
static jmp_buf scheduler;
static unsigned block_size;
static void (*kernel)(void**, void**, const void*);
static void** pointers;
static const void* tiled_matrices;
static const char* complaint;
static unsigned long long clock_reading;

static Thread& self() { return threads[threadIdx.x]; }

static void yield() {
  if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

void await_change(const unsigned* counter) {
  self().awaited = counter;
  self().seen = *counter;
  yield();
}

static void arrive(Barrier& barrier, unsigned expected) {
  if (++barrier.arrived == expected) barrier = {0, barrier.generation + 1};
  else await_change(&barrier.generation);
}

void __syncthreads() { arrive(block_barrier, block_size); }

unsigned long long exchange(unsigned long long bits, int lane_mask) {
  const unsigned slot = self().exchanges++ % 2;
  self().offered[slot] = bits;
  arrive(warp_barriers[threadIdx.x / WARP], WARP);
  return threads[threadIdx.x ^ lane_mask].offered[slot];
}

void queue_copy(void* to, const void* from, int bytes, bool inside) {
  Thread& thread = self();
  if (((uintptr_t)to | (uintptr_t)from) % bytes) complaint = "an asynchronous copy is misaligned";
  if (thread.copies_started - thread.copies_done == MOST_COPIES) complaint = "too many asynchronous copies";
  memset(to, 0xff, bytes);
  thread.copies[thread.copies_started++ % MOST_COPIES] = {to, inside ? from : nullptr, bytes, thread.groups};
}

void end_copy_group() { self().groups++; }

void finish_copy_groups(int pending) {
  for (Thread& thread = self(); thread.copies_done < thread.copies_started; thread.copies_done++) {
    const Copy& copy = thread.copies[thread.copies_done % MOST_COPIES];
    if (copy.group >= thread.groups - pending) break;
    copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
  }
}

// Counts the blocks that have run.
unsigned long long nanoseconds() { return clock_reading; }

static void thread_main() {
  for (;;) {
    kernel(pointers, pointers, tiled_matrices);
    self().finished = true;
    yield();
  }
}

// Runs a thread until it waits or ends, and says whether it could run at all.
static bool advance(unsigned index) {
  Thread& thread = threads[threadIdx.x = index];
  if (thread.finished || (thread.awaited && *thread.awaited == thread.seen)) return false;
  thread.awaited = nullptr;
  if (_setjmp(scheduler)) return true;
  if (thread.exists) _longjmp(thread.resume, 1);
  static ucontext_t context;
  thread.exists = true;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size = STACK_BYTES);
  makecontext(&context, thread_main, 0);
  return setcontext(&context);
}

static bool advance_warp(unsigned first) {
  bool moved = false;
  for (unsigned index = first; index < first + WARP && index < block_size; index++) moved |= advance(index);
  return moved;
}

// Returns what went wrong, or null. After a failure, nothing more can be run.
extern "C" const char* run_grid(decltype(kernel) function, void** arguments, const void* tiled, size_t copy, size_t blocks, size_t size, size_t shared_bytes) {
  kernel = function, pointers = arguments, tiled_matrices = tiled, block_size = size, blockIdx.y = copy;
  const unsigned warps = (size + WARP - 1) / WARP;
  for (blockIdx.x = blocks; blockIdx.x-- && !complaint; clock_reading++) {
    memset(dynamic_shared, 0xff, shared_bytes + GUARD_BYTES);
    for (unsigned index = 0; index < size; index++) threads[index].finished = false, threads[index].exchanges = 0;
    for (bool moved = true; moved;) {
      moved = false;
      for (unsigned warp = 0; warp < warps; warp++)
        while (advance_warp((blockIdx.x % 2 ? warps - 1 - warp : warp) * WARP)) moved = true;
    }
    for (unsigned index = 0; index < size; index++) {
      if (!threads[index].finished) complaint = "a barrier or shuffle waits for a thread that never comes";
      if (threads[index].copies_done < threads[index].copies_started) complaint = "a copy was never awaited";
    }
    for (int at = 0; at < GUARD_BYTES; at++)
      if (dynamic_shared[shared_bytes + at] != (char)0xff) complaint = "a write left shared memory";
  }
  return complaint;
}
