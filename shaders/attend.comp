#version 460
// Attention for one token, BLOCK_HEADS query heads of one KV head, and one span of positions.
// Each team runs its own softmax over its share of the positions, with no barrier until the teams are merged.
#include "common.glsl"
#include "cache.glsl"
#define OPERAND_SLOTS THREADS
#include "operand.glsl"

const uint TEAMS = THREADS / TEAM, SUBGROUPS = THREADS / SUBGROUP;
const uint BATCH = CHUNKS == 1 ? 4 : 1; // positions that a team loads at once; TEAMS * BATCH divides a page
const float LOWEST = -3e38;

shared float merged_sums[SUBGROUPS * BLOCK_HEADS * HEAD_DIM];
shared vec2 merged_softmax[SUBGROUPS * BLOCK_HEADS];

float queries[BLOCK_HEADS][CHUNKS * 8], sums[BLOCK_HEADS][CHUNKS * 8];
float peaks[BLOCK_HEADS], totals[BLOCK_HEADS];

float element(uvec4 halves[MAX_CHUNKS], uint i) { return unpackHalf2x16(halves[i / 8][i / 2 % 4])[i % 2]; }

float score(uint h, Entry entry) {
    float sum = 0;
    UNROLLED(i, CHUNKS * 8) sum += queries[h][i] * element(entry.key, i);
    [[unroll]] for (uint distance = 1; distance < TEAM; distance *= 2) sum += subgroupShuffleXor(sum, distance);
    sum *= entry.scales.x * args.scale;
    return is_finite(sum) ? sum : not_a_number(); // an overflow to -infinity must not pass for a weight of 0
}

// Takes in the first `count` entries. A count of 0 changes nothing.
void take_in(Entry entries[BATCH], uint count) {
    UNROLLED(h, BLOCK_HEADS) {
        float scores[BATCH], peak = peaks[h];
        UNROLLED(b, BATCH) {
            scores[b] = score(h, entries[b]);
            if (b < count && scores[b] > peak) peak = scores[b];
        }
        float decay = exp(peaks[h] - peak);
        peaks[h] = peak;
        totals[h] *= decay;
        UNROLLED(i, CHUNKS * 8) sums[h][i] *= decay;
        UNROLLED(b, BATCH) {
            if (b >= count) continue;
            float weight = exp(scores[b] - peak);
            totals[h] += weight;
            weight *= entries[b].scales.y;
            UNROLLED(i, CHUNKS * 8) sums[h][i] += weight * element(entries[b].value, i);
        }
    }
}

// Leaves one softmax for each SUBGROUP threads in shared memory.
void merge_teams() {
    uint thread = gl_LocalInvocationIndex;
    UNROLLED(h, BLOCK_HEADS) {
        float peak = peaks[h];
        [[unroll]] for (uint distance = TEAM; distance < SUBGROUP; distance *= 2) peak = max(peak, subgroupShuffleXor(peak, distance));
        float decay = exp(peaks[h] - peak), total = totals[h] * decay;
        [[unroll]] for (uint distance = TEAM; distance < SUBGROUP; distance *= 2) total += subgroupShuffleXor(total, distance);
        uint at = thread / SUBGROUP * BLOCK_HEADS + h;
        if (thread % SUBGROUP == 0) merged_softmax[at] = vec2(peak, total);
        UNROLLED(i, CHUNKS * 8) {
            float sum = sums[h][i] * decay;
            [[unroll]] for (uint distance = TEAM; distance < SUBGROUP; distance *= 2) sum += subgroupShuffleXor(sum, distance);
            if (thread % SUBGROUP < TEAM && in_head(i / 8)) merged_sums[at * HEAD_DIM + vector_of(i / 8) * 8 + i % 8] = sum;
        }
    }
    barrier();
}

void finish(uint row, uint first_head, uint index) {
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
            sum += merged_sums[s * BLOCK_HEADS * HEAD_DIM + index] * decay;
        }
        if (PARTIAL != 0) {
            uint at = ((row * HEADS + first_head + h) * args.spans + gl_WorkGroupID.z) * (HEAD_DIM + 2);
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
    uint row = gl_WorkGroupID.y, first_head = gl_WorkGroupID.x * BLOCK_HEADS, kv_head = first_head / (HEADS / KV_HEADS);
    uint team = gl_LocalInvocationIndex / TEAM, position = position_of(row);
    UNROLLED(h, BLOCK_HEADS) {
        uint head = (row * HEADS + first_head + h) * HEAD_DIM;
        UNROLLED(i, CHUNKS * 8) {
            queries[h][i] = in_head(i / 8) ? rotated(args.queries, head, vector_of(i / 8) * 8 + i % 8, args.rotations, row) : 0;
            sums[h][i] = 0;
        }
        peaks[h] = LOWEST;
        totals[h] = 0;
    }

    // No workgroup reads the token's own entry from the cache in the step that writes it.
    Entry entries[BATCH];
    if (WRITES_CACHE != 0 && gl_WorkGroupID.z == 0 && team >= TEAMS - SUBGROUP / TEAM) {
        entries[0] = make_entry(row, kv_head);
        UNROLLED(b, BATCH) entries[b] = entries[0];
        take_in(entries, team == TEAMS - 1 ? 1 : 0);
        if (team == TEAMS - 1 && first_head % (HEADS / KV_HEADS) == 0)
            store_entry(find_head(row, position, kv_head), position % PI_PAGE_TOKENS, entries[0]);
    }
    uint begin = gl_WorkGroupID.z * args.span, end = min(begin + args.span, position + 1 - WRITES_CACHE);
    for (uint start = begin; start < end; start += TEAMS * BATCH) {
        Address head = find_head(row, start, kv_head);
        uint first = start + team * BATCH;
        UNROLLED(b, BATCH) entries[b] = load_entry(head, min(first + b, end - 1) % PI_PAGE_TOKENS);
        take_in(entries, end - min(first, end));
    }

    merge_teams();
    UNROLLED(pass, CEIL_DIV(BLOCK_HEADS * HEAD_DIM, THREADS)) {
        if (pass > 0) barrier();
        finish(row, first_head, pass * THREADS + gl_LocalInvocationIndex);
    }
}
