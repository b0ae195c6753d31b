// The KV cache. In a page, each KV head of each layer has:
//   keys and values   halves [2][position][HEAD_DIM]
//   their scales      vec2 [position]
// A team of threads holds a head, each thread eight dimensions at a time.
#include "teams.glsl"

DECLARE_ARGUMENTS(AttentionArguments)

const uint HEAD_VECTORS = HEAD_DIM / 8;
const uint CHUNKS = CEIL_DIV(HEAD_VECTORS, TEAM); // vectors for each thread
const uint QUADS = 2 * CHUNKS;
const uint VALUES_AT = PI_PAGE_TOKENS * HEAD_VECTORS, SCALES_AT = 4 * VALUES_AT; // in uvec4, and in vec2

uint position_of(uint row) { return Words4(args.rows).at[row].y; }

// The first position that a query sees.
uint window_start(uint position) { return WINDOW != 0 && position >= WINDOW ? position + 1 - WINDOW : 0; }

Address find_head(uint row, uint position, uint kv_head) {
    Address page = find_page(args.rows, args.pages, row, position / PI_PAGE_TOKENS, WINDOW != 0 ? PI_PAGE_WINDOW : PI_PAGE_FULL);
    return advance(page, args.layer_offset / 16 + kv_head * (2 * VALUES_AT + PI_PAGE_TOKENS / 2), 16);
}

// The vector of a head that this thread holds as its chunk `c`. It may lie past the head's end.
uint vector_of(uint c) { return c * TEAM + gl_LocalInvocationIndex % TEAM; }

bool in_head(uint c) { return HEAD_VECTORS % TEAM == 0 || vector_of(c) < HEAD_VECTORS; }

// If a value is not finite, the scale is NaN and the halves are zero, so they can't reach a query that masks them.
float to_scaled_halves(vec4 x[QUADS], out uvec4 halves[CHUNKS]) {
    uint largest = 0;
    UNROLLED(q, QUADS) UNROLLED(i, 4) largest = max(largest, magnitude_bits(x[q][i]));
    DOUBLING(distance, 1, TEAM) largest = max(largest, subgroupShuffleXor(largest, distance));
    UNROLLED(c, CHUNKS) {
        vec4 first = x[2 * c] * half_gain(largest), second = x[2 * c + 1] * half_gain(largest);
        halves[c] = uvec4(packHalf2x16(first.xy), packHalf2x16(first.zw), packHalf2x16(second.xy), packHalf2x16(second.zw));
        if (largest >= INFINITY_BITS) halves[c] = uvec4(0);
    }
    return undo_half_gain(largest);
}

// RoPE on the four dimensions from `d` on. `partners` has those that they pair with, if that is the head's other half.
vec4 rotate_quad(vec4 x, vec4 partners, uint d, uint row) {
    if (d >= 2 * ROPE_PAIRS) return x;
    Floats4 angles = Floats4(advance(args.rotations, row * ROTATIONS, 8));
    if (SPLIT_HALVES == 0) {
        vec4 angle = angles.at[d / 4];
        return x * angle.xxzz + x.yxwz * angle.yyww * vec4(-1, 1, -1, 1);
    }
    vec4 first = angles.at[d % ROPE_PAIRS / 2], second = angles.at[d % ROPE_PAIRS / 2 + 1];
    return x * vec4(first.xz, second.xz) + partners * vec4(first.yw, second.yw) * (d < ROPE_PAIRS ? -1 : 1);
}

// This thread's part of a head of input `which` (queries, keys or values), after the ops fused into the stage.
void load_head(uint which, uint row, uint head, out vec4 x[QUADS]) {
    Floats4 source = Floats4(advance(args.inputs[which], row * (which == 0 ? HEADS : KV_HEADS) + head, HEAD_DIM * 4));
    bool normalizes = (NORM >> which & 1) != 0;
    float squares = 0;
    UNROLLED(q, QUADS) {
        uint quad = in_head(q / 2) ? vector_of(q / 2) * 2 + q % 2 : 0, partner = rope_partner(4 * quad) / 4;
        vec4 own = in_head(q / 2) ? source.at[quad] : vec4(0), partners = in_head(q / 2) ? source.at[partner] : vec4(0);
        squares += dot(own, own);
        if (normalizes && which < 2) own *= Floats4(args.gains[which % 2]).at[quad], partners *= Floats4(args.gains[which % 2]).at[partner];
        x[q] = which < 2 && ROPE_PAIRS != 0 ? rotate_quad(own, partners, 4 * quad, row) : own;
    }
    if (!normalizes) return;
    float factor = norm_factor(team_sum(squares), HEAD_DIM);
    UNROLLED(q, QUADS) x[q] *= factor;
}

// A score from a dot product. An overflow to -infinity must not pass for a weight of 0.
float to_score(float product) { return unless_bad(product, soft_cap(product * SCALE)); }

// The token's own key and value, as the cache holds them. Returns their scales.
vec2 make_entry(uint row, uint kv_head, out uvec4 key[CHUNKS], out uvec4 value[CHUNKS]) {
    vec4 key_floats[QUADS], value_floats[QUADS];
    load_head(1, row, kv_head, key_floats);
    load_head(2, row, kv_head, value_floats);
    return vec2(to_scaled_halves(key_floats, key), to_scaled_halves(value_floats, value));
}

void store_entry(Address head, uint slot, uvec4 key[CHUNKS], uvec4 value[CHUNKS], vec2 scales) {
    UNROLLED(c, CHUNKS) {
        if (!in_head(c)) continue;
        OutWords4(head).at[slot * HEAD_VECTORS + vector_of(c)] = key[c];
        OutWords4(head).at[VALUES_AT + slot * HEAD_VECTORS + vector_of(c)] = value[c];
    }
    if (vector_of(0) == 0) OutFloats2(head).at[SCALES_AT + slot] = scales;
}
