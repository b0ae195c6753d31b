/* The fused attention stage: RoPE, the cache write, and a softmax that runs a page at a time. */
#pragma once

#define HEAD_PANELS (PI_MAX_HEAD_DIM / PANEL_ROWS)
#define QUERY_STRIDE (PI_MAX_HEAD_DIM + 16)
#define PAGE_VECTORS (PI_PAGE_TOKENS / LANES)

static uint8_t *head_in_page(const pi_cpu_task *task, const pi_step *step, int row, int page, int kv_head) {
    size_t size = pi_cpu_lay_out_head(task->stage->node->head_dim, PANEL_ROWS).size;
    return ((pi_cpu_page *)step->pages[step->rows[row].first_page + page])->data + task->cache_offset + kv_head * size;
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

static void write_cache(const pi_cpu_task *task, const pi_step *step, int row, int kv_head) {
    const pi_stage *stage = task->stage;
    int head_dim = stage->node->head_dim, position = step->rows[row].position, slot = position % PI_PAGE_TOKENS;
    pi_cpu_head_layout layout = pi_cpu_lay_out_head(head_dim, PANEL_ROWS);
    uint8_t *head = head_in_page(task, step, row, position / PI_PAGE_TOKENS, kv_head);
    size_t source = (size_t)row * stage->inputs[1]->width + (size_t)kv_head * head_dim;
    float key[PI_MAX_HEAD_DIM];
    uint16_t halves[PI_MAX_HEAD_DIM] = {0};

    rotate_head(stage->rope, task, step, row, head_dim, task->inputs[1] + source, key);
    ((float *)(head + layout.key_scales))[slot] = to_scaled_halves(key, head_dim, halves);
    uint16_t *keys = (uint16_t *)(head + layout.keys) + slot / PANEL_ROWS * PANEL_ROWS * head_dim + slot % PANEL_ROWS;
    for (int d = 0; d < head_dim; d++) keys[d * PANEL_ROWS] = halves[d];

    ((float *)(head + layout.value_scales))[slot] = to_scaled_halves(task->inputs[2] + source, head_dim, halves);
    uint16_t *values = (uint16_t *)(head + layout.values) + slot * PANEL_ROWS;
    for (int d = 0; d < head_dim; d += PANEL_ROWS)
        memcpy(values + d * PI_PAGE_TOKENS, halves + d, PANEL_ROWS * sizeof *halves);
}

/* Queries of one sequence that share a KV head, in order of position, with their running softmax. */
typedef struct {
    int count, row, lengths[TILE_TOKENS];
    float *outputs[TILE_TOKENS];
    float queries[TILE_TOKENS][QUERY_STRIDE];
    vf weights[TILE_TOKENS][PAGE_VECTORS];
    float peaks[TILE_TOKENS], totals[TILE_TOKENS], decays[TILE_TOKENS];
    tile_row sums[TILE_TOKENS][HEAD_PANELS];
} query_tile;

/* Turns a query's raw scores in a page into the weights of its values. Those from `visible` to `count` become zero. */
static void weigh_page(query_tile *tile, int q, int visible, int count, float scale, const float *key_scales,
                       const float *value_scales) {
    vf *weights = tile->weights[q], peaks = splat(tile->peaks[q]), total = {0};
    int vectors = PI_CEIL_DIV(count, LANES);
    for (int v = 0; v < vectors; v++) {
        vf scores = weights[v] * (load(key_scales + v * LANES) * scale);
        scores = multiply_add(scores, splat(0), scores); /* an overflow to -infinity must not pass for a weight of 0 */
        weights[v] = blend(lane_numbers() + v * LANES < visible, scores, splat(-INFINITY));
        peaks = blend(weights[v] > peaks, weights[v], peaks);
    }
    float peak = max_lanes(peaks);
    for (int v = 0; v < vectors; v++) {
        vf weight = exponential(weights[v] - peak);
        total += weight;
        weights[v] = blend(lane_numbers() + v * LANES < visible, weight * load(value_scales + v * LANES), splat(0));
    }
    tile->decays[q] = exponential(splat(tile->peaks[q] - peak))[0];
    tile->totals[q] = tile->totals[q] * tile->decays[q] + sum_lanes(total);
    tile->peaks[q] = peak;
}

static void attend_page(const pi_node *node, query_tile *tile, const uint8_t *head, int first_position) {
    pi_cpu_head_layout layout = pi_cpu_lay_out_head(node->head_dim, PANEL_ROWS);
    int count = PI_MIN(tile->lengths[tile->count - 1] - first_position, PI_PAGE_TOKENS);
    tile_row results[TILE_TOKENS];
    for (int slot = 0; slot < count; slot += PANEL_ROWS) {
        const uint8_t *keys = head + layout.keys + (size_t)slot * node->head_dim * sizeof(uint16_t);
        multiply(PI_F16, tile->count, keys, node->head_dim, tile->queries, QUERY_STRIDE, results);
        for (int q = 0; q < tile->count; q++) memcpy(&tile->weights[q][slot / LANES], results[q], sizeof(tile_row));
    }
    for (int q = 0; q < tile->count; q++)
        weigh_page(tile, q, tile->lengths[q] - first_position, count, node->scale,
                   (const float *)(head + layout.key_scales), (const float *)(head + layout.value_scales));
    for (int panel = 0; panel * PANEL_ROWS < node->head_dim; panel++) {
        const uint8_t *values = head + layout.values + (size_t)panel * PANEL_ROWS * PI_PAGE_TOKENS * sizeof(uint16_t);
        multiply(PI_F16, tile->count, values, count, tile->weights, PI_PAGE_TOKENS, results);
        for (int q = 0; q < tile->count; q++) {
            vf *sums = tile->sums[q][panel];
            for (int v = 0; v < 2; v++)
                sums[v] = first_position ? multiply_add(sums[v], splat(tile->decays[q]), results[q][v]) : results[q][v];
        }
    }
}

static void attend(const pi_cpu_task *task, const pi_step *step, int kv_head, query_tile *tile) {
    const pi_node *node = task->stage->node;
    for (int page = 0; page * PI_PAGE_TOKENS < tile->lengths[tile->count - 1]; page++)
        attend_page(node, tile, head_in_page(task, step, tile->row, page, kv_head), page * PI_PAGE_TOKENS);
    for (int q = 0; q < tile->count; q++)
        for (int d = 0; d < node->head_dim; d += LANES)
            store_some(tile->outputs[q] + d, tile->sums[q][d / PANEL_ROWS][d / LANES % 2] / tile->totals[q],
                       node->head_dim - d);
    tile->count = 0;
}

/* A KV head's queries are numbered row by row. This does those from `first` to `end`, a tile for each sequence. */
static void attend_queries(const pi_cpu_task *task, const pi_step *step, int kv_head, int first, int end) {
    const pi_stage *stage = task->stage;
    int head_dim = stage->node->head_dim, sharing = stage->node->width / stage->inputs[1]->width;
    query_tile tile;
    tile.count = 0;
    for (int query = first; query < end; query++) {
        int row = query / sharing, q = tile.count++;
        size_t at = (size_t)row * stage->node->width + (size_t)(kv_head * sharing + query % sharing) * head_dim;
        rotate_head(stage->rope, task, step, row, head_dim, task->inputs[0] + at, tile.queries[q]);
        tile.row = row;
        tile.lengths[q] = step->rows[row].position + 1;
        tile.outputs[q] = task->outputs[0] + at;
        tile.peaks[q] = -INFINITY;
        tile.totals[q] = 0;
        if (query + 1 == end || step->rows[(query + 1) / sharing].sequence != step->rows[row].sequence)
            attend(task, step, kv_head, &tile);
    }
}

static void run_attention(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    const pi_node *node = task->stage->node;
    int kv_heads = task->stage->inputs[1]->width / node->head_dim,
        queries = rows * (node->width / node->head_dim / kv_heads);
    PI_FOR_EACH_TASK (index, worker, kv_heads * rows) write_cache(task, step, index % rows, index / rows);
    pi_barrier(worker);
    int tiles = PI_CEIL_DIV(queries, TILE_TOKENS);
    PI_FOR_EACH_TASK (index, worker, kv_heads * tiles) {
        int first = index % tiles * TILE_TOKENS;
        attend_queries(task, step, index / tiles, first, PI_MIN(first + TILE_TOKENS, queries));
    }
}
