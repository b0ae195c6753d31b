/* The fused linear stage: norm, quantize, multiply, then bias and the tail. */
#pragma once

static void quantize_group(const float *x, pi_cpu_group *group) {
    uint32_t bits = largest_magnitude(x, PI_GROUP);
    bool finite = bits < PI_INFINITY_BITS;
    float largest = pi_bits_float(bits), inverse = largest > 1e-35F ? 127 / largest : 0;
    vf sums[2] = {0};
    UNROLLED (v, PI_GROUP / LANES) {
        int i = v * LANES;
        vf rounded = finite ? multiply_add(load(x + i), splat(inverse), splat(ROUNDER)) : splat(ROUNDER);
        store_bytes(group->codes + i, (vi)rounded - (vi)splat(ROUNDER));
        sums[i / 16] += rounded - ROUNDER;
    }
    float first = sum_lanes(sums[0]), second = sum_lanes(sums[1]);
    group->scale = finite ? largest / 127 : NAN;
    group->sum = first + second;
    group->negated_half_sums[0] = -(int32_t)first;
    group->negated_half_sums[1] = -(int32_t)second;
}

static void prepare_row(const pi_cpu_task *task, int row) {
    const pi_stage *stage = task->stage;
    int columns = stage->inputs[0]->width, float_segments = 0;
    for (int s = 0; s < stage->segment_count; s++)
        float_segments += (stage->segments[s]->weight->format->family & PI_FLOAT) != 0;
    const float *x = task->inputs[0] + (size_t)row * columns;
    float *floats = task->floats + row * pi_cpu_float_stride(columns);
    if (stage->norm) {
        normalize(stage->norm, x, floats);
        x = floats;
    } else if (float_segments) {
        memcpy(floats, x, (size_t)columns * sizeof *x);
    }
    if (float_segments == stage->segment_count) return;
    pi_cpu_group *groups = task->groups + row * pi_cpu_group_stride(columns);
    for (int g = 0; g < columns / PI_GROUP; g++) quantize_group(x + g * PI_GROUP, &groups[g]);
}

/* One panel of one matrix, with its bias, for the tokens from `row` on. */
INLINE void project(const pi_cpu_task *task, int segment, int panel, int row, int tokens, tile_row *out) {
    const pi_node *node = task->stage->segments[segment];
    int family = node->weight->format->family, columns = node->weight->columns;
    size_t stride = family & PI_FLOAT ? pi_cpu_float_stride(columns) : pi_cpu_group_stride(columns);
    const void *x = family & PI_FLOAT ? (void *)(task->floats + row * stride) : (void *)(task->groups + row * stride);
    const pi_cpu_matrix *matrix = &task->matrices[segment];
    multiply(family, tokens, matrix->panels + panel * matrix->panel_bytes, columns, x, stride, out);
    for (int v = 0, first = panel * PANEL_ROWS; node->bias && v < 2 && first < node->width; v++, first += LANES) {
        vf bias = load_some((const float *)node->bias->data + first, node->width - first);
        for (int t = 0; t < tokens; t++) out[t][v] += bias;
    }
}

static void run_panel(const pi_cpu_task *task, int segment, int panel, int first_row, int end_row) {
    const pi_stage *stage = task->stage;
    int width = stage->outputs[segment]->width;
    bool gated = pi_has_tail(stage, PI_OP_GLU);
    for (int row = first_row; row < end_row; row += TILE_TOKENS) {
        int tokens = PI_MIN(TILE_TOKENS, end_row - row);
        tile_row results[TILE_TOKENS], ups[TILE_TOKENS];
        project(task, segment, panel, row, tokens, results);
        if (gated) project(task, 1, panel, row, tokens, ups);
        for (int t = 0; t < tokens; t++) {
            for (int v = 0, first = panel * PANEL_ROWS; v < 2 && first < width; v++, first += LANES) {
                size_t at = (size_t)(row + t) * width + first;
                vf result = results[t][v];
                if (gated) result = silu_gate(result, ups[t][v]);
                if (pi_has_tail(stage, PI_OP_ADD)) result += load_some(task->inputs[1] + at, width - first);
                if (pi_has_tail(stage, PI_OP_SCALE)) result *= stage->tail->scale;
                store_some(task->outputs[segment] + at, result, width - first);
            }
        }
    }
}

static void run_linear(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    PI_FOR_EACH_TASK (row, worker, rows) prepare_row(task, row);
    pi_barrier(worker);
    int panels[PI_MAX_SEGMENTS] = {0}, total = 0;
    for (int s = 0; s < PI_MAX_SEGMENTS && task->stage->outputs[s]; s++)
        total += panels[s] = PI_CEIL_DIV(task->stage->outputs[s]->width, PANEL_ROWS);
    PI_FOR_EACH_TASK (index, worker, total) {
        int segment = 0, panel = index;
        while (segment + 1 < PI_MAX_SEGMENTS && panel >= panels[segment]) panel -= panels[segment++];
        run_panel(task, segment, panel, 0, rows);
    }
}
