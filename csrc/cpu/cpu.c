#include "cpu.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "platform.h"
#include "tier.h"

#define PANELS_AT_ONCE 256 /* repacked before their source is dropped */

typedef struct {
    pi_device base;
    const pi_cpu_tier *tier;
    pi_pool *pool;
    int threads;
    const pi_graph *graph;
    pi_mapping weights;
    pi_cpu_matrix *matrices; /* for each tensor; empty unless a linear uses it */
    size_t *cache_offsets;   /* for each node */
    size_t page_bytes[PI_PAGE_KINDS];
} cpu_device;

typedef struct {
    pi_program base;
    pi_mapping arenas[PI_ARENA_COUNT], prepared;
    pi_cpu_task tasks[];
} cpu_program;

typedef struct {
    pi_cpu_page base;
    pi_mapping memory;
} cpu_page;

static const pi_cpu_tier *supported_tier(int index) {
    const pi_cpu_tier *tiers[5];
    int count = 0;
#if defined(__x86_64__)
    if (pi_processor_has(PI_AMX)) tiers[count++] = &pi_cpu_amx;
    if (pi_processor_has(PI_AVX512_VNNI)) tiers[count++] = &pi_cpu_avx512;
    if (pi_processor_has(PI_AVX_VNNI)) tiers[count++] = &pi_cpu_avxvnni;
    if (pi_processor_has(PI_AVX2)) tiers[count++] = &pi_cpu_avx2;
#elif defined(__aarch64__)
    if (pi_processor_has(PI_NEON_I8MM)) tiers[count++] = &pi_cpu_i8mm;
    if (pi_processor_has(PI_NEON_DOT)) tiers[count++] = &pi_cpu_neon;
#endif
    tiers[count++] = &pi_cpu_plain;
    return index < count ? tiers[index] : NULL;
}

const char *pi_cpu_tier_name(int index) { return supported_tier(index) ? supported_tier(index)->name : NULL; }

typedef struct {
    const pi_tensor *tensor;
    pi_cpu_matrix matrix;
    const pi_cpu_tier *tier;
    int first_panel, panel_count;
} packing;

static void pack_panels(void *context, const pi_worker *worker) {
    const packing *job = context;
    PI_FOR_EACH_TASK (i, worker, job->panel_count) {
        int panel = job->first_panel + i;
        pi_cpu_pack_panel(job->tensor, pi_find_band(job->tensor, job->tier->panel_rows, panel), job->tier,
                          pi_cpu_find_panel(&job->matrix, panel));
    }
}

static int panel_count(const cpu_device *cpu, int t) {
    const pi_tensor *tensor = &cpu->graph->tensors[t];
    return cpu->matrices[t].strip_bytes[0] ? tensor->matrices * pi_bands_in_matrix(tensor, cpu->tier->panel_rows) : 0;
}

static size_t stream_bytes(const cpu_device *cpu, int t, int strip) {
    return PI_ROUND_UP((size_t)panel_count(cpu, t) * cpu->matrices[t].strip_bytes[strip], 64);
}

static size_t matrix_bytes(const cpu_device *cpu, int t) { return stream_bytes(cpu, t, 0) + stream_bytes(cpu, t, 1); }

static bool pack_weights(cpu_device *cpu, pi_call *call) {
    size_t total = 0, done = 0;
    for (int t = 0; t < cpu->graph->tensor_count; t++) total += matrix_bytes(cpu, t);
    if (!pi_map_memory(total, &cpu->weights, call)) return false;
    for (int t = 0; t < cpu->graph->tensor_count; done += matrix_bytes(cpu, t++)) {
        uint8_t *start = cpu->weights.data + done;
        cpu->matrices[t].start = (pi_cpu_panel){{start, start + stream_bytes(cpu, t, 0)}};
        packing job = {&cpu->graph->tensors[t], cpu->matrices[t], cpu->tier, 0, 0};
        for (; job.first_panel < panel_count(cpu, t); job.first_panel += PANELS_AT_ONCE) {
            job.panel_count = PI_MIN(PANELS_AT_ONCE, panel_count(cpu, t) - job.first_panel);
            if (!pi_keep_going(call, (double)done / (double)total) || !pi_pool_run(cpu->pool, pack_panels, &job, call))
                return false;
            int first_row = pi_find_band(job.tensor, cpu->tier->panel_rows, job.first_panel).first_row;
            pi_drop_rows(job.tensor, first_row,
                         PI_MIN(job.panel_count * cpu->tier->panel_rows, job.tensor->rows - first_row));
        }
    }
    return true;
}

static size_t head_bytes(const pi_device *device, int head_dim) {
    return pi_cpu_lay_out_head(head_dim, ((const cpu_device *)device)->tier->panel_rows).size;
}

static bool load(pi_device *device, const pi_graph *graph, pi_call *call) {
    cpu_device *cpu = (cpu_device *)device;
    cpu->graph = graph;
    cpu->matrices = pi_alloc((size_t)graph->tensor_count, sizeof *cpu->matrices, call);
    cpu->cache_offsets = pi_alloc((size_t)graph->node_count, sizeof *cpu->cache_offsets, call);
    if (!cpu->matrices || !cpu->cache_offsets) return false;
    pi_lay_out_pages(graph, head_bytes, device, cpu->cache_offsets, cpu->page_bytes);
    for (const pi_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++)
        if (pi_multiplies(node->op) && node->part == device->part)
            cpu->matrices[node->weight - graph->tensors] = pi_cpu_describe_matrix(node->weight, cpu->tier);
    return pack_weights(cpu, call);
}

static void close_device(pi_device *device) {
    cpu_device *cpu = (cpu_device *)device;
    pi_pool_destroy(cpu->pool);
    pi_unmap(&cpu->weights);
    free(cpu->matrices);
    free(cpu->cache_offsets);
    free(cpu);
}

static void discard(pi_device *device, pi_program *base) {
    cpu_program *program = (cpu_program *)base;
    for (int i = 0; i < PI_ARENA_COUNT; i++) pi_unmap(&program->arenas[i]);
    pi_unmap(&program->prepared);
    free(program);
}

static float *value_of(const cpu_program *program, const pi_node *node) {
    if (!node) return NULL;
    pi_place place = pi_place_of(program->base.plan, node);
    return (float *)program->arenas[place.arena].data + place.offset;
}

static void resolve_task(const cpu_device *cpu, const cpu_program *program, const pi_stage *stage, pi_cpu_task *task) {
    task->stage = stage;
    task->cache_offset = cpu->cache_offsets[pi_node_index(cpu->graph, stage->node)];
    task->rotation_width = cpu->graph->rotation_width;
    for (int i = 0; i < PI_MAX_INPUTS; i++) task->inputs[i] = value_of(program, stage->inputs[i]);
    for (int i = 0; i < PI_MAX_SEGMENTS; i++) task->outputs[i] = value_of(program, stage->outputs[i]);
    for (int i = 0; i < PI_MAX_SEGMENTS; i++) task->members[i] = value_of(program, stage->members[i]);
    for (int i = 0; pi_multiplies(stage->op) && i < stage->segment_count; i++)
        task->matrices[i] = cpu->matrices[stage->segments[i]->weight - cpu->graph->tensors];
}

static pi_program *compile(pi_device *device, const pi_plan *plan, pi_call *call) {
    cpu_program *program = pi_alloc(1, sizeof *program + (size_t)plan->stage_count * sizeof(pi_cpu_task), call);
    if (!program) return NULL;
    size_t form_bytes = 0,
           order_bytes = ((size_t)plan->max_rows * PI_MAX_CHOSEN) * sizeof(int32_t) + sizeof(pi_cpu_sorting);
    for (const pi_stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++) {
        if (!pi_multiplies(stage->op) || stage->part != device->part) continue;
        size_t slots = (size_t)PI_MAX(plan->max_rows * pi_slots(stage), ((cpu_device *)device)->threads);
        for (pi_cpu_form form = 0; form < PI_FORMS; form++)
            form_bytes =
                PI_MAX(form_bytes, PI_ROUND_UP(slots * pi_cpu_row_bytes(form, stage->node->weight->columns), 64));
    }
    bool mapped = pi_map_memory(PI_FORMS * form_bytes + order_bytes, &program->prepared, call);
    for (int i = 0; mapped && i < PI_ARENA_COUNT; i++)
        mapped = pi_map_memory(plan->arena_floats[i] * sizeof(float), &program->arenas[i], call);
    if (!mapped) {
        discard(device, &program->base);
        return NULL;
    }
    program->base = (pi_program){plan, (float *)program->arenas[PI_EXPORTED].data};
    for (int s = 0; s < plan->stage_count; s++) {
        resolve_task((cpu_device *)device, program, &plan->stages[s], &program->tasks[s]);
        for (pi_cpu_form form = 0; form < PI_FORMS; form++)
            program->tasks[s].prepared[form] = program->prepared.data + form * form_bytes;
        program->tasks[s].sorting = (pi_cpu_sorting *)(program->prepared.data + PI_FORMS * form_bytes);
    }
    return &program->base;
}

static pi_page *create_page(pi_device *device, int kind, pi_call *call) {
    cpu_page *page = pi_alloc(1, sizeof *page, call);
    if (!page || !pi_map_memory(((cpu_device *)device)->page_bytes[kind], &page->memory, call)) {
        free(page);
        return NULL;
    }
    page->base.data = page->memory.data;
    return &page->base.base;
}

static void destroy_page(pi_device *device, pi_page *page) {
    pi_unmap(&((cpu_page *)page)->memory);
    free(page);
}

typedef struct {
    const pi_cpu_tier *tier;
    const cpu_program *program;
    const pi_step *step;
    pi_call *call;
    atomic_int end_stage; /* cut short by an interruption */
} running;

static void run_stages(void *context, const pi_worker *worker) {
    running *job = context;
    for (int s = job->step->first_stage; s < atomic_load_explicit(&job->end_stage, memory_order_relaxed); s++) {
        const pi_cpu_task *task = &job->program->tasks[s];
        int rows = pi_stage_rows(task->stage, job->step);
        if (rows == 0) continue;
        bool times = worker->index == 0 && job->step->seconds;
        if (times) job->step->seconds[s] -= pi_seconds();
        job->tier->kernels[task->stage->op](task, job->step, rows, worker);
        if (worker->index == 0 && !pi_keep_going(job->call, 0)) atomic_store(&job->end_stage, s + 1);
        if (times) job->step->seconds[s] += pi_seconds();
    }
}

static bool run(pi_device *device, pi_program *program, const pi_step *step, pi_call *call) {
    cpu_device *cpu = (cpu_device *)device;
    running job = {cpu->tier, (cpu_program *)program, step, call, step->end_stage};
    return pi_pool_run(cpu->pool, run_stages, &job, call) && call->status == PI_OK;
}

static const pi_backend backend = {load, close_device, compile, discard, create_page, destroy_page, run, true};

pi_device *pi_cpu_open(const char *tier, int threads, pi_call *call) {
    int index = 0;
    while (supported_tier(index) && strcmp(supported_tier(index)->name, tier) != 0) index++;
    if (!supported_tier(index)) {
        pi_fail(call, PI_DEVICE_FAILED, "this processor has no tier '%s'", tier);
        return NULL;
    }
    cpu_device *cpu = pi_alloc(1, sizeof *cpu, call);
    if (!cpu) return NULL;
    *cpu = (cpu_device){
        .base = {&backend}, .tier = supported_tier(index), .pool = pi_pool_create(threads, call), .threads = threads};
    if (cpu->pool) return &cpu->base;
    free(cpu);
    return NULL;
}
