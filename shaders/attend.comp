#version 460
// Attention for one token, BLOCK_HEADS query heads of one KV head, and one span of positions.
// Each team runs its own softmax over its share of the positions, with no barrier until the teams are merged.
#include "common.glsl"
#include "cache.glsl"
#define OPERAND_SLOTS THREADS
#include "operand.glsl"

const uint TEAMS = THREADS / TEAM, SUBGROUPS = THREADS / SUBGROUP;
const uint BATCH = DEPTH, STRIDE = TEAMS * BATCH; // positions that a team loads at once; the stride divides a page
const float LOWEST = -3e38;

shared vec4 merged_sums[SUBGROUPS * BLOCK_HEADS * HEAD_DIM / 4];
shared vec2 merged_softmax[SUBGROUPS * BLOCK_HEADS];

vec4 queries[BLOCK_HEADS][QUADS], sums[BLOCK_HEADS][QUADS];
float peaks[BLOCK_HEADS], totals[BLOCK_HEADS];
uvec4 keys[BATCH][CHUNKS], values[BATCH][CHUNKS];
vec2 scales[BATCH];

vec4 to_floats(uvec4 halves, uint quad) { return vec4(unpackHalf2x16(halves[quad % 2 * 2]), unpackHalf2x16(halves[quad % 2 * 2 + 1])); }

// Slots past the sequence's end hold zeros or an earlier sequence's halves, and go unused.
void fetch(uint row, uint kv_head, uint start) {
    Address head = find_head(row, start, kv_head);
    UNROLLED(b, BATCH) {
        uint slot = start % PI_PAGE_TOKENS + b * TEAMS + gl_LocalInvocationIndex / TEAM;
        UNROLLED(c, CHUNKS) {
            keys[b][c] = in_head(c) ? Words4(head).at[slot * HEAD_VECTORS + vector_of(c)] : uvec4(0);
            values[b][c] = in_head(c) ? Words4(head).at[VALUES_AT + slot * HEAD_VECTORS + vector_of(c)] : uvec4(0);
        }
        scales[b] = Floats2(head).at[SCALES_AT + slot];
    }
}

// Takes in the fetched positions, as far as they lie in [begin, end).
void take_in(uint start, uint begin, uint end) {
    UNROLLED(h, BLOCK_HEADS) {
        float scores[BATCH], peak = peaks[h];
        bool seen[BATCH];
        UNROLLED(b, BATCH) {
            vec4 products = vec4(0);
            UNROLLED(q, QUADS) products += queries[h][q] * to_floats(keys[b][q / 2], q);
            scores[b] = to_score(team_sum(products.x + products.y + products.z + products.w) * scales[b].x);
            seen[b] = start + b * TEAMS + gl_LocalInvocationIndex / TEAM - begin < end - begin;
            if (seen[b] && scores[b] > peak) peak = scores[b];
        }
        float decay = exp(peaks[h] - peak);
        peaks[h] = peak;
        totals[h] *= decay;
        UNROLLED(q, QUADS) sums[h][q] *= decay;
        UNROLLED(b, BATCH) {
            float weight = seen[b] ? exp(scores[b] - peak) : 0, scaled = seen[b] ? weight * scales[b].y : 0;
            totals[h] += weight;
            UNROLLED(q, QUADS) sums[h][q] += scaled * to_floats(values[b][q / 2], q);
        }
    }
}

// Leaves one softmax for each SUBGROUP threads in shared memory.
void merge_teams() {
    uint thread = gl_LocalInvocationIndex;
    UNROLLED(h, BLOCK_HEADS) {
        float peak = peaks[h];
        DOUBLING(distance, TEAM, SUBGROUP) peak = max(peak, subgroupShuffleXor(peak, distance));
        float decay = exp(peaks[h] - peak), total = totals[h] * decay;
        DOUBLING(distance, TEAM, SUBGROUP) total += subgroupShuffleXor(total, distance);
        uint at = thread / SUBGROUP * BLOCK_HEADS + h;
        if (thread % SUBGROUP == 0) merged_softmax[at] = vec2(peak, total);
        UNROLLED(q, QUADS) {
            vec4 sum = sums[h][q] * decay;
            DOUBLING(distance, TEAM, SUBGROUP) sum += subgroupShuffleXor(sum, distance);
            if (thread % SUBGROUP < TEAM && in_head(q / 2)) merged_sums[at * HEAD_DIM / 4 + vector_of(q / 2) * 2 + q % 2] = sum;
        }
    }
    barrier();
}

void store_column(uint row, uint first_head, uint index) {
    bool stores = index < BLOCK_HEADS * HEAD_DIM;
    uint h = index / HEAD_DIM, column = first_head * HEAD_DIM + index;
    float peak = LOWEST, total = 0, sum = 0, gain = 0;
    if (stores) {
        gain = next_gain(args.next, column);
        UNROLLED(s, SUBGROUPS) peak = max(peak, merged_softmax[s * BLOCK_HEADS + h].x);
        UNROLLED(s, SUBGROUPS) {
            vec2 softmax = merged_softmax[s * BLOCK_HEADS + h];
            float decay = exp(softmax.x - peak);
            total += softmax.y * decay;
            sum += merged_sums[(s * BLOCK_HEADS * HEAD_DIM + index) / 4][index % 4] * decay;
        }
        if (PARTIAL != 0) {
            uint at = ((row * HEADS + first_head + h) * args.spans + WORKGROUP.z) * (HEAD_DIM + 2);
            OutFloats(args.partials).at[at + index % HEAD_DIM] = sum;
            if (index % HEAD_DIM == 0) OutFloats2(args.partials).at[(at + HEAD_DIM) / 2] = vec2(peak, total);
        } else {
            sum /= total;
            OutFloats(args.result).at[row * HEADS * HEAD_DIM + column] = sum;
        }
    }
    write_operand(args.next, stores, sum, gain, row, column, HEADS * HEAD_DIM);
}

void main() {
    uint row = WORKGROUP.y, first_head = WORKGROUP.x * BLOCK_HEADS, kv_head = first_head / (HEADS / KV_HEADS);
    uint team = gl_LocalInvocationIndex / TEAM, position = position_of(row), begin = window_start(position);
    uint start = begin / STRIDE * STRIDE + (PARTIAL != 0 ? WORKGROUP.z * args.span : 0);
    uint end = PARTIAL != 0 ? min(start + args.span, position + 1) : position + 1;
    if (PARTIAL == 0 || start < end) fetch(row, kv_head, start); // first, so that the rest waits on memory with it

    UNROLLED(h, BLOCK_HEADS) {
        load_head(0, row, first_head + h, queries[h]);
        UNROLLED(q, QUADS) sums[h][q] = vec4(0);
        bool has_sink = GAINS != 0 && team == 0 && WORKGROUP.z == 0; // a score with no value
        peaks[h] = has_sink ? Floats(args.sinks).at[first_head + h] : LOWEST;
        totals[h] = has_sink ? unless_bad(peaks[h], 1) : 0;
    }
    uvec4 own_key[CHUNKS], own_value[CHUNKS];
    vec2 own_scales = WRITES_CACHE != 0 ? make_entry(row, kv_head, own_key, own_value) : vec2(0);

    [[dont_unroll]] while (start < end) {
        // The token's own entry comes from registers: another workgroup may be writing its slot.
        if (WRITES_CACHE != 0) UNROLLED(b, BATCH) {
            if (start + b * TEAMS + team != position) continue;
            UNROLLED(c, CHUNKS) keys[b][c] = own_key[c], values[b][c] = own_value[c];
            scales[b] = own_scales;
        }
        take_in(start, begin, end);
        start += STRIDE;
        if (start < end) fetch(row, kv_head, start);
    }
    if (WRITES_CACHE != 0 && team == TEAMS - 1 && WORKGROUP.z == 0 && first_head % (HEADS / KV_HEADS) == 0)
        store_entry(find_head(row, position, kv_head), position % PI_PAGE_TOKENS, own_key, own_value, own_scales);

    merge_teams();
    UNROLLED(pass, CEIL_DIV(BLOCK_HEADS * HEAD_DIM, THREADS)) {
        if (pass > 0) barrier();
        store_column(row, first_head, pass * THREADS + gl_LocalInvocationIndex);
    }
}
