#include "device.h"

#include <stdlib.h>

#include "platform.h"

#define SPIN_SECONDS 0.01

static bool create_device(pi_vk_gpu *gpu, pi_call *call) {
    const pi_vk_traits *traits = &gpu->traits;
    bool dot = traits->description.tier >= PI_VULKAN_DOT, matrices = traits->description.tier >= PI_VULKAN_MATRIX;
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR, .cooperativeMatrix = true};
    VkPhysicalDeviceVulkan13Features v13 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES,
                                            .pNext = matrices ? &matrix : NULL,
                                            .shaderIntegerDotProduct = true,
                                            .subgroupSizeControl = matrices,
                                            .computeFullSubgroups = matrices};
    VkPhysicalDeviceVulkan12Features v12 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                            .pNext = dot ? &v13 : NULL,
                                            .bufferDeviceAddress = true,
                                            .shaderFloat16 = matrices,
                                            .vulkanMemoryModel = matrices};
    VkPhysicalDeviceFeatures core = {.shaderInt64 = traits->has_wide_addresses};
    float priority = 1;
    VkDeviceQueueCreateInfo queue = {.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                     .queueFamilyIndex = traits->queue_family,
                                     .queueCount = 1,
                                     .pQueuePriorities = &priority};
    const char *extensions[2];
    VkDeviceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               .pNext = &v12,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .ppEnabledExtensionNames = extensions,
                               .pEnabledFeatures = &core};
    if (matrices) extensions[info.enabledExtensionCount++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
    if (traits->is_portability_subset) extensions[info.enabledExtensionCount++] = "VK_KHR_portability_subset";
    VkDevice handle;
    if (!VK_TRY(call, CreateDevice, traits->physical, &info, NULL, &handle)) return false;
    gpu->handle = handle;
    pi_vk.GetDeviceQueue(handle, traits->queue_family, 0, &gpu->queue);
    return true;
}

/* A failed call leaves its handle undefined. */
#define CREATE(function, info, made)                                                                                   \
    (VK_TRY(call, function, gpu->handle, &(info), NULL, &(made)) || ((made) = VK_NULL_HANDLE, false))

bool pi_vk_open_gpu(pi_vk_gpu *gpu, const pi_vulkan_options *options, pi_call *call) {
    pi_vk_traits *traits = &gpu->traits;
    if (!pi_vk_read_traits(options->index, traits, call)) return false;
    traits->description.tier = PI_MIN(traits->description.tier, options->highest_tier);
    traits->avoided = options->avoided;
    gpu->saved_bytes = options->pipeline_bytes;
    VkCommandPoolCreateInfo pool = {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                    .queueFamilyIndex = traits->queue_family};
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    VkPushConstantRange push = {VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_BYTES};
    VkPipelineLayoutCreateInfo layout = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                         .pushConstantRangeCount = 1,
                                         .pPushConstantRanges = &push};
    VkPipelineCacheCreateInfo cache = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                       .initialDataSize = options->pipeline_bytes,
                                       .pInitialData = options->pipelines};
    return create_device(gpu, call) && CREATE(CreateCommandPool, pool, gpu->command_pool) &&
           CREATE(CreateFence, fence, gpu->fences[0]) && CREATE(CreateFence, fence, gpu->fences[1]) &&
           CREATE(CreatePipelineLayout, layout, gpu->layout) && CREATE(CreatePipelineCache, cache, gpu->cache);
}

void pi_vk_close_gpu(pi_vk_gpu *gpu) {
    if (gpu->handle && !pi_vk_forked()) {
        pi_vk.DeviceWaitIdle(gpu->handle);
        for (int i = 0; i < gpu->pipeline_count; i++)
            pi_vk.DestroyPipeline(gpu->handle, gpu->pipelines[i].handle, NULL);
        pi_vk.DestroyPipelineLayout(gpu->handle, gpu->layout, NULL);
        pi_vk.DestroyPipelineCache(gpu->handle, gpu->cache, NULL);
        for (int i = 0; i < IN_FLIGHT; i++) pi_vk.DestroyFence(gpu->handle, gpu->fences[i], NULL);
        pi_vk.DestroyCommandPool(gpu->handle, gpu->command_pool, NULL);
        pi_vk.DestroyDevice(gpu->handle, NULL);
    }
    free(gpu->pipelines);
}

bool pi_vk_begin_commands(pi_vk_gpu *gpu, VkCommandBuffer *commands, pi_call *call) {
    VkCommandBufferAllocateInfo allocation = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                              .commandPool = gpu->command_pool,
                                              .commandBufferCount = 1};
    VkCommandBufferBeginInfo begin = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    return (*commands || VK_TRY(call, AllocateCommandBuffers, gpu->handle, &allocation, commands)) &&
           VK_TRY(call, BeginCommandBuffer, *commands, &begin);
}

void pi_vk_free_commands(pi_vk_gpu *gpu, VkCommandBuffer commands) {
    if (commands && !pi_vk_forked()) pi_vk.FreeCommandBuffers(gpu->handle, gpu->command_pool, 1, &commands);
}

static VkAccessFlags accesses_of(VkPipelineStageFlags stages) {
    return (stages & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT ? VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT
                                                          : 0) |
           (stages & VK_PIPELINE_STAGE_TRANSFER_BIT ? VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT : 0) |
           (stages & VK_PIPELINE_STAGE_HOST_BIT ? VK_ACCESS_HOST_READ_BIT : 0);
}

void pi_vk_barrier(VkCommandBuffer commands, VkPipelineStageFlags from, VkPipelineStageFlags to) {
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, accesses_of(from), accesses_of(to)};
    pi_vk.CmdPipelineBarrier(commands, from, to, 0, 1, &barrier, 0, NULL, 0, NULL);
}

/* Callers free what the queue was using once they hear of a failure, so it is drained first. */
static bool check_queue(pi_vk_gpu *gpu, VkResult result, const char *function, pi_call *call) {
    if (result >= VK_SUCCESS) return true;
    gpu->lost |= result == VK_ERROR_DEVICE_LOST;
    pi_vk.DeviceWaitIdle(gpu->handle);
    gpu->finished = gpu->submitted;
    return pi_vk_check(result, function, call);
}

bool pi_vk_submit(pi_vk_gpu *gpu, VkCommandBuffer commands, pi_call *call) {
    VkSubmitInfo info = {.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
    VkFence fence = gpu->fences[gpu->submitted % IN_FLIGHT];
    if (gpu->lost) return pi_fail(call, PI_DEVICE_FAILED, "the device was lost; load the model again");
    bool submitted = pi_vk_wait(gpu, IN_FLIGHT - 1, call) &&
                     check_queue(gpu, pi_vk.ResetFences(gpu->handle, 1, &fence), "vkResetFences", call) &&
                     check_queue(gpu, pi_vk.QueueSubmit(gpu->queue, 1, &info, fence), "vkQueueSubmit", call);
    gpu->submitted += submitted;
    return submitted;
}

/* A GPU is polled, because waking from a blocking wait can take milliseconds. */
bool pi_vk_wait(pi_vk_gpu *gpu, int left_running, pi_call *call) {
    double spin_until = pi_seconds() + SPIN_SECONDS;
    while (gpu->finished + (uint64_t)left_running < gpu->submitted) {
        if (pi_seconds() > spin_until) pi_nap();
        VkResult result = pi_vk.WaitForFences(gpu->handle, 1, &gpu->fences[gpu->finished % IN_FLIGHT], true,
                                              gpu->traits.is_software ? UINT64_MAX : 0);
        if (!check_queue(gpu, result, "vkWaitForFences", call)) return false;
        gpu->finished += result == VK_SUCCESS;
    }
    return true;
}
