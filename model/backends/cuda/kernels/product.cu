// Multiplies a few rows by a matrix in its stored format, fused with the norm or gate before the
// product and the bias, activation and residual after it.
//
// Set when compiling: the weights' FORMAT, the number of ROWS, and whether a row's length is a
// multiple of 4 (ALIGNED). A block is TEAMS teams of whole warps, and each team makes OUTS outputs.
// The matrix is read in tiles of columns: a thread takes a chunk of 16 bytes from each of its
// team's matrix rows, while the block puts the tile's inputs into shared memory.

// Groups of 4 weights per chunk.
#define QUADS (FORMAT == FP32 ? 1 : FORMAT == INT8 ? 4 : FORMAT == INT4 ? 8 : 2)
#define SUMS (OUTS * ROWS)  // at most 32
#define MOST_WARPS 16

struct Chunks { Words4 weights[OUTS]; u32 scale_mins[OUTS]; };

INLINE Chunks fetch(const Words4* matrix, int stride, int first, int outputs, int chunk, int inputs) {
  Chunks fetched = {};
  if (4 * QUADS * chunk < inputs) EACH(o, OUTS) {
    const Words4* row = matrix + (i64)min(first + o, outputs - 1) * stride;
    fetched.weights[o] = read_once(row + chunk);
    if (FORMAT == INT4) fetched.scale_mins[o] = ((const u32*)(row + groups_in(inputs)))[chunk];
  }
  return fetched;
}

// Returns 16 plus level `i` of an int4 chunk. An integer is converted by placing it in a float's
// mantissa, because the conversion instruction is slow.
INLINE float raised_level(const Words4& chunk, int i) {
  const u32 word = chunk.w[i / 8], levels = ((i % 2 ? word >> 1 : word << 3) & 0x78787878u) | 0x80808080u;
  return __uint_as_float(__byte_perm(levels, 0x41000000u, 0x7044 + (i % 8 / 2 << 8)));
}

// Returns weight `i` of a chunk.
INLINE float weight_in(const Words4& chunk, u32 scale_min, int i) {
  if (FORMAT == INT8) {
    const u32 from_zero = chunk.w[i / 4] ^ 0x80808080u;
    return __uint_as_float(__byte_perm(from_zero, 0x4b000000u, 0x7440 + i % 4)) - (8388608.f + 128);
  }
  if (FORMAT == INT4) {
    const float scale = from_bfloat(scale_min), minimum = from_bfloat(scale_min >> 16);
    return fmaf(raised_level(chunk, i), scale, fmaf(-16.f, scale, minimum));
  }
  return unpack(FORMAT, chunk, i);
}

// Adds one row's products with int4 chunks to `sums`. Each chunk's scale and minimum are applied
// once, to its sum, which saves an instruction for every weight.
INLINE void add_int4_products(const Chunks& chunks, const Floats4* inputs, float* sums) {
  float dots[OUTS] = {}, total = 0;
  EACH(quad, QUADS) {
    const Floats4 in = inputs[quad];
    EACH(i, 4) total += in.f[i];
    EACH(o, OUTS) EACH(i, 4) dots[o] += raised_level(chunks.weights[o], 4 * quad + i) * in.f[i];
  }
  EACH(o, OUTS) {
    const float scale = from_bfloat(chunks.scale_mins[o]), minimum = from_bfloat(chunks.scale_mins[o] >> 16);
    sums[o] += scale * fmaf(-16.f, total, dots[o]) + minimum * total;
  }
}

// Loads four values from `column` on, with zeros past the end of the row.
INLINE Floats4 four_from(const float* row, int column, int size) {
  Floats4 four = {};
  if (ALIGNED && column < size) four = *(const Floats4*)(row + column);
  if (!ALIGNED) EACH(i, 4) if (column + i < size) four.f[i] = row[column + i];
  return four;
}

// A gap after every 8 quads keeps neighbouring threads in different banks of shared memory.
INLINE int spaced(int quad) { return quad + quad / 8; }

// Sums COUNT values (a power of two) over the warp, in far fewer shuffles than one by one.
// Lane l ends with the sum of value l % COUNT.
template <int COUNT> INLINE float warp_sums(float* values) {
  EACH(level, 5) {
    const int mask = 1 << level, left = COUNT >> (level + 1);
    const bool odd = threadIdx.x & mask;
    if (left == 0) values[0] += from_lane(values[0], mask);
    EACH(i, COUNT / 2) if (i < left) {
      const float kept = odd ? values[2 * i + 1] : values[2 * i], sent = odd ? values[2 * i] : values[2 * i + 1];
      values[i] = kept + from_lane(sent, mask);
    }
  }
  return values[0];
}

// out = activation(scale W x + bias) + residual + offset, where a null pointer leaves its part out.
// A `gated` row of x has two halves, which are multiplied. A norm needs no pass of its own, as
//   W (gain (x - mean) / deviation + shift) = (W (gain x) - mean W gain) / deviation + W shift.
// `through_gain` is W gain, and `bias` includes W shift.
KERNEL(32 * MOST_WARPS) product(
    const Words4* matrix, int stride, const float* x, int inputs, int gated,
    int norm, const float* __restrict__ gain, const float* through_gain, float eps,
    const float* scale, const float* bias, int activation, int activated,
    const float* residual, const float* offsets, float* out, int outputs) {
  __shared__ float partial[MOST_WARPS][SUMS], moments[MOST_WARPS][2 * ROWS];
  const int members = blockDim.x / TEAMS, team = threadIdx.x / members, member = threadIdx.x % members;
  const int first = (blockIdx.x * TEAMS + team) * OUTS, tile_quads = members * QUADS;
  Chunks next = fetch(matrix, stride, first, outputs, member, inputs);

  // Load the epilogue's operands early, to hide their latency.
  const int own = first + member / ROWS, own_row = member % ROWS;
  const bool finishes = member < SUMS && own < outputs;
  const float own_scale = finishes && scale ? scale[own] : 1, own_bias = finishes && bias ? bias[own] : 0;
  const float own_gain = finishes && norm == LAYER_NORM ? through_gain[own] : 0;
  wait_for_earlier_kernels();
  const float own_residual = finishes && residual ? residual[own_row * outputs + own] : 0;
  const float own_offset = finishes && offsets ? offsets[own_row] : 0;

  float sums[SUMS] = {}, powers[2 * ROWS] = {};
  for (int start = 0; 4 * QUADS * start < inputs; start += members) {
    if (start) __syncthreads();  // the previous tile has been used
    EACH(turn, (QUADS + TEAMS - 1) / TEAMS) {
      const int quad = turn * blockDim.x + threadIdx.x, column = 4 * (QUADS * start + quad);
      if (TEAMS > QUADS && quad >= tile_quads) break;
      const Floats4 gains = four_from(gain, column, norm ? inputs : 0);
      EACH(r, ROWS) {
        const float* row = x + r * (1 + gated) * inputs;
        Floats4 in = four_from(row, column, inputs);
        const Floats4 gates = four_from(row + inputs, column, gated ? inputs : 0);
        EACH(i, 4) {
          powers[2 * r] += in.f[i];
          powers[2 * r + 1] += in.f[i] * in.f[i];
          in.f[i] *= norm ? gains.f[i] : gated ? gates.f[i] : 1;
        }
        staged[r * spaced(tile_quads) + spaced(quad)] = in;
      }
    }
    __syncthreads();

    const Chunks now = next;
    next = fetch(matrix, stride, first, outputs, start + members + member, inputs);
    const Floats4* mine = staged + spaced(member * QUADS);
    if (FORMAT == INT4 && ROWS == 1) add_int4_products(now, mine, sums);
    else EACH(quad, QUADS) {
      float w[OUTS][4];
      EACH(o, OUTS) EACH(i, 4) w[o][i] = weight_in(now.weights[o], now.scale_mins[o], 4 * quad + i);
      EACH(r, ROWS) {
        const Floats4 in = mine[r * spaced(tile_quads) + quad];
        EACH(o, OUTS) EACH(i, 4) sums[o * ROWS + r] += w[o][i] * in.f[i];
      }
    }
  }

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const float sum = warp_sums<SUMS>(sums), power = norm ? warp_sums<2 * ROWS>(powers) : 0;
  if (lane < SUMS) partial[warp][lane] = sum;
  if (lane < 2 * ROWS) moments[warp][lane] = power;
  __syncthreads();
  if (!finishes) return;

  float y = 0;
  for (int w = 0; w < members / 32; ++w) y += partial[warp + w][member];
  y *= own_scale;
  if (norm) {
    float mean = 0, square = 0;
    for (int w = 0; w < blockDim.x / 32; ++w) {
      mean += moments[w][2 * own_row];
      square += moments[w][2 * own_row + 1];
    }
    mean = norm == LAYER_NORM ? mean / inputs : 0;
    y = (y - mean * own_gain) * rsqrtf(fabsf(square / inputs - mean * mean) + eps);
  }
  y = activate(own < activated ? activation : LINEAR, y + own_bias);
  out[own_row * outputs + own] = y + own_residual + own_offset;
}
