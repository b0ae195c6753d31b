#include <stdlib.h>

#include "device.h"
#include "spirv.h"

#define DESCRIBE_SHADER(name) {#name, spirv_##name, sizeof spirv_##name},
static const struct {
    const char *name;
    const uint32_t *code;
    size_t size;
} shaders[] = {SHADERS(DESCRIBE_SHADER)};

#define DESCRIBE_CONSTANT(id, name) {id, offsetof(pi_vk_kernel, name), sizeof(uint32_t)},
static const VkSpecializationMapEntry constants[] = {SHADER_CONSTANTS(DESCRIBE_CONSTANT)};

static VkPipeline create_pipeline(pi_vk_gpu *gpu, const pi_vk_kernel *kernel, pi_call *call) {
    VkShaderModuleCreateInfo source = {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                       .codeSize = shaders[kernel->shader].size,
                                       .pCode = shaders[kernel->shader].code};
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
    VkPipeline pipeline = VK_NULL_HANDLE;
    if (!VK_TRY(call, CreateShaderModule, gpu->handle, &source, NULL, &info.stage.module)) return pipeline;
    VkResult result = pi_vk.CreateComputePipelines(gpu->handle, gpu->cache, 1, &info, NULL, &pipeline);
    if (result < VK_SUCCESS && result != VK_ERROR_OUT_OF_HOST_MEMORY && result != VK_ERROR_OUT_OF_DEVICE_MEMORY)
        pi_fail(call, PI_KERNEL_FAILED, "the driver can't compile the kernel %s (error %d)",
                shaders[kernel->shader].name, result);
    pi_vk_check(result, "vkCreateComputePipelines", call);
    pi_vk.DestroyShaderModule(gpu->handle, info.stage.module, NULL);
    return pipeline;
}

VkPipeline pi_vk_pipeline_for(pi_vk_gpu *gpu, const pi_vk_kernel *kernel, pi_call *call) {
    for (int i = 0; i < gpu->pipeline_count; i++)
        if (memcmp(&gpu->pipelines[i].kernel, kernel, sizeof *kernel) == 0) return gpu->pipelines[i].handle;
    if (!pi_keep_going(call, 0) || !pi_reserve((void *)&gpu->pipelines, &gpu->pipeline_capacity,
                                               gpu->pipeline_count + 1, sizeof *gpu->pipelines, call))
        return VK_NULL_HANDLE;
    VkPipeline pipeline = create_pipeline(gpu, kernel, call);
    if (pipeline) gpu->pipelines[gpu->pipeline_count++] = (pi_vk_pipeline){*kernel, pipeline};
    return pipeline;
}

void *pi_vk_save_pipelines(pi_vk_gpu *gpu, size_t *size) {
    if (gpu->pipelines_saved == gpu->pipeline_count || gpu->lost || pi_vk_forked()) return NULL;
    gpu->pipelines_saved = gpu->pipeline_count;
    void *data = pi_vk.GetPipelineCacheData(gpu->handle, gpu->cache, size, NULL) == VK_SUCCESS ? malloc(*size) : NULL;
    if (data && pi_vk.GetPipelineCacheData(gpu->handle, gpu->cache, size, data) == VK_SUCCESS) return data;
    free(data);
    return NULL;
}
