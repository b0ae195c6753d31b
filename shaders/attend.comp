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

float queries[BLOCK_HEADS][MAX_CHUNKS * 8], sums[BLOCK_HEADS][CHUNKS * 8];
float peaks[BLOCK_HEADS], totals[BLOCK_HEADS];

float element(uvec4 halves[MAX_CHUNKS], uint i) { return unpackHalf2x16(halves[i / 8][i / 2 % 4])[i % 2]; }

float score(uint h, Entry entry) {
    float sum = 0;
    UNROLLED(i, CHUNKS * 8) sum += queries[h][i] * element(entry.key, i);
    return to_score(team_sum(sum) * entry.scales.x);
}

// Takes in the entries for the positions from `first` on, as far as they lie in [begin, end).
void take_in(Entry entries[BATCH], uint first, uint begin, uint end) {
    bool seen[BATCH];
    UNROLLED(b, BATCH) seen[b] = first + b >= begin && first + b < end;
    UNROLLED(h, BLOCK_HEADS) {
        float scores[BATCH], peak = peaks[h];
        UNROLLED(b, BATCH) {
            scores[b] = score(h, entries[b]);
            if (seen[b] && scores[b] > peak) peak = scores[b];
        }
        float decay = exp(peaks[h] - peak);
        peaks[h] = peak;
        totals[h] *= decay;
        UNROLLED(i, CHUNKS * 8) sums[h][i] *= decay;
        UNROLLED(b, BATCH) {
            if (!seen[b]) continue;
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
        DOUBLING(distance, TEAM, SUBGROUP) peak = max(peak, subgroupShuffleXor(peak, distance));
        float decay = exp(peaks[h] - peak), total = totals[h] * decay;
        DOUBLING(distance, TEAM, SUBGROUP) total += subgroupShuffleXor(total, distance);
        uint at = thread / SUBGROUP * BLOCK_HEADS + h;
        if (thread % SUBGROUP == 0) merged_softmax[at] = vec2(peak, total);
        UNROLLED(i, CHUNKS * 8) {
            float sum = sums[h][i] * decay;
            DOUBLING(distance, TEAM, SUBGROUP) sum += subgroupShuffleXor(sum, distance);
            if (thread % SUBGROUP < TEAM && in_head(i / 8)) merged_sums[at * HEAD_DIM + vector_of(i / 8) * 8 + i % 8] = sum;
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
        load_head(0, row, first_head + h, queries[h]);
        UNROLLED(i, CHUNKS * 8) sums[h][i] = 0;
        bool has_sink = GAINS != 0 && team == 0 && gl_WorkGroupID.z == 0; // a score with no value
        peaks[h] = has_sink ? Floats(args.sinks).at[first_head + h] : LOWEST;
        totals[h] = has_sink ? unless_bad(peaks[h], 1) : 0;
    }

    // No workgroup reads the token's own entry from the cache in the step that writes it.
    Entry entries[BATCH];
    if (WRITES_CACHE != 0 && gl_WorkGroupID.z == 0 && team >= TEAMS - SUBGROUP / TEAM) {
        entries[0] = make_entry(row, kv_head);
        UNROLLED(b, BATCH) entries[b] = entries[0];
        take_in(entries, 0, 0, team == TEAMS - 1 ? 1 : 0);
        if (team == TEAMS - 1 && first_head % (HEADS / KV_HEADS) == 0)
            store_entry(find_head(row, position, kv_head), position % PI_PAGE_TOKENS, entries[0]);
    }
    const uint STRIDE = TEAMS * BATCH;
    uint begin = window_start(position), span_start = begin / STRIDE * STRIDE + gl_WorkGroupID.z * args.span;
    uint end = min(span_start + args.span, position + 1 - WRITES_CACHE);
    for (uint start = span_start; start < end; start += STRIDE) {
        Address head = find_head(row, start, kv_head);
        uint first = start + team * BATCH;
        UNROLLED(b, BATCH) entries[b] = load_entry(head, min(first + b, end - 1) % PI_PAGE_TOKENS);
        take_in(entries, first, begin, end);
    }

    merge_teams();
    UNROLLED(pass, CEIL_DIV(BLOCK_HEADS * HEAD_DIM, THREADS)) {
        if (pass > 0) barrier();
        store_column(row, first_head, pass * THREADS + gl_LocalInvocationIndex);
    }
}
