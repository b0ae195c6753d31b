#version 460
// Attention on the matrix units, for many queries of one sequence that share a KV head. Each subgroup has MATRIX_M
// queries; DEPTH positions at a time pass through shared memory. A value's scale goes into its score as a logarithm,
// so that the weights fit in halves whatever the values' range.
#extension GL_KHR_shader_subgroup_vote : require
#include "common.glsl"
#include "matrices.glsl"
#include "cache.glsl"

const uint SUBGROUPS = THREADS / SUBGROUP, QUERIES = SUBGROUPS * MATRIX_M, SHARERS = HEADS / KV_HEADS;
const uint STRIDE = HEAD_VECTORS + 1, SCORE_STRIDE = DEPTH / 4 + 1; // the extra vector spreads rows over the banks
const uint SCORES_AT = 2 * DEPTH * STRIDE, WORKING_VECTORS = SCORES_AT + QUERIES * SCORE_STRIDE;
const uint LOADS = CEIL_DIV(DEPTH * HEAD_VECTORS, THREADS);
const uint ROW_THREADS = SUBGROUP / MATRIX_M, ROW_VECTORS = DEPTH / 4 / ROW_THREADS; // a query's threads, and scores
const float LOG2_E = 1.44269504, LOWEST = -3e38;
const float HEADROOM = 6; // the doublings by which a weight may pass 1 before the sums are rescaled

// First the queries; then the keys, the values and each subgroup's scores.
shared uvec4 staged[WORKING_VECTORS > QUERIES * STRIDE ? WORKING_VECTORS : QUERIES * STRIDE];
shared float query_scales[QUERIES];
shared vec4 position_scales[DEPTH]; // the key's; the logarithm and the inverse of the value's

uvec2 run;
uint first_query, kv_head;
uvec4 keys[LOADS], values[LOADS];
vec2 scales;

// The workgroup's query number `i`, as a row and a head. Past the sequence's last, that one is repeated.
uvec2 query_at(uint i) {
    uint query = min(first_query + i, run.y * SHARERS - 1);
    return uvec2(run.x + query / SHARERS, kv_head * SHARERS + query % SHARERS);
}

void stage_queries() {
    for (uint i = gl_LocalInvocationIndex / TEAM; i < QUERIES; i += THREADS / TEAM) {
        vec4 x[QUADS];
        uvec4 halves[CHUNKS];
        load_head(0, query_at(i).x, query_at(i).y, x);
        float scale = to_scaled_halves(x, halves);
        if (vector_of(0) == 0) query_scales[i] = scale;
        UNROLLED(c, CHUNKS) if (in_head(c)) staged[i * STRIDE + vector_of(c)] = halves[c];
    }
}

// Slots that no query sees hold zeros or an earlier sequence's halves, which are finite.
void fetch(uint start) {
    Address head = find_head(run.x, start, kv_head);
    uint slot = start % PI_PAGE_TOKENS;
    UNROLLED(load, LOADS) {
        uint at = slot * HEAD_VECTORS + min(load * THREADS + gl_LocalInvocationIndex, DEPTH * HEAD_VECTORS - 1);
        keys[load] = Words4(head).at[at];
        values[load] = Words4(head).at[VALUES_AT + at];
    }
    scales = Floats2(head).at[SCALES_AT + slot + gl_LocalInvocationIndex % DEPTH];
}

void stage() {
    UNROLLED(load, LOADS) {
        uint item = load * THREADS + gl_LocalInvocationIndex, at = item / HEAD_VECTORS * STRIDE + item % HEAD_VECTORS;
        if (item >= DEPTH * HEAD_VECTORS) continue;
        staged[at] = keys[load];
        staged[DEPTH * STRIDE + at] = values[load];
    }
    float exponent = float(floatBitsToInt(scales.y) >> 23) - 127;
    if (gl_LocalInvocationIndex < DEPTH) position_scales[gl_LocalInvocationIndex] = vec4(unless_bad(scales.y, scales.x), exponent, 1 / scales.y, 0);
}

float row_max(float x) {
    DOUBLING(distance, MATRIX_M, SUBGROUP) x = max(x, subgroupShuffleXor(x, distance));
    return x;
}

void main() {
    run = Words2(advance(args.rows, args.count, 16)).at[WORKGROUP.z]; // the runs follow the rows
    kv_head = WORKGROUP.x;
    first_query = (args.spans - 1 - WORKGROUP.y) * QUERIES; // the longest start first
    if (first_query >= run.y * SHARERS) return;
    uint subgroup_query = gl_SubgroupID * MATRIX_M, query = subgroup_query + gl_SubgroupInvocationID % MATRIX_M;
    uint scores_at = SCORES_AT + subgroup_query * SCORE_STRIDE, own_row = SCORES_AT + query * SCORE_STRIDE;
    uint first_vector = gl_SubgroupInvocationID / MATRIX_M * ROW_VECTORS;
    uint position = position_of(query_at(query).x), oldest = window_start(position);
    uint begin = window_start(position_of(query_at(0).x)) / DEPTH * DEPTH, last = position_of(query_at(QUERIES - 1).x);

    fetch(begin);
    stage_queries();
    barrier();
    LeftMatrix queries[HEAD_DIM / MATRIX_K];
    UNROLLED(k, HEAD_DIM / MATRIX_K) coopMatLoad(queries[k], staged, subgroup_query * STRIDE + k * MATRIX_K / 8, STRIDE, BY_ROWS);
    SumMatrix sums[HEAD_DIM / MATRIX_N];
    UNROLLED(n, HEAD_DIM / MATRIX_N) sums[n] = SumMatrix(0);
    float query_scale = query_scales[query], peak = LOWEST, total = 0;

    [[dont_unroll]] for (uint start = begin; start <= last; start += DEPTH) {
        barrier();
        stage();
        barrier();
        fetch(min(start + DEPTH, last / DEPTH * DEPTH));

        // Every subgroup meets every barrier, even with nothing to do: some drivers treat them all as the workgroup's.
        bool busy = subgroupAny(start <= position && start + DEPTH > oldest);
        if (busy) UNROLLED(n, DEPTH / MATRIX_N) {
            SumMatrix products = SumMatrix(0);
            UNROLLED(k, HEAD_DIM / MATRIX_K) {
                RightMatrix key;
                coopMatLoad(key, staged, n * MATRIX_N * STRIDE + k * MATRIX_K / 8, STRIDE, BY_COLUMNS);
                products = coopMatMulAdd(queries[k], key, products);
            }
            coopMatStore(products, staged, scores_at + n * MATRIX_N / 4, SCORE_STRIDE, BY_ROWS);
        }
        subgroupBarrier();

        vec4 scores[ROW_VECTORS];
        float highest = LOWEST;
        UNROLLED(v, ROW_VECTORS) {
            vec4 products = uintBitsToFloat(staged[own_row + first_vector + v]);
            UNROLLED(i, 4) {
                uint slot = (first_vector + v) * 4 + i;
                float score = to_score(products[i] * query_scale * position_scales[slot].x) * LOG2_E + position_scales[slot].y;
                scores[v][i] = start + slot - oldest <= position - oldest ? score : LOWEST;
                highest = max(highest, scores[v][i]);
            }
        }
        highest = row_max(highest);
        subgroupBarrier();
        bool rises = highest > peak + HEADROOM, rescales = subgroupAny(rises);
        if (rescales) {
            float decay = rises ? exp2(peak - highest) : 1;
            if (rises) peak = highest;
            total *= decay;
            UNROLLED(v, ROW_VECTORS) staged[own_row + first_vector + v] = uvec4(floatBitsToUint(decay));
        }
        subgroupBarrier();
        if (rescales) {
            SumMatrix decays;
            coopMatLoad(decays, staged, scores_at, SCORE_STRIDE, BY_ROWS);
            UNROLLED(n, HEAD_DIM / MATRIX_N) sums[n] *= decays;
        }
        subgroupBarrier();
        UNROLLED(v, ROW_VECTORS / 2) {
            float weights[8];
            UNROLLED(i, 8) {
                uint slot = (first_vector + 2 * v) * 4 + i;
                bool seen = start + slot - oldest <= position - oldest;
                weights[i] = seen ? exp2(scores[2 * v + i / 4][i % 4] - peak) : 0;
                if (seen) total += weights[i] * position_scales[slot].z;
            }
            uvec4 halves;
            UNROLLED(i, 4) halves[i] = packHalf2x16(vec2(weights[2 * i], weights[2 * i + 1]));
            staged[own_row + first_vector / 2 + v] = halves;
        }
        subgroupBarrier();

        if (busy) UNROLLED(k, DEPTH / MATRIX_K) {
            LeftMatrix weights;
            coopMatLoad(weights, staged, scores_at + k * MATRIX_K / 8, SCORE_STRIDE, BY_ROWS);
            UNROLLED(n, HEAD_DIM / MATRIX_N) {
                RightMatrix value;
                coopMatLoad(value, staged, (DEPTH + k * MATRIX_K) * STRIDE + n * MATRIX_N / 8, STRIDE, BY_ROWS);
                sums[n] = coopMatMulAdd(weights, value, sums[n]);
            }
        }
    }

    DOUBLING(distance, MATRIX_M, SUBGROUP) total += subgroupShuffleXor(total, distance);
    uvec2 own = query_at(query);
    if (GAINS != 0) total += unless_bad(Floats(args.sinks).at[own.y], exp2(Floats(args.sinks).at[own.y] * LOG2_E - peak));
    OutFloats4 result = OutFloats4(advance(args.result, own.x * HEADS + own.y, HEAD_DIM * 4));
    UNROLLED(part, HEAD_DIM / DEPTH) {
        subgroupBarrier();
        UNROLLED(n, DEPTH / MATRIX_N) coopMatStore(sums[part * DEPTH / MATRIX_N + n], staged, scores_at + n * MATRIX_N / 4, SCORE_STRIDE, BY_ROWS);
        subgroupBarrier();
        if (first_query + query >= run.y * SHARERS) continue;
        UNROLLED(v, ROW_VECTORS) result.at[part * DEPTH / 4 + first_vector + v] = uintBitsToFloat(staged[own_row + first_vector + v]) / total;
    }
}
