#include "watch.h"

#define GUARD_BYTE 0xFF /* four of them are a NaN, so a value that no kernel wrote shows too */

static bool is_untouched(const float *begin, const float *end) {
    uint8_t all = GUARD_BYTE;
    for (const uint8_t *byte = (const uint8_t *)begin; byte < (const uint8_t *)end; byte++) all &= *byte;
    return all == GUARD_BYTE;
}

static int stored_rows(const pi_program *program, const pi_step *step, int n) {
    return pi_stage_rows(&program->plan->stages[program->plan->places[n].stage], step);
}

static bool check_guards(const pi_watch *watch, const pi_program *program, const pi_step *step, pi_call *call) {
    const pi_graph *graph = program->plan->graph;
    for (int n = 0; n < graph->node_count; n++) {
        if (!pi_marks_of(&watch->options, n)) continue;
        const float *begin = pi_exported(program, &graph->nodes[n]);
        const float *end = begin + (size_t)stored_rows(program, step, n) * graph->nodes[n].width;
        size_t guard = watch->options.guard_floats;
        if (!is_untouched(begin - guard, begin) || !is_untouched(end, end + guard))
            return pi_fail(call, PI_KERNEL_FAILED, "a kernel wrote outside the value of %s", graph->nodes[n].name);
    }
    return true;
}

static bool run_until(int end_stage, pi_device *device, pi_program *program, pi_step *step, pi_call *call) {
    step->first_stage = step->end_stage;
    step->end_stage = end_stage;
    return step->first_stage == end_stage || device->backend->run(device, program, step, call);
}

bool pi_run_watched(pi_watch *watch, pi_device *device, pi_program *program, pi_step *step, pi_call *call) {
    const pi_plan *plan = program->plan;
    bool guarded = watch->options.guard_floats > 0;
    if (guarded) memset(program->exported, GUARD_BYTE, plan->arena_floats[PI_EXPORTED] * sizeof(float));
    step->end_stage = 0;
    for (int s = 0; s < plan->stage_count; s++) {
        const pi_stage *stage = &plan->stages[s];
        for (int i = 0; i < PI_MAX_SEGMENTS && stage->outputs[i] && pi_stage_rows(stage, step); i++) {
            const pi_node *node = stage->outputs[i];
            if (!(pi_marks_of(&watch->options, pi_node_index(plan->graph, node)) & PI_PATCHED)) continue;
            if (!run_until(s + 1, device, program, step, call) ||
                !watch->patch(watch, step, node, stage->kept_rows_only ? step->kept : NULL, pi_stage_rows(stage, step),
                              pi_exported(program, node), call))
                return false;
        }
    }
    return run_until(plan->stage_count, device, program, step, call) &&
           (!guarded || check_guards(watch, program, step, call)) &&
           (!step->kept_count || watch->collect(watch, program, step, call));
}

void pi_copy_kept_rows(const pi_program *program, const pi_step *step, const pi_node *node, float *out) {
    size_t width = (size_t)node->width;
    bool narrowed = pi_place_of(program->plan, node).narrowed;
    for (int i = 0; i < step->kept_count; i++)
        memcpy(out + i * width, pi_exported(program, node) + (narrowed ? i : step->kept[i]) * width,
               width * sizeof *out);
}
