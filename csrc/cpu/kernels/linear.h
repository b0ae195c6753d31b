/* The fused matrix stage: norm, quantize, multiply, then bias and the tail.
 * Slots are prepared in the order of their experts, so that each expert's are adjacent. A linear has one expert. */
#pragma once

#define BLOCK_TOKENS 264 /* that meet a panel at a time: half a step, in whole tiles */

static int slot_at(const pi_cpu_task *task, int place) {
    return task->stage->op == PI_OP_EXPERTS ? task->sorting->order[place] : place;
}

static void *prepared_row(const pi_cpu_task *task, pi_cpu_form form, int place) {
    return task->prepared[form] + place * pi_cpu_row_bytes(form, task->stage->node->weight->columns);
}

static void prepare_slot(const pi_cpu_task *task, int place, const pi_worker *worker) {
    const pi_stage *stage = task->stage;
    int columns = stage->node->weight->columns;
    bool wanted[PI_FORMS] = {0};
    for (int s = 0; s < stage->segment_count; s++) wanted[pi_cpu_form_for(task->matrices[s].family)] = true;
    const float *x = task->inputs[0] + (size_t)(slot_at(task, place) / pi_slots_sharing(stage)) * columns;
    float *floats = prepared_row(task, PI_AS_FLOATS, wanted[PI_AS_FLOATS] ? place : worker->index);
    if (stage->norm) {
        normalize(stage->norm, 0, x, floats);
        x = floats;
    } else if (wanted[PI_AS_FLOATS]) {
        memcpy(floats, x, (size_t)columns * sizeof *x);
    }
    pi_cpu_group *groups = prepared_row(task, PI_AS_GROUPS, place);
    for (int i = 0; wanted[PI_AS_GROUPS] && i < columns; i += PI_GROUP) quantize_group(x + i, groups++);
    pi_cpu_shorts *blocks = prepared_row(task, PI_AS_SHORTS, place);
    for (int i = 0; wanted[PI_AS_SHORTS] && i < columns; i += PI_SHORTS_BLOCK)
        to_shorts(x + i, PI_MIN(PI_SHORTS_BLOCK, columns - i), blocks++);
}

/* One panel of one expert's matrix, with its scale and bias, for the slots from `place` on. */
INLINE void project(const pi_cpu_task *task, int segment, int expert, int panel, int place, int tokens, tile_row *out) {
    const pi_node *node = task->stage->segments[segment];
    const pi_cpu_matrix *matrix = &task->matrices[segment];
    int columns = node->weight->columns, rows = node->weight->rows / node->weight->matrices;
    pi_cpu_form form = pi_cpu_form_for(matrix->family);
    multiply(matrix->family, tokens, pi_cpu_find_panel(matrix, expert * PI_CEIL_DIV(rows, PANEL_ROWS) + panel), columns,
             prepared_row(task, form, place), pi_cpu_row_bytes(form, columns), out);
    if (!node->bias && node->scale == 1) return;
    for (int v = 0, first = panel * PANEL_ROWS; v < 2 && first < rows; v++, first += LANES) {
        vf bias =
            node->bias ? load_some((const float *)node->bias->data + expert * rows + first, rows - first) : splat(0);
        for (int t = 0; t < tokens; t++) out[t][v] = multiply_add(out[t][v], splat(node->scale), bias);
    }
}

static void run_panel(const pi_cpu_task *task, int segment, int expert, int panel, int first_place, int end_place) {
    const pi_stage *stage = task->stage;
    int width = stage->outputs[segment]->width / pi_slots(stage);
    bool is_gated = pi_has_tail(stage, PI_OP_GLU), adds = pi_has_tail(stage, PI_OP_ADD);
    for (int place = first_place; place < end_place; place += BLOCK_TOKENS) {
        int tokens = PI_MIN(BLOCK_TOKENS, end_place - place);
        tile_row results[BLOCK_TOKENS], gates[BLOCK_TOKENS];
        if (is_gated) project(task, 0, expert, panel, place, tokens, gates);
        project(task, is_gated ? 1 : segment, expert, panel, place, tokens, results);
        for (int t = 0; t < tokens; t++) {
            for (int v = 0, first = panel * PANEL_ROWS; v < 2 && first < width; v++, first += LANES) {
                size_t at = (size_t)slot_at(task, place + t) * width + first;
                vf other = is_gated ? gates[t][v] : adds ? load_some(task->inputs[1] + at, width - first) : splat(0);
                if (task->members[is_gated]) store_some(task->members[is_gated] + at, results[t][v], width - first);
                if (is_gated && task->members[0]) store_some(task->members[0] + at, other, width - first);
                store_some(task->outputs[segment] + at,
                           stage->tail ? finish(stage->tail, results[t][v], other) : results[t][v], width - first);
            }
        }
    }
}

static void run_linear(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    PI_FOR_EACH_TASK (row, worker, rows) prepare_slot(task, row, worker);
    int panels[PI_MAX_SEGMENTS] = {0}, total = 0;
    for (int s = 0; s < PI_MAX_SEGMENTS && task->stage->outputs[s]; s++)
        total += panels[s] = PI_CEIL_DIV(task->stage->outputs[s]->width, PANEL_ROWS);
    PI_FOR_EACH_TASK (index, worker, total) {
        int segment = 0, panel = index;
        while (segment + 1 < PI_MAX_SEGMENTS && panel >= panels[segment]) panel -= panels[segment++];
        run_panel(task, segment, 0, panel, 0, rows);
    }
}

static void sort_slots(const pi_cpu_task *task, int rows) {
    int experts = task->stage->node->weight->matrices, chosen = pi_slots(task->stage);
    int32_t *starts = task->sorting->starts, busy_count = 0;
    const float *routes = task->inputs[1];
    memset(starts, 0, (size_t)(experts + 1) * sizeof *starts);
    for (int slot = 0; slot < rows * chosen; slot++) starts[(int)routes[slot / chosen * chosen + slot]]++;
    for (int e = 0; e < experts; e++) starts[e + 1] += starts[e];
    for (int slot = rows * chosen - 1; slot >= 0; slot--)
        task->sorting->order[--starts[(int)routes[slot / chosen * chosen + slot]]] = slot;
    for (int e = 0; e < experts; e++)
        if (starts[e] < starts[e + 1]) task->sorting->busy[busy_count++] = e;
    task->sorting->busy_count = busy_count;
}

static void run_experts(const pi_cpu_task *task, const pi_step *step, int rows, const pi_worker *worker) {
    PI_FOR_EACH_TASK (only, worker, 1) sort_slots(task, rows);
    PI_FOR_EACH_TASK (place, worker, rows * pi_slots(task->stage)) prepare_slot(task, place, worker);
    const pi_cpu_sorting *sorting = task->sorting;
    int panels = pi_bands_in_matrix(task->stage->node->weight, PANEL_ROWS), total = sorting->busy_count * panels;
    PI_FOR_EACH_TASK (index, worker, total) {
        int expert = sorting->busy[index / panels];
        run_panel(task, 0, expert, index % panels, sorting->starts[expert], sorting->starts[expert + 1]);
    }
}
