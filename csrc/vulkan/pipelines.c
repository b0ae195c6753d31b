#include <stdlib.h>

#include "device.h"
#include "pool.h"
#include "spirv.h"

#define DESCRIBE_SHADER(name)                                                                                          \
    {#name, {spirv_##name, spirv_##name##_wide}, {sizeof spirv_##name, sizeof spirv_##name##_wide}},
static const struct {
    const char *name;
    const uint32_t *code[2]; /* the second has wide addresses */
    size_t size[2];
} shaders[] = {SHADERS(DESCRIBE_SHADER)};

#define DESCRIBE_CONSTANT(id, name) {id, offsetof(pi_vk_kernel, name), sizeof(uint32_t)},
static const VkSpecializationMapEntry constants[] = {SHADER_CONSTANTS(DESCRIBE_CONSTANT)};

static void create_pipeline(const pi_vk_gpu *gpu, pi_vk_pipeline *pipeline) {
    const pi_vk_kernel *kernel = &pipeline->kernel;
    VkShaderModuleCreateInfo source = {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                       .codeSize = shaders[kernel->shader].size[gpu->traits.has_wide_addresses],
                                       .pCode = shaders[kernel->shader].code[gpu->traits.has_wide_addresses]};
    VkSpecializationInfo specialization = {PI_COUNT(constants), constants, sizeof *kernel, kernel};
    VkComputePipelineCreateInfo info = {.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                  .pName = "main",
                                                  .pSpecializationInfo = &specialization},
                                        .layout = gpu->layout};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, NULL, kernel->SUBGROUP};
    if (kernel->MATRIX_M) { /* these kernels divide their work by subgroup */
        info.stage.pNext = &subgroup;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    pipeline->result = pi_vk.CreateShaderModule(gpu->handle, &source, NULL, &info.stage.module);
    if (pipeline->result < VK_SUCCESS) return;
    pipeline->result = pi_vk.CreateComputePipelines(gpu->handle, gpu->cache, 1, &info, NULL, &pipeline->handle);
    pi_vk.DestroyShaderModule(gpu->handle, info.stage.module, NULL);
}

VkPipeline pi_vk_pipeline_for(pi_vk_gpu *gpu, const pi_vk_kernel *kernel, pi_call *call) {
    for (int i = 0; i < gpu->pipelines_wanted; i++)
        if (memcmp(&gpu->pipelines[i].kernel, kernel, sizeof *kernel) == 0) return gpu->pipelines[i].handle;
    if (pi_reserve((void *)&gpu->pipelines, &gpu->pipeline_capacity, gpu->pipelines_wanted + 1, sizeof *gpu->pipelines,
                   call))
        gpu->pipelines[gpu->pipelines_wanted++] = (pi_vk_pipeline){.kernel = *kernel};
    return VK_NULL_HANDLE;
}

typedef struct {
    pi_vk_gpu *gpu;
    pi_vk_pipeline *pipelines;
    int count;
} making;

static void make_pipelines(void *context, const pi_worker *worker) {
    const making *job = context;
    PI_FOR_EACH_TASK (i, worker, job->count) create_pipeline(job->gpu, &job->pipelines[i]);
}

static void report(const pi_vk_pipeline *pipeline, pi_call *call) {
    VkResult result = pipeline->result;
    if (result < VK_SUCCESS && result != VK_ERROR_OUT_OF_HOST_MEMORY && result != VK_ERROR_OUT_OF_DEVICE_MEMORY)
        pi_fail(call, PI_KERNEL_FAILED, "the driver can't compile the kernel %s (error %d)",
                shaders[pipeline->kernel.shader].name, result);
    pi_vk_check(result, "vkCreateComputePipelines", call);
}

bool pi_vk_make_pipelines(pi_vk_gpu *gpu, int threads, pi_call *call) {
    int first = gpu->pipeline_count, next = first;
    pi_pool *pool = call->status == PI_OK ? pi_pool_create(PI_MIN(threads, gpu->pipelines_wanted - next), call) : NULL;
    while (next < gpu->pipelines_wanted && call->status == PI_OK &&
           pi_keep_going(call, (double)(next - first) / (gpu->pipelines_wanted - first))) {
        making job = {gpu, gpu->pipelines + next, PI_MIN(threads, gpu->pipelines_wanted - next)};
        pi_pool_run(pool, make_pipelines, &job, call);
        for (int end = next + job.count; next < end; next++) {
            report(&gpu->pipelines[next], call);
            if (gpu->pipelines[next].handle) gpu->pipelines[gpu->pipeline_count++] = gpu->pipelines[next];
        }
    }
    gpu->pipelines_wanted = gpu->pipeline_count;
    pi_pool_destroy(pool);
    return call->status == PI_OK;
}

void *pi_vk_save_pipelines(pi_vk_gpu *gpu, size_t *size) {
    if (!gpu->pipeline_count || gpu->lost || pi_vk_forked()) return NULL;
    if (pi_vk.GetPipelineCacheData(gpu->handle, gpu->cache, size, NULL) != VK_SUCCESS || *size == gpu->saved_bytes)
        return NULL;
    gpu->saved_bytes = *size;
    void *data = malloc(*size);
    if (data && pi_vk.GetPipelineCacheData(gpu->handle, gpu->cache, size, data) == VK_SUCCESS) return data;
    free(data);
    return NULL;
}
