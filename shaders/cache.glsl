// The KV cache. In a page, each KV head of each layer has:
//   keys and values   halves [2][position][HEAD_DIM]
//   their scales      vec2 [position]
// A team of threads holds a head, each thread eight dimensions at a time.
#include "teams.glsl"

layout(push_constant) uniform Push { AttentionArguments args; };

const uint HEAD_VECTORS = HEAD_DIM / 8;
const uint CHUNKS = CEIL_DIV(HEAD_VECTORS, TEAM); // vectors for each thread
const uint MAX_CHUNKS = 16;                       // GLSL copies no array whose size is specialized
const uint VALUES_AT = PI_PAGE_TOKENS * HEAD_VECTORS, SCALES_AT = 4 * VALUES_AT; // in uvec4, and in vec2

struct Entry {
    uvec4 key[MAX_CHUNKS], value[MAX_CHUNKS];
    vec2 scales;
};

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
float to_scaled_halves(float x[MAX_CHUNKS * 8], out uvec4 halves[MAX_CHUNKS]) {
    uint largest = 0;
    UNROLLED(i, CHUNKS * 8) largest = max(largest, magnitude_bits(x[i]));
    DOUBLING(distance, 1, TEAM) largest = max(largest, subgroupShuffleXor(largest, distance));
    UNROLLED(i, CHUNKS * 4)
        halves[i / 4][i % 4] = largest < INFINITY_BITS ? packHalf2x16(vec2(x[2 * i], x[2 * i + 1]) * half_gain(largest)) : 0;
    return undo_half_gain(largest);
}

// This thread's part of a head of input `which` (queries, keys or values), after the ops fused into the stage.
void load_head(uint which, uint row, uint head, out float x[MAX_CHUNKS * 8]) {
    Floats source = Floats(advance(args.inputs[which], row * (which == 0 ? HEADS : KV_HEADS) + head, HEAD_DIM * 4));
    bool normalizes = (NORM >> which & 1) != 0;
    float squares = 0;
    UNROLLED(i, CHUNKS * 8) {
        uint d = in_head(i / 8) ? vector_of(i / 8) * 8 + i % 8 : 0;
        vec2 pair = vec2(source.at[d], source.at[rope_partner(d)]);
        if (in_head(i / 8)) squares += pair.x * pair.x;
        if (normalizes && which < 2) pair *= vec2(Floats(args.gains[which % 2]).at[d], Floats(args.gains[which % 2]).at[rope_partner(d)]);
        x[i] = !in_head(i / 8) ? 0 : which < 2 ? rotate(pair.x, pair.y, d, args.rotations, row) : pair.x;
    }
    if (!normalizes) return;
    float factor = norm_factor(team_sum(squares), HEAD_DIM);
    UNROLLED(i, CHUNKS * 8) x[i] *= factor;
}

// A score from a dot product. An overflow to -infinity must not pass for a weight of 0.
float to_score(float product) { return unless_bad(product, soft_cap(product * SCALE)); }

Entry make_entry(uint row, uint kv_head) {
    float key[MAX_CHUNKS * 8], value[MAX_CHUNKS * 8];
    load_head(1, row, kv_head, key);
    load_head(2, row, kv_head, value);
    Entry entry;
    entry.scales = vec2(to_scaled_halves(key, entry.key), to_scaled_halves(value, entry.value));
    return entry;
}

void store_entry(Address head, uint slot, Entry entry) {
    UNROLLED(c, CHUNKS) {
        if (!in_head(c)) continue;
        OutWords4(head).at[slot * HEAD_VECTORS + vector_of(c)] = entry.key[c];
        OutWords4(head).at[VALUES_AT + slot * HEAD_VECTORS + vector_of(c)] = entry.value[c];
    }
    if (vector_of(0) == 0) OutFloats2(head).at[SCALES_AT + slot] = entry.scales;
}

Entry load_entry(Address head, uint slot) {
    Entry entry;
    UNROLLED(c, CHUNKS) {
        entry.key[c] = in_head(c) ? Words4(head).at[slot * HEAD_VECTORS + vector_of(c)] : uvec4(0);
        entry.value[c] = in_head(c) ? Words4(head).at[VALUES_AT + slot * HEAD_VECTORS + vector_of(c)] : uvec4(0);
    }
    entry.scales = Floats2(head).at[SCALES_AT + slot];
    return entry;
}
