/* The fused attention stage: norms, RoPE, the cache write, and a softmax that runs a page at a time. */
#pragma once

#define HEAD_PANELS (PI_MAX_HEAD_DIM / PANEL_ROWS)
#define QUERY_STRIDE (PI_MAX_HEAD_DIM + 16)
#define PAGE_VECTORS (PI_PAGE_TOKENS / LANES)

static uint8_t *head_in_page(const pi_cpu_task *task, const pi_step *step, int row, int page, int kv_head) {
    size_t size = pi_cpu_lay_out_head(task->stage->node->head_dim, PANEL_ROWS).size;
    return pi_cpu_page_data(task, step, row, page) + kv_head * size;
}

/* A head of input `i` (queries, keys or values), after the ops that were fused into the stage. */
static void load_head(const pi_cpu_task *task, const pi_step *step, int i, int row, int head, float *out) {
    const pi_stage *stage = task->stage;
    int head_dim = stage->node->head_dim;
    const float *x = task->inputs[i] + (size_t)row * stage->inputs[i]->width + (size_t)head * head_dim;
    float normalized[PI_MAX_HEAD_DIM];
    if (stage->head_norms[i]) normalize(stage->head_norms[i], 0, x, normalized);
    rotate_head(i < 2 ? stage->rope : NULL, task, step, row, head_dim, stage->head_norms[i] ? normalized : x, out);
}

/* Returns the power of two that restores the halves. If a value is not finite, that is NaN and the halves are zero,
 * so that they can't reach a query that gives them no weight. */
static float to_scaled_halves(const float *x, int count, uint16_t *halves) {
    uint32_t largest = largest_magnitude(x, count), exponent = PI_MAX(largest >> 23, 30) - 14;
    bool finite = largest < PI_INFINITY_BITS;
    float inverse = pi_bits_float((254 - exponent) << 23);
    for (int i = 0; i < count; i += LANES)
        store_halves(halves + i, finite ? load_some(x + i, count - i) * inverse : splat(0));
    return finite ? pi_bits_float(exponent << 23) : NAN;
}

/* A page has `panels` panels of keys, or of values, with `columns` each. As in a matrix, the first strips come first.
 */
static pi_cpu_panel cached_panel(uint8_t *start, int panels, int columns, int panel, int column) {
    uint8_t *first = start + (size_t)(panel * columns + column) * LANES * sizeof(uint16_t);
    return (pi_cpu_panel){{first, first + (size_t)panels * columns * LANES * sizeof(uint16_t)}};
}

static pi_cpu_panel keys_at(uint8_t *head, int head_dim, int slot) {
    return cached_panel(head + pi_cpu_lay_out_head(head_dim, PANEL_ROWS).keys, PI_PAGE_TOKENS / PANEL_ROWS, head_dim,
                        slot / PANEL_ROWS, 0);
}

static pi_cpu_panel values_at(uint8_t *head, int head_dim, int panel, int slot) {
    return cached_panel(head + pi_cpu_lay_out_head(head_dim, PANEL_ROWS).values, PI_CEIL_DIV(head_dim, PANEL_ROWS),
                        PI_PAGE_TOKENS, panel, slot);
}

static void write_cache(const pi_cpu_task *task, const pi_step *step, int row, int kv_head) {
    const pi_stage *stage = task->stage;
    int head_dim = stage->node->head_dim, position = step->rows[row].position, slot = position % PI_PAGE_TOKENS;
    pi_cpu_head_layout layout = pi_cpu_lay_out_head(head_dim, PANEL_ROWS);
    uint8_t *head = head_in_page(task, step, row, position / PI_PAGE_TOKENS, kv_head);
    float floats[PI_MAX_HEAD_DIM];
    uint16_t halves[PI_MAX_HEAD_DIM] = {0};

    load_head(task, step, 1, row, kv_head, floats);
    ((float *)(head + layout.key_scales))[slot] = to_scaled_halves(floats, head_dim, halves);
    uint16_t *keys = (uint16_t *)keys_at(head, head_dim, slot).strips[slot / LANES % 2] + slot % LANES;
    for (int d = 0; d < head_dim; d++) keys[d * LANES] = halves[d];

    load_head(task, step, 2, row, kv_head, floats);
    ((float *)(head + layout.value_scales))[slot] = to_scaled_halves(floats, head_dim, halves);
    for (int d = 0; d < PI_ROUND_UP(head_dim, PANEL_ROWS); d += LANES)
        memcpy(values_at(head, head_dim, d / PANEL_ROWS, slot).strips[d / LANES % 2], halves + d,
               LANES * sizeof *halves);
}

/* Queries of one sequence that share a KV head, in order of position, with their running softmax. */
typedef struct {
    int count, row;
    pi_range seen[TILE_TOKENS]; /* positions */
    float *outputs[TILE_TOKENS];
    float queries[TILE_TOKENS][QUERY_STRIDE];
    vf weights[TILE_TOKENS][PAGE_VECTORS];
    float peaks[TILE_TOKENS], totals[TILE_TOKENS], decays[TILE_TOKENS];
    tile_row sums[TILE_TOKENS][HEAD_PANELS];
} query_tile;

INLINE vi sees(pi_range seen, int first_position) {
    vi positions = lane_numbers() + first_position;
    return (positions >= seen.begin) & (positions < seen.end);
}

/* Turns a query's raw scores for some slots of a page into the weights of their values. Unseen ones get zero. */
static void weigh_page(const pi_node *node, query_tile *tile, int q, int first_position, pi_range slots,
                       const float *key_scales, const float *value_scales) {
    vf *weights = tile->weights[q], peaks = splat(tile->peaks[q]), total = {0};
    for (int slot = slots.begin; slot < slots.end; slot += LANES) {
        /* An overflow to -infinity must not pass for a weight of 0. */
        vf scores = poison(weights[slot / LANES] * (load(key_scales + slot) * node->scale));
        if (node->cap > 0) scores = soft_cap(scores, node->cap);
        weights[slot / LANES] = scores = blend(sees(tile->seen[q], first_position + slot), scores, splat(-INFINITY));
        peaks = blend(scores > peaks, scores, peaks);
    }
    float peak = max_lanes(peaks);
    for (int slot = slots.begin; slot < slots.end; slot += LANES) {
        vf weight = exponential(weights[slot / LANES] - peak);
        total += weight;
        weights[slot / LANES] =
            blend(sees(tile->seen[q], first_position + slot), weight * load(value_scales + slot), splat(0));
    }
    tile->decays[q] = exponential(splat(tile->peaks[q] - peak))[0];
    tile->totals[q] = tile->totals[q] * tile->decays[q] + sum_lanes(total);
    tile->peaks[q] = peak;
}

static void attend_page(const pi_node *node, query_tile *tile, uint8_t *head, int first_position) {
    pi_cpu_head_layout layout = pi_cpu_lay_out_head(node->head_dim, PANEL_ROWS);
    pi_range slots = {PI_MAX(tile->seen[0].begin - first_position, 0) / PANEL_ROWS * PANEL_ROWS,
                      PI_MIN(tile->seen[tile->count - 1].end - first_position, PI_PAGE_TOKENS)};
    tile_row results[TILE_TOKENS];
    for (int slot = slots.begin; slot < slots.end; slot += PANEL_ROWS) {
        multiply(PI_F16, tile->count, keys_at(head, node->head_dim, slot), node->head_dim, tile->queries,
                 sizeof *tile->queries, results);
        for (int q = 0; q < tile->count; q++) memcpy(&tile->weights[q][slot / LANES], results[q], sizeof(tile_row));
    }
    for (int q = 0; q < tile->count; q++)
        weigh_page(node, tile, q, first_position, slots, (const float *)(head + layout.key_scales),
                   (const float *)(head + layout.value_scales));
    for (int panel = 0; panel * PANEL_ROWS < node->head_dim; panel++) {
        multiply(PI_F16, tile->count, values_at(head, node->head_dim, panel, slots.begin), slots.end - slots.begin,
                 &tile->weights[0][slots.begin / LANES], sizeof *tile->weights, results);
        for (int q = 0; q < tile->count; q++)
            for (int v = 0; v < 2; v++)
                tile->sums[q][panel][v] = multiply_add(tile->sums[q][panel][v], splat(tile->decays[q]), results[q][v]);
    }
}

static void attend(const pi_cpu_task *task, const pi_step *step, int kv_head, query_tile *tile) {
    const pi_node *node = task->stage->node;
    for (int page = tile->seen[0].begin / PI_PAGE_TOKENS; page * PI_PAGE_TOKENS < tile->seen[tile->count - 1].end;
         page++)
        attend_page(node, tile, head_in_page(task, step, tile->row, page, kv_head), page * PI_PAGE_TOKENS);
    for (int q = 0; q < tile->count; q++)
        for (int d = 0; d < node->head_dim; d += LANES)
            store_some(tile->outputs[q] + d, tile->sums[q][d / PANEL_ROWS][d / LANES % 2] / tile->totals[q],
                       node->head_dim - d);
    tile->count = 0;
}

/* A KV head's queries are numbered row by row. This does those from `first` to `end`, a tile for each sequence. */
static void attend_queries(const pi_cpu_task *task, const pi_step *step, int kv_head, int first, int end) {
    const pi_node *node = task->stage->node;
    int head_dim = node->head_dim, sharing = node->width / head_dim / pi_kv_heads(node);
    query_tile tile;
    tile.count = 0;
    for (int query = first; query < end; query++) {
        int row = query / sharing, head = kv_head * sharing + query % sharing, position = step->rows[row].position,
            q = tile.count++;
        load_head(task, step, 0, row, head, tile.queries[q]);
        tile.row = row;
        tile.seen[q] = (pi_range){pi_window_start(node, position), position + 1};
        tile.outputs[q] = task->outputs[0] + (size_t)row * node->width + (size_t)head * head_dim;
        /* A sink is a score with no value. */
        tile.peaks[q] = node->weight ? poison(splat(((const float *)node->weight->data)[head]))[0] : -FLT_MAX;
        tile.totals[q] = node->weight ? 1 : 0;
        memset(tile.sums[q], 0, (size_t)PI_CEIL_DIV(head_dim, PANEL_ROWS) * sizeof(tile_row));
        if (query + 1 == end || step->rows[(query + 1) / sharing].sequence != step->rows[row].sequence)
            attend(task, step, kv_head, &tile);
    }
}

static void run_attention(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    const pi_node *node = task->stage->node;
    int kv_heads = pi_kv_heads(node), queries = rows * (node->width / node->head_dim / kv_heads);
    if (node->keeper == node)
        PI_FOR_EACH_TASK (index, worker, kv_heads * rows) write_cache(task, step, index % rows, index / rows);
    int tiles = PI_CEIL_DIV(queries, TILE_TOKENS);
    PI_FOR_EACH_TASK (index, worker, kv_heads * tiles) {
        int first = index % tiles * TILE_TOKENS;
        attend_queries(task, step, index / tiles, first, PI_MIN(first + TILE_TOKENS, queries));
    }
}
