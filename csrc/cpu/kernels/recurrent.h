/* Ops that carry a state from token to token. A sequence's state counts as zero at its first position. */
#pragma once

#define CONV_COLUMNS 256 /* for each task */
#define DELTA_VECTORS 4  /* of a head's values that are updated together */

/* The taps are [tap][column], and the state is [tap but the last][column]. */
static void convolve(const pi_cpu_task *task, const pi_step *step, pi_run run, int first, int end) {
    const pi_node *node = task->stage->node;
    int width = node->width, taps = node->weight->columns / width;
    const float *weights = (const float *)node->weight->data;
    float *state = (float *)pi_cpu_page_data(task, step, run.first_row, 0);
    for (int t = 0; step->rows[run.first_row].position == 0 && t < taps - 1; t++)
        memset(state + t * width + first, 0, (size_t)(end - first) * sizeof *state);
    for (int row = run.first_row; row < run.first_row + run.count; row++) {
        for (int i = first, left = end - first; left > 0; i += LANES, left -= LANES) {
            vf sum = {0};
            for (int t = 0; t < taps; t++) {
                vf x =
                    load_some(t < taps - 1 ? state + t * width + i : task->inputs[0] + (size_t)row * width + i, left);
                sum = multiply_add(x, load_some(weights + t * width + i, left), sum);
                if (t > 0) store_some(state + (t - 1) * width + i, x, left);
            }
            store_some(task->outputs[0] + (size_t)row * width + i, sum * sigmoid(sum), left);
        }
    }
}

static void run_conv(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    int width = task->stage->node->width, parts = PI_CEIL_DIV(width, CONV_COLUMNS);
    PI_FOR_EACH_TASK (index, worker, step->run_count * parts) {
        int first = index % parts * CONV_COLUMNS;
        convolve(task, step, step->runs[index / parts], first, PI_MIN(first + CONV_COLUMNS, width));
    }
}

typedef struct {
    const float *query, *key;
    float query_factor, key_factor, decay, rate;
} delta_token;

/* `state` is [key dimension][vectors]: the columns of a head's matrix that belong to these values. */
INLINE void update_columns(int vectors, int size, const delta_token *token, const float *values, vf *state,
                           float *out) {
    vf recalled[DELTA_VECTORS] = {0}, changes[DELTA_VECTORS], results[DELTA_VECTORS] = {0};
    for (int k = 0; k < size; k++)
        UNROLLED (v, vectors) recalled[v] = multiply_add(state[k * vectors + v], splat(token->key[k]), recalled[v]);
    UNROLLED (v, vectors)
        changes[v] = (load(values + v * LANES) - recalled[v] * (token->decay * token->key_factor)) *
                     (token->rate * token->key_factor);
    for (int k = 0; k < size; k++) {
        UNROLLED (v, vectors) {
            vf updated = multiply_add(splat(token->key[k]), changes[v], state[k * vectors + v] * token->decay);
            state[k * vectors + v] = updated;
            results[v] = multiply_add(updated, splat(token->query[k]), results[v]);
        }
    }
    UNROLLED (v, vectors) store(out + v * LANES, results[v] * token->query_factor);
}

static delta_token read_delta_token(const pi_cpu_task *task, int row, int head) {
    const pi_node *node = task->stage->node;
    int size = node->head_dim, heads = node->width / size, keys = (node->inputs[0]->width - node->width) / 2;
    const float *query = task->inputs[0] + (size_t)row * node->inputs[0]->width + head * size % keys,
                *key = query + keys;
    float time = poison(splat(task->inputs[1][row * heads + head] + ((const float *)node->bias->data)[head]))[0];
    float softplus = time > 20 ? time : log1pf(expf(time));
    return (delta_token){query,
                         key,
                         inverse_root((sum_of_squares(query, size) + node->epsilon) * (float)size),
                         inverse_root(sum_of_squares(key, size) + node->epsilon),
                         exponential(poison(splat(softplus * ((const float *)node->weight->data)[head])))[0],
                         sigmoid(poison(splat(task->inputs[2][row * heads + head])))[0]};
}

static void apply_delta_rule(const pi_cpu_task *task, const pi_step *step, pi_run run, int head) {
    const pi_node *node = task->stage->node;
    int size = node->head_dim, vectors = size % (DELTA_VECTORS * LANES) ? 1 : DELTA_VECTORS;
    float *state = (float *)pi_cpu_page_data(task, step, run.first_row, 0) + (size_t)head * size * size;
    if (step->rows[run.first_row].position == 0) memset(state, 0, (size_t)size * size * sizeof *state);
    for (int row = run.first_row; row < run.first_row + run.count; row++) {
        delta_token token = read_delta_token(task, row, head);
        const float *values = task->inputs[0] + (size_t)(row + 1) * node->inputs[0]->width - node->width + head * size;
        float *out = task->outputs[0] + (size_t)row * node->width + head * size;
        for (int i = 0; i < size; i += vectors * LANES) {
            if (vectors == 1)
                update_columns(1, size, &token, values + i, (vf *)(state + i * size), out + i);
            else
                update_columns(DELTA_VECTORS, size, &token, values + i, (vf *)(state + i * size), out + i);
        }
    }
}

static void run_delta(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    int heads = task->stage->node->width / task->stage->node->head_dim;
    PI_FOR_EACH_TASK (index, worker, step->run_count * heads)
        apply_delta_rule(task, step, step->runs[index / heads], index % heads);
}
