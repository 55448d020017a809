// Attention of one token a row over latents (see kernels/latents.py), on matrix cores.
//
// A workgroup takes one part of a context for 16 or 32 heads, which are the rows of x. Each of its
// four waves loads a slice of a turn's latents into registers, as keys, and transposes the same
// registers to get values. In the LDS, the threads add up the slices' scores and share the softmax.
#include "attention.h"
#include "kv_loads.h"

// Mirrored in kernels/native/latent_attention.py. Strides count numbers.
struct LatentArgs {
  AttentionArgs common;    // `values_offset` leads to the second half of the cache
  const uint16_t* turned;  // [rows, heads, rope size]
  const int32_t* chosen;   // [rows, top k], or null
  int64_t query_head_stride, turned_stride, turned_head_stride;
  int32_t top_k, head_tiles;
  float key_factor;  // the keys' scale over the latents'
};

namespace {

constexpr int kRank = 512, kRope = 64, kHalfRow = (kRank + kRope) / 2;
constexpr int kWaves = Slices<kRank>::kCount, kSlice = Slices<kRank>::kSize;
constexpr int kThreads = kWaves * kWave;

#if HAS_TILE

constexpr int kTurn = tile::kDepth, kSteps = kSlice / tile::kDepth;
// In the softmax, neighbouring threads share a head, and each has a few of its scores.
constexpr int kHeadLanes = kThreads / 16, kOwn = kTurn / kHeadLanes;

// The rotated keys of a turn are four operands: one run and one step for each wave.
DEVICE int rope_run() { return wave_id() % kRuns; }
DEVICE int rope_dimension() { return wave_id() / kRuns * tile::kDepth + tile::group() * kChunk; }

DEVICE tile::Sums times(tile::Sums sums, float factor) {
  UNROLL for (auto& row : sums.at) {
    UNROLL for (float& sum : row) sum *= factor;
  }
  return sums;
}

// The first or the last four of the eight sums that a lane has for a row.
DEVICE Chunk four_of(const tile::Sums (&sums)[kRuns], int i, int which, float factor) {
  Chunk four;
  UNROLL for (int e = 0; e < 4; ++e) {
    const int n = 4 * which + e;
    four.at[e] = __float_as_uint(sums[n / tile::kColumns].at[i][n % tile::kColumns] * factor);
  }
  return four;
}

// A wave's view of any tokens. Waves 0 and 1 read the first half of the cache.
template <typename Number>
struct Tokens {
  const Number* half;
  const int64_t* offsets;

  METHOD const Number* token(int run, int nth, int dimension) const {
    return half + offsets[16 * run + nth] + (wave_id() % 2 * kSlice + dimension);
  }

  METHOD const Number* rope(int nth) const {
    return half + offsets[16 * rope_run() + nth] + (kRank / 2 + rope_dimension() % (kRope / 2));
  }

  // The two waves of a half take every other line.
  METHOD void prefetch_all() const {
    constexpr int kLine = 128 / sizeof(Number);
    const Number* row = half + offsets[lane_id() % kTurn];
    UNROLL for (int at = 0; at < kHalfRow; at += 2 * kLine) {
      if (const int own = at + wave_id() % 2 * kLine; own < kHalfRow) prefetch(row + own);
    }
  }
};

// A wave's share of a turn, as it comes from memory.
template <typename T, typename Number>
struct Loads {
  Keys<T, Number, kRank> latents;
  Words<2 * sizeof(Number)> ropes[tile::kRows];

  METHOD explicit Loads(const Tokens<Number>& tokens) : latents(tokens) {
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      ropes[i] = load_once<2 * sizeof(Number)>(tokens.rope(tile::row(i)));
    }
  }

  METHOD tile::Operand rope() const {
    tile::Operand y;
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      if constexpr (sizeof(Number) == 1) {
        const Chunk bytes = {{ropes[i].at[0], ropes[i].at[1]}};
        y.rows[i] = widen_fp8_half<T>(bytes, 0);
        // NaN in both types. One such key spoils every head, even if it is masked.
        if (loses_nan(bytes) | latents.any_loses_nan()) y.rows[i].at[0] = 0x7fff;
      } else {
        y.rows[i] = ropes[i];
      }
    }
    return y;
  }
};

// Finds one token of each turn. Its two loads depend on each other, so they are a turn apart.
struct Finder {
  const int32_t *chosen, *table;
  int64_t block_stride;
  int block_bits, last, nth;
  int position = 0, block = 0, place = 0;

  // Of the turn that was begun two calls ago. The last token stands in for those past it, since
  // unused places may hold NaN.
  METHOD int64_t next() {
    const int64_t offset = block * block_stride + place * kHalfRow;
    block = table[position >> block_bits], place = position & ((1 << block_bits) - 1);
    position = chosen ? chosen[min(nth, last)] : min(nth, last);
    nth += kTurn;
    return offset;
  }
};

#endif

// Of 16 heads. A Radeon has no registers for the results of two.
constexpr __host__ __device__ int tiles_that_fit(int wanted, int wave) {
  return wave * tile::kRows == 64 ? wanted : 1;
}

template <typename T, typename Number, int TILES>
__global__ void __launch_bounds__(kThreads, 2) latent_attention(const LatentArgs args) {
#if HAS_TILE
  constexpr int kTiles = tiles_that_fit(TILES, kWave);
  // Whether there are registers for the next turn's loads, and for the queries.
  constexpr bool kLoadsAhead = kTiles == 1 || kWave == 64, kHoldsQueries = kWave == 64;
  constexpr float kLift = tile::kFractionLift;
  using KeyLoads = Keys<T, Number, kRank>;
  __shared__ int64_t offsets[2][kTurn];
  __shared__ tile::Shared queries[kTiles][(kRank + kRope) / tile::kDepth], weights[kTiles];
  __shared__ Chunk scores[kWaves][16][kTurn / 4 + 1];  // the odd pitch spreads heads over banks
  __shared__ float factors[kTiles][16];  // for the results so far

  const AttentionArgs& a = args.common;
  const int groups = (a.heads + 16 * kTiles - 1) / (16 * kTiles);
  const int part_id = blockIdx.x / groups, first_head = blockIdx.x % groups * 16 * kTiles;
  const Part part = a.parts[part_id];
  if (part.count == 0) return;
  const int length = min(a.seq_lens[part.row], args.top_k);
  const int part_len = ((length + part.count - 1) / part.count + kTurn - 1) & -kTurn;
  const int begin = part.index * part_len, end = min(begin + part_len, length);

  const Number* half = (const Number*)a.cache + uniform(wave_id()) / 2 * a.values_offset;
  const auto tokens = [&](int turn) { return Tokens<Number>{half, offsets[turn & 1]}; };
  Finder finder = {args.chosen ? args.chosen + (int64_t)part.row * args.top_k : nullptr,
                   a.table + part.slot * a.table_stride,
                   a.block_stride,
                   __ffs(a.block_size) - 1,
                   end - 1,
                   begin + lane_id() % kTurn};
  const auto publish = [&](int turn) {
    const int64_t offset = finder.next();
    if (threadIdx.x < kTurn) offsets[turn & 1][threadIdx.x] = offset;
  };
  if (args.chosen) wait_for_inputs();  // they are no table of the step
  finder.next(), finder.next(), publish(0), publish(1);
  __syncthreads();
  tokens(0).prefetch_all();
  wait_for_inputs();
  Loads<T, Number> loads(tokens(0));

  // Step kSteps is the rotated one, of which two waves may store the same.
  const auto place = [](int d) { return d * kWaves + wave_id() / (d < kSteps ? 1 : kRuns); };
  tile::Operand held[kTiles][kSteps + 1];
  UNROLL for (int h = 0; h < kTiles; ++h) {
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      const int head = min(first_head + 16 * h + tile::row(i), a.heads - 1);
      const uint16_t* query = a.query + part.row * a.query_stride + head * args.query_head_stride;
      UNROLL for (int d = 0; d < kSteps; ++d) {
        held[h][d].rows[i] = load_chunk(query + wave_id() * kSlice + KeyLoads::dimension(d));
      }
      const int64_t at = part.row * args.turned_stride + head * args.turned_head_stride;
      held[h][kSteps].rows[i] = load_chunk(args.turned + at + rope_dimension());
    }
  }
  if constexpr (!kHoldsQueries) {
    UNROLL for (int h = 0; h < kTiles; ++h) {
      UNROLL for (int d = 0; d <= kSteps; ++d) {
        UNROLL for (int n = 0; n < 4 * tile::kRows; ++n) {
          const int i = n % tile::kRows, w = n / tile::kRows;
          queries[h][place(d)].word(tile::row(i), tile::group(), w) = held[h][d].rows[i].at[w];
        }
      }
    }
    __syncthreads();
  }
  const auto query = [&](int h, int d) {
    if constexpr (kHoldsQueries) return held[h][d];
    else return queries[h][place(d)].read();
  };

  const int member = threadIdx.x / kHeadLanes, first_own = threadIdx.x % kHeadLanes * kOwn;
  float top[kTiles], total[kTiles] = {};
  UNROLL for (float& each : top) each = kLowest;
  tile::Sums out[kTiles][kSteps][kRuns] = {};
  // An empty part takes a turn too, of no weight: a test here would hold up the first loads.
  for (int turn = 0, left = end - begin;; ++turn, left -= kTurn) {
    tile::Operand latents[kSteps][kRuns], values[kSteps][kRuns];
    UNROLL for (int d = 0; d < kSteps; ++d) {
      UNROLL for (int r = 0; r < kRuns; ++r) latents[d][r] = loads.latents.operand(r, d);
    }
    const tile::Operand rope = loads.rope();
    if (!kLoadsAhead) tokens(turn + 1).prefetch_all();

    UNROLL for (int h = 0; h < kTiles; ++h) {
      tile::Sums turned = {}, sums[kRuns];
      tile::multiply<T>(turned, query(h, kSteps), rope);
      UNROLL for (int r = 0; r < kRuns; ++r) {
        sums[r] = times(turned, r == rope_run() ? args.key_factor : 0);
      }
      UNROLL for (int d = 0; d < kSteps; ++d) {
        const auto x = query(h, d);
        UNROLL for (int r = 0; r < kRuns; ++r) tile::multiply<T>(sums[r], x, latents[d][r]);
      }
      UNROLL for (int i = 0; i < tile::kRows; ++i) {
        UNROLL for (int c = 0; c < 2; ++c) {
          scores[wave_id()][tile::row(i)][2 * tile::group() + c] = four_of(sums, i, c, 1);
        }
      }
      if (h == kTiles - 1) {  // which frees the registers of the loads
        UNROLL for (int d = 0; d < kSteps; ++d) {
          UNROLL for (int p = 0; p < kRuns; ++p) values[d][p] = tile::transposed<T>(latents[d], p);
        }
        if (kLoadsAhead && left > kTurn) loads = Loads<T, Number>(tokens(turn + 1));
      }
      __syncthreads();

      if (h == kTiles - 1) publish(turn + 2);
      float score[kOwn] = {}, new_top = top[h];
      UNROLL for (int w = 0; w < kWaves; ++w) {
        const auto own = ((const Words<kOwn>*)scores[w][member])[first_own / kOwn];
        UNROLL for (int n = 0; n < kOwn; ++n) {
          score[n] = w ? score[n] + __uint_as_float(own.at[n]) : __uint_as_float(own.at[n]);
        }
      }
      UNROLL for (int n = 0; n < kOwn; ++n) {
        const int at = (first_own + n) % kChunk, group = first_own / kChunk;
        const int token = at / tile::kColumns * 16 + tile::column(at % tile::kColumns, group);
        score[n] = fmaf(score[n], a.scale * kLog2E, token < left ? 0 : -__builtin_inff());
        new_top = fmaxf(new_top, score[n]);
      }
      UNROLL for (int mask = 1; mask < kHeadLanes; mask *= 2) {
        new_top = fmaxf(new_top, shuffle_xor(new_top, mask));
      }
      const float fade = factors[h][member] = power_of_2(top[h] - new_top);
      top[h] = new_top, total[h] *= fade;
      UNROLL for (int w = 0; w < kOwn / 2; ++w) {
        const float even = power_of_2(score[2 * w] - new_top);
        const float odd = power_of_2(score[2 * w + 1] - new_top);
        total[h] += even + odd;
        weights[h].word(member, first_own / kChunk, first_own % kChunk / 2 + w) =
            narrow_pair(T{}, even * kLift, odd * kLift);
      }
      __syncthreads();
    }

    UNROLL for (int h = 0; h < kTiles; ++h) {
      const auto x = weights[h].read();
      float fades[tile::kRows][2];  // RDNA 3 pairs two products only if they share no register
      UNROLL for (int i = 0; i < tile::kRows; ++i) {
        fades[i][0] = fades[i][1] = factors[h][tile::row(i)];
        if (kRuns == 1) settle(fades[i][1]);
      }
      UNROLL for (int d = 0; d < kSteps; ++d) {
        UNROLL for (int p = 0; p < kRuns; ++p) {
          UNROLL for (int i = 0; i < tile::kRows; ++i) {
            auto& sums = out[h][d][p].at[i];
            UNROLL for (int e = 0; e < tile::kColumns; ++e) sums[e] *= fades[i][e % 2];
          }
          tile::multiply<T>(out[h][d][p], x, values[d][p]);
        }
      }
    }
    if (left <= kTurn) break;
    if (!kLoadsAhead) loads = Loads<T, Number>(tokens(turn + 1));
  }

  __syncthreads();
  UNROLL for (int h = 0; h < kTiles; ++h) {
    UNROLL for (int mask = 1; mask < kHeadLanes; mask *= 2) total[h] += shuffle_xor(total[h], mask);
    if (total[h] == 0) total[h] = 1;  // an empty part is zeros, and its top gives it no say
    const int head = first_head + 16 * h + member;
    if (first_own > 0) continue;
    factors[h][member] = a.value_scale / (kLift * total[h]);
    if (part.count > 1 && head < a.heads) {
      a.log_total[(int64_t)part_id * a.heads + head] = top[h] + log2f(total[h]);
    }
  }
  __syncthreads();

  // A lane has the results for the dimensions that it loaded. A row's only part writes the output.
  UNROLL for (int h = 0; h < kTiles; ++h) {
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      const int head = first_head + 16 * h + tile::row(i);
      if (head >= a.heads) continue;
      const int64_t result = (int64_t)(part.count == 1 ? part.row : part_id) * a.heads + head;
      const int64_t first = result * kRank + wave_id() * kSlice + KeyLoads::dimension(0);
      const float factor = factors[h][tile::row(i)];
      UNROLL for (int d = 0; d < kSteps; ++d) {
        const int at = KeyLoads::dimension(d) - KeyLoads::dimension(0);
        Chunk narrowed;
        UNROLL for (int c = 0; c < 2; ++c) {
          const Chunk four = four_of(out[h][d], i, c, factor);
          if (part.count > 1) ((Chunk*)(a.partial + first + at))[c] = four;
          UNROLL for (int e = 0; e < 4; e += 2) {
            narrowed.at[2 * c + e / 2] =
                narrow_pair(T{}, __uint_as_float(four.at[e]), __uint_as_float(four.at[e + 1]));
          }
        }
        if (part.count == 1) *(Chunk*)(a.out + first + at) = narrowed;
      }
    }
  }
#endif
}

template <typename T>
void (*kernel_for(const LatentArgs& args))(LatentArgs) {
  const bool fp8 = is_fp8(args.common.cache_dtype), one = args.head_tiles == 1;
  if (fp8) return one ? latent_attention<T, uint8_t, 1> : latent_attention<T, uint8_t, 2>;
  return one ? latent_attention<T, uint16_t, 1> : latent_attention<T, uint16_t, 2>;
}

bool takes(const LatentArgs& args) {
  const int64_t strides = args.query_head_stride | args.turned_stride | args.turned_head_stride;
  return attention_takes(args.common) && args.common.head_size == kHalfRow && args.top_k > 0 &&
         is_aligned(args.turned) && strides % kChunk == 0 &&
         (args.head_tiles == 1 || args.head_tiles == 2);
}

}  // namespace

EXPORT int vllm_rocm_latent_attention(const LatentArgs* args, cudaStream_t stream) {
  if (!takes(*args)) return kBadShape;
  const AttentionArgs& a = args->common;
  Card card;
  if (const int error = require_tile(card, a.cache_dtype)) return error;
  const auto attend = (a.dtype == kHalf ? kernel_for<Half> : kernel_for<BFloat16>)(*args);
  const auto start = has_few_rows(a) ? launch_early<LatentArgs> : launch<LatentArgs>;
  const int heads = 16 * tiles_that_fit(args->head_tiles, card.wave);
  const int workgroups = a.num_parts * ((a.heads - 1) / heads + 1);
  const int error = start(attend, workgroups, kWaves * card.wave, stream, *args, 0);
  return error ? error : merge_heads_of_512(a, card, stream);
}
