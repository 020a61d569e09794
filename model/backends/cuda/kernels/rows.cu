// The small kernels: the embedding, the logit cap, and the steps before and after a cuBLAS product.

#define THREADS 256

// Embeds one token per block. `cos_sin` gets the cosines and then the sines of its RoPE angles.
KERNEL(THREADS) embed(
    const Place* places, const void* embedding, int embedding_format, const void* positions, int positions_format,
    float scale, float* x, int width, const float* frequencies, float rope_gain, float* cos_sin, int pairs) {
  const Place place = places[blockIdx.x];
  _Pragma("unroll 4") for (int i = threadIdx.x; i < width; i += THREADS) {
    const float position = positions ? read(positions_format, positions, place.position * width + i) : 0;
    x[(i64)blockIdx.x * width + i] = read(embedding_format, embedding, place.token * width + i) * scale + position;
  }
  for (int i = threadIdx.x; i < pairs; i += THREADS) {
    const float angle = place.position * frequencies[i];
    cos_sin[blockIdx.x * 2 * pairs + i] = rope_gain * cosf(angle);
    cos_sin[blockIdx.x * 2 * pairs + pairs + i] = rope_gain * sinf(angle);
  }
}

// Each block normalises one row, multiplies its two halves if it is `gated`, or just copies it,
// then adds any `residual` and casts to `format`. With a `centre`, the result's dot product with it
// is written to `offsets`.
KERNEL(1024) prepare(
    const float* __restrict__ x, int size, int gated, int norm, const float* __restrict__ gain,
    const float* __restrict__ shift, float eps, const float* residual, void* __restrict__ out, int format,
    const float* centre, float* offsets) {
  x += (i64)blockIdx.x * (1 + gated) * size;
  float mean = 0, square = 0, dot = 0;
  if (norm == LAYER_NORM) {
    for (int i = threadIdx.x; i < size; i += blockDim.x) mean += x[i];
    mean = over_block<Sum>(mean) / size;
  }
  if (norm) {
    for (int i = threadIdx.x; i < size; i += blockDim.x) square += (x[i] - mean) * (x[i] - mean);
    square = over_block<Sum>(square) / size;
  }
  _Pragma("unroll 4") for (int i = threadIdx.x; i < size; i += blockDim.x) {
    float y = gated ? x[i] * x[size + i] : x[i];
    if (norm) y = (y - mean) * rsqrtf(square + eps) * gain[i] + (shift ? shift[i] : 0);
    if (residual) y += residual[(i64)blockIdx.x * size + i];
    if (centre) dot += y * centre[i];
    write(format, out, (i64)blockIdx.x * size + i, y);
  }
  if (centre) dot = over_block<Sum>(dot);
  if (centre && threadIdx.x == 0) offsets[blockIdx.x] = dot;
}

INLINE float stored_weight(int format, const Words4* row, int inputs, int column) {
  if (format == INT8) return ((const signed char*)row)[column];  // its scale is left to `finish`
  if (format != INT4) return read(format, row, column);
  const u32 scale_min = ((const u32*)(row + groups_in(inputs)))[column / 32];
  const int level = ((const u8*)row)[column / 2] >> (column % 2 * 4) & 15;
  return level * from_bfloat(scale_min) + from_bfloat(scale_min >> 16);
}

template <int FROM, int TO> INLINE void expand_row(const Words4* row, int inputs, Words4* out) {
  const int count = TO == FP32 ? 4 : 8;  // in 16 bytes
  for (int at = threadIdx.x; at * count < inputs; at += THREADS) {
    Words4 words = {};
    EACH(i, count) {
      const float w = stored_weight(FROM, row, inputs, at * count + i);
      if (TO == FP32) words.w[i % 4] = __float_as_uint(w);
      else words.w[i / 2] |= (u32)(TO == FP16 ? to_half(w) : to_bfloat(w)) << (i % 2 * 16);
    }
    out[at] = words;
  }
}

template <int TO> INLINE void expand_row(int from, const Words4* row, int inputs, Words4* out) {
  if (from == FP32) expand_row<FP32, TO>(row, inputs, out);
  if (from == FP16) expand_row<FP16, TO>(row, inputs, out);
  if (from == BF16) expand_row<BF16, TO>(row, inputs, out);
  if (from == INT8) expand_row<INT8, TO>(row, inputs, out);
  if (from == INT4) expand_row<INT4, TO>(row, inputs, out);
}

// Dequantises or casts one matrix row per block. Strides are in units of 16 bytes, and rows are
// padded to a multiple of 8 values.
KERNEL(THREADS) expand(const Words4* matrix, int stride, int from, int inputs, Words4* out, int out_stride, int to) {
  matrix += (i64)blockIdx.x * stride;
  out += (i64)blockIdx.x * out_stride;
  if (to == FP32) expand_row<FP32>(from, matrix, inputs, out);
  if (to == FP16) expand_row<FP16>(from, matrix, inputs, out);
  if (to == BF16) expand_row<BF16>(from, matrix, inputs, out);
}

// Soft-caps one logit per thread.
KERNEL(THREADS) soft_cap(float* logits, int count, float cap) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < count) logits[i] = cap * tanhf(logits[i] / cap) + 0 * logits[i];  // an overflow stays visible
}

// Applies the epilogue of `product` to cuBLAS's output, with a thread for each output of each row.
KERNEL(THREADS) finish(
    const float* sums, int stride, const float* scale, const float* bias, int activation, int activated,
    const float* residual, const float* offsets, float* out, int outputs) {
  const int blocks_in_row = (outputs + THREADS - 1) / THREADS;
  const i64 row = blockIdx.x / blocks_in_row;
  const int own = blockIdx.x % blocks_in_row * THREADS + threadIdx.x;
  if (own >= outputs) return;
  const float added = (residual ? residual[row * outputs + own] : 0) + (offsets ? offsets[row] : 0);
  const float y = sums[row * stride + own] * (scale ? scale[own] : 1) + (bias ? bias[own] : 0);
  out[row * outputs + own] = activate(own < activated ? activation : LINEAR, y) + added;
}
