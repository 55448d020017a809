// Up to 16 tokens times a packed weight, on matrix cores. For experts, that is one tile of pairs.
//
// A workgroup takes 32 rows, and its waves take turns at the blocks. x is larger than 16 rows of
// short codes, so each load of it serves two tiles.
#include "packed.h"

namespace {

constexpr int kTiles = 2, kMostTokens = 16, kMostThreads = 512;
using TileRows = Rows<16 * kTiles>;

#if HAS_TILE

constexpr int kOwnParts = kParts / tile::kGroups;
DEVICE int own_part(int nth) { return nth * tile::kGroups + tile::group(); }

// The tokens of a workgroup.
struct Tokens {
  int expert, first, count;

  DEVICE Tokens of(const PackedArgs& a, int tile) {
    if (!a.routes) return {0, 0, a.tokens};
    wait_for_inputs();
    const int32_t* own = a.routes + 3 * tile;
    return {uniform(own[0]), uniform(own[1]), uniform(min(kMostTokens, own[2] - own[1]))};
  }

  // Those past the end repeat the last one.
  METHOD int at(const PackedArgs& a, int nth) const {
    return a.order ? a.order[first + min(nth, count - 1)] : min(nth, count - 1);
  }
};

template <typename P>
struct Weights {
  P at[kTiles][kOwnParts][tile::kRows];
};

struct Inputs {
  tile::Gathered at[kSteps][kOwnParts];
};

template <typename P>
DEVICE void add_block(tile::Sums (&totals)[kTiles], const Weights<P>& weights, const Inputs& x) {
  using T = typename P::Type;
  tile::Operand ones;
  UNROLL for (Chunk& row : ones.rows) {
    UNROLL for (uint32_t& word : row.at) word = kOnes<T>;
  }
  UNROLL for (int run = 0; run < P::kRuns; ++run) {
    tile::Sums sums[kTiles] = {}, x_sums = {};
    UNROLL for (int step = run * P::kRunSteps; step < (run + 1) * P::kRunSteps; ++step) {
      UNROLL for (int p = 0; p < kOwnParts; ++p) {
        if (P::kHasZeros) tile::multiply<T>(x_sums, ones, x.at[step][p]);
        UNROLL for (int t = 0; t < kTiles; ++t) {
          tile::Operand wide;
          UNROLL for (int i = 0; i < tile::kRows; ++i) {
            wide.rows[i] = weights.at[t][p][i].numbers(step, own_part(p));
          }
          tile::multiply<T>(P::kIsFp4 ? totals[t] : sums[t], wide, x.at[step][p]);
        }
      }
    }
    UNROLL for (int t = 0; t < (P::kIsFp4 ? 0 : kTiles); ++t) {
      UNROLL for (int i = 0; i < tile::kRows; ++i) {
        UNROLL for (int e = 0; e < tile::kColumns; ++e) {
          float& total = totals[t].at[i][e];
          total = weights.at[t][0][i].scaled(run, sums[t].at[i][e], x_sums.at[0][e], total);
        }
      }
    }
  }
}

template <typename P>
DEVICE void store_rows(const PackedArgs& a, const Tokens& tokens, int row_tile,
                       const tile::Sums (&totals)[kTiles], const Ending<P>& ending) {
  __shared__ float by_wave[kMostThreads / kWave][16][33];  // the odd pitch spreads the banks
  UNROLL for (int t = 0; t < kTiles; ++t) {
    UNROLL for (int i = 0; i < tile::kRows; ++i) {
      UNROLL for (int e = 0; e < tile::kColumns; ++e) {
        by_wave[wave_id()][tile::column(e)][16 * t + tile::row(i)] = totals[t].at[i][e];
      }
    }
  }
  __syncthreads();
  const int nth = threadIdx.x % 32;
  for (int at = threadIdx.x; at - lane_id() < 32 * tokens.count; at += blockDim.x) {
    float sum = 0;
    UNROLL for (int wave = 0; wave < kMostThreads / kWave; ++wave) {
      sum += wave * kWave < blockDim.x ? by_wave[wave][at / 32][nth] : 0;
    }
    const float y = ending.applied(sum), up = shuffle_xor(y, TileRows::kHalf);
    if (at / 32 < tokens.count && TileRows::is_stored(a, row_tile, nth)) {
      const int token = tokens.at(a, at / 32), row = TileRows::at(a, row_tile, nth);
      store<typename P::Type>(a, token, row, a.gate ? gated(a, y, up) : y);
    }
  }
}

template <typename P>
DEVICE void multiply_rows(const PackedArgs& a) {
  const int row_tile = blockIdx.x % TileRows::tiles(a);
  const Tokens tokens = Tokens::of(a, blockIdx.x / TileRows::tiles(a));
  if (tokens.count <= 0 || tokens.expert == a.experts) return;
  const Planes planes = P::planes_of(a, tokens.expert);
  const int blocks = blocks_of(a), waves = blockDim.x / kWave;

  Weights<P> next;
  const auto load = [&](int block) {
    UNROLL for (int t = 0; t < kTiles; ++t) {
      UNROLL for (int p = 0; p < kOwnParts; ++p) {
        UNROLL for (int i = 0; i < tile::kRows; ++i) {
          const int row = TileRows::at(a, row_tile, 16 * t + tile::row(i));
          next.at[t][p][i].load(a, planes, min(block, blocks - 1), row, own_part(p));
        }
      }
    }
  };
  int block = uniform(wave_id()), x_rows[tile::kRows];
  load(block);
  const Ending<P> ending = Ending<P>::of(a, planes, TileRows::at(a, row_tile, threadIdx.x % 32));
  UNROLL for (int i = 0; i < tile::kRows; ++i) {
    x_rows[i] = tokens.at(a, tile::row(i)) / a.pairs_per_row * a.x_stride;
  }
  P::prepare();
  if (P::kIsFp4) __syncthreads();
  wait_for_inputs();

  tile::Sums totals[kTiles] = {};
  const auto add = [&](bool is_ragged) {
    const Weights<P> weights = next;
    Inputs x;
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int p = 0; p < kOwnParts; ++p) {
        const int k = block * kBlock + (step * kParts + p * tile::kGroups) * kChunk;
        x.at[step][p] = tile::gathered([&](int i, int group) {
          const bool is_past = is_ragged && k + group * kChunk >= a.k;
          return is_past ? Chunk{} : load_chunk(past(a.x + k, x_rows[i] + group * kChunk));
        });
      }
    }
    if (!is_ragged) load(block + waves);
    add_block(totals, weights, x);
  };
  for (; block + waves < blocks; block += waves) add(false);
  if (block < blocks) add(true);
  store_rows(a, tokens, row_tile, totals, ending);
}

#endif

template <typename P>
__global__ void __launch_bounds__(kMostThreads) packed_matrix(const PackedArgs a) {
#if HAS_TILE
  multiply_rows<P>(a);
#endif
}

bool takes(const PackedArgs& a) {
  const bool tokens = a.routes ? a.order && a.tiles > 0 : a.tokens <= kMostTokens && a.tiles == 1;
  return takes_input(a) && tokens && !a.norm_weight && a.tokens * a.x_stride < INT32_MAX;
}

}  // namespace

EXPORT int vllm_rocm_packed_matrix(const PackedArgs* args, cudaStream_t stream) {
  const PackedArgs& a = *args;
  if (!takes(a)) return kBadShape;
  Card card;
  if (const int error = require_tile(card, a.format)) return error;
  const int count = TileRows::tiles(a) * a.tiles;
  int threads = 128;  // more where the card would have under three waves on a SIMD
  while (threads < kMostThreads && (int64_t)count * threads < card.units * 12 * card.wave) {
    threads *= 2;
  }
  return with_piece(a, [&](auto piece) {
    return launch_early(packed_matrix<decltype(piece)>, count, threads, stream, a);
  });
}
