// What the kernels that attend to parts of contexts share. paged_attention.cu has the functions.
#pragma once

#include "../common/abi.h"

struct alignas(16) Part {
  int32_t row, slot, index, count;
  int32_t prefix_len, first_prefix, prefixes, unused;  // a shared prefix, and its results
};

struct alignas(16) Merge {
  int32_t row, first_part, count, unused;
};

// Mirrored in kernels/native/paged_attention.py. Strides count numbers.
struct AttentionArgs {
  const uint16_t* query;  // [rows, heads, head size]
  const void* cache;      // [2, blocks, KV heads, block size, head size]
  uint16_t* out;          // [rows, heads, head size], dense
  float* partial;         // [parts, heads, head size]
  float* log_total;       // [parts, heads]: the weight of a partial result, in base 2
  const float* prefix;    // the same two for the shared prefixes, which are attended to already
  const float* prefix_log_total;
  const int32_t* table;   // [slots, blocks]
  const int32_t* seq_lens;
  const Part* parts;
  const Merge* merges;
  const float *slopes, *sinks;  // [heads], or null
  int64_t query_stride, values_offset, block_stride, table_stride;
  int32_t num_parts, num_merges, heads, kv_heads, head_size, block_size, window;
  int32_t dtype, cache_dtype, waves;
  float scale, value_scale;  // of the scores and of the result
};

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLowest = -1e30f;  // finite, so that the difference of two is not NaN

// A full grid that starts early piles up on the units that come free first. And many rows have few
// parts each.
__host__ __device__ inline bool has_few_rows(const AttentionArgs& a) { return a.num_merges <= 8; }

bool attention_takes(const AttentionArgs& a);
int merge_heads_of_512(const AttentionArgs& a, const Card& card, cudaStream_t stream);
