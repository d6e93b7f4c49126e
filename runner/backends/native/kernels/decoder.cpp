// A causal model's pass over some tokens. Python owns all memory: see structs.py.
#include <algorithm>

#include "functions.h"
#include "products.h"
#include "team.h"

struct Layer {
    Norm attention_norm, mlp_norm, query_norm, key_norm;
    Matrix qkv, out, up, down;
    int rotates, window;
};

struct Model {
    const Layer* layers;
    Norm norm;
    Matrix head;
    int layer_count, heads, kv_heads, head_size, rotary_pairs, is_gelu;
    float attention_scale;
};

struct Token {
    int row, position;
};

// For each layer, row and KV head, the keys are a matrix with an output for each slot. The values
// that follow them have a line for each slot, padded to whole tiles.
struct Pass {
    const Token* tokens;
    const int* spans;   // where each span starts, and the last ends: a few tokens of one row
    const int* scored;  // the tokens that reach the head, in rising order
    float *residual, *cos, *sin, *logits, *cache;
    float *inputs, *outputs, *scores;  // scratch, as are the next two
    int32_t* levels;
    Scale* scales;
    int token_count, span_count, scored_count, rows, slots, width;
};

namespace {

constexpr int QUERIES = 6;  // that attention takes at once. `scores` has as many rows a thread.

class Forward {
    const Model& model;
    const Pass& pass;
    Team& team;
    const int hidden = model.head.inputs, size = model.head_size;
    const int value_width = (size + TILE - 1) / TILE * TILE;
    const Rows<float> residual{pass.residual, hidden};
    const Rows<float> inputs{pass.inputs, pass.width}, outputs{pass.outputs, pass.width};
    const Rows<int32_t> levels{pass.levels, pass.width / 4};
    const Rows<Scale> scales{pass.scales, pass.width / 32};
    uint64_t phase_start = __rdtsc();

   public:
    Forward(const Model& model, const Pass& pass, Team& team)
        : model(model), pass(pass), team(team) {}

    void run() {
        const int count = pass.token_count;
        for (int index = 0; index < model.layer_count; index++) {
            const Layer& layer = model.layers[index];
            apply(QKV, layer.qkv, count, outputs, [&](int t) {
                if (index) add(residual[t], outputs[t], hidden);
                normalize(layer.attention_norm, residual[t], inputs[t], hidden);
            });
            each_token(count, [&](int t) { remember(index, t); });
            team.share(pass.span_count * model.kv_heads, [&](int begin, int end, int thread) {
                for (int i = begin; i < end; i++) {
                    attend(index, i / pass.span_count, i % pass.span_count, thread);
                }
            });
            finish(ATTENTION);
            apply(OUT, layer.out, count, outputs, [](int) {});
            apply(UP, layer.up, count, outputs, [&](int t) {
                add(residual[t], outputs[t], hidden);
                normalize(layer.mlp_norm, residual[t], inputs[t], hidden);
            });
            apply(DOWN, layer.down, count, outputs, [&](int t) {
                const int inner = layer.down.inputs;
                activate(model.is_gelu, outputs[t], inputs[t], inner);
                if (layer.up.outputs == inner) return;
                for (int i = 0; i < inner; i++) inputs[t][i] *= outputs[t][inner + i];
            });
        }
        if (!pass.scored_count) return;
        const Rows<float> logits{pass.logits, model.head.tiles() * TILE};
        apply(HEAD, model.head, pass.scored_count, logits, [&](int i) {
            const int t = pass.scored[i];
            add(residual[t], outputs[t], hidden);
            normalize(model.norm, residual[t], inputs[i], hidden);
        });
    }

   private:
    void finish(Phase phase) {
        const uint64_t now = __rdtsc();
        team.ticks[phase] += now - phase_start;
        phase_start = now;
    }

    template <class Body>
    void each_token(int count, const Body& body) {
        team.share(count, [&](int begin, int end, int) {
            for (int t = begin; t < end; t++) body(t);
        });
    }

    // Multiplies the rows of `inputs`, each once fill(row) has written it.
    template <class Fill>
    void apply(Phase phase, const Matrix& matrix, int count, Rows<float> y, const Fill& fill) {
        each_token(count, [&](int t) {
            fill(t);
            if (matrix.bits >= 16) return;
            quantize(matrix, inputs[t], reinterpret_cast<int8_t*>(levels[t]), scales[t]);
        });
        finish(INPUTS);
        multiply(matrix, count, y);
        finish(phase);
    }

    void multiply(const Matrix& matrix, int count, Rows<float> y) {
        const int lines = matrix.lines();
        team.share(matrix.tiles(), [&](int begin, int end, int) {
            for (long index = begin; index < end; index++) {
                const int32_t* tile = matrix.words + index * lines * TILE;
                const Rows<float> own = y.from(0, index * TILE);
                if (matrix.bits == 32) float_product<32>({tile, TILE}, lines, inputs, count, own);
                if (matrix.bits == 16) float_product<16>({tile, TILE}, lines, inputs, count, own);
                if (matrix.bits == 8) integer_product<8>(matrix, tile, levels, scales, count, own);
                if (matrix.bits == 4) integer_product<4>(matrix, tile, levels, scales, count, own);
                if (!matrix.bias) continue;
                for (int t = 0; t < count; t++) add(own[t], matrix.bias + index * TILE, TILE);
            }
        });
    }

    float* keys_of(int layer, int row, int kv_head) const {
        const long index = (long(layer) * pass.rows + row) * model.kv_heads + kv_head;
        return pass.cache + index * pass.slots * (size + value_width);
    }

    // Finishes a token's queries and keys, and puts its keys and values in the cache.
    void remember(int index, int t) {
        const Layer& layer = model.layers[index];
        const long pairs = model.rotary_pairs, position = pass.tokens[t].position;
        const float *cos = pass.cos + t * pairs, *sin = pass.sin + t * pairs;
        const Rows<float> heads{outputs[t], size};
        for (int head = 0; head < model.heads + model.kv_heads; head++) {
            const Norm& norm = head < model.heads ? layer.query_norm : layer.key_norm;
            if (norm.weight) normalize(norm, heads[head], heads[head], size);
            if (layer.rotates) rotate(heads[head], cos, sin, pairs);
        }
        for (int head = 0; head < model.kv_heads; head++) {
            float* keys = keys_of(index, pass.tokens[t].row, head);
            float* slot = keys + position / TILE * TILE * size + position % TILE;
            for (int i = 0; i < size; i++) slot[i * TILE] = heads[model.heads + head][i];
            float* values = keys + long(pass.slots) * size + position * value_width;
            memcpy(values, heads[model.heads + model.kv_heads + head], size * sizeof(float));
        }
    }

    // Attention for the queries of a span that share a KV head. It writes to `inputs`.
    void attend(int index, int kv_head, int span, int thread) {
        const int group = model.heads / model.kv_heads, first = pass.spans[span];
        const int all = (pass.spans[span + 1] - first) * group, window = model.layers[index].window;
        const int row = pass.tokens[first].row;
        const auto* keys = reinterpret_cast<int32_t*>(keys_of(index, row, kv_head));
        const Rows<const int32_t> values{keys + long(pass.slots) * size, value_width};
        const Rows<float> scores{pass.scores + long(thread) * QUERIES * pass.slots, pass.slots};
        float buffer[QUERIES * value_width], sums[QUERIES];
        const Rows<float> own{buffer, value_width};

        for (int done = 0; done < all; done += QUERIES) {
            const int count = std::min(QUERIES, all - done);
            auto token = [&](int q) { return first + (done + q) / group; };
            auto column = [&](int q) { return (kv_head * group + (done + q) % group) * size; };
            auto end_of = [&](int q) { return pass.tokens[token(q)].position + 1; };
            auto start_of = [&](int q) { return window ? std::max(0, end_of(q) - window) : 0; };
            const int start = start_of(0), end = end_of(count - 1);

            for (int q = 0; q < count; q++) {
                memcpy(own[q], outputs[token(q)] + column(q), size * sizeof(float));
            }
            for (long slot = start / TILE * TILE; slot < end; slot += TILE) {
                const Rows<const int32_t> tile{keys + slot * size, TILE};
                float_product<32>(tile, size, own, count, scores.from(0, slot));
            }
            for (int q = 0; q < count; q++) {
                const int from = start_of(q), to = end_of(q);
                sums[q] = exponentiate(scores[q] + from, to - from, model.attention_scale);
                for (int slot = start; slot < from; slot++) scores[q][slot] = 0;
                for (int slot = to; slot < end; slot++) scores[q][slot] = 0;
            }
            for (int i = 0; i < size; i += TILE) {
                float_product<32>(values.from(start, i), end - start, scores.from(0, start), count,
                                  own.from(0, i));
            }
            for (int q = 0; q < count; q++) {
                float* attended = inputs[token(q)] + column(q);
                for (int i = 0; i < size; i++) attended[i] = own[q][i] / sums[q];
            }
        }
    }
};

}  // namespace

extern "C" void forward(const Model* model, const Pass* pass, Team* team) {
    Forward(*model, *pass, *team).run();
}

extern "C" void help(Team* team, int thread) { team->help(thread); }
