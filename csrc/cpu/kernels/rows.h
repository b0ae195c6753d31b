/* Ops that treat each token by itself, and the pieces of them that the fused kernels reuse. */
#pragma once

static void normalize(const pi_node *norm, const float *x, float *out) {
    int width = norm->width;
    const float *gains = (const float *)norm->weight->data;
    vf squares = {0};
    for (int i = 0; i < width; i += LANES) {
        vf values = load_some(x + i, width - i);
        squares = multiply_add(values, values, squares);
    }
    float mean = sum_lanes(squares) / (float)width;
    float factor = isfinite(mean) ? 1 / sqrtf(mean + norm->epsilon) : NAN; /* 1 / infinity would hide an overflow */
    for (int i = 0; i < width; i++) out[i] = x[i] * factor * gains[i];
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

static void run_on_row(const pi_cpu_task *task, const pi_step *step, int row) {
    const pi_node *node = task->stage->node;
    int width = node->width;
    size_t start = (size_t)row * width;
    float *out = task->outputs[0] + start;
    float *const *in = task->inputs;
    switch (node->op) {
    case PI_OP_EMBED: pi_dequantize_row(node->weight, step->rows[row].token, out); break;
    case PI_OP_NORM: normalize(node, in[0] + start, out); break;
    case PI_OP_ROPE:
        for (int i = 0; i < width; i += node->head_dim)
            rotate_head(node, task, step, row, node->head_dim, in[0] + start + i, out + i);
        break;
    case PI_OP_GLU:
        for (int i = 0; i < width; i += LANES) {
            vf gate = load_some(in[0] + start + i, width - i), up = load_some(in[1] + start + i, width - i);
            store_some(out + i, silu_gate(gate, up), width - i);
        }
        break;
    case PI_OP_ADD:
        for (int i = 0; i < width; i++) out[i] = in[0][start + i] + in[1][start + i];
        break;
    case PI_OP_SCALE:
        for (int i = 0; i < width; i++) out[i] = in[0][start + i] * node->scale;
        break;
    default: __builtin_unreachable();
    }
}

static void run_on_rows(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    PI_FOR_EACH_TASK (row, worker, rows) run_on_row(task, step, row);
}

static void run_keep_rows(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    size_t width = (size_t)task->stage->node->width;
    float *value = task->inputs[0];
    for (int row = 0; worker->index == 0 && row < rows; row++)
        memmove(value + row * width, value + step->kept[row] * width, width * sizeof *value);
}
