// This file is prepended to each .cu file. The kernels include no headers, so no CUDA toolkit is
// needed, and they run on compute capability 5.0. All arithmetic is in float32.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
struct alignas(16) Words4 { u32 w[4]; };
struct alignas(16) Floats4 { float f[4]; };

// In the order of the lists in `kernels/__init__.py`.
enum Format { FP32, FP16, BF16, INT8, INT4 };
enum Activation { LINEAR, GELU_TANH, GELU, SILU, RELU, SQUARED_RELU };
enum Norm { NO_NORM, LAYER_NORM, RMS_NORM };

// One token of a step. A padding row has a null `cache`.
struct Place { i64 cache, capacity, position, token; };

#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)
#define INLINE __device__ __forceinline__
#define KERNEL(most_threads) extern "C" __global__ void __launch_bounds__(most_threads, 1)
#define ALL_LANES 0xffffffffu
#define ENDLESS __uint_as_float(0x7f800000u)

#ifndef EMULATED
extern __shared__ Floats4 staged[];  // its size is given at the launch
INLINE float from_half(u16 h) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }
INLINE u16 to_half(float f) { u16 h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h; }

// A streaming load for data that is read once, so that it does not evict the inputs from L1 or L2.
INLINE Words4 read_once(const Words4* from) {
  Words4 v;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3]) : "l"(from));
  return v;
}
#endif

// From compute capability 9.0, a kernel that is launched `early` starts while earlier ones still run
// (programmatic dependent launch). Every thread must call this before it writes anything, reads
// anything but the model's weights, or returns. Pointers to other inputs cannot be `__restrict__`,
// which would let the compiler move their loads ahead of the wait.
INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");  // the next kernel may start, and wait in turn
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE float from_bfloat(u32 bits) { return __uint_as_float(bits << 16); }

INLINE u16 to_bfloat(float f) {
  const u32 bits = __float_as_uint(f);
  return f != f ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // round to nearest even
}

// Returns element `i` of an array in a floating-point format.
INLINE float read(int format, const void* array, i64 i) {
  if (format == FP32) return ((const float*)array)[i];
  const u16 bits = ((const u16*)array)[i];
  return format == FP16 ? from_half(bits) : from_bfloat(bits);
}

INLINE void write(int format, void* array, i64 i, float value) {
  if (format == FP32) ((float*)array)[i] = value;
  else ((u16*)array)[i] = format == FP16 ? to_half(value) : to_bfloat(value);
}

// Returns element `i` of 16 bytes that are in registers.
INLINE float unpack(int format, const Words4& words, int i) {
  if (format == FP32) return __uint_as_float(words.w[i]);
  const u32 word = words.w[i / 2];
  if (format == FP16) return from_half(i % 2 ? word >> 16 : word & 0xffff);
  return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
}

// Returns the number of 16-byte groups of levels in an int4 row. Each group's scale and minimum
// follow the levels: see `Int4Linear`.
INLINE int groups_in(int inputs) { return (inputs + 63) / 64 * 2; }

INLINE float activate(int activation, float x) {
  if (activation == LINEAR) return x;
  if (activation == GELU_TANH) return 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
  if (activation == GELU) return 0.5f * x * (1 + erff(0.7071067812f * x));
  if (activation == SILU) return x / (1 + expf(-x));
  const float positive = x < 0 ? 0 : x;  // unlike fmaxf, this passes a NaN on
  return activation == RELU ? positive : positive * positive;
}

struct Sum { template <class T> INLINE T operator()(T a, T b) const { return a + b; } };
struct Least { template <class T> INLINE T operator()(T a, T b) const { return a < b ? a : b; } };
struct Most { template <class T> INLINE T operator()(T a, T b) const { return a > b ? a : b; } };

template <class T> INLINE T from_lane(T value, int mask) { return __shfl_xor_sync(ALL_LANES, value, mask); }

// Reduces over a warp. Every thread must call it, and every thread gets the result.
template <class Join, class T> INLINE T over_warp(T value) {
  EACH(level, 5) value = Join()(value, from_lane(value, 1 << level));
  return value;
}

// Reduces over a block in the same way. The number of warps must be a power of two.
template <class Join, class T> INLINE T over_block(T value) {
  __shared__ T of_warp[32];
  const int warps = blockDim.x / 32;
  value = over_warp<Join>(value);
  __syncthreads();  // the previous call's values have been read
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[threadIdx.x & (warps - 1)];
  for (int mask = 1; mask < warps; mask *= 2) value = Join()(value, from_lane(value, mask));
  return value;
}
