// All that differs between instruction sets. The sums of integers are exact in each.
#pragma once
#include <immintrin.h>
#include <stdint.h>

// MOST_TOKENS is how many tokens' sums fit in the registers beside a tile's weights.
#ifdef __AVX512VNNI__
constexpr int LANES = 16, MOST_TOKENS = 6;
#else
constexpr int LANES = 8, MOST_TOKENS = 2;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// a * b + c, rounded once. Left to itself, a compiler fuses these in some loops and not in others.
inline Floats fused(Floats a, Floats b, Floats c) {
#ifdef __AVX512VNNI__
    return _mm512_fmadd_ps(a, b, c);
#else
    return _mm256_fmadd_ps(a, b, c);
#endif
}

// `dot` adds the four products of each lane's bytes to `sums`. Weights of 8 bits are signed, and
// those of 4 bits are not. It takes each weight to be `excess` larger than it is.
// With 10 bits, it adds the two products of each lane's signed halves.
#ifdef __AVX512VNNI__
constexpr int excess(int bits) { return 1 << (bits - 1); }

template <int BITS>
inline Ints dot(Ints sums, Ints weights, int32_t inputs) {
    const __m512i right = _mm512_set1_epi32(inputs);
    if (BITS == 10) return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(weights), right));
    if (BITS == 8) weights ^= int32_t(0x80808080);
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), right));
}
#else
constexpr int excess(int bits) { return bits == 8 ? 0 : 8; }

template <int BITS>
inline Ints dot(Ints sums, Ints weights, int32_t inputs) {
    __m256i left = __m256i(weights), right = _mm256_set1_epi32(inputs);
    if (BITS == 10) return sums + Ints(_mm256_madd_epi16(left, right));
    if (BITS == 8) {  // with the sign on the input, a pair's sum fits in 16 bits
        right = _mm256_sign_epi8(right, left);
        left = _mm256_abs_epi8(left);
    }
    return sums + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(left, right), _mm256_set1_epi16(1)));
}
#endif
