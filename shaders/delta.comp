#version 460
// The gated delta rule. The columns of a head's matrix never meet, so a team keeps one in registers through the run.
#include "common.glsl"
#include "state.glsl"
#include "teams.glsl"

const uint VECTORS = HEAD_DIM / 4 / TEAM, KEYS = KV_HEADS * HEAD_DIM, WIDTH = HEADS * HEAD_DIM;

vec4 next_query[VECTORS], next_key[VECTORS];
vec3 next_numbers; // the value, and the inputs of the decay and of the rate

void fetch(uint row, uint column) {
    uint head = column / HEAD_DIM, first = row * (2 * KEYS + WIDTH);
    UNROLLED(v, VECTORS) {
        uint at = (first + head % KV_HEADS * HEAD_DIM) / 4 + v * TEAM + gl_LocalInvocationIndex % TEAM;
        next_query[v] = Floats4(args.inputs[0]).at[at];
        next_key[v] = Floats4(args.inputs[0]).at[at + KEYS / 4];
    }
    next_numbers = vec3(Floats(args.inputs[0]).at[first + 2 * KEYS + column], Floats(args.inputs[1]).at[row * HEADS + head],
                        Floats(args.inputs[2]).at[row * HEADS + head]);
}

// Where 1 + e^x would round e^x away, a series keeps it.
float softplus(float x) { return unless_bad(x, x > 20 ? x : x < -4 ? exp(x) * (1 - exp(x) * (0.5 - exp(x) / 3)) : log(1 + exp(x))); }

void main() {
    uint own = GLOBAL_THREAD / TEAM, column = min(own, WIDTH - 1), member = gl_LocalInvocationIndex % TEAM;
    uvec2 run = own_run();
    State4 stored = State4(advance(find_state(), column, HEAD_DIM * 4));
    float decay_rate = Floats(args.weight).at[column / HEAD_DIM], time_bias = Floats(args.bias).at[column / HEAD_DIM];
    vec4 state[VECTORS], query[VECTORS], key[VECTORS];
    UNROLLED(v, VECTORS) state[v] = starts_afresh() ? vec4(0) : stored.at[v * TEAM + member];
    fetch(run.x, column);
    for (uint row = run.x; row < run.x + run.y; row++) {
        vec3 numbers = next_numbers, sums = vec3(0);
        UNROLLED(v, VECTORS) query[v] = next_query[v], key[v] = next_key[v];
        fetch(min(row + 1, run.x + run.y - 1), column);
        UNROLLED(v, VECTORS) sums += vec3(dot(query[v], query[v]), dot(key[v], key[v]), dot(state[v], key[v]));
        float query_factor = inverse_root((team_sum(sums.x) + EPSILON) * HEAD_DIM), key_factor = inverse_root(team_sum(sums.y) + EPSILON);
        float exponent = softplus(numbers.y + time_bias) * decay_rate, decay = unless_bad(exponent, exp(exponent));
        float change = (numbers.x - team_sum(sums.z) * decay * key_factor) * unless_bad(numbers.z, sigmoid(numbers.z)) * key_factor;
        float result = 0;
        UNROLLED(v, VECTORS) {
            state[v] = state[v] * decay + key[v] * change;
            result += dot(state[v], query[v]);
        }
        result = team_sum(result) * query_factor;
        if (member == 0 && own < WIDTH) OutFloats(args.result).at[row * WIDTH + column] = result;
    }
    if (own < WIDTH) UNROLLED(v, VECTORS) stored.at[v * TEAM + member] = state[v];
}
