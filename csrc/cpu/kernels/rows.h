/* Ops that treat each token by itself, and the pieces of them that the fused kernels reuse. */
#pragma once

static float sum_of_squares(const float *x, int count) {
    vf squares = {0};
    for (int i = 0; i < count; i += LANES) {
        vf values = load_some(x + i, count - i);
        squares = multiply_add(values, values, squares);
    }
    return sum_lanes(squares);
}

/* 1 / infinity would hide an overflow. */
static float inverse_root(float x) { return isfinite(x) ? 1 / sqrtf(x) : NAN; }

/* One group of a norm, which starts at `column`. */
static void normalize(const pi_node *norm, int column, const float *x, float *out) {
    int count = norm->head_dim;
    float factor = inverse_root(sum_of_squares(x, count) / (float)count + norm->epsilon);
    const float *gains = norm->weight ? (const float *)norm->weight->data + column % norm->weight->columns : NULL;
    for (int i = 0; i < count; i++) out[i] = gains ? x[i] * factor * gains[i] : x[i] * factor;
}

/* Copies one head, rotating it unless `rope` is NULL. */
static void rotate_head(const pi_node *rope, const pi_cpu_task *task, const pi_step *step, int row, int head_dim,
                        const float *restrict x, float *restrict out) {
    memcpy(out, x, (size_t)head_dim * sizeof *x);
    if (!rope) return;
    const float *angles = step->rotations + (size_t)row * task->rotation_width + rope->rotation;
    int pairs = rope->weight->columns;
    if (rope->split_halves) {
        for (int i = 0; i < pairs; i++) out[i] = x[i] * angles[2 * i] - x[pairs + i] * angles[2 * i + 1];
        for (int i = 0; i < pairs; i++) out[pairs + i] = x[pairs + i] * angles[2 * i] + x[i] * angles[2 * i + 1];
    } else {
        for (int i = 0; i < 2 * pairs; i += 2) {
            out[i] = x[i] * angles[i] - x[i + 1] * angles[i + 1];
            out[i + 1] = x[i + 1] * angles[i] + x[i] * angles[i + 1];
        }
    }
}

/* Ties go to the lower number. A logit that is not finite spoils the weights, whether or not it is chosen. */
static void route(const pi_node *node, const float *logits, float *out) {
    int experts = node->inputs[0]->width, chosen = pi_chosen(node);
    bool taken[PI_MAX_EXPERTS] = {0};
    float total = largest_magnitude(logits, experts) < PI_INFINITY_BITS ? 0 : NAN;
    for (int i = 0; i < chosen; i++) {
        int best = -1;
        for (int e = 0; e < experts; e++)
            if (!taken[e] && (best < 0 || logits[e] > logits[best])) best = e;
        taken[best] = true;
        out[i] = (float)best;
        total += out[chosen + i] = expf(logits[best] - logits[(int)out[0]]);
    }
    for (int i = 0; i < chosen; i++)
        out[chosen + i] *= (node->weight ? ((const float *)node->weight->data)[(int)out[i]] : 1) / total;
}

static void mix(const pi_node *node, const float *rows, const float *routes, float *out) {
    int chosen = pi_chosen(node->inputs[1]);
    memset(out, 0, (size_t)node->width * sizeof *out);
    for (int e = 0; e < chosen; e++, rows += node->width)
        for (int i = 0; i < node->width; i++) out[i] += rows[i] * routes[chosen + e];
}

static void finish_row(const pi_node *node, const float *x, const float *other, bool other_is_scalar, float *out) {
    for (int i = 0, left = node->width; left > 0; i += LANES, left -= LANES) {
        vf others = !other ? splat(0) : other_is_scalar ? splat(*other) : load_some(other + i, left);
        store_some(out + i, finish(node, load_some(x + i, left), others), left);
    }
}

static void run_on_row(const pi_cpu_task *task, const pi_step *step, int row) {
    const pi_stage *stage = task->stage;
    const pi_node *node = stage->node;
    int width = node->width;
    float *out = task->outputs[0] + (size_t)row * width;
    const float *in[PI_MAX_INPUTS] = {0};
    for (int i = 0; i < PI_MAX_INPUTS && stage->inputs[i]; i++)
        in[i] = task->inputs[i] + (size_t)row * stage->inputs[i]->width;
    switch (node->op) {
    case PI_OP_EMBED:
        pi_dequantize_row(node->weight, step->rows[row].token, out);
        for (int i = 0; i < width; i++) out[i] *= node->scale;
        break;
    case PI_OP_NORM:
        for (int i = 0; i < width; i += node->head_dim) normalize(node, i, in[0] + i, out + i);
        break;
    case PI_OP_ROPE:
        for (int i = 0; i < width; i += node->head_dim)
            rotate_head(node, task, step, row, node->head_dim, in[0] + i, out + i);
        break;
    case PI_OP_GLU: finish_row(node, in[1], in[0], stage->inputs[0]->width == 1, out); break;
    case PI_OP_SLICE: memcpy(out, in[0] + node->first, (size_t)width * sizeof *out); break;
    case PI_OP_ROUTE: route(node, in[0], out); break;
    case PI_OP_MIX: mix(node, in[0], in[1], out); break;
    default: finish_row(node, in[0], in[1], false, out);
    }
    if (stage->tail) finish_row(stage->tail, out, in[node->input_count], false, out);
}

static void run_on_rows(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    PI_FOR_EACH_TASK (row, worker, rows) run_on_row(task, step, row);
}

static void run_keep_rows(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    size_t width = (size_t)task->stage->node->width;
    float *value = task->inputs[0];
    PI_FOR_EACH_TASK (only, worker, 1)
        for (int row = 0; row < rows; row++)
            memmove(value + row * width, value + step->kept[row] * width, width * sizeof *value);
}
