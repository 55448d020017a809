// How an expert's gate and up projection become one, as in kernels/triton/activation.py.
#pragma once

#include "../common/device.h"

enum Gate : int32_t { kNoGate, kSilu, kGelu, kClamped, kSoft };  // as in kernels/native/library.py

DEVICE float softly_within(float limit, float x) {
  return limit * (1 - 2 / (1 + expf(2 * x / limit)));
}

template <typename Args>
DEVICE float gated(const Args& a, float gate, float up) {
  float exponent = gate;
  if (a.gate == kGelu) exponent = 1.5957691216057308f * (gate + 0.044715f * gate * gate * gate);
  if (a.gate == kClamped) {
    gate = gate > a.limit ? a.limit : gate;
    up = (up > a.limit ? a.limit : up < -a.limit ? -a.limit : up) + a.shift;
    exponent = gate * a.alpha;
  }
  if (a.gate == kSoft) {
    gate = softly_within(a.limit, gate);
    if (a.up_limit) up = softly_within(a.up_limit, up);
  }
  return gate / (1 + expf(-exponent)) * up;
}
