// Matrix products. Each output is summed in one order, however many tokens a pass has.
//
// A matrix is stored in tiles of 32 outputs. A tile is a run of lines, each with a 32-bit word for
// every output. A word holds 1, 2, 4 or 8 consecutive weights, in FP32, bf16, int8 or int4. After
// each block of integers comes a line of their FP32 scales. So a step reads one stream of memory.
// With zero points, a line before the scales holds how far each lies below the middle level.
// In int10, five lines hold 16 weights: see `unpacked`.
#pragma once
#include <string.h>

#include "simd.h"

constexpr int TILE = 32, VECTORS = TILE / LANES;

struct Matrix {
    const int32_t* words;
    const float* bias;        // or null
    const int32_t* rotation;  // or null: a tile in FP32 that mixes each 32 inputs
    const int32_t* order;     // or null: the input that each of the stored columns takes
    int outputs, inputs, bits, has_zeros;
    int block;         // the weights that share a scale. Inputs are padded to whole blocks.
    int float_inputs;  // whether its integers meet inputs that are not rounded

    int blocks() const { return (inputs + block - 1) / block; }
    int tiles() const { return (outputs + TILE - 1) / TILE; }
    int lines() const {
        return bits >= 16 ? inputs * bits / 32 : blocks() * (block * bits / 32 + has_zeros + 1);
    }
};

template <class T>
struct Rows {
    T* first;
    long stride;
    T* operator[](long row) const { return first + row * stride; }
    Rows from(long row, long column = 0) const { return {(*this)[row] + column, stride}; }
};

// Of a block of one token's inputs in integers.
struct Scale {
    float step;
    // Takes the weights' `excess` out of a sum. With zero points it is the sum of the levels.
    int32_t offset;
};

// Reading ahead across the end of a page makes a step a tenth faster.
inline void prefetch(const int32_t* line) {
    constexpr int AHEAD = 1024;  // words
    __builtin_prefetch(line + AHEAD);
    __builtin_prefetch(line + AHEAD + TILE / 2);
}

template <int N>
struct Count {
    static constexpr int value = N;
};

// Calls body(Count<n>(), first) on groups of n tokens, so that the compiler can unroll over n.
template <int N = MOST_TOKENS, class Body>
inline void in_groups(int tokens, const Body& body, int first = 0) {
    for (; tokens - first >= N; first += N) body(Count<N>(), first);
    if constexpr (N > 1) in_groups<N - 1>(tokens, body, first);
}

#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < count; index++)

// y = x times a tile of floats. bf16 is widened, which is exact.
template <int BITS>
void float_product(Rows<const int32_t> tile, int lines, Rows<float> x, int tokens, Rows<float> y) {
    in_groups(tokens, [&](auto count, int first) {
        constexpr int TOKENS = count.value, PARTS = 32 / BITS;
        Floats sums[TOKENS][VECTORS] = {};
        for (int line = 0; line < lines; line++) {
            prefetch(tile[line]);
            EACH(part, PARTS) EACH(v, VECTORS) {
                Ints words = reinterpret_cast<const Ints*>(tile[line])[v];
                if (BITS == 16) words = part ? words & ~0xffff : words << 16;
                EACH(t, TOKENS) {
                    // Less a vector of zeros, it is in every lane.
                    const Floats input = x[first + t][line * PARTS + part] - Floats{};
                    sums[t][v] = fused(Floats(words), input, sums[t][v]);
                }
            }
        }
        EACH(t, TOKENS) EACH(v, VECTORS) reinterpret_cast<Floats*>(y[first + t])[v] = sums[t][v];
    });
}

// The weights that meet one word of inputs, from the lines that start at `line`.
template <int BITS>
inline Ints unpacked(const int32_t* line, int part, int v) {
    const Ints* words = reinterpret_cast<const Ints*>(line) + v;
    if (BITS == 8) return *words;
    if (BITS == 4) return *words >> 4 * part & 0x0f0f0f0f;
    // Two weights, each at the top of 16 bits. Four lines hold their upper bytes, and the fifth
    // their two lowest bits.
    const Ints upper = words[part / 2 * VECTORS] << (part % 2 ? 0 : 8), lower = words[4 * VECTORS];
    const Ints moved = part < 3 ? lower << (6 - 2 * part) : lower >> (2 * part - 6);
    return (upper & ~0x00ff00ff) | (moved & 0x00c000c0);
}

// y = x times a tile of integers. A word of `x` holds four inputs, or two for int10.
template <int BITS, bool HAS_ZEROS>
void integer_product(const Matrix& matrix, const int32_t* tile, Rows<int32_t> x,
                     Rows<Scale> scales, int tokens, Rows<float> y) {
    const int blocks = matrix.blocks(), lines = matrix.block * BITS / 32;
    in_groups(tokens, [&](auto count, int first) {
        constexpr int TOKENS = count.value;
        constexpr int LINES = BITS == 10 ? 5 : 1, PARTS = BITS == 10 ? 8 : 8 / BITS;
        Floats totals[TOKENS][VECTORS] = {};
        const int32_t *line = tile, *inputs = x[first];
        for (int block = 0; block < blocks; block++, line += TILE) {
            Ints sums[TOKENS][VECTORS];
            EACH(t, TOKENS) EACH(v, VECTORS) {
                sums[t][v] = Ints{} + (HAS_ZEROS ? 0 : scales[first + t][block].offset);
            }
            for (int left = lines; left; left -= LINES, line += LINES * TILE, inputs += PARTS) {
                EACH(index, LINES) prefetch(line + index * TILE);
                EACH(part, PARTS) EACH(v, VECTORS) {
                    const Ints weights = unpacked<BITS>(line, part, v);
                    EACH(t, TOKENS) {
                        sums[t][v] = dot<BITS>(sums[t][v], weights, inputs[t * x.stride + part]);
                    }
                }
            }
            if (HAS_ZEROS) {
                prefetch(line);
                EACH(t, TOKENS) EACH(v, VECTORS) {
                    const Ints shifts = reinterpret_cast<const Ints*>(line)[v] - excess(BITS);
                    sums[t][v] += shifts * scales[first + t][block].offset;
                }
                line += TILE;
            }
            prefetch(line);
            EACH(t, TOKENS) EACH(v, VECTORS) {
                const Floats steps = reinterpret_cast<const Floats*>(line)[v];
                const Floats sum = __builtin_convertvector(sums[t][v], Floats);
                totals[t][v] = fused(sum, steps * scales[first + t][block].step, totals[t][v]);
            }
        }
        EACH(t, TOKENS) EACH(v, VECTORS) reinterpret_cast<Floats*>(y[first + t])[v] = totals[t][v];
    });
}

// y = x times a tile of integers, which are widened in the registers. `x` is in floats.
template <int BITS>
[[gnu::noinline]]
void widened_product(const Matrix& matrix, const int32_t* tile, Rows<float> x, int tokens,
                     Rows<float> y) {
    const int blocks = matrix.blocks(), lines = matrix.block * BITS / 32;
    in_groups(tokens, [&](auto count, int first) {
        constexpr int TOKENS = count.value, PARTS = 32 / BITS;
        Floats sums[TOKENS][VECTORS] = {};
        const int32_t* line = tile;
        const float* inputs = x[first];
        for (int block = 0; block < blocks; block++) {
            const int32_t *zeros = line + lines * TILE, *scales = zeros + matrix.has_zeros * TILE;
            Floats steps[VECTORS], offsets[VECTORS];
            EACH(v, VECTORS) {
                Ints shifts = Ints{} - (BITS == 4 ? 8 : 0);  // levels of 4 bits are not signed
                if (matrix.has_zeros) shifts += reinterpret_cast<const Ints*>(zeros)[v];
                steps[v] = reinterpret_cast<const Floats*>(scales)[v];
                offsets[v] = __builtin_convertvector(shifts, Floats) * steps[v];
            }
            for (; line < zeros; line += TILE, inputs += PARTS) {
                prefetch(line);
                EACH(part, PARTS) EACH(v, VECTORS) {
                    Ints levels = reinterpret_cast<const Ints*>(line)[v];
                    if (BITS == 8) levels = levels << (24 - 8 * (part % 4)) >> 24;
                    if (BITS == 4) levels = levels >> (8 * (part % 4) + 4 * (part / 4)) & 15;
                    const Floats weights =
                        fused(__builtin_convertvector(levels, Floats), steps[v], offsets[v]);
                    EACH(t, TOKENS) {
                        const Floats input = inputs[t * x.stride + part] - Floats{};
                        sums[t][v] = fused(weights, input, sums[t][v]);
                    }
                }
            }
            for (; line <= scales; line += TILE) prefetch(line);
        }
        EACH(t, TOKENS) EACH(v, VECTORS) reinterpret_cast<Floats*>(y[first + t])[v] = sums[t][v];
    });
}

[[gnu::noinline]]
static void reorder(float* x, const int32_t* order, int size) {
    float given[size];
    memcpy(given, x, sizeof(given));
    for (int i = 0; i < size; i++) x[i] = given[order[i]];
}

// Rounds each block to the levels up to `top`. A NaN among them reaches the block's step.
template <class Level>
inline void round_blocks(const Matrix& matrix, const float* x, int top, Level* __restrict levels,
                         Scale* scales) {
    const int size = matrix.block;
    for (const float* end = x + matrix.blocks() * size; x < end; x += size, levels += size) {
        int32_t peak_bits = 0, sum = 0;
        for (int i = 0; i < size; i++) {
            int32_t bits = __builtin_bit_cast(int32_t, x[i]) & 0x7fffffff;
            peak_bits = bits > peak_bits ? bits : peak_bits;
        }
        const float peak = __builtin_bit_cast(float, peak_bits);
        const float factor = peak > 1e-30f ? top / peak : 0;
        for (int i = 0; i < size; i++) {
            int32_t level = __builtin_rintf(x[i] * factor);
            levels[i] = level;
            sum += level;
        }
        if (matrix.bits == 10) {
            *scales++ = {peak / top / 64, 0};  // `unpacked` gives 64 times each weight
        } else {
            *scales++ = {peak / top, matrix.has_zeros ? sum : -excess(matrix.bits) * sum};
        }
    }
}

// Lays one token's inputs out for `matrix`, and rounds them unless it takes floats.
inline void quantize(const Matrix& matrix, float* x, int32_t* words, Scale* scales) {
    const int padded = matrix.blocks() * matrix.block;
    if (matrix.order) reorder(x, matrix.order, matrix.inputs);
    memset(x + matrix.inputs, 0, (padded - matrix.inputs) * sizeof(float));
    if (matrix.rotation) {
        float_product<32>({matrix.rotation, TILE}, TILE, {x, TILE}, padded / TILE, {x, TILE});
    }
    if (matrix.float_inputs) return;
    if (matrix.bits == 10) {  // as many levels as keep a block's sum within 32 bits
        round_blocks(matrix, x, 0xffff / matrix.block, reinterpret_cast<int16_t*>(words), scales);
    } else {
        round_blocks(matrix, x, 127, reinterpret_cast<int8_t*>(words), scales);
    }
}
