/* Records a step: the copy of its inputs, then each stage's dispatches. */
#include "recorder.h"

void pi_vk_dispatch(pi_vk_recorder *recorder, pi_vk_kernel kernel, const void *arguments, size_t size,
                    pi_vk_grid grid) {
    if (recorder->call->status != PI_OK) return;
    const uint32_t *most = recorder->traits->limits.maxComputeWorkGroupCount;
    if (grid.x > most[0] || grid.y > most[1] || grid.z > most[2]) {
        pi_fail(recorder->call, PI_DEVICE_FAILED, "a kernel needs more workgroups than the device allows");
        return;
    }
    pi_vk_gpu *gpu = &recorder->model->gpu;
    kernel.SUBGROUP = recorder->traits->subgroup;
    VkPipeline pipeline = pi_vk_pipeline_for(gpu, &kernel, recorder->call);
    if (!pipeline) return;
    pi_vk.CmdBindPipeline(recorder->commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    pi_vk.CmdPushConstants(recorder->commands, gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, (uint32_t)size, arguments);
    pi_vk.CmdDispatch(recorder->commands, grid.x, grid.y, grid.z);
    pi_vk_barrier(recorder->commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
}

Address pi_vk_value(const pi_vk_recorder *recorder, const pi_node *node) {
    if (!node) return 0;
    pi_place place = pi_place_of(recorder->program->base.plan, node);
    return recorder->program->arenas[place.arena].address + place.offset * sizeof(float);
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

bool pi_vk_record(pi_vk_model *model, pi_vk_program *program, const pi_vk_shape *shape, VkCommandBuffer commands,
                  pi_call *call) {
    pi_vk_step_layout layout = pi_vk_lay_out_step(model->graph, shape);
    Address step = program->device_step.address;
    pi_vk_recorder recorder = {.model = model,
                               .program = program,
                               .shape = shape,
                               .traits = &model->gpu.traits,
                               .commands = commands,
                               .call = call,
                               .rows = step + layout.rows,
                               .runs = step + layout.runs,
                               .kept = step + layout.kept,
                               .rotations = step + layout.rotations,
                               .pages = step + layout.pages};
    pi_vk.CmdCopyBuffer(commands, program->host_step.handle, program->device_step.handle, 1,
                        &(VkBufferCopy){.size = layout.size});
    pi_vk_barrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
    const pi_plan *plan = program->base.plan;
    if (shape->timed) pi_vk.CmdResetQueryPool(commands, program->timestamps, 0, (uint32_t)plan->stage_count + 1);
    for (int s = shape->first_stage; s <= shape->end_stage; s++) {
        if (shape->timed)
            pi_vk.CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, program->timestamps, (uint32_t)s);
        if (s < shape->end_stage) record_stage(&recorder, &plan->stages[s]);
    }
    pi_vk_barrier(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                  VK_PIPELINE_STAGE_HOST_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT);
    return call->status == PI_OK;
}
