/* Records a step: the copy of its inputs, then each stage's dispatches. */
#include "recorder.h"

_Static_assert(sizeof(struct LinearArguments) <= PART_AT && sizeof(struct AttentionArguments) <= PART_AT, "arguments");

/* Products in one submission. Watchdogs allow about two seconds, and each of these takes a slow GPU of its kind a few
 * tenths. */
static double most_work(const pi_vk_traits *traits) {
    if (traits->is_software) return 1e9;
    return (traits->description.tier == PI_VULKAN_MATRIX ? 4 : 1) *
           (strcmp(traits->description.kind, "discrete") == 0 ? 5e10 : 1e10);
}

void pi_vk_dispatch(pi_vk_recorder *recorder, pi_vk_kernel kernel, const void *arguments, size_t size,
                    pi_vk_grid grid) {
    if (recorder->call->status != PI_OK) return;
    pi_vk_gpu *gpu = &recorder->model->gpu;
    kernel.SUBGROUP = recorder->traits->subgroup;
    VkPipeline pipeline = pi_vk_pipeline_for(gpu, &kernel, recorder->call);
    if (!pipeline) return;
    pi_vk.CmdBindPipeline(recorder->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    uint32_t push[PUSH_BYTES / sizeof(uint32_t)] = {0}, *part = &push[PART_AT / sizeof(uint32_t)];
    memcpy(push, arguments, size);
    const uint32_t *most = recorder->traits->limits.maxComputeWorkGroupCount;
    for (uint32_t z = 0; z < grid.z; z += most[2]) {
        for (uint32_t y = 0; y < grid.y; y += most[1]) {
            part[1] = y + PART_Z * z;
            for (part[0] = 0; part[0] < grid.x; part[0] += most[0]) {
                pi_vk.CmdPushConstants(recorder->commands, gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof push,
                                       push);
                pi_vk.CmdDispatch(recorder->commands, PI_MIN(grid.x - part[0], most[0]), PI_MIN(grid.y - y, most[1]),
                                  PI_MIN(grid.z - z, most[2]));
            }
        }
    }
    pi_vk_barrier(recorder->commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
}

Address pi_vk_planned_value(const pi_vk_program *program, const pi_node *node) {
    pi_place place = pi_place_of(program->base.plan, node);
    return program->arenas[place.arena].address + place.offset * sizeof(float);
}

Address pi_vk_value(const pi_vk_recorder *recorder, const pi_node *node) {
    if (!node) return 0;
    if (recorder->shape->sieved && node == pi_logits_node(recorder->model->graph))
        return recorder->program->logits.address;
    return pi_vk_planned_value(recorder->program, node);
}

Address pi_vk_weight(const pi_vk_recorder *recorder, const pi_tensor *tensor) {
    return tensor ? recorder->model->weights[tensor - recorder->model->graph->tensors] : 0;
}

Address pi_vk_use_rope(const pi_vk_recorder *recorder, const pi_node *rope, pi_vk_kernel *kernel) {
    if (!rope) return 0;
    kernel->ROTATIONS = (uint32_t)recorder->model->graph->rotation_width / 2;
    kernel->ROPE_PAIRS = (uint32_t)rope->weight->columns;
    kernel->SPLIT_HALVES = rope->split_halves;
    return recorder->rotations + (size_t)rope->rotation * sizeof(float);
}

uint32_t pi_vk_threads(const pi_vk_recorder *recorder, uint32_t wanted) {
    const VkPhysicalDeviceLimits *limits = &recorder->traits->limits;
    uint32_t most = PI_MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]), threads = 1;
    while (2 * threads <= PI_MIN(wanted, most)) threads *= 2;
    return threads;
}

static void record_stage(pi_vk_recorder *recorder, const pi_stage *stage) {
    uint32_t rows = pi_vk_rows_of(recorder, stage);
    if (rows == 0) return;
    if (stage->op == PI_OP_KEEP_ROWS) { /* rows move, so what was derived from them is void */
        memset(recorder->operands, 0, sizeof recorder->operands);
        recorder->sorted_route = NULL;
    }
    switch (stage->op) {
    case PI_OP_LINEAR:
    case PI_OP_EXPERTS: pi_vk_record_linear(recorder, stage, rows); break;
    case PI_OP_ATTENTION: pi_vk_record_attention(recorder, stage, rows); break;
    case PI_OP_CONV:
    case PI_OP_DELTA: pi_vk_record_recurrent(recorder, stage); break;
    default: pi_vk_record_rows(recorder, stage, rows);
    }
}

static double work_of(const pi_vk_recorder *recorder, const pi_stage *stage) {
    const pi_node *node = stage->node;
    int positions = node->window ? PI_MIN(node->window, recorder->shape->longest) : recorder->shape->longest;
    double for_each_result = stage->op == PI_OP_ATTENTION ? 2.0 * positions
                             : stage->op == PI_OP_DELTA   ? 4.0 * node->head_dim
                             : pi_multiplies(stage->op)   ? node->weight->columns
                                                          : 1,
           results = 0;
    for (int s = 0; s < stage->segment_count; s++) results += stage->segments[s]->width;
    return pi_vk_rows_of(recorder, stage) * results * for_each_result;
}

static bool end_commands(pi_vk_recorder *recorder) {
    VkCommandBuffer open = recorder->commands;
    recorder->commands = VK_NULL_HANDLE;
    return (!open || VK_TRY(recorder->call, EndCommandBuffer, open)) && recorder->call->status == PI_OK;
}

static bool next_commands(pi_vk_recorder *recorder, pi_vk_recording *recording) {
    int next = recording->command_count++;
    if (!end_commands(recorder) || !pi_reserve((void *)&recording->commands, &recording->capacity, next + 1,
                                               sizeof(VkCommandBuffer), recorder->call))
        return false;
    if (next == recording->allocated) recording->commands[recording->allocated++] = VK_NULL_HANDLE;
    if (!pi_vk_begin_commands(&recorder->model->gpu, &recording->commands[next], recorder->call)) return false;
    recorder->commands = recording->commands[next];
    return true;
}

static void write_timestamp(const pi_vk_recorder *recorder, int stage) {
    if (recorder->shape->timed)
        pi_vk.CmdWriteTimestamp(recorder->commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, recorder->program->timestamps,
                                (uint32_t)stage);
}

bool pi_vk_try_recording(pi_vk_model *model, pi_vk_program *program, const pi_vk_shape *shape,
                         pi_vk_recording *recording, pi_call *call) {
    pi_vk_step_layout layout = pi_vk_lay_out_step(model->graph, shape);
    Address step = program->device_step.address;
    pi_vk_recorder recorder = {.model = model,
                               .program = program,
                               .shape = shape,
                               .traits = &model->gpu.traits,
                               .call = call,
                               .rows = step + layout.rows,
                               .runs = step + layout.runs,
                               .kept = step + layout.kept,
                               .rotations = step + layout.rotations,
                               .pages = step + layout.pages};
    recording->command_count = 0;
    if (!next_commands(&recorder, recording)) return false;
    pi_vk.CmdCopyBuffer(recorder.commands, program->host_step.handle, program->device_step.handle, 1,
                        &(VkBufferCopy){.size = layout.size});
    pi_vk_barrier(recorder.commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
    const pi_plan *plan = program->base.plan;
    if (shape->timed)
        pi_vk.CmdResetQueryPool(recorder.commands, program->timestamps, 0, (uint32_t)plan->stage_count + 1);
    double work = 0;
    for (int s = shape->first_stage; s < shape->end_stage; s++) {
        double more = work_of(&recorder, &plan->stages[s]);
        if (work > 0 && work + more > most_work(recorder.traits)) {
            if (!next_commands(&recorder, recording)) return false;
            work = 0;
        }
        work += more;
        write_timestamp(&recorder, s);
        record_stage(&recorder, &plan->stages[s]);
    }
    if (shape->sieved) pi_vk_record_sieve(&recorder);
    write_timestamp(&recorder, shape->end_stage);
    pi_vk_barrier(recorder.commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                  VK_PIPELINE_STAGE_HOST_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT);
    return end_commands(&recorder);
}

bool pi_vk_record(pi_vk_model *model, pi_vk_program *program, const pi_vk_shape *shape, pi_vk_recording *recording,
                  pi_call *call) {
    bool recorded = pi_vk_try_recording(model, program, shape, recording, call);
    if (model->gpu.pipelines_wanted == model->gpu.pipeline_count) return recorded;
    return pi_vk_make_pipelines(&model->gpu, model->threads, call) &&
           pi_vk_try_recording(model, program, shape, recording, call);
}
