/* The Vulkan functions in use, and the process's one instance. */
#pragma once

#include "call.h"
#include "vulkan_core.h"

// clang-format off
#define INSTANCE_FUNCTIONS(X) \
    X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) X(GetPhysicalDeviceProperties) \
    X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties2) \
    X(GetPhysicalDeviceQueueFamilyProperties) X(GetPhysicalDeviceCooperativeMatrixPropertiesKHR) \
    X(CreateDebugUtilsMessengerEXT) X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue) X(DeviceWaitIdle) \
    X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(GetBufferDeviceAddress) X(AllocateMemory) \
    X(FreeMemory) X(BindBufferMemory) X(MapMemory) X(CreateShaderModule) X(DestroyShaderModule) \
    X(CreatePipelineLayout) X(DestroyPipelineLayout) X(CreateComputePipelines) X(DestroyPipeline) \
    X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) X(FreeCommandBuffers) X(BeginCommandBuffer) \
    X(EndCommandBuffer) X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdCopyBuffer) X(CmdFillBuffer) \
    X(CmdPipelineBarrier) X(CreateQueryPool) X(DestroyQueryPool) X(CmdResetQueryPool) X(CmdWriteTimestamp) \
    X(GetQueryPoolResults) X(CreateFence) X(DestroyFence) X(ResetFences) X(WaitForFences) X(QueueSubmit) \
    X(CreatePipelineCache) X(DestroyPipelineCache) X(GetPipelineCacheData)
// clang-format on

#define DECLARE_FUNCTION(name) PFN_vk##name name;
typedef struct {
    VkInstance instance;
    long process;
    INSTANCE_FUNCTIONS(DECLARE_FUNCTION)
} pi_vk_library;

extern pi_vk_library pi_vk;

bool pi_vk_start(bool validate, pi_call *call);

/* A driver's state doesn't survive a fork. */
bool pi_vk_forked(void);
bool pi_vk_refuse_if_forked(pi_call *call);

bool pi_vk_check(VkResult result, const char *function, pi_call *call);
#define VK_TRY(call, function, ...) pi_vk_check(pi_vk.function(__VA_ARGS__), "vk" #function, call)

bool pi_vk_has_extension(const VkExtensionProperties *extensions, uint32_t count, const char *name);
