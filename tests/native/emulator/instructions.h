// AMD's builtins on the CPU. They follow the pseudo-code in AMD's instruction set manuals and its
// matrix instruction calculator, and know nothing of csrc/common. A target has only its own.
#pragma once

namespace emulator {

template <typename T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

template <typename To, typename From>
To bits(const From& from) {
  return __builtin_bit_cast(To, from);
}

// An input of a dot product or a matrix instruction. gfx90a takes a subnormal one for zero.
inline float kept(float x, float least_normal) {
  return !strcmp(EMULATED_ARCH, "gfx90a") && fabsf(x) < least_normal ? 0 : x;
}

inline float number(_Float16 x) { return kept(x, 0x1p-14f); }
inline float number(short bfloat16) { return kept(bits<float>(bfloat16 << 16), 0x1p-126f); }

// gfx942 has e4m3fnuz, and the others e4m3fn.
inline float number(uint8_t fp8) {
  const bool fnuz = !strcmp(EMULATED_ARCH, "gfx942");
  if (fnuz ? fp8 == 0x80 : (fp8 & 0x7f) == 0x7f) return NAN;
  const int exponent = fp8 >> 3 & 15, mantissa = (fp8 & 7) + (exponent ? 8 : 0);
  return ldexpf(fp8 & 0x80 ? -mantissa : mantissa, std::max(exponent, 1) - (fnuz ? 11 : 10));
}

// Lane l holds row l % 16 of A and column l % 16 of B and D. With g = l / 16, its element e of A
// and B has k = k_of(g, e), and its element e of D is in row row_of(g, e).
template <typename T, int N, int M>
Vector<float, M> matrix(Vector<T, N> a, Vector<T, N> b, Vector<float, M> c, int (*k_of)(int, int),
                        int (*row_of)(int, int)) {
  struct Inputs {
    Vector<T, N> a, b;
  } own{a, b};
  const Mail* all = exchange(&own, sizeof own);
  const auto inputs = [&](int g, int index) { return (const Inputs*)&all[16 * g + index]; };
  for (int d = 0; d < M; ++d) {
    const int row = row_of(lane() / 16, d), column = lane() % 16;
    uint32_t seen[32][2], has = 0;
    for (int g = 0; g < kWave / 16; ++g) {
      for (int e = 0; e < N; ++e) {
        const float factors[2] = {number(inputs(g, row)->a[e]), number(inputs(g, column)->b[e])};
        const int k = k_of(g, e);
        if (!(has >> k & 1)) {
          c[d] += factors[0] * factors[1];
        } else if (memcmp(seen[k], factors, sizeof factors)) {
          c[d] = NAN;  // lanes that must hold the same data do not
        }
        memcpy(seen[k], factors, sizeof factors);
        has |= 1u << k;
      }
    }
  }
  return c;
}

template <typename T>
T from_lane(T value, int other) {
  return *(const T*)&exchange(&value, sizeof value)[other];
}

inline _Float16 toward_zero(float x) {
  const _Float16 nearest = x;
  return bits<_Float16>((uint16_t)(bits<uint16_t>(nearest) - (fabsf(nearest) > fabsf(x))));
}

}  // namespace emulator

template <typename T>
T __shfl_xor(T value, int mask, int width) {
  const int own = emulator::lane(), other = own ^ mask;
  const bool reachable = other / width == own / width && other < emulator::kWave;
  return emulator::from_lane(value, reachable ? other : own);
}

// Only with all rows and banks, and with the controls that no lane falls outside of.
inline int __builtin_amdgcn_update_dpp(int, int value, int control, int rows, int banks, bool) {
  const int lane = emulator::lane(), i = lane % 16;
  int from = -1;
  if (control <= 0xff) from = i / 4 * 4 + (control >> 2 * (i % 4) & 3);       // quad_perm
  if (control > 0x120 && control < 0x130) from = (i + 0x130 - control) % 16;  // row_ror
  if (control == 0x141) from = i / 8 * 8 + 7 - i % 8;                         // row_half_mirror
  if (from < 0 || rows != 0xf || banks != 0xf) abort();
  return emulator::from_lane(value, lane - i + from);
}

#if !defined(__GFX9__)
inline uint32_t __builtin_amdgcn_permlanex16(uint32_t, uint32_t value, uint32_t low, uint32_t high,
                                             bool, bool) {
  const int lane = emulator::lane(), other_row = lane / 16 ^ 1;
  const uint64_t selects = (uint64_t)high << 32 | low;
  return emulator::from_lane(value, other_row * 16 + (selects >> lane % 16 * 4 & 15));
}
#endif

// Only where the whole wave takes part.
inline int __builtin_amdgcn_readfirstlane(int value) { return emulator::from_lane(value, 0); }

inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selector) {
  const uint64_t data = (uint64_t)high << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const int select = selector >> 8 * i & 0xff;
    if (select > 7) abort();  // signs and constants
    result |= (data >> 8 * select & 0xff) << 8 * i;
  }
  return result;
}

// The hint changes no result, and clang 22 crashes on some such loads for x86.
#define __builtin_nontemporal_load(from) (*(from))

inline float __builtin_amdgcn_exp2f(float x) { return x < -126 ? 0 : exp2f(x); }

inline emulator::Vector<_Float16, 2> __builtin_amdgcn_cvt_pkrtz(float first, float second) {
  return {emulator::toward_zero(first), emulator::toward_zero(second)};
}

#define DOT_BUILTIN(name, T)                                                                    \
  inline float __builtin_amdgcn_##name(emulator::Vector<T, 2> a, emulator::Vector<T, 2> b,      \
                                       float c, bool) {                                         \
    using emulator::number;                                                                     \
    return number(a[0]) * number(b[0]) + number(a[1]) * number(b[1]) + c;                       \
  }

DOT_BUILTIN(fdot2, _Float16)
#if defined(__gfx950__) || defined(__GFX11__) || defined(__GFX12__)
DOT_BUILTIN(fdot2_f32_bf16, short)
#endif

#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
inline emulator::Vector<float, 2> __builtin_amdgcn_cvt_pk_f32_fp8(int word, bool high) {
  const uint16_t half = high ? word >> 16 : word;
  return {emulator::number((uint8_t)half), emulator::number((uint8_t)(half >> 8))};
}
#endif

#if defined(__gfx950__)
// The scale counts by its exponent alone.
#define SCALED_BUILTIN(name, T)                                                                 \
  inline emulator::Vector<T, 2> __builtin_amdgcn_##name(int word, float scale, bool high) {     \
    const auto wide = __builtin_amdgcn_cvt_pk_f32_fp8(word, high) * ldexpf(1, ilogbf(scale));   \
    return __builtin_convertvector(wide, emulator::Vector<T, 2>);                               \
  }
SCALED_BUILTIN(cvt_scalef32_pk_f16_fp8, _Float16)
SCALED_BUILTIN(cvt_scalef32_pk_bf16_fp8, __bf16)

inline emulator::Vector<float, 2> __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(uint32_t word,
                                                                           float scale, int byte) {
  const auto e2m1 = [&](int code) {
    const int exponent = code >> 1 & 3, mantissa = (code & 1) + (exponent ? 2 : 0);
    return ldexpf(code & 8 ? -mantissa : mantissa, std::max(exponent, 1) - 2 + ilogbf(scale));
  };
  return {e2m1(word >> 8 * byte & 15), e2m1(word >> (8 * byte + 4) & 15)};
}
#endif

// An Operand holds N numbers of type T.
#define MATRIX_BUILTIN(name, Operand, T, N, M, k, row, ...)                                  \
  inline emulator::Vector<float, M> __builtin_amdgcn_##name(                                 \
      Operand a, Operand b, emulator::Vector<float, M> c __VA_OPT__(, ) __VA_ARGS__) {       \
    using Numbers = emulator::Vector<T, N>;                                                  \
    return emulator::matrix<T, N, M>(                                                        \
        emulator::bits<Numbers>(a), emulator::bits<Numbers>(b), c,                           \
        [](int g, int e) { return k; }, [](int g, int e) { return row; });                   \
  }
#define MFMA(name, Operand, T, N) \
  MATRIX_BUILTIN(name, Operand, T, N, 4, N * g + e, 4 * g + e, int, int, int)

template <int N>
using Halves = emulator::Vector<_Float16, N>;
template <int N>
using Shorts = emulator::Vector<short, N>;

#if defined(__GFX9__)
MFMA(mfma_f32_16x16x16f16, Halves<4>, _Float16, 4)
MFMA(mfma_f32_16x16x16bf16_1k, Shorts<4>, short, 4)
#endif
#if defined(__gfx942__) || defined(__gfx950__)
MFMA(mfma_f32_16x16x32_fp8_fp8, long, uint8_t, 8)
#endif
#if defined(__gfx950__)
using EightBFloats = emulator::Vector<__bf16, 8>;
MFMA(mfma_f32_16x16x32_f16, Halves<8>, _Float16, 8)
MFMA(mfma_f32_16x16x32_bf16, EightBFloats, short, 8)
#endif

#if defined(__GFX11__)
MATRIX_BUILTIN(wmma_f32_16x16x16_f16_w32, Halves<16>, _Float16, 16, 8, e, 2 * e + g)
MATRIX_BUILTIN(wmma_f32_16x16x16_bf16_w32, Shorts<16>, short, 16, 8, e, 2 * e + g)
#elif defined(__GFX12__)
using TwoInts = emulator::Vector<int, 2>;
MATRIX_BUILTIN(wmma_f32_16x16x16_fp8_fp8_w32_gfx12, TwoInts, uint8_t, 8, 8, 8 * g + e, 8 * g + e)
MATRIX_BUILTIN(wmma_f32_16x16x16_f16_w32_gfx12, Halves<8>, _Float16, 8, 8,
               e / 4 * 8 + 4 * g + e % 4, 8 * g + e)
MATRIX_BUILTIN(wmma_f32_16x16x16_bf16_w32_gfx12, Shorts<8>, short, 8, 8,
               e / 4 * 8 + 4 * g + e % 4, 8 * g + e)
#endif
