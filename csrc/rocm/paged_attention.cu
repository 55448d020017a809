// Attention of one new token a row over the paged cache, on matrix cores.
//
// A workgroup takes one part of a context (see kernels/decode_split.py) for one KV head. The query
// heads of that KV head are the 16 rows of x, so they share one read. Keys and values go straight
// from memory to registers, and the waves take turns along the context without meeting.
// With a head of more than 128 dimensions, teams of waves take those turns: see slices.h.
#include "attention.h"
#include "kv_loads.h"

namespace {

constexpr int kWaves = 4;  // the most
constexpr int kMergeWaves = 16;

// Four dimensions of the attention over several ranges of tokens.
struct Merged {
  float top = kLowest, total = 0, sums[4] = {};

  __device__ __forceinline__ void add(float own_top, float own_total, Chunk own, float factor) {
    const float new_top = fmaxf(top, own_top);
    const float fade = exp2f(top - new_top), share = exp2f(own_top - new_top);
    top = new_top, total = total * fade + share * own_total;
    UNROLL for (int e = 0; e < 4; ++e) {
      sums[e] = sums[e] * fade + share * factor * __uint_as_float(own.at[e]);
    }
  }
};

// The results for a row's shared prefix, with several loads in flight at once.
template <int SIZE>
DEVICE Merged merge_prefix(const AttentionArgs& a, const Part& part, int head, int dim) {
  constexpr int kAhead = 4;
  Merged merged;
  for (int start = 0; start < part.prefixes; start += kAhead) {
    float log_total[kAhead];
    Chunk found[kAhead];
    UNROLL for (int n = 0; n < kAhead; ++n) {
      const int nth = min(start + n, part.prefixes - 1);
      const int64_t result = (int64_t)(part.first_prefix + nth) * a.heads + head;
      log_total[n] = a.prefix_log_total[result];
      found[n] = load_chunk(a.prefix + result * SIZE + dim);
    }
    UNROLL for (int n = 0; n < kAhead; ++n) {
      if (start + n < part.prefixes) merged.add(log_total[n], 1, found[n], 1);
    }
  }
  return merged;
}

// A row's only part writes the output. Any other leaves its result for `merge_parts`.
template <typename T, int SIZE>
DEVICE void store_result(const AttentionArgs& a, const Part& part, int part_id, int head, int dim,
                         const Merged& all) {
  const float inverse = 1 / all.total;
  if (part.count == 1) {
    const auto two = [&](int e) {
      return narrow_pair(T{}, all.sums[e] * inverse, all.sums[e + 1] * inverse);
    };
    *(Words<2>*)(a.out + ((int64_t)part.row * a.heads + head) * SIZE + dim) = {{two(0), two(2)}};
    return;
  }
  const int64_t result = (int64_t)part_id * a.heads + head;
  Chunk numbers;
  UNROLL for (int e = 0; e < 4; ++e) numbers.at[e] = __float_as_uint(all.sums[e] * inverse);
  *(Chunk*)(a.partial + result * SIZE + dim) = numbers;
  if (dim == 0) a.log_total[result] = all.top + log2f(all.total);
}

// ROWS is how many of a lane's rows hold a query head. Leaving one out saves its registers.
// A third workgroup then fits, and keeps memory busy while another begins or ends.
template <typename Number, int SIZE, int ROWS>
struct Occupancy {
  static constexpr bool kTeamsWiden = Slices<SIZE>::kCount > 1 && sizeof(Number) == 1;
  static constexpr int kWorkgroups = ROWS == 1 && !kTeamsWiden ? 3 : 2;
};

template <typename T, typename Number, int SIZE, int ROWS>
__global__ void __launch_bounds__(kWaves * kWave, (Occupancy<Number, SIZE, ROWS>::kWorkgroups))
    paged_attention(const AttentionArgs a) {
#if HAS_TILE
  constexpr int kSlice = Slices<SIZE>::kSize, kSlices = Slices<SIZE>::kCount;
  constexpr int kTiles = kSlice / 16, kSteps = kSlice / tile::kDepth;
  constexpr float kLift = tile::kFractionLift;
  const int teams = a.waves / kSlices, stride = teams * tile::kDepth;
  const int part_id = blockIdx.x / a.kv_heads, kv_head = blockIdx.x % a.kv_heads;
  const Part part = a.parts[part_id];
  if (part.count == 0) return;
  const int length = a.seq_lens[part.row], group = a.heads / a.kv_heads;
  const int first = a.window ? max(length - a.window, 0) : part.prefix_len;
  const int origin = first & ~15;
  const int part_len = ((length - origin + part.count - 1) / part.count + 15) & ~15;
  const int begin = origin + part.index * part_len, end = min(begin + part_len, length);

  using KeyLoads = Keys<T, Number, SIZE>;
  using ValueLoads = Values<T, Number, SIZE>;
  const int team = wave_id() / kSlices, slice = uniform(wave_id()) % kSlices;
  const Number* head_keys = (const Number*)a.cache + kv_head * a.block_size * SIZE;
  const PagedKeys<Number> cache = {head_keys + slice * kSlice,
                                   a.table + part.slot * a.table_stride,
                                   a.block_stride,
                                   __ffs(a.block_size) - 1,
                                   first,
                                   end};
  int start = begin + uniform(team) * tile::kDepth;
  Blocks blocks = cache.blocks_at(start);
  if (kSlices == 1 && has_few_rows(a)) {  // the newest token is not there yet, so none is loaded
    Turn<Number, SIZE>(cache, start, blocks).prefetch_all(a.values_offset);
  }
  wait_for_inputs();

  // The queries wait in LDS, because the keys and values take the registers.
  __shared__ Chunk queries[kSlices][kSteps][ROWS][kWave];
  float slope[ROWS] = {}, top[ROWS], total[ROWS] = {};
  UNROLL for (int i = 0; i < ROWS; ++i) {
    const bool real = tile::row(i) < group;
    const int head = kv_head * group + tile::row(i);
    const uint16_t* from = a.query + part.row * a.query_stride + head * SIZE + slice * kSlice;
    Chunk own[kSteps];  // all loads first, so that a wave that is alone waits only once
    UNROLL for (int d = 0; d < kSteps; ++d) {
      const bool wanted = real && (d & (teams - 1)) == team;
      own[d] = wanted ? load_chunk(from + KeyLoads::dimension(d)) : Chunk{};
    }
    UNROLL for (int d = 0; d < kSteps; ++d) {
      if ((d & (teams - 1)) == team) queries[slice][d][i][lane_id()] = own[d];
    }
    if (real && a.slopes) slope[i] = a.slopes[head] * kLog2E;
    top[i] = kLowest;
  }
  __syncthreads();

  constexpr int kHeads = kSlices > 1 ? 4 : 8;  // in each round of the end. 16 would fill the LDS.
  __shared__ union {
    SliceScores<ROWS> scores[kWaves];
    Chunk outs[kWaves][kHeads][kSlice / 4 + 1];  // the odd pitch spreads heads over banks
  } lds;
  bool saw_nan = false;
  float out[kTiles][ROWS][tile::kColumns] = {};
  // All waves come to a barrier, so teams take equally many turns, even if the last has no token.
  const int stop = kSlices > 1 ? end + (start - begin) : end;
  for (; start < stop; start += stride) {
    const Turn<Number, SIZE> turn(cache, start, blocks);
    const KeyLoads keys(turn);
    const ValueLoads values(turn, a.values_offset);
    blocks = cache.blocks_at(start + stride);

    tile::Sums scores[kRuns] = {};
    asm volatile("" ::: "memory");  // keeps the queries from being hoisted into registers
    UNROLL for (int d = 0; d < kSteps; ++d) {
      if (sizeof(Number) == 1) keep_order();
      const auto query = tile::from_lds(queries[slice][d]);
      UNROLL for (int r = 0; r < kRuns; ++r) {
        tile::multiply<T>(scores[r], query, keys.operand(r, d));
      }
    }

    if (sizeof(Number) == 1 && keys.any_loses_nan()) saw_nan = true;
    if constexpr (kSlices > 1) add_over_team<kSlices>(scores, lds.scores);

    tile::Operand weights = {};
    float fade[ROWS];
    UNROLL for (int i = 0; i < ROWS; ++i) {
      float score[kChunk], new_top = top[i];
      UNROLL for (int n = 0; n < kChunk; ++n) {
        const int r = n / tile::kColumns, e = n % tile::kColumns;
        const int position = start + 16 * r + tile::column(e);
        score[n] = scores[r].at[i][e] * (a.scale * kLog2E) + slope[i] * (position - length + 1);
        if (position < first || position >= end) score[n] = -__builtin_inff();
        new_top = fmaxf(new_top, score[n]);
      }
      new_top = tile::max_over_groups(new_top);
      fade[i] = power_of_2(top[i] - new_top);
      top[i] = new_top;
      total[i] *= fade[i];
      UNROLL for (int w = 0; w < 4; ++w) {
        const float even = power_of_2(score[2 * w] - new_top);
        const float odd = power_of_2(score[2 * w + 1] - new_top);
        total[i] += even + odd;
        weights.rows[i].at[w] = narrow_pair(T{}, even * kLift, odd * kLift);
      }
    }

    const auto for_all_tiles = tile::reused(weights);
    UNROLL for (int t = 0; t < kTiles; ++t) {
      if (sizeof(Number) == 1) keep_order();
      tile::Sums sums = {};
      tile::multiply<T>(sums, for_all_tiles, values.operand(t));
      UNROLL for (int i = 0; i < ROWS; ++i) {
        UNROLL for (int e = 0; e < tile::kColumns; ++e) {
          out[t][i][e] = fmaf(out[t][i][e], fade[i], sums.at[i][e]);
        }
      }
    }
  }

  if (sizeof(Number) == 1) {  // it may have been in any lane's keys, and spoils every head
    float poison = saw_nan ? __builtin_nanf("") : 0;
    UNROLL for (int mask = 1; mask < kWave; mask *= 2) poison += shuffle_xor(poison, mask);
    UNROLL for (int i = 0; i < ROWS; ++i) total[i] += poison;
  }

  // The waves' results meet in the LDS.
  __shared__ float tops[kWaves][kHeads], totals[kWaves][kHeads];
  UNROLL for (int i = 0; i < ROWS; ++i) total[i] = tile::sum_over_groups(total[i]);
  UNROLL for (int done = 0; done < ROWS * tile::kRowLanes; done += kHeads) {
    if (done >= group) break;
    if (done > 0) __syncthreads();
    const int i = done / tile::kRowLanes, heads = min(group - done, kHeads);
    if (const int member = tile::row(i) - done; member >= 0 && member < heads) {
      if (tile::group() == 0) {
        tops[wave_id()][member] = top[i];
        totals[wave_id()][member] = total[i];
      }
      UNROLL for (int t = 0; t < kTiles; ++t) {
        UNROLL for (int e = 0; e < tile::kColumns; ++e) {
          const int dim = ValueLoads::dimension(t, tile::column(e));
          lds.outs[wave_id()][member][dim / 4].at[dim % 4] = __float_as_uint(out[t][i][e]);
        }
      }
    }
    __syncthreads();
    for (int at = 4 * threadIdx.x; at < heads * SIZE; at += 4 * blockDim.x) {
      const int member = at / SIZE, dim = at % SIZE, head = kv_head * group + done + member;
      Merged all = part.index == 0 ? merge_prefix<SIZE>(a, part, head, dim) : Merged{};
      if (part.index == 0 && a.sinks) all.add(a.sinks[head] * kLog2E, 1, Chunk{}, 0);
      for (int w = kSlices > 1 ? dim / kSlice : 0; w < a.waves; w += kSlices) {
        const Chunk own = lds.outs[w][member][dim % kSlice / 4];
        all.add(tops[w][member], totals[w][member], own, a.value_scale / kLift);
      }
      if (begin >= end) all.total = 1;  // an empty part is zeros, and its top gives it no say
      store_result<T, SIZE>(a, part, part_id, head, dim, all);
    }
  }
#endif
}

// A workgroup for each split row, head and slice. Threads are [shares of the parts, dimensions].
template <typename T, int SIZE>
__global__ void __launch_bounds__(kMergeWaves * kWave) merge_parts(const AttentionArgs a) {
  constexpr int kSlice = Slices<SIZE>::kSize, kSlices = Slices<SIZE>::kCount;
  constexpr int kShares = kMergeWaves * kWave / kSlice, kAhead = 8;
  const int shares = blockDim.x / kSlice;
  wait_for_inputs();
  const Merge merge = a.merges[blockIdx.x / kSlices / a.heads];
  if (merge.count == 0) return;
  const int head = blockIdx.x / kSlices % a.heads, share = threadIdx.x / kSlice;
  const int place = threadIdx.x % kSlice, dim = blockIdx.x % kSlices * kSlice + place;
  float top = kLowest, total = 0, sum = 0;
  for (int start = share; start < merge.count; start += shares * kAhead) {
    float log_total[kAhead], partial[kAhead], new_top = top;
    UNROLL for (int n = 0; n < kAhead; ++n) {
      const int index = start + n * shares;
      const int64_t result = (int64_t)(merge.first_part + index) * a.heads + head;
      log_total[n] = index < merge.count ? a.log_total[result] : kLowest;
      partial[n] = index < merge.count ? a.partial[result * SIZE + dim] : 0;
    }
    UNROLL for (int n = 0; n < kAhead; ++n) new_top = fmaxf(new_top, log_total[n]);
    total *= exp2f(top - new_top), sum *= exp2f(top - new_top), top = new_top;
    UNROLL for (int n = 0; n < kAhead; ++n) {
      total += exp2f(log_total[n] - top), sum += exp2f(log_total[n] - top) * partial[n];
    }
  }

  __shared__ float tops[kShares], totals[kShares], sums[kShares][kSlice];
  sums[share][place] = sum;
  if (place == 0) tops[share] = top, totals[share] = total;
  __syncthreads();
  if (share > 0) return;
  total = sum = 0;
  for (int s = 0; s < shares; ++s) top = fmaxf(top, tops[s]);
  for (int s = 0; s < shares; ++s) {
    total += exp2f(tops[s] - top) * totals[s], sum += exp2f(tops[s] - top) * sums[s][place];
  }
  a.out[((int64_t)merge.row * a.heads + head) * SIZE + dim] = narrow(T{}, sum / total);
}

template <typename T, typename Number, int SIZE>
auto attention_for(const AttentionArgs& a) {
  const bool one_row = a.heads / a.kv_heads <= tile::kRowLanes;
  return one_row ? paged_attention<T, Number, SIZE, 1>
                 : paged_attention<T, Number, SIZE, tile::kRows>;
}

template <typename T, int SIZE>
int merge(const AttentionArgs& a, const Card& card, cudaStream_t stream) {
  const int workgroups = a.num_merges * a.heads * Slices<SIZE>::kCount;
  const int threads = has_few_rows(a) ? kMergeWaves * card.wave : Slices<SIZE>::kSize;
  return launch_early(merge_parts<T, SIZE>, workgroups, threads, stream, a);
}

template <typename T, int SIZE>
int run(AttentionArgs a, cudaStream_t stream) {
  constexpr int kSlices = Slices<SIZE>::kCount;
  Card card;
  if (const int error = require_tile(card, a.cache_dtype)) return error;
  if (card.wave == 64) a.waves = kWaves;  // the LDS limits workgroups, so two would idle SIMDs
  if (a.waves < kSlices) a.waves = kSlices;
  const auto attend = is_fp8(a.cache_dtype) ? attention_for<T, uint8_t, SIZE>(a)
                                            : attention_for<T, uint16_t, SIZE>(a);
  const auto start = has_few_rows(a) ? launch_early<AttentionArgs> : launch<AttentionArgs>;
  const int workgroups = a.num_parts * a.kv_heads;
  if (const int error = start(attend, workgroups, a.waves * card.wave, stream, a, 0)) return error;
  return merge<T, SIZE>(a, card, stream);
}

template <typename T>
int run(const AttentionArgs& a, cudaStream_t stream) {
  switch (a.head_size) {
    case 64: return run<T, 64>(a, stream);
    case 128: return run<T, 128>(a, stream);
    case 256: return run<T, 256>(a, stream);
    case 512: return run<T, 512>(a, stream);
    default: return kBadShape;
  }
}

bool takes(const AttentionArgs& a) {
  const bool heads = a.kv_heads > 0 && a.heads % a.kv_heads == 0 && a.heads / a.kv_heads <= 16;
  return attention_takes(a) && heads && a.waves > 0 && kWaves % a.waves == 0 && a.window >= 0;
}

}  // namespace

bool attention_takes(const AttentionArgs& a) {
  const bool blocks = a.block_size >= 16 && (a.block_size & (a.block_size - 1)) == 0;
  const bool aligned = is_aligned(a.query) && is_aligned(a.cache) && is_aligned(a.parts) &&
                       is_aligned(a.merges) && is_aligned(a.out) && is_aligned(a.partial) &&
                       a.query_stride % kChunk == 0 && (a.values_offset | a.block_stride) % 16 == 0;
  return blocks && aligned && a.heads > 0 && a.num_parts > 0 && a.num_merges > 0 &&
         is_16_bit(a.dtype) && (a.cache_dtype == a.dtype || is_fp8(a.cache_dtype));
}

int merge_heads_of_512(const AttentionArgs& a, const Card& card, cudaStream_t stream) {
  return (a.dtype == kHalf ? merge<Half, 512> : merge<BFloat16, 512>)(a, card, stream);
}

EXPORT int vllm_rocm_paged_attention(const AttentionArgs* a, cudaStream_t stream) {
  if (!takes(*a)) return kBadShape;
  return a->dtype == kHalf ? run<Half>(*a, stream) : run<BFloat16>(*a, stream);
}
