// Vectors of floats in the notation that GCC and Clang share, as wide as the processor's.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 36")

namespace {

using Index = int64_t;

#ifdef __AVX512F__
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif
constexpr int LINE = 16;  // floats in a cache line
constexpr float LOG2_E = 1.44269504088896341f;

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
enum class BFloat16 : uint16_t {};  // the upper half of a float

constexpr Index divide_up(Index count, Index size) { return (count + size - 1) / size; }

INLINE Vector splat(float value) { return value - Vector{}; }
INLINE Vector load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINE void store(float* to, Vector value) { *reinterpret_cast<Unaligned*>(to) = value; }

// Intrinsics, since GCC widens a vector of integers in halves or lane by lane.
#ifdef __AVX512F__
INLINE Vector load(const BFloat16* from) {
  return Vector(Bits(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)))) << 16);
}
INLINE Vector load(const int8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
#else
INLINE Vector load(const BFloat16* from) {
  return Vector(Bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)))) << 16);
}
INLINE Vector load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
#endif

// Into the second-level cache, and into the first. Any address will do, also one outside the tensor.
INLINE void prefetch(const float* address) { __builtin_prefetch(address, 0, 2); }
INLINE void prefetch_near(const float* address) { __builtin_prefetch(address, 0, 3); }

// Touches only `count` floats. The other lanes are zero.
INLINE Vector load(const float* from, Index count) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  float lanes[LANES] = {};
  std::memcpy(lanes, from, 4 * count);
  return load(lanes);
}

INLINE void store(float* to, Vector value, Index count) {
  if (__builtin_expect(count >= LANES, 1)) return store(to, value);
  float lanes[LANES];
  store(lanes, value);
  std::memcpy(to, lanes, 4 * count);
}

// A NaN in `value` comes through both.
INLINE Vector at_least(Vector value, Vector bound) { return bound > value ? bound : value; }
INLINE Vector at_most(Vector value, Vector bound) { return bound < value ? bound : value; }

// For x up to 127. It stops at 2^-100, since subnormal numbers slow a processor down a hundredfold.
INLINE Vector power_of_two(Vector x) {
  constexpr float ROUNDER = (3 << 22) + 127;  // Adding it leaves the biased exponent in the lowest bits.
  x = at_least(x, splat(-100));
  Vector rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
  // Interpolates 2^f at the Chebyshev nodes of [-1/2, 1/2], to within 3e-9.
  Vector sum = 1.54614447e-4f * f + 1.34004282e-3f;
  for (float coefficient : {9.61805668e-3f, 5.55032723e-2f, 2.40226509e-1f, 6.93147207e-1f, 1.0f})
    sum = sum * f + coefficient;
  return sum * Vector(Bits(rounded) << 23);
}

INLINE Vector silu(Vector x) { return x / (1 + power_of_two(at_most(x * -LOG2_E, splat(120)))); }

template <int FIRST, int... LANE>
INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FIRST + LANE / 2 + LANE % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Bits{(FIRST + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

INLINE void transpose(Vector (&rows)[LANES]) {
  constexpr auto lanes = std::make_integer_sequence<int, LANES>();
  UNROLLED for (int stage = 0; stage < (LANES == 16 ? 4 : 3); stage++) {
    Vector mixed[LANES];
    UNROLLED for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + LANES / 2], lanes);
      mixed[2 * i + 1] = interleave<LANES / 2>(rows[i], rows[i + LANES / 2], lanes);
    }
    UNROLLED for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
}

// Transposes the first `rows` rows and `columns` columns of a square. What is missing comes out as zeros.
INLINE void load_transposed(const float* from, Index stride, Index rows, Index columns, Vector (&square)[LANES]) {
  if (__builtin_expect(rows >= LANES && columns >= LANES, 1)) {
    UNROLLED for (int row = 0; row < LANES; row++) square[row] = load(from + row * stride);
  } else {
    float padded[LANES][LANES] = {};
    for (Index row = 0; row < std::min<Index>(rows, LANES); row++)
      std::memcpy(padded[row], from + row * stride, 4 * std::min<Index>(columns, LANES));
    UNROLLED for (int row = 0; row < LANES; row++) square[row] = load(padded[row]);
  }
  transpose(square);
}

}  // namespace
