// Decode attention for one new token per row. Positions and KV cache addresses are read from
// memory, so one CUDA graph serves every length and every text.
//
// Set when compiling: the head SIZE (at most 256), and the FORMAT of the KV caches. A text's KV
// cache is [layers, keys and values, key/value heads, capacity, PADDED].

#define PADDED ((SIZE + 7) / 8 * 8)
#define RUN_WORDS (FORMAT == FP32 ? 2 : 1)  // 16-byte loads for a thread's run of 8 values
#define SLOT_WORDS (PADDED / 8 * RUN_WORDS)
#define LANES (SIZE <= 8 ? 1 : SIZE <= 16 ? 2 : SIZE <= 32 ? 4 : SIZE <= 64 ? 8 : SIZE <= 128 ? 16 : 32)
#define AHEAD (4 / RUN_WORDS)  // cached tokens that each thread loads at once
#define MOST_WARPS 16
#define NO_SCORE -1e30f

struct Run { Words4 words[RUN_WORDS]; };
INLINE float value_in(const Run& run, int i) { return unpack(FORMAT, run.words[i * RUN_WORDS / 8], i % (8 / RUN_WORDS)); }

// Online softmax over some of the tokens: the largest score, the sum of the weights and the
// weighted sum of the values. Both sums are scaled by exp(-peak).
struct Partial { float peak, total, weighted[PADDED]; };

// Merges `count` partials. Returns channel i of the weighted sum, and sets `peak` and `total`.
INLINE float joined(const volatile Partial* partials, int count, int i, float& peak, float& total) {
  float weighted = 0;
  peak = NO_SCORE, total = 0;
  for (int p = 0; p < count; ++p) peak = fmaxf(peak, partials[p].peak);
  _Pragma("unroll 4") for (int p = 0; p < count; ++p) {
    const float weight = __expf(partials[p].peak - peak);
    total += weight * partials[p].total;
    weighted += weight * partials[p].weighted[i];
  }
  return weighted;
}

// A warp copies one head's channels, with a norm if there is a `gain`.
INLINE void load_head(const float* from, float* to, int norm, const float* gain, const float* shift, float eps) {
  const int lane = threadIdx.x % 32, turns = (PADDED + 31) / 32;
  float own[turns], mean = 0, square = 0;
  EACH(t, turns) own[t] = 32 * t + lane < SIZE ? from[32 * t + lane] : 0;
  if (gain) {
    EACH(t, turns) mean += own[t];
    mean = norm == LAYER_NORM ? over_warp<Sum>(mean) / SIZE : 0;
    EACH(t, turns) if (32 * t + lane < SIZE) square += (own[t] - mean) * (own[t] - mean);
    square = over_warp<Sum>(square) / SIZE;
  }
  EACH(t, turns) {
    const int i = 32 * t + lane;
    if (gain && i < SIZE) own[t] = (own[t] - mean) * rsqrtf(square + eps) * gain[i] + (shift ? shift[i] : 0);
    if (i < PADDED) to[i] = own[t];
  }
}

INLINE float rotated(const float* head, int i, const float* cos_sin, int pairs, int interleaved) {
  if (i >= 2 * pairs) return head[i];
  const bool second = interleaved ? i % 2 : i >= pairs;
  const int pair = interleaved ? i / 2 : i - second * pairs, apart = interleaved ? 1 : pairs;
  return head[i] * cos_sin[pair] + (second ? head[i - apart] : -head[i + apart]) * cos_sin[pairs + pair];
}

// Launch `splits` blocks for each row and head. A long text uses several of them, each for at least
// `least_span` tokens. With `splits` of 0, one block only writes the key and value to the KV cache
// and the query to `out`. `qkv` has a row's queries, keys and values. A `window` without a `stripe`
// is a sliding window; with one, it is DeepSpeed's block-sparse pattern. A `cap` of 0 turns
// soft-capping off. `arrived` has a counter for each row and head, which must be zero at the launch
// and is left zero.
KERNEL(32 * MOST_WARPS) attend(
    const Place* places, const float* qkv, float* out, int layer, int heads, int kv_heads,
    int norm, const float* query_gain, const float* query_shift, const float* key_gain, const float* key_shift, float eps,
    const float* cos_sin, int pairs, int interleaved, const float* slopes, int window, int stripe, int patterns,
    float scale, float cap, int splits, int least_span, Partial* of_split, int* arrived) {
  __shared__ float fresh[3][PADDED];  // query, key, value
  __shared__ Partial of_warp[MOST_WARPS];
  __shared__ bool is_last;
  const int task = blockIdx.x / max(splits, 1), split = blockIdx.x % max(splits, 1), warp = threadIdx.x / 32;
  const int row = task / heads, head = task % heads, kv_head = head / (heads / kv_heads);
  wait_for_earlier_kernels();
  const Place place = places[row];
  for (int part = warp; part < 3; part += blockDim.x / 32) {
    const int number = part == 0 ? head : heads + (part - 1) * kv_heads + kv_head;
    const float* gain = part == 0 ? query_gain : part == 1 ? key_gain : nullptr;
    const float* from = qkv + ((i64)row * (heads + 2 * kv_heads) + number) * SIZE;
    load_head(from, fresh[part], norm, gain, part == 0 ? query_shift : key_shift, eps);
  }
  const int position = place.position, oldest = window && !stripe ? max(0, position + 1 - window) : 0;
  const int span = max(least_span, (position - oldest) / max(splits, 1) + 1);
  const int begin = oldest + split * span, end = min(begin + span, position + 1);
  if (!place.cache || begin >= end) return;
  __syncthreads();

  // The blocks that share a key all write it, with the same bits, so none waits for another.
  Words4* keys = (Words4*)place.cache + (2 * layer * kv_heads + kv_head) * place.capacity * SLOT_WORDS;
  Words4* values = keys + kv_heads * place.capacity * SLOT_WORDS;
  cos_sin += row * 2 * pairs;
  out += (i64)task * SIZE;
  for (int i = threadIdx.x; i < PADDED; i += blockDim.x) {
    write(FORMAT, keys + (i64)position * SLOT_WORDS, i, rotated(fresh[1], i, cos_sin, pairs, interleaved));
    write(FORMAT, values + (i64)position * SLOT_WORDS, i, fresh[2][i]);
    if (!splits && i < SIZE) out[i] = rotated(fresh[0], i, cos_sin, pairs, interleaved);
  }
  if (!splits) return;

  // LANES threads share a cached token, and each takes a run of 8 channels.
  const int run = threadIdx.x % LANES, team = threadIdx.x / LANES, teams = blockDim.x / LANES;
  const bool has_run = 8 * run < SIZE;
  const float slope = slopes ? slopes[head] : 0;
  float query[8] = {}, weighted[8] = {}, peak = NO_SCORE, total = 0;
  if (has_run) EACH(i, 8) query[i] = rotated(fresh[0], 8 * run + i, cos_sin, pairs, interleaved) * scale;
  __syncthreads();  // the new key and value can be read

  for (int base = begin; base < end; base += AHEAD * teams) {
    Run key[AHEAD] = {}, value[AHEAD] = {};
    bool seen[AHEAD];
    EACH(a, AHEAD) {
      const int at = base + a * teams + team;
      seen[a] = at < end;
      if (stripe && at / window != position / window) seen[a] &= (window - 1 - at % window) / stripe == head % patterns;
      if (seen[a] && has_run) {
        key[a] = ((const Run*)(keys + (i64)at * SLOT_WORDS))[run];
        value[a] = ((const Run*)(values + (i64)at * SLOT_WORDS))[run];
      }
    }
    EACH(a, AHEAD) {
      if (base + a * teams >= end) break;  // uniform across the block, as the shuffles need
      float score = 0;
      EACH(i, 8) score += query[i] * value_in(key[a], i);
      EACH(level, 5) if (1 << level < LANES) score += from_lane(score, 1 << level);
      if (!seen[a]) continue;
      // A key that overflowed must give NaN, and not be capped or passed over as unlikely.
      if (cap) score = cap * tanhf(score / cap) + 0 * score;
      score = score == -ENDLESS ? ENDLESS : score + slope * (base + a * teams + team - position);
      const float higher = fmaxf(peak, score), fade = __expf(peak - higher), weight = __expf(score - higher);
      EACH(i, 8) weighted[i] = weighted[i] * fade + weight * value_in(value[a], i);
      total = total * fade + weight;
      peak = higher;
    }
  }

  // Merge the partial results of a warp's teams, then of the warps, then of the blocks.
  float highest = peak;
  EACH(level, 5) if (1 << level >= LANES) highest = fmaxf(highest, from_lane(highest, 1 << level));
  const float fade = __expf(peak - highest);
  total *= fade;
  EACH(i, 8) weighted[i] *= fade;
  EACH(level, 5) if (1 << level >= LANES) {
    total += from_lane(total, 1 << level);
    EACH(i, 8) weighted[i] += from_lane(weighted[i], 1 << level);
  }
  if (threadIdx.x % 32 < LANES && has_run) EACH(i, 8) of_warp[warp].weighted[8 * run + i] = weighted[i];
  if (threadIdx.x % 32 == 0) of_warp[warp].peak = highest, of_warp[warp].total = total;
  __syncthreads();

  const int used = (position - oldest) / span + 1;
  of_split += task * splits;
  for (int i = threadIdx.x; i < SIZE; i += blockDim.x) {
    const float y = joined(of_warp, blockDim.x / 32, i, peak, total);
    if (used == 1) out[i] = y / total;
    else of_split[split].weighted[i] = y;
    if (used > 1 && i == 0) of_split[split].peak = peak, of_split[split].total = total;
  }
  if (used == 1) return;

  // The last block to finish merges the results of all the splits.
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(arrived + task, 1) == used - 1;
  __syncthreads();
  if (!is_last) return;
  __threadfence();
  if (threadIdx.x == 0) arrived[task] = 0;
  for (int i = threadIdx.x; i < SIZE; i += blockDim.x) {
    const float y = joined(of_split, used, i, peak, total);
    out[i] = y / total;
  }
}
