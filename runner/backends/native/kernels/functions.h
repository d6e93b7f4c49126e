// What works on one token's values. These are plain loops, which the compiler vectorizes.
// Those that round are never inlined, so that every caller gets the same order of operations.
#pragma once
#include <stdint.h>

struct Norm {
    const float* weight;  // or null, for no norm
    const float* bias;    // a layer norm has one, and an RMS norm none
    float epsilon;
    int size, only_scales;
};

// One of the experts that a token goes to.
struct Choice {
    int expert, row;  // of the scratch, in which the expert works on the token
    float weight;
};

// e^x as 2^n e^r, with Taylor's series for a small r. Within FP32's rounding from -87 to 87.
inline float exponential(float x) {
    x = x < -87 ? -87 : x > 87 ? 87 : x;
    const float n = __builtin_rintf(x * 1.44269504f);
    const float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
    const float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    const float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail)));
    return series * __builtin_bit_cast(float, (int32_t(n) + 127) << 23);
}

inline void add(float* __restrict sums, const float* values, int size) {
    for (int i = 0; i < size; i++) sums[i] += values[i];
}

[[gnu::noinline]]
static void add_scaled(float* __restrict sums, const float* values, float factor, int size) {
    for (int i = 0; i < size; i++) sums[i] += values[i] * factor;
}

[[gnu::noinline]]
static void normalize(const Norm& norm, const float* x, float* y) {
    const int size = norm.size;
    if (norm.only_scales) {
        for (int i = 0; i < size; i++) y[i] = x[i] * norm.weight[i];
        return;
    }
    float mean = 0, squares = 0;
    if (norm.bias) {
#pragma omp simd reduction(+ : mean)
        for (int i = 0; i < size; i++) mean += x[i];
        mean /= size;
    }
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < size; i++) squares += (x[i] - mean) * (x[i] - mean);
    const float factor = 1 / __builtin_sqrtf(squares / size + norm.epsilon);
#pragma omp simd
    for (int i = 0; i < size; i++) y[i] = (x[i] - mean) * factor * norm.weight[i];
    if (norm.bias) add(y, norm.bias, size);
}

// SiLU, or else GELU by tanh. Both are x times a logistic function.
[[gnu::noinline]]
static void activate(bool is_gelu, const float* x, float* __restrict y, int size) {
    const float linear = is_gelu ? 1.59576912f : 1, cubic = is_gelu ? 0.0713548163f : 0;
    for (int i = 0; i < size; i++) {
        y[i] = x[i] / (1 + exponential(-x[i] * (linear + cubic * x[i] * x[i])));
    }
}

// Turns each of the first `pairs` channels with the one that lies `pairs` after it.
[[gnu::noinline]]
static void rotate(float* __restrict x, const float* cos, const float* sin, int pairs) {
    for (int i = 0; i < pairs; i++) {
        const float first = x[i], second = x[pairs + i];
        x[i] = first * cos[i] - second * sin[i];
        x[pairs + i] = second * cos[i] + first * sin[i];
    }
}

// Makes each x into cap * tanh(x / cap).
[[gnu::noinline]]
static void soft_cap(float* x, int size, float cap) {
    for (int i = 0; i < size; i++) x[i] = cap - 2 * cap / (1 + exponential(2 * x[i] / cap));
}

// Leaves softmax's numerators in `x`, and returns their sum.
[[gnu::noinline]]
static float exponentiate(float* x, int size, float scale) {
    float most = x[0], sum = 0;
#pragma omp simd reduction(max : most)
    for (int i = 0; i < size; i++) most = x[i] > most ? x[i] : most;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < size; i++) {
        const float power = (x[i] - most) * scale;
        x[i] = power < -50 ? 0 : exponential(power);  // a subnormal product would be slow
        sum += x[i];
    }
    return sum;
}

// Picks the `count` likeliest experts by a router's logits, which it overwrites. Their weights are
// their probabilities among all the experts, or with `renormalizes` among those that it picked.
[[gnu::noinline]]
static void choose(float* x, int experts, Choice* choices, int count, bool renormalizes) {
    const float of_all = exponentiate(x, experts, 1);
    float of_chosen = 0;
    for (int rank = 0; rank < count; rank++) {
        int best = 0;
        for (int i = 1; i < experts; i++) best = x[i] > x[best] ? i : best;
        choices[rank] = {best, 0, x[best]};
        of_chosen += x[best];
        x[best] = -1;
    }
    const float total = renormalizes ? of_chosen : of_all;
    for (int rank = 0; rank < count; rank++) choices[rank].weight /= total;
}
