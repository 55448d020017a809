// Writes a packed weight out in 16 bits, for the vendor's GEMM. A thread takes one piece.
#include "packed.h"

namespace {

constexpr int kThreads = 256, kRows = kThreads / kParts;

template <typename P>
__global__ void __launch_bounds__(kThreads) packed_widen(const PackedArgs a) {
  using T = typename P::Type;
  const int block = blockIdx.x % blocks_of(a), part = threadIdx.x % kParts;
  const int row = blockIdx.x / blocks_of(a) * kRows + threadIdx.x / kParts;
  P::prepare();
  if (P::kIsFp4) __syncthreads();
  if (row >= a.n) return;
  P piece;
  piece.template load<false>(a, P::planes_of(a, 0), block, row, part);
  const float factor = a.factors[row] * P::kUnit;
  UNROLL for (int step = 0; step < kSteps; ++step) {
    const Chunk numbers = piece.numbers(step, part);
    const auto weight = [&](int e) {
      return piece.scaled(step / P::kRunSteps, widen(T{}, element(numbers, e)), 1, 0) * factor;
    };
    Chunk wide;
    UNROLL for (int w = 0; w < 4; ++w) {
      wide.at[w] = narrow_pair(T{}, weight(2 * w), weight(2 * w + 1));
    }
    const int k = block * kBlock + (step * kParts + part) * kChunk;
    if (k < a.k) *(Chunk*)(a.out + (int64_t)row * a.k + k) = wide;
  }
}

}  // namespace

EXPORT int vllm_rocm_packed_widen(const PackedArgs* args, cudaStream_t stream) {
  const PackedArgs& a = *args;
  if (!takes_weight(a) || !is_aligned(a.out)) return kBadShape;
  Card card;
  if (const int error = require_format(card, a.format)) return error;
  const int count = (a.n + kRows - 1) / kRows * blocks_of(a);
  return with_piece(a, [&](auto piece) {
    return launch(packed_widen<decltype(piece)>, count, kThreads, stream, a);
  });
}
