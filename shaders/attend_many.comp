#version 460
// Attention on the matrix units, for many queries of one sequence that share a KV head. Each subgroup has MATRIX_M
// queries, whose scores stay in its registers; DEPTH positions at a time pass through shared memory. A value's scale
// goes into its score as a logarithm, so that the weights fit in halves whatever the values' range.
#extension GL_KHR_shader_subgroup_vote : require
#include "common.glsl"
#include "matrices.glsl"
#include "cache.glsl"

const uint QUERIES = SUBGROUPS * MATRIX_M, SHARERS = HEADS / KV_HEADS;
const uint BLOCKS = DEPTH / MATRIX_N, HEAD_BLOCKS = HEAD_DIM / MATRIX_N; // MATRIX_K equals MATRIX_N
const uint STRIDE = HEAD_VECTORS + 1, PATCH_STRIDE = 9; // the extra vector spreads rows over the banks
const uint LOADS = CEIL_DIV(DEPTH * HEAD_VECTORS, THREADS);
const bool WHOLE_LOADS = DEPTH * HEAD_VECTORS % THREADS == 0;
const uint PATCHES_AT = QUARTETS != 0 ? 0 : 2 * DEPTH * STRIDE, PATCHES_END = PATCHES_AT + QUERIES * PATCH_STRIDE;
const uint STAGED_ROWS = 2 * DEPTH > QUERIES ? 2 * DEPTH : QUERIES;
const uint ELEMENTS = MATRIX_M * MATRIX_N / SUBGROUP, OWN_QUERIES = QUARTETS != 0 ? 2 : ELEMENTS;
const float LOG2_E = 1.44269504, UNSEEN = -3e38, FIRST_PEAK = -1e38;
const float HEADROOM = 12; // the doublings by which a weight may pass 1 before the sums are rescaled

// First the queries, then the keys and the values. Each subgroup also has a patch, to change a matrix's layout in.
shared uvec4 staged[STAGED_ROWS * STRIDE > PATCHES_END ? STAGED_ROWS * STRIDE : PATCHES_END];
shared float places[MATRIX_M * MATRIX_N], query_scales[QUERIES];
shared vec4 position_scales[DEPTH]; // the key's; the logarithm and the inverse of the value's

uvec2 run;
uint first_query, kv_head, patch_at;
uvec4 keys[LOADS], values[LOADS];
vec2 scales;
LeftMatrix queries[HEAD_BLOCKS];
SumMatrix scores[BLOCKS], sums[HEAD_BLOCKS];

// What a thread knows of the query of each element that it holds. Elements of one query may share an entry.
struct Query {
    uint number, position;
    float scale, peak, total, highest, lowest, factor;
} own[OWN_QUERIES];
uint columns[ELEMENTS];

#define EACH_ELEMENT(e) UNROLLED(e, ELEMENTS)
#define QUERY_OF(e) own[QUARTETS != 0 ? e / 4 : e]
#define COLUMN_OF(e) (QUARTETS != 0 ? columns[0] + e % 2 + e / 2 % 2 * 8 : columns[e])

// The highest score, or else the total weight, of entry q's query over all the entries and threads that have it.
float across_query(const uint q, const bool highest) {
    float result = highest ? FIRST_PEAK : 0;
    UNROLLED(other, OWN_QUERIES) if (QUARTETS != 0 ? other == q : own[other].number == own[q].number)
        result = highest ? max(result, own[other].highest) : result + own[other].total;
    DOUBLING(distance, 1, QUARTETS != 0 ? 4 : SUBGROUP) {
        float theirs = subgroupShuffleXor(result, distance);
        if (QUARTETS != 0 || subgroupShuffleXor(own[q].number, distance) == own[q].number) result = highest ? max(result, theirs) : result + theirs;
    }
    return result;
}

void scale_sums() {
    SumMatrix factors;
    EACH_ELEMENT(e) factors[e] = QUERY_OF(e).factor;
    UNROLLED(n, HEAD_BLOCKS) sums[n] *= factors;
}

// The workgroup's query number `i`, as a row and a head. Past the sequence's last, that one is repeated.
uvec2 query_at(const uint i) {
    uint query = min(first_query + i, run.y * SHARERS - 1);
    return uvec2(run.x + query / SHARERS, kv_head * SHARERS + query % SHARERS);
}

void stage_queries() {
    UNROLLED(pass, QUERIES * TEAM / THREADS) {
        uint i = (pass * THREADS + gl_LocalInvocationIndex) / TEAM;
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
    Words4 vectors = Words4(advance(head, slot * HEAD_VECTORS + gl_LocalInvocationIndex, 16));
    UNROLLED(load, LOADS) if (WHOLE_LOADS || load * THREADS + gl_LocalInvocationIndex < DEPTH * HEAD_VECTORS) {
        keys[load] = vectors.at[load * THREADS];
        values[load] = vectors.at[VALUES_AT + load * THREADS];
    }
    scales = Floats2(head).at[SCALES_AT + slot + gl_LocalInvocationIndex % DEPTH];
}

void stage() {
    uint thread = gl_LocalInvocationIndex, first = thread / HEAD_VECTORS * STRIDE + thread % HEAD_VECTORS;
    UNROLLED(load, LOADS) {
        uint item = load * THREADS + thread;
        uint at = THREADS % HEAD_VECTORS == 0 ? first + load * THREADS / HEAD_VECTORS * STRIDE : item + item / HEAD_VECTORS;
        if (!WHOLE_LOADS && item >= DEPTH * HEAD_VECTORS) continue;
        staged[at] = keys[load];
        staged[DEPTH * STRIDE + at] = values[load];
    }
    uint exponent = clamp(floatBitsToUint(scales.y) >> 23, 1, 253);
    if (gl_LocalInvocationIndex < DEPTH)
        position_scales[gl_LocalInvocationIndex] = vec4(unless_bad(scales.y, scales.x), float(exponent) - 127, uintBitsToFloat(254 - exponent << 23), 0);
}

void take_queries() {
    uint first = gl_SubgroupID * MATRIX_M;
    UNROLLED(k, HEAD_BLOCKS) coopMatLoad(queries[k], staged, first * STRIDE + k * MATRIX_K / 8, STRIDE, BY_ROWS);
    coopMatLoad(scores[0], places, 0, MATRIX_N, BY_ROWS);
    EACH_ELEMENT(e) {
        uint place = uint(scores[0][e]), number = first + place / MATRIX_N;
        columns[e] = place % MATRIX_N;
        float scale = query_scales[number] * (CAP_BITS != 0 ? 1 : SCALE * LOG2_E);
        QUERY_OF(e) = Query(number, position_of(query_at(number).x), scale, FIRST_PEAK, 0, FIRST_PEAK, 0, 0);
    }
}

void score(const uint b) {
    scores[b] = SumMatrix(0);
    UNROLLED(k, HEAD_BLOCKS) {
        RightMatrix key;
        coopMatLoad(key, staged, b * MATRIX_N * STRIDE + k * MATRIX_K / 8, STRIDE, BY_COLUMNS);
        scores[b] = coopMatMulAdd(queries[k], key, scores[b]);
    }
    EACH_ELEMENT(e) {
        vec2 position = position_scales[b * MATRIX_N + COLUMN_OF(e)].xy;
        float product = scores[b][e] * position.x;
        scores[b][e] = (CAP_BITS != 0 ? to_score(product * QUERY_OF(e).scale) * LOG2_E : product * QUERY_OF(e).scale) + position.y;
    }
}

void mask(const uint b, uint start) {
    EACH_ELEMENT(e) {
        uint age = QUERY_OF(e).position - (start + b * MATRIX_N + COLUMN_OF(e));
        if (age >= (WINDOW != 0 ? WINDOW : 1u << 31)) scores[b][e] = UNSEEN;
    }
}

void follow_peak(const uint q) {
    float peak = across_query(q, true);
    own[q].factor = exp2(own[q].peak - peak);
    own[q].peak = peak;
    own[q].total *= own[q].factor;
}

// With QUARTETS, always rescaling costs less than a branch around it.
void follow_peaks() {
    UNROLLED(b, BLOCKS) EACH_ELEMENT(e) {
        QUERY_OF(e).highest = max(QUERY_OF(e).highest, scores[b][e]);
        QUERY_OF(e).lowest = min(QUERY_OF(e).lowest, scores[b][e]);
    }
    bool rises = false;
    UNROLLED(q, OWN_QUERIES) rises = rises || own[q].highest - own[q].peak > HEADROOM;
    if (QUARTETS == 0 && !subgroupAny(rises)) return;
    WRITTEN_OUT(q, OWN_QUERIES, follow_peak(q))
    scale_sums();
}

void add_values(const uint b) {
    EACH_ELEMENT(e) {
        scores[b][e] = exp2(scores[b][e] - QUERY_OF(e).peak);
        QUERY_OF(e).total += scores[b][e] * position_scales[b * MATRIX_N + COLUMN_OF(e)].z;
    }
    LeftMatrix weights;
    if (QUARTETS != 0) {
        EACH_ELEMENT(e) weights[e] = float16_t(scores[b][e]);
    } else {
        subgroupBarrier();
        coopMatStore(Matrix(float16_t, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator)(scores[b]), staged, patch_at, PATCH_STRIDE, BY_ROWS);
        subgroupBarrier();
        coopMatLoad(weights, staged, patch_at, PATCH_STRIDE, BY_ROWS);
    }
    UNROLLED(n, HEAD_BLOCKS) {
        RightMatrix value;
        coopMatLoad(value, staged, (DEPTH + b * MATRIX_K) * STRIDE + n * MATRIX_N / 8, STRIDE, BY_ROWS);
        sums[n] = coopMatMulAdd(weights, value, sums[n]);
    }
}

void invert_total(const uint q) {
    float total = across_query(q, false), sink = GAINS != 0 ? Floats(args.sinks).at[query_at(own[q].number).y] : 0;
    own[q].factor = 1 / (GAINS != 0 ? total + unless_bad(sink, exp2(sink * LOG2_E - own[q].peak)) : total);
}

// Columns 32 * part to 32 * part + 31.
void store_results(uint part) {
    subgroupBarrier();
    UNROLLED(n, 32 / MATRIX_N) coopMatStore(sums[part * 32 / MATRIX_N + n], staged, patch_at + n * MATRIX_N / 4, PATCH_STRIDE, BY_ROWS);
    subgroupBarrier();
    UNROLLED(pass, MATRIX_M * 8 / SUBGROUP) {
        uint item = pass * SUBGROUP + gl_SubgroupInvocationID, number = gl_SubgroupID * MATRIX_M + item / 8;
        OutFloats4 result = OutFloats4(advance(args.result, query_at(number).x * HEADS + query_at(number).y, HEAD_DIM * 4));
        if (first_query + number < run.y * SHARERS) result.at[part * 8 + item % 8] = uintBitsToFloat(staged[patch_at + item / 8 * PATCH_STRIDE + item % 8]);
    }
}

void main() {
    run = Words2(advance(args.rows, args.count, 16)).at[WORKGROUP.z]; // the runs follow the rows
    kv_head = WORKGROUP.x;
    first_query = (args.spans - 1 - WORKGROUP.y) * QUERIES; // the longest start first
    if (first_query >= run.y * SHARERS) return;
    patch_at = PATCHES_AT + gl_SubgroupID * MATRIX_M * PATCH_STRIDE;
    uint begin = window_start(position_of(query_at(0).x)) / DEPTH * DEPTH, last = position_of(query_at(QUERIES - 1).x);
    uint own_first = position_of(query_at(gl_SubgroupID * MATRIX_M).x);
    uint own_last = position_of(query_at(gl_SubgroupID * MATRIX_M + MATRIX_M - 1).x);

    fetch(begin);
    for (uint i = gl_LocalInvocationIndex; i < places.length(); i += THREADS) places[i] = float(i);
    stage_queries();
    barrier();
    take_queries();
    UNROLLED(n, HEAD_BLOCKS) sums[n] = SumMatrix(0);

    [[dont_unroll]] for (uint start = begin; start <= last; start += DEPTH) {
        barrier();
        stage();
        barrier();
        fetch(min(start + DEPTH, last / DEPTH * DEPTH));
        WRITTEN_OUT(b, BLOCKS, score(b))
        if (start + DEPTH > own_first + 1 || start < window_start(own_last)) UNROLLED(b, BLOCKS) mask(b, start);
        follow_peaks();
        WRITTEN_OUT(b, BLOCKS, add_values(b))
    }
    UNROLLED(q, OWN_QUERIES) own[q].total = unless_bad(own[q].lowest, own[q].total); // an overflow must not pass for a weight of 0
    WRITTEN_OUT(q, OWN_QUERIES, invert_total(q))
    scale_sums();
    barrier();
    WRITTEN_OUT(part, HEAD_DIM / 32, store_results(part))
}
