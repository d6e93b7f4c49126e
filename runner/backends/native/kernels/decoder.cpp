// A causal model's pass over some tokens. Python owns all memory: see structs.py.
#include <algorithm>

#include "functions.h"
#include "products.h"
#include "team.h"

struct Mlp {
    Matrix up, down;
};

struct Layer {
    Norm attention_norm, mlp_norm, attention_output_norm, mlp_output_norm, query_norm, key_norm;
    Matrix qkv, out, router;  // a dense layer's router has no words
    int first_mlp;            // among the model's. A mixture's other experts follow it.
    int rotary, window;       // which of the pass's tables of `turns` it takes, or -1
};

struct Model {
    const Layer* layers;
    const Mlp* mlps;
    Norm norm;
    Matrix head;
    int layer_count, heads, kv_heads, head_size, rotary_pairs, is_gelu, is_parallel;
    int chosen, renormalizes;  // see `choose`
    float attention_scale, attention_cap;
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
    const float* turns;  // for each kind of rotary positions: each token's cosines, then its sines
    float *residual, *logits, *cache;
    int64_t* is_read;                  // set for each of the model's MLPs that a router chooses
    float *inputs, *outputs, *scores;  // scratch, as are the next two
    int32_t* levels;
    Scale* scales;
    int token_count, span_count, scored_count, rows, slots, width;
};

namespace {

constexpr int QUERIES = 6;  // that attention takes at once. `scores` has as many rows a thread.

// An expert, and the rows that it works on.
struct Group {
    const Mlp* mlp;
    int first, count;
};

class Forward {
    const Model& model;
    const Pass& pass;
    Team& team;
    const int hidden = model.head.inputs, size = model.head_size;
    const int value_width = (size + TILE - 1) / TILE * TILE;
    const Rows<float> residual{pass.residual, hidden};
    const Rows<float> inputs{pass.inputs, pass.width}, outputs{pass.outputs, pass.width};
    const Rows<int32_t> levels{pass.levels, pass.width / 2};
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
                if (index) add_output(model.layers[index - 1].mlp_output_norm, t);
                normalize(layer.attention_norm, residual[t], inputs[t]);
            });
            each_token(count, [&](int t) { remember(index, t); });
            team.share(pass.span_count * model.kv_heads, [&](int begin, int end, int thread) {
                for (int i = begin; i < end; i++) {
                    attend(index, i / pass.span_count, i % pass.span_count, thread);
                }
            });
            finish(ATTENTION);
            apply(OUT, layer.out, count, outputs, [](int) {});
            auto fill = [&](int t) {
                if (model.is_parallel) normalize(layer.mlp_norm, residual[t], inputs[t]);
                add_output(layer.attention_output_norm, t);
                if (!model.is_parallel) normalize(layer.mlp_norm, residual[t], inputs[t]);
            };
            if (layer.router.words) {
                apply(UP, layer.router, count, outputs, fill);
                mix(layer);
            } else {
                const Mlp& mlp = model.mlps[layer.first_mlp];
                apply(UP, mlp.up, count, outputs, fill);
                apply(DOWN, mlp.down, count, outputs, [&](int t) { activate_row(mlp, t); });
            }
        }
        if (!pass.scored_count) return;
        const Rows<float> logits{pass.logits, model.head.tiles() * TILE};
        apply(HEAD, model.head, pass.scored_count, logits, [&](int i) {
            const int t = pass.scored[i];
            add_output(model.layers[model.layer_count - 1].mlp_output_norm, t);
            normalize(model.norm, residual[t], inputs[i]);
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

    // Adds a token's row of `outputs` to its residual.
    void add_output(const Norm& norm, int t) {
        if (norm.weight) normalize(norm, outputs[t], outputs[t]);
        add(residual[t], outputs[t], hidden);
    }

    void activate_row(const Mlp& mlp, int row) {
        const int inner = mlp.down.inputs;
        activate(model.is_gelu, outputs[row], inputs[row], inner);
        if (mlp.up.outputs == inner) return;
        for (int i = 0; i < inner; i++) inputs[row][i] *= outputs[row][inner + i];
    }

    void round_row(const Matrix& matrix, int row) {
        if (matrix.bits >= 16) return;
        quantize(matrix, inputs[row], levels[row], scales[row]);
    }

    // Multiplies the rows of `inputs`, each once fill(row) has written it.
    template <class Fill>
    void apply(Phase phase, const Matrix& matrix, int count, Rows<float> y, const Fill& fill) {
        each_token(count, [&](int t) {
            fill(t);
            round_row(matrix, t);
        });
        finish(INPUTS);
        team.share(matrix.tiles(), [&](int begin, int end, int) {
            multiply(matrix, begin, end, 0, count, y);
        });
        finish(phase);
    }

    // The tiles of a matrix from `begin` to `end`, by `count` rows from `first` on.
    // With the products inlined, a tile costs no call.
    [[gnu::flatten, gnu::noinline]]
    void multiply(const Matrix& matrix, int begin, int end, int first, int count, Rows<float> y) {
        const int lines = matrix.lines(), bits = matrix.bits;
        const Rows<float> x = inputs.from(first);
        const Rows<int32_t> rounded = levels.from(first);
        const Rows<Scale> steps = scales.from(first);
        for (long index = begin; index < end; index++) {
            const int32_t* tile = matrix.words + index * lines * TILE;
            const Rows<float> own = y.from(first, index * TILE);
            if (bits == 32) float_product<32>({tile, TILE}, lines, x, count, own);
            if (bits == 16) float_product<16>({tile, TILE}, lines, x, count, own);
            if (matrix.float_inputs) {
                if (bits == 8) widened_product<8>(matrix, tile, x, count, own);
                if (bits == 4) widened_product<4>(matrix, tile, x, count, own);
            } else if (matrix.has_zeros) {
                if (bits == 8) integer_product<8, true>(matrix, tile, rounded, steps, count, own);
                if (bits == 4) integer_product<4, true>(matrix, tile, rounded, steps, count, own);
            } else {
                if (bits == 10) integer_product<10, false>(matrix, tile, rounded, steps, count, own);
                if (bits == 8) integer_product<8, false>(matrix, tile, rounded, steps, count, own);
                if (bits == 4) integer_product<4, false>(matrix, tile, rounded, steps, count, own);
            }
            if (!matrix.bias) continue;
            for (int t = 0; t < count; t++) add(own[t], matrix.bias + index * TILE, TILE);
        }
    }

    // A mixture's MLP, from the router's logits in `outputs`. Each choice of an expert gets a row
    // after the tokens' own. An expert's rows lie together, so that it is read once, or not at all.
    void mix(const Layer& layer) {
        const int count = pass.token_count, chosen = model.chosen, experts = layer.router.outputs;
        const Mlp* mlps = model.mlps + layer.first_mlp;
        Choice all_choices[count * chosen], *choices = all_choices;
        each_token(count, [&](int t) {
            choose(outputs[t], experts, choices + t * chosen, chosen, model.renormalizes);
        });

        Group all_groups[experts], *groups = all_groups;
        int sizes[experts], next_rows[experts], used = 0;
        std::fill_n(sizes, experts, 0);
        for (int i = 0; i < count * chosen; i++) sizes[choices[i].expert]++;
        for (int expert = 0, row = count; expert < experts; row += sizes[expert++]) {
            next_rows[expert] = row;
            if (!sizes[expert]) continue;
            groups[used++] = {mlps + expert, row, sizes[expert]};
            pass.is_read[layer.first_mlp + expert] = 1;
        }
        for (int i = 0; i < count * chosen; i++) choices[i].row = next_rows[choices[i].expert]++;

        auto apply_each = [&](Phase phase, Matrix Mlp::*part, const auto& fill) {
            each_token(count * chosen, [&](int i) {
                fill(i);
                round_row(mlps[choices[i].expert].*part, choices[i].row);
            });
            finish(INPUTS);
            const int tiles = (mlps->*part).tiles();
            team.share(used * tiles, [&](int begin, int end, int) {
                for (int i = begin; i < end; i++) {
                    const Group& group = groups[i / tiles];
                    const int tile = i % tiles;
                    multiply(group.mlp->*part, tile, tile + 1, group.first, group.count, outputs);
                }
            });
            finish(phase);
        };
        apply_each(UP, &Mlp::up, [&](int i) {
            memcpy(inputs[choices[i].row], inputs[i / chosen], hidden * sizeof(float));
        });
        apply_each(DOWN, &Mlp::down, [&](int i) { activate_row(*mlps, choices[i].row); });
        each_token(count, [&](int t) {
            std::fill_n(outputs[t], hidden, 0);
            for (int i = t * chosen; i < (t + 1) * chosen; i++) {
                add_scaled(outputs[t], outputs[choices[i].row], choices[i].weight, hidden);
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
        const Rows<float> heads{outputs[t], size};
        const int turned = model.heads + model.kv_heads;
        // A norm takes one head, or all the queries' or keys' together.
        for (float* x = heads[0]; layer.query_norm.weight && x < heads[turned];) {
            const Norm& norm = x < heads[model.heads] ? layer.query_norm : layer.key_norm;
            normalize(norm, x, x);
            x += norm.size;
        }
        if (layer.rotary >= 0) {
            const float* cos = pass.turns + (2 * layer.rotary * pass.token_count + t) * pairs;
            const float* sin = cos + pass.token_count * pairs;
            for (int head = 0; head < turned; head++) rotate(heads[head], cos, sin, pairs);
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
                if (const float cap = model.attention_cap) {
                    soft_cap(scores[q] + from, to - from, cap / model.attention_scale);
                }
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
