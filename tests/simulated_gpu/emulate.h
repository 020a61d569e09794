// Runs CUDA kernel source on the CPU. Each thread of a block is a fibre, and blocks run in turn.
// A warp runs as far as it can before the next one starts, and so does a lane within its warp, so a
// missing barrier changes the result. Speed, registers and the order of memory writes are not shown.
#include <signal.h>
#include <ucontext.h>

#define EMULATED
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf
#define __popc __builtin_popcount
extern "C" float expf(float), logf(float), tanhf(float), erff(float), sinf(float), cosf(float), sqrtf(float),
    fabsf(float), fmaxf(float, float), fmaf(float, float, float);

enum Fault { NONE, STUCK, MISALIGNED, PAST_SHARED_MEMORY, BAD_ADDRESS, BAD_LAUNCH };
static Fault fault;

static struct { unsigned x; } threadIdx, blockIdx, blockDim;
struct Barrier { unsigned arrived, round, votes, result; };
typedef void* Resumption[5];  // for the compiler's own setjmp, which is quicker than the library's
static struct Fibre { Resumption resume; bool made, finished; const Barrier* awaited; unsigned round; } fibres[1024];
static Resumption scheduler;
static Barrier block_barrier, warp_barriers[32];
static void (*body)(void**);
static void** arguments;

[[gnu::noinline]] static void jump_to(Resumption& place) { __builtin_longjmp(place, 1); }
// A fault ends the launch at once, before the kernel can damage this process.
static Resumption launch;
static void fail(Fault cause) { fault = cause, jump_to(launch); }
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { fail(MISALIGNED); }
extern "C" void __ubsan_handle_out_of_bounds(void*, void*) { fail(PAST_SHARED_MEMORY); }

static void give_way() { if (!__builtin_setjmp(fibres[threadIdx.x].resume)) jump_to(scheduler); }

// Returns the sum of the votes. A thread that has left the kernel never arrives, which is a fault.
static unsigned wait_at(Barrier& barrier, unsigned threads, unsigned vote = 0) {
  fibres[threadIdx.x].awaited = &barrier;
  fibres[threadIdx.x].round = barrier.round;
  barrier.votes += vote;
  if (++barrier.arrived == threads) barrier = {0, barrier.round + 1, 0, barrier.votes};
  give_way();
  return barrier.result;
}

static int __syncthreads_count(bool vote) { return wait_at(block_barrier, blockDim.x, vote); }
static void __syncthreads() { __syncthreads_count(false); }
static unsigned __ballot_sync(unsigned, bool vote) {
  return wait_at(warp_barriers[threadIdx.x / 32], 32, (unsigned)vote << threadIdx.x % 32);
}
static void __syncwarp() { __ballot_sync(0, false); }
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) {
  static T offered[2][1024];  // a lane may be one shuffle ahead of the others
  T* now = offered[warp_barriers[threadIdx.x / 32].round % 2];
  now[threadIdx.x] = value;
  __syncwarp();
  return now[threadIdx.x ^ mask];
}

template <class To, class From> To same_bits(From from) { To to; __builtin_memcpy(&to, &from, sizeof to); return to; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T read_once(const T* from) { return *from; }
static void __threadfence() {}
static int atomicAdd(int* at, int amount) { return (*at += amount) - amount; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
static unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
static float from_half(unsigned short bits) { return same_bits<_Float16>(bits); }
static unsigned short to_half(float value) { return same_bits<unsigned short>((_Float16)value); }
static unsigned __byte_perm(unsigned a, unsigned b, unsigned choice) {
  const unsigned long long both = (unsigned long long)b << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (both >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

// Each block finds NaN in its shared memory, and must leave it in the guards on both sides.
enum { MOST_SHARED = 48 << 10, GUARD = 256 };
alignas(16) static unsigned char shared_memory[GUARD + MOST_SHARED + GUARD];
#define staged ((Floats4*)(shared_memory + GUARD))

static void fibre_main() {
  for (;;) {
    body(arguments);
    fibres[threadIdx.x].finished = true;
    give_way();
  }
}

static void run_thread() {
  static char stacks[1024][(32 << 10) + 320];  // a power of two would crowd one set of the cache
  if (__builtin_setjmp(scheduler)) return;
  Fibre& fibre = fibres[threadIdx.x];
  if (fibre.made) jump_to(fibre.resume);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
  makecontext(&context, fibre_main, 0);
  fibre.made = true;
  setcontext(&context);
}

// Whether any lane could run.
static bool run_warp(unsigned warp, bool backwards) {
  bool ran = false;
  for (unsigned lane = 0; lane < 32; ++lane) {
    Fibre& fibre = fibres[threadIdx.x = 32 * warp + (backwards ? 31 - lane : lane)];
    if (fibre.finished || (fibre.awaited && fibre.awaited->round == fibre.round)) continue;
    run_thread();
    ran = true;
  }
  return ran;
}

static void run_block(int shared, bool backwards) {
  const unsigned warps = blockDim.x / 32;
  __builtin_memset(shared_memory, 0xff, GUARD + shared + GUARD);
  block_barrier = {};
  for (unsigned w = 0; w < warps; ++w) warp_barriers[w] = {};
  for (unsigned t = 0; t < blockDim.x; ++t) fibres[t].finished = false, fibres[t].awaited = nullptr;
  for (bool ran = true; ran;) {
    ran = false;
    for (unsigned w = 0; w < warps; ++w)
      while (run_warp(backwards ? warps - 1 - w : w, backwards)) ran = true;
  }
  for (unsigned t = 0; t < blockDim.x; ++t)
    if (!fibres[t].finished) fail(STUCK);
  for (int i = 0; i < GUARD; ++i)
    if ((shared_memory[i] & shared_memory[GUARD + shared + i]) != 0xff) fail(PAST_SHARED_MEMORY);
}

template <class... Taken> void call(void (*kernel)(Taken...), void** given) {
  struct InOrder { InOrder(void (*kernel)(Taken...), Taken... taken) { kernel(taken...); } };
  InOrder{kernel, *(Taken*)*given++...};
}
template <class... Taken> int count_of(void (*)(Taken...)) { return sizeof...(Taken); }

[[gnu::noinline]] static void run_blocks(int blocks, int shared, bool backwards) {
  if (__builtin_setjmp(launch)) return;
  for (int b = 0; b < blocks; ++b) {
    blockIdx.x = backwards ? blocks - 1 - b : b;
    run_block(shared, backwards);
  }
}

static int run_grid(int blocks, int threads, int shared, bool backwards) {
  if (blocks < 1 || threads % 32 || threads > 1024 || shared > MOST_SHARED) return BAD_LAUNCH;
  blockDim.x = threads, fault = NONE;
  struct sigaction ours = {}, on_address, on_division;
  ours.sa_handler = [](int) { fail(BAD_ADDRESS); }, ours.sa_flags = SA_NODEFER;
  sigaction(SIGSEGV, &ours, &on_address), sigaction(SIGFPE, &ours, &on_division);
  run_blocks(blocks, shared, backwards);
  sigaction(SIGSEGV, &on_address, nullptr), sigaction(SIGFPE, &on_division, nullptr);
  if (fault) for (Fibre& fibre : fibres) fibre.made = false;  // they were left halfway
  return fault;
}

#define EXPORT(kernel, most_threads)                                                                     \
  extern "C" int launch_##kernel(int blocks, int threads, int shared, void** given, int count, int backwards) { \
    if (count != count_of(kernel) || threads > most_threads) return BAD_LAUNCH;                          \
    body = [](void** given) { call(kernel, given); }, arguments = given;                                 \
    return run_grid(blocks, threads, shared, backwards);                                                 \
  }
