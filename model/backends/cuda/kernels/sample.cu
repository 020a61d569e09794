// Samples each row's next token, as `sampling.py` defines it, with one block per row.
//
// Nothing is sorted. A filter finds its threshold by bisection, and drops what lies below it.

#define THREADS 1024
#define NO_TOKEN 0x7fffffff

// The layout must match `sampler.py`. The last six fields are offsets, in 32-bit words from the
// first draw, of the lists that follow all the draws.
struct Draw {
  Place next;  // where the chosen token goes in the next step
  double uniform;
  int active, likeliest, top_k, alternatives;  // -1 alternatives: no log-probabilities
  float factor, temperature, top_p, min_p, typical_p;
  int scaled, shifted, amounts, banned, allowed, end;
};

struct alignas(8) Candidate { float score; int token; };

// Each warp keeps its own part of the candidates, in the order of their ids.
struct Candidates { Candidate* items; int count; };
#define FOR_OWN(i, list) _Pragma("unroll 8") for (int i = threadIdx.x % 32; i < (list).count; i += 32)

INLINE Candidates whole_vocabulary(const float* __restrict__ logits, Candidate* __restrict__ all, int vocab) {
  const int per_warp = (vocab + THREADS - 1) / THREADS * 32, first = min(vocab, (int)threadIdx.x / 32 * per_warp);
  const Candidates list = {all + first, min(per_warp, vocab - first)};
  FOR_OWN(i, list) list.items[i] = {logits[first + i], first + i};
  __syncthreads();
  return list;
}

// Returns the highest score among this thread's candidates. A NaN counts as infinite.
INLINE float own_peak(const Candidates& list) {
  float peak = -ENDLESS;
  FOR_OWN(i, list) peak = fmaxf(peak, list.items[i].score < ENDLESS ? list.items[i].score : ENDLESS);
  return peak;
}

INLINE int first_with(const Candidates& list, float score) {
  int token = NO_TOKEN;
  FOR_OWN(i, list) if (list.items[i].score == score) token = min(token, list.items[i].token);
  return over_block<Least>(token);
}

INLINE void drop_below(Candidates& list, float least) {
  const int lane = threadIdx.x % 32;
  int kept = 0;
  for (int base = 0; base < list.count; base += 8 * 32) {
    Candidate item[8] = {};
    EACH(a, 8) if (base + 32 * a + lane < list.count) item[a] = list.items[base + 32 * a + lane];
    __syncwarp();  // all have read before any overwrites
    EACH(a, 8) {
      const bool stays = base + 32 * a + lane < list.count && item[a].score >= least;
      const u32 staying = __ballot_sync(ALL_LANES, stays);
      if (stays) list.items[kept + __popc(staying & ((1u << lane) - 1))] = item[a];
      kept += __popc(staying);
    }
  }
  list.count = kept;
  __syncwarp();
}

// Maps unsigned integers to floats, preserving their order, so that floats can be bisected by bit.
INLINE float with_rank(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 0x80000000u : ~rank); }

// Returns the highest threshold, to `bits` bits, for which `enough` holds, or minus infinity.
template <class Enough> INLINE float threshold(int bits, Enough enough) {
  u32 rank = 0;
  for (int bit = 31; bit >= 32 - bits; --bit)
    if (enough(with_rank(rank | 1u << bit))) rank |= 1u << bit;
  return fmaxf(with_rank(rank), -ENDLESS);
}

// Keeps the k highest scores, including ties.
INLINE void keep_top_k(Candidates& list, int k) {
  // If k threads each have a score above a bound, the top k are above it too. This cheap first pass
  // drops most candidates.
  const float peak = own_peak(list);
  drop_below(list, threshold(16, [&](float least) { return __syncthreads_count(peak >= least) >= k; }));
  drop_below(list, threshold(32, [&](float least) {
    int count = 0;
    FOR_OWN(i, list) count += list.items[i].score >= least;
    return over_block<Sum>(count) >= k;
  }));
}

// In the functions below, scores are unnormalised probabilities: the likeliest token has 1.
template <class T> INLINE T own_mass(const Candidates& list, float least) {
  T sum = 0;
  FOR_OWN(i, list) sum += list.items[i].score >= least ? list.items[i].score : 0;
  return sum;
}

INLINE void keep_top_p(Candidates& list, float p, int vocab) {
  const float total = over_block<Sum>(own_mass<float>(list, 0));
  drop_below(list, (1 - p) * total / vocab);  // these together have less mass than top-p cuts off
  drop_below(list, threshold(32, [&](float least) {
    return over_block<Sum>(own_mass<float>(list, least)) >= p * total;
  }));
}

// Typical sampling: keeps the tokens whose surprisal is closest to the entropy. No probability may
// be 0.
INLINE void keep_typical(Candidates& list, float p) {
  const double total = over_block<Sum>(own_mass<double>(list, 0));
  double own = 0;
  FOR_OWN(i, list) own += list.items[i].score * logf(list.items[i].score);
  const float expected = over_block<Sum>(own) / total;
  const auto nearness = [&](int i) { return -fabsf(logf(list.items[i].score) - expected); };
  const float least = threshold(32, [&](float bound) {
    double sum = 0;
    FOR_OWN(i, list) sum += nearness(i) >= bound ? list.items[i].score : 0;
    return over_block<Sum>(sum) >= p * total;
  });
  FOR_OWN(i, list) if (nearness(i) < least) list.items[i].score = 0;
  drop_below(list, 1e-30f);
}

// Returns the inclusive prefix sum of `value` over the warp's lanes.
INLINE double running_sum(double value) {
  double sum = value;
  EACH(level, 5) {
    const double other = from_lane(value, 1 << level);
    if (threadIdx.x & 1 << level) sum += other;
    value += other;
  }
  return sum;
}

// Returns the token at `uniform` in the cumulative distribution, taken in the order of the ids.
INLINE int pick(const Candidates& list, double uniform) {
  __shared__ double of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const double own = over_warp<Sum>(own_mass<double>(list, 0));
  if (lane == 0) of_warp[warp] = own;
  __syncthreads();
  const double target = uniform * over_warp<Sum>(of_warp[lane]);
  double before = over_warp<Sum>(lane < warp ? of_warp[lane] : 0);
  int token = -1;  // the last that begins at or before the target
  for (int base = 0; base < list.count && before <= target && target < before + 2 * own; base += 32) {
    const Candidate item = base + lane < list.count ? list.items[base + lane] : Candidate{0, -1};
    if (before + running_sum(item.score) - item.score <= target) token = max(token, item.token);
    before += over_warp<Sum>((double)item.score);
  }
  return over_block<Most>(token);
}

INLINE void apply_edits(const Draw& draw, const int* lists, const float* logits, Candidate* all, int vocab) {
  for (int i = draw.scaled + threadIdx.x; i < draw.shifted; i += THREADS) {
    const float old = logits[lists[i]];
    all[lists[i]].score = old < 0 ? old * draw.factor : old / draw.factor;
  }
  __syncthreads();
  for (int i = draw.shifted + threadIdx.x; i < draw.amounts; i += THREADS)
    all[lists[i]].score += __uint_as_float(lists[i + draw.amounts - draw.shifted]);
  __syncthreads();
  for (int i = draw.banned + threadIdx.x; i < draw.allowed; i += THREADS) all[lists[i]].score = -ENDLESS;
  for (int word = threadIdx.x; word < draw.end - draw.allowed; word += THREADS) {  // a bit for each token
    const u32 bits = lists[draw.allowed + word];
    for (int bit = 0; bit < min(32, vocab - 32 * word); ++bit)
      if (!(bits >> bit & 1)) all[32 * word + bit].score = -ENDLESS;
  }
  __syncthreads();
}

INLINE int choose(const Draw& draw, Candidates list, int vocab) {
  if (!draw.likeliest && draw.top_k) keep_top_k(list, draw.top_k);
  const float peak = over_block<Most>(own_peak(list));
  if (draw.likeliest || peak == -ENDLESS || peak == ENDLESS) return first_with(list, peak);
  FOR_OWN(i, list) list.items[i].score = expf((list.items[i].score - peak) / draw.temperature);
  if (draw.top_p) keep_top_p(list, draw.top_p, vocab);
  drop_below(list, fmaxf(draw.min_p, 1e-30f));
  if (draw.typical_p) keep_typical(list, draw.typical_p);
  return pick(list, draw.uniform);
}

// Writes the likeliest tokens, and their log-probabilities `listed` places further on.
INLINE void list_alternatives(Candidates list, int count, float log_total, float* out, int listed) {
  keep_top_k(list, count);
  for (int rank = 0; rank < count; ++rank) {
    const float score = over_block<Most>(own_peak(list));
    const int token = first_with(list, score);
    FOR_OWN(i, list) if (list.items[i].token == token) list.items[i] = {-ENDLESS, NO_TOKEN};
    if (threadIdx.x == 0) out[rank] = token, out[listed + rank] = score - log_total;
  }
  __syncthreads();
}

// `draws` and `results` are in the host's memory. A row of results is whether the logits are
// finite, the token, its log-probability, then room for `listed` alternatives.
KERNEL(THREADS) sample(
    const Draw* draws, const float* logits, int vocab, Candidate* all, Place* places, float* results, int listed) {
  __shared__ Draw draw;
  if (threadIdx.x < sizeof(Draw) / 4) ((int*)&draw)[threadIdx.x] = ((const int*)(draws + blockIdx.x))[threadIdx.x];
  __syncthreads();
  int token = 0;
  if (draw.active) {
    logits += (i64)blockIdx.x * vocab;
    all += (i64)blockIdx.x * vocab;
    results += blockIdx.x * (3 + 2 * listed);
    Candidates list = whole_vocabulary(logits, all, vocab);
    const float peak = over_block<Most>(own_peak(list));
    const bool finite = fabsf(peak) < ENDLESS;
    float log_total = 0;
    if (finite && draw.alternatives >= 0) {
      float total = 0;
      FOR_OWN(i, list) total += expf(list.items[i].score - peak);
      log_total = peak + logf(over_block<Sum>(total));
    }
    if (finite && draw.alternatives > 0) {
      list_alternatives(list, draw.alternatives, log_total, results + 3, listed);
      list = whole_vocabulary(logits, all, vocab);
    }
    if (finite) {
      apply_edits(draw, (const int*)draws, logits, all, vocab);
      token = choose(draw, list, vocab);
    }
    if (threadIdx.x == 0) results[0] = finite, results[1] = token, results[2] = logits[token] - log_total;
  }
  if (threadIdx.x == 0) places[blockIdx.x] = {draw.next.cache, draw.next.capacity, draw.next.position, token};
}
