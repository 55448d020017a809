// The sum of a tensor over the GPUs of one host, in place.
//
// One shot: every rank sends everything to every other, and each adds it all up.
// Two shots: each rank gets and adds up one part, and then sends that sum to all.
// Both add in the order of the ranks, so every rank gets the same bits. Nothing is read across a
// link, and a launch's arguments never change with its history, so a graph may replay it.
#include "mailbox.h"

struct AllReduceArgs {
  Chunk* x;
  uint32_t* missing;  // host memory, a word for each rank: set if it did not come in time
  int64_t patience;   // in ticks
  int32_t chunks, rank, ranks, shots;
  Dtype dtype;
  Mailbox* mailboxes[kMaxRanks];
};

namespace {

constexpr int kThreads = 512;
struct Float {};

template <typename T>
struct Sum {
  float at[kChunk] = {};
  __device__ void add(const Chunk& chunk) {
    UNROLL for (int i = 0; i < kChunk; ++i) at[i] += widen(T{}, element(chunk, i));
  }
  __device__ Chunk rounded() const {
    Chunk chunk;
    UNROLL for (int w = 0; w < 4; ++w) chunk.at[w] = narrow_pair(T{}, at[2 * w], at[2 * w + 1]);
    return chunk;
  }
};

template <>
struct Sum<Float> {
  float at[4] = {};
  __device__ void add(const Chunk& chunk) {
    UNROLL for (int w = 0; w < 4; ++w) at[w] += __uint_as_float(chunk.at[w]);
  }
  __device__ Chunk rounded() const {
    Chunk chunk;
    UNROLL for (int w = 0; w < 4; ++w) chunk.at[w] = __float_as_uint(at[w]);
    return chunk;
  }
};

// Ends a round's writing and begins its reading. False if a rank did not come.
// A release writes the L2 back and an acquire empties it, so one wave does each once, for all.
DEVICE bool meet(const AllReduceArgs& a, Desk* const* desks, uint32_t round, int& broken) {
  finish_stores();
  __syncthreads();
  if (const int peer = threadIdx.x; peer < a.ranks) {
    store_release(&desks[peer]->arrived[a.rank], round);
    const int64_t deadline = ticks() + a.patience;
    for (bool late = false; (int32_t)(load_relaxed(&desks[a.rank]->arrived[peer]) - round) < 0;) {
      if (late) {
        store_release(&a.missing[peer], 1);
        broken = 1;
        break;
      }
      late = ticks() > deadline;  // one more look, in case it was this rank that was held up
      pause_briefly();
    }
    acquire_fence();
  }
  __syncthreads();
  return !broken;
}

template <typename T, int RANKS>
DEVICE Chunk add_up(const Chunk* tray, int i) {
  Sum<T> sum;
  UNROLL for (int from = 0; from < RANKS; ++from) sum.add(tray[from * (kRoundChunks / RANKS) + i]);
  return sum.rounded();
}

template <typename T, int RANKS>
__global__ void __launch_bounds__(kThreads, 2) all_reduce(const AllReduceArgs a) {
  constexpr int kSlot = kRoundChunks / RANKS;  // what one rank may put in a tray
  __shared__ Desk* desks[RANKS];
  __shared__ int broken;
  if (threadIdx.x == 0) {
    UNROLL for (int p = 0; p < RANKS; ++p) desks[p] = &a.mailboxes[p]->desks[blockIdx.x];
    broken = desks[a.rank]->broken;
  }
  __syncthreads();
  Desk& own = *desks[a.rank];
  uint32_t round = own.round;
  const auto slot_at = [&](int peer) { return desks[peer]->trays[round % 2] + a.rank * kSlot; };
  // Each rank begins with another peer, so that they do not all crowd one link.
  const auto send_to_all = [&](int i, const Chunk& chunk) {
    UNROLL for (int p = 0; p < RANKS; ++p) slot_at((a.rank + p) % RANKS)[i] = chunk;
  };

  const int share = (a.chunks + gridDim.x - 1) / gridDim.x, first = blockIdx.x * share;
  const int end = min(first + share, a.chunks), pass = a.shots == 1 ? kSlot : kSlot * RANKS;
  bool sound = !broken;
  for (int at = first; at < end && sound; at += pass) {
    Chunk* x = a.x + at;
    const int count = min(pass, end - at);
    ++round;
    if (a.shots == 1) {
      for (int i = threadIdx.x; i < count; i += blockDim.x) send_to_all(i, load_chunk(x + i));
      if (!(sound = meet(a, desks, round, broken))) break;
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        x[i] = add_up<T, RANKS>(own.trays[round % 2], i);
      }
      continue;
    }
    const int part = (count + RANKS - 1) / RANKS;
    for (int i = threadIdx.x; i < count; i += blockDim.x) slot_at(i / part)[i % part] = x[i];
    if (!(sound = meet(a, desks, round, broken))) break;
    const Chunk* parts = own.trays[round++ % 2];
    for (int i = threadIdx.x; i < min(part, count - a.rank * part); i += blockDim.x) {
      send_to_all(i, add_up<T, RANKS>(parts, i));
    }
    if (!(sound = meet(a, desks, round, broken))) break;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      x[i] = own.trays[round % 2][i / part * kSlot + i % part];
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) own.round = round, own.broken = !sound;
  if (sound) return;
  // NaN in every type, so that no half-made sum passes for a result.
  for (int i = first + threadIdx.x; i < end; i += blockDim.x) a.x[i] = Chunk{{~0u, ~0u, ~0u, ~0u}};
}

template <typename T>
int launch_for(const AllReduceArgs& a, cudaStream_t stream) {
  const auto kernel = a.ranks == 2   ? all_reduce<T, 2>
                      : a.ranks == 4 ? all_reduce<T, 4>
                      : a.ranks == 6 ? all_reduce<T, 6>
                                     : all_reduce<T, 8>;
  const int workgroups = min(kMaxWorkgroups, (a.chunks + kThreads - 1) / kThreads);
  return launch(kernel, workgroups, min(kThreads, (a.chunks + 63) / 64 * 64), stream, a);
}

}  // namespace

EXPORT int vllm_rocm_all_reduce(const AllReduceArgs* arguments, cudaStream_t stream) {
  const AllReduceArgs& a = *arguments;
  const bool ranks_fit = a.ranks % 2 == 0 && a.ranks <= kMaxRanks && (unsigned)a.rank < a.ranks;
  const bool size_fits = 0 < a.chunks && a.chunks <= 1 << 30 && is_aligned(a.x);
  if (!ranks_fit || !size_fits || a.shots < 1 || a.shots > 2) return kBadShape;
  if (a.dtype == kHalf) return launch_for<Half>(a, stream);
  if (a.dtype == kBFloat16) return launch_for<BFloat16>(a, stream);
  return a.dtype == kFloat ? launch_for<Float>(a, stream) : kBadShape;
}
