// One token times a packed weight, perhaps with the norm before it and the gate after it. Several
// tokens each read the weight for themselves, which suits those that go to different experts.
//
// A workgroup puts x into the LDS once. It then takes a few tiles of 16 rows in turn, with k spread
// over its waves. Those meet only at the end, to add up their sums.
#include "packed.h"

namespace {

using TileRows = Rows<16>;
constexpr int kMostThreads = 1024, kMostWaves = 16;  // as many threads stay on a unit at once
constexpr int kMostColumns = 28672, kMostNormalized = 8192;  // by the LDS, and by the registers
constexpr int kBlockChunks = kBlock / kChunk;

// The blocks that a wave has in flight. That is 64 bytes for each lane.
template <typename P>
__host__ __device__ constexpr int blocks_ahead(int wave) {
  return wave / 16 / P::kSlabs;
}
template <typename P>
constexpr int kAhead = blocks_ahead<P>(kWave);

// Matrix cores multiply for free, even with 15 of their 16 tokens to spare. A Radeon's take the
// time of its other instructions, so there each lane sums its own part of a row.
#if TILE_MFMA || TILE_MMA

constexpr int kRows = tile::kRows, kLanesPerSum = 1;
using Sums = tile::Sums;
DEVICE int own_row(int i) { return tile::row(i); }
DEVICE int own_part() { return tile::group(); }

template <typename T>
DEVICE void multiply(Sums& sums, const Chunk (&weights)[kRows], const Chunk& x) {
  tile::Operand rows, tokens;
  UNROLL for (int i = 0; i < kRows; ++i) rows.rows[i] = weights[i], tokens.rows[i] = x;
  tile::multiply<T>(sums, rows, tokens);
}

// Of x as `multiply` sees it. The weights' offset would magnify any difference a thousand times.
template <typename T>
DEVICE float sum_of(const Chunk& x) {
  float sum = 0;
  UNROLL for (int e = 0; e < kChunk; ++e) {
    const float number = widen(T{}, element(x, e));
    sum += kIsHalf<T> && fabsf(number) < tile::kLeastHalf ? 0 : number;
  }
  return sum;
}

#else

constexpr int kRows = 2, kLanesPerSum = kParts;
struct Sums {
  float at[kRows][1];
};
DEVICE int own_row(int i) { return lane_id() / kParts % 8 + 8 * i; }
DEVICE int own_part() { return lane_id() % kParts; }

template <typename T>
DEVICE void multiply(Sums& sums, const Chunk (&weights)[kRows], const Chunk& x) {
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int w = 0; w < 4; ++w) {
      sums.at[i][0] = dot(T{}, weights[i].at[w], x.at[w], sums.at[i][0]);
    }
  }
}

template <typename T>
DEVICE float sum_of(const Chunk& x) {
  float sum = 0;
  UNROLL for (const uint32_t word : x.at) sum = dot(T{}, kOnes<T>, word, sum);
  return sum;
}

#endif

// x in the LDS, and for integers its sum over each run. One more block of zeros follows.
template <typename P>
struct Staged {
  using T = typename P::Type;
  Chunk* x;
  int chunks;

  static int bytes(const PackedArgs& a) {
    return (blocks_of(a) + 1) * (kBlock * 2 + P::kHasZeros * P::kRuns * 4);
  }

  METHOD float* sums() const { return (float*)(x + chunks); }
  METHOD float* end() const { return sums() + P::kHasZeros * P::kRuns * (chunks / kBlockChunks); }

  // The whole wave must come, with neighbouring chunks.
  METHOD void put(int at, const Chunk& numbers) const {
    if (at < chunks) x[at] = numbers;
    if constexpr (P::kHasZeros) {
      constexpr int kLanes = kBlockChunks / P::kRuns;
      float sum = sum_of<T>(numbers);
      UNROLL for (int mask = 1; mask < kLanes; mask *= 2) sum += shuffle_xor(sum, mask);
      if (at < chunks && at % kLanes == 0) sums()[at / kLanes] = sum / kLanesPerSum;
    }
  }

  DEVICE Chunk chunk_of(const PackedArgs& a, const uint16_t* from, int at) {
    return from && at * kChunk < a.k ? load_chunk(from + at * kChunk) : Chunk{};
  }

  METHOD void copy(const PackedArgs& a, const uint16_t* from) const {
    constexpr int kAtOnce = 4;
    wait_for_inputs();
    for (int first = threadIdx.x; first - lane_id() < chunks; first += kAtOnce * blockDim.x) {
      Chunk own[kAtOnce];
      UNROLL for (int i = 0; i < kAtOnce; ++i) own[i] = chunk_of(a, from, first + i * blockDim.x);
      UNROLL for (int i = 0; i < kAtOnce; ++i) put(first + i * blockDim.x, own[i]);
    }
  }

  // The divisor cannot wait until the end, for a float16 could overflow without it.
  METHOD void normalize(const PackedArgs& a) const {
    constexpr int kOwn = 64 / kWave;
    const auto at = [](int i) -> int { return threadIdx.x + i * blockDim.x; };
    Chunk weights[kOwn], own[kOwn], added[kOwn];
    UNROLL for (int i = 0; i < kOwn; ++i) weights[i] = chunk_of(a, a.norm_weight, at(i));
    wait_for_inputs();
    UNROLL for (int i = 0; i < kOwn; ++i) {
      own[i] = chunk_of(a, a.x, at(i)), added[i] = chunk_of(a, a.residual, at(i));
    }
    float squares = 0;
    UNROLL for (int i = 0; i < kOwn; ++i) {
      UNROLL for (int w = 0; w < 4; ++w) {
        own[i].at[w] = add_pairs(T{}, own[i].at[w], added[i].at[w]);
        squares = dot(T{}, own[i].at[w], own[i].at[w], squares);
      }
      if (a.residual && blockIdx.x == 0 && at(i) * kChunk < a.k) ((Chunk*)a.stream)[at(i)] = own[i];
    }
    __shared__ float by_wave[kMostWaves];
    UNROLL for (int mask = 1; mask < kWave; mask *= 2) squares += shuffle_xor(squares, mask);
    if (lane_id() == 0) by_wave[wave_id()] = squares;
    __syncthreads();
    squares = 0;
    UNROLL for (int wave = 0; wave < kMostWaves; ++wave) {
      squares += wave * kWave < blockDim.x ? by_wave[wave] : 0;
    }
    const float factor = rsqrtf(squares / a.k + a.eps);
    UNROLL for (int i = 0; i < kOwn; ++i) {
      const auto normalized = [&](int e) {
        const float gain = widen(T{}, element(weights[i], e)) + a.norm_offset;
        return widen(T{}, element(own[i], e)) * factor * gain;
      };
      Chunk result;
      UNROLL for (int w = 0; w < 4; ++w) {
        result.at[w] = narrow_pair(T{}, normalized(2 * w), normalized(2 * w + 1));
      }
      put(at(i), at(i) * kChunk < a.k ? result : Chunk{});
    }
    if (wave_id() == 0) put(at(kOwn), Chunk{});
  }
};

template <typename P>
DEVICE void add_block(float (&totals)[kRows], const P (&pieces)[kRows], const Staged<P>& staged,
                      int block) {
  const Chunk* x = staged.x + block * kBlockChunks + own_part();
  UNROLL for (int run = 0; run < P::kRuns; ++run) {
    Sums sums = {};
    UNROLL for (int step = run * P::kRunSteps; step < (run + 1) * P::kRunSteps; ++step) {
      Chunk weights[kRows];
      UNROLL for (int i = 0; i < kRows; ++i) weights[i] = pieces[i].numbers(step, own_part());
      multiply<typename P::Type>(sums, weights, x[step * kParts]);
    }
    const float x_sum = P::kHasZeros ? staged.sums()[block * P::kRuns + run] : 0;
    UNROLL for (int i = 0; i < kRows; ++i) {
      totals[i] = pieces[i].scaled(run, sums.at[i][0], x_sum, totals[i]);
    }
  }
  if (kLanesPerSum > 1) UNROLL for (float& total : totals) settle(total);
}

template <typename P>
__global__ void __launch_bounds__(kMostThreads) packed_stream(const PackedArgs a) {
  HIP_DYNAMIC_SHARED(Chunk, lds)
  const int token = blockIdx.x % a.tokens;
  const int first_tile = blockIdx.x / a.tokens, tile_stride = gridDim.x / a.tokens;
  const int blocks = blocks_of(a), waves = blockDim.x / kWave, wave = uniform(wave_id());
  if (a.routes) wait_for_inputs();
  const int expert = a.routes ? uniform(a.routes[token]) : 0;
  if (expert == a.experts) return;  // another rank's
  const Planes planes = P::planes_of(a, expert);

  // Past the last block, x is zero, and any weights will do.
  P pieces[kAhead<P>][kRows];
  const auto block = [&](int start, int ahead) { return start + ahead * waves + wave; };
  const auto load = [&](int tile, int start) {
    UNROLL for (int ahead = 0; ahead < kAhead<P>; ++ahead) {
      UNROLL for (int i = 0; i < kRows; ++i) {
        const int row = TileRows::at(a, tile, own_row(i));
        pieces[ahead][i].load(a, planes, min(block(start, ahead), blocks - 1), row, own_part());
      }
    }
  };

  int tile = first_tile, start = 0;
  load(tile, start);
  const int own_tile = first_tile + threadIdx.x / 16 * tile_stride, nth = threadIdx.x % 16;
  const Ending<P> ending = Ending<P>::of(a, planes, TileRows::at(a, own_tile, nth));
  P::prepare();
  const Staged<P> staged = {lds, (blocks + 1) * kBlockChunks};
  a.norm_weight ? staged.normalize(a) : staged.copy(a, a.x + token / a.pairs_per_row * a.x_stride);
  __syncthreads();

  float* const by_wave = staged.end();  // [turns, waves, 16]
  float totals[kRows] = {};
  for (int turn = 0;; load(tile, start)) {
    UNROLL for (int ahead = 0; ahead < kAhead<P>; ++ahead) {
      add_block(totals, pieces[ahead], staged, min(block(start, ahead), blocks));
    }
    if ((start += kAhead<P> * waves) < blocks) continue;
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int mask = 1; mask < kLanesPerSum; mask *= 2) {
        totals[i] += shuffle_xor(totals[i], mask);
      }
      if (own_part() == 0) by_wave[(turn * waves + wave) * 16 + own_row(i)] = totals[i];
      totals[i] = 0;
    }
    start = 0, ++turn;
    if ((tile += tile_stride) >= TileRows::tiles(a)) break;
  }
  __syncthreads();

  float sum = 0;
  if (own_tile < tile) {
    for (int w = 0; w < waves; ++w) sum += by_wave[(threadIdx.x / 16 * waves + w) * 16 + nth];
  }
  const float y = ending.applied(sum), up = shuffle_xor(y, TileRows::kHalf);
  if (own_tile < tile && TileRows::is_stored(a, own_tile, nth)) {
    store<typename P::Type>(a, token, TileRows::at(a, own_tile, nth), a.gate ? gated(a, y, up) : y);
  }
}

bool takes(const PackedArgs& a) {
  const bool aligned = is_aligned(a.residual) && is_aligned(a.norm_weight) && is_aligned(a.stream);
  const bool stream = !a.residual || (a.stream && a.stream != a.residual && a.stream != a.x);
  const bool norm = a.norm_weight ? a.tokens == 1 && a.k <= kMostNormalized : !a.residual;
  return takes_input(a) && aligned && stream && norm && a.k <= kMostColumns && !a.order;
}

int divided_up(int count, int by) { return (count + by - 1) / by; }

}  // namespace

EXPORT int vllm_rocm_packed_stream(const PackedArgs* args, cudaStream_t stream) {
  const PackedArgs& a = *args;
  if (!takes(a)) return kBadShape;
  Card card;
  if (const int error = require_format(card, a.format)) return error;
  return with_piece(a, [&](auto piece) {
    using P = decltype(piece);
    // Equal turns along k, and then equal numbers of tiles, on as many waves as the card can hold.
    const int slots = divided_up(blocks_of(a), blocks_ahead<P>(card.wave));
    int waves = divided_up(slots, divided_up(slots, kMostWaves));
    if (a.norm_weight) waves = max(waves, divided_up(blocks_of(a), 4));
    const int room = max(1, card.units * max(1, kMostThreads / card.wave / waves) / a.tokens);
    const int turn_bytes = waves * 16 * 4, tiles = TileRows::tiles(a);
    const int spare_lds = 64 * 1024 - kMostWaves * 4 - P::kLdsBytes - Staged<P>::bytes(a);
    const int turns = min(divided_up(tiles, room), min(spare_lds / turn_bytes, waves * 2));
    return launch_early(packed_stream<P>, divided_up(tiles, turns) * a.tokens, waves * card.wave,
                        stream, a, Staged<P>::bytes(a) + turns * turn_bytes);
  });
}
