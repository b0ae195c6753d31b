/* A Vulkan driver for the tests, which wraps the one that REAL_DRIVER names. It can report smaller limits, compute
 * wrongly and fail, and it counts what is alive. It lies under the validation layer, which so checks those limits.
 * New memory always holds NaN. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "vulkan_core.h"

#define SPIRV_HEADER_WORDS 5
#define SPIRV_ADD 129
#define SPIRV_MULTIPLY 133
#define SPIRV_LESS 184
#define SPIRV_AT_LEAST 190

/* The tests read and write these through ctypes. Zero leaves things as they are. */
struct {
    int64_t shared_memory, alignment, binding_range, workgroups, allocation, memory;
    int64_t looks_discrete, is_portability_subset, subset_enabled;
    int64_t wrong_shaders[8], refuses_them; /* by the size of their SPIR-V */
    _Atomic int64_t failing_call, failure, calls;
    _Atomic int64_t alive, pipelines, submissions, cache_bytes_given;
} knobs;

// clang-format off
#define OBJECTS(X) \
    X(Buffer) X(ShaderModule) X(PipelineLayout) X(PipelineCache) X(CommandPool) X(QueryPool) X(Fence)
#define CHANGED(X) \
    X(CreateInstance) X(EnumeratePhysicalDevices) X(GetDeviceProcAddr) X(GetPhysicalDeviceProperties) \
    X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceMemoryProperties2) X(EnumerateDeviceExtensionProperties) \
    X(CreateDevice) X(DestroyDevice) X(AllocateMemory) X(FreeMemory) X(AllocateCommandBuffers) \
    X(CreateComputePipelines) X(DestroyPipeline) X(QueueSubmit) X(WaitForFences)
// clang-format on

#define DECLARE(name) static PFN_vk##name real_##name;
#define DECLARE_PAIR(type) DECLARE(Create##type) DECLARE(Destroy##type)
CHANGED(DECLARE)
OBJECTS(DECLARE_PAIR)
static const char subset[] = "VK_KHR_portability_subset";
static _Thread_local bool refuses_pipeline;

// NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the test itself names the driver
static void *real_symbol(const char *name) { return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_NOW), name); }

static bool is_broken_at(const char *function) {
    const char *broken = getenv("BROKEN_AT");
    return broken && strcmp(broken, function) == 0;
}

/* Makes the call, unless this is the one that is to fail. */
#define UNLESS_FAILING(call) (++knobs.calls == knobs.failing_call ? (VkResult)knobs.failure : (call))

static VkResult made(VkResult result) {
    knobs.alive += result == VK_SUCCESS;
    return result;
}

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const VkAllocationCallbacks *host, VkInstance *out) {
    return is_broken_at("CreateInstance") ? VK_ERROR_INITIALIZATION_FAILED : real_CreateInstance(info, host, out);
}

static VkResult EnumeratePhysicalDevices(VkInstance instance, uint32_t *count, VkPhysicalDevice *out) {
    return is_broken_at("EnumeratePhysicalDevices") ? VK_ERROR_INITIALIZATION_FAILED
                                                    : real_EnumeratePhysicalDevices(instance, count, out);
}

static void disguise(VkPhysicalDeviceProperties *properties) {
    VkPhysicalDeviceLimits *limits = &properties->limits;
    if (knobs.shared_memory) limits->maxComputeSharedMemorySize = (uint32_t)knobs.shared_memory;
    if (knobs.alignment) limits->minStorageBufferOffsetAlignment = (VkDeviceSize)knobs.alignment;
    if (knobs.binding_range) limits->maxStorageBufferRange = (uint32_t)knobs.binding_range;
    for (int i = 0; knobs.workgroups && i < 3; i++) limits->maxComputeWorkGroupCount[i] = (uint32_t)knobs.workgroups;
    if (knobs.looks_discrete) properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}

static void GetPhysicalDeviceProperties(VkPhysicalDevice physical, VkPhysicalDeviceProperties *out) {
    real_GetPhysicalDeviceProperties(physical, out);
    disguise(out);
}

static void *find_in_chain(void *chain, VkStructureType type) {
    VkBaseOutStructure *link = chain;
    while (link && link->sType != type) link = link->pNext;
    return link;
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice physical, VkPhysicalDeviceProperties2 *out) {
    real_GetPhysicalDeviceProperties2(physical, out);
    disguise(&out->properties);
    VkPhysicalDeviceVulkan11Properties *v11 =
        find_in_chain(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
    if (v11 && knobs.allocation) v11->maxMemoryAllocationSize = (VkDeviceSize)knobs.allocation;
}

static void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice physical, VkPhysicalDeviceMemoryProperties2 *out) {
    real_GetPhysicalDeviceMemoryProperties2(physical, out);
    VkPhysicalDeviceMemoryBudgetPropertiesEXT *budget =
        find_in_chain(out, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT);
    if (budget && knobs.memory) budget->heapBudget[0] = budget->heapUsage[0] + (VkDeviceSize)knobs.memory;
}

static VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice physical, const char *layer, uint32_t *count,
                                                   VkExtensionProperties *out) {
    uint32_t room = out ? *count : 0;
    VkResult result = real_EnumerateDeviceExtensionProperties(physical, layer, count, out);
    if (!knobs.is_portability_subset || (out && *count == room)) return result;
    if (out) memcpy(out[*count].extensionName, subset, sizeof subset);
    ++*count;
    return result;
}

static VkResult CreateDevice(VkPhysicalDevice physical, const VkDeviceCreateInfo *info,
                             const VkAllocationCallbacks *host, VkDevice *out) {
    const char *names[64];
    VkDeviceCreateInfo known = *info;
    known.ppEnabledExtensionNames = names;
    known.enabledExtensionCount = 0;
    for (uint32_t i = 0; i < info->enabledExtensionCount; i++)
        if (strcmp(info->ppEnabledExtensionNames[i], subset) != 0)
            names[known.enabledExtensionCount++] = info->ppEnabledExtensionNames[i];
    knobs.subset_enabled = known.enabledExtensionCount < info->enabledExtensionCount;
    return made(UNLESS_FAILING(real_CreateDevice(physical, &known, host, out)));
}

static void DestroyDevice(VkDevice device, const VkAllocationCallbacks *host) {
    knobs.alive--;
    real_DestroyDevice(device, host);
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, const VkAllocationCallbacks *host,
                               VkDeviceMemory *out) {
    if (knobs.allocation && info->allocationSize > (VkDeviceSize)knobs.allocation) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    VkResult result = made(UNLESS_FAILING(real_AllocateMemory(device, info, host, out)));
    void *memory;
    if (result != VK_SUCCESS) return result;
    result =
        ((PFN_vkMapMemory)real_GetDeviceProcAddr(device, "vkMapMemory"))(device, *out, 0, VK_WHOLE_SIZE, 0, &memory);
    memset(memory, 0xFF, info->allocationSize);
    ((PFN_vkUnmapMemory)real_GetDeviceProcAddr(device, "vkUnmapMemory"))(device, *out);
    return result;
}

static void FreeMemory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks *host) {
    knobs.alive -= memory != VK_NULL_HANDLE;
    real_FreeMemory(device, memory, host);
}

static VkResult AllocateCommandBuffers(VkDevice device, const VkCommandBufferAllocateInfo *info, VkCommandBuffer *out) {
    return UNLESS_FAILING(real_AllocateCommandBuffers(device, info, out));
}

static VkResult CreateComputePipelines(VkDevice device, VkPipelineCache cache, uint32_t count,
                                       const VkComputePipelineCreateInfo *infos, const VkAllocationCallbacks *host,
                                       VkPipeline *out) {
    knobs.pipelines++;
    *out = VK_NULL_HANDLE;
    return refuses_pipeline ? VK_ERROR_UNKNOWN
                            : made(UNLESS_FAILING(real_CreateComputePipelines(device, cache, count, infos, host, out)));
}

static void DestroyPipeline(VkDevice device, VkPipeline pipeline, const VkAllocationCallbacks *host) {
    knobs.alive--;
    real_DestroyPipeline(device, pipeline, host);
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *infos, VkFence fence) {
    knobs.submissions++;
    return UNLESS_FAILING(real_QueueSubmit(queue, count, infos, fence));
}

static VkResult WaitForFences(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all, uint64_t timeout) {
    return UNLESS_FAILING(real_WaitForFences(device, count, fences, all, timeout));
}

/* A wrong shader adds wherever it should multiply, and asks "less" for "at least". */
static const void *spoil_shader(const VkShaderModuleCreateInfo *info) {
    static _Thread_local uint32_t words[1 << 16];
    static _Thread_local VkShaderModuleCreateInfo spoiled;
    bool is_wrong = false;
    for (int i = 0; i < 8; i++) is_wrong |= knobs.wrong_shaders[i] == (int64_t)info->codeSize;
    refuses_pipeline = is_wrong && knobs.refuses_them;
    if (!is_wrong) return info;
    memcpy(words, info->pCode, info->codeSize);
    for (size_t at = SPIRV_HEADER_WORDS; at < info->codeSize / 4; at += words[at] >> 16) {
        if ((words[at] & 0xFFFF) == SPIRV_MULTIPLY) words[at] -= SPIRV_MULTIPLY - SPIRV_ADD;
        if ((words[at] & 0xFFFF) == SPIRV_AT_LEAST) words[at] -= SPIRV_AT_LEAST - SPIRV_LESS;
    }
    spoiled = *info;
    spoiled.pCode = words;
    return &spoiled;
}

static const void *inspect(const void *info) {
    VkStructureType type = ((const VkBaseInStructure *)info)->sType;
    if (type == VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO)
        knobs.cache_bytes_given = (int64_t)((const VkPipelineCacheCreateInfo *)info)->initialDataSize;
    return type == VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO ? spoil_shader(info) : info;
}

#define DEFINE_PAIR(type)                                                                                              \
    static VkResult Create##type(VkDevice device, const Vk##type##CreateInfo *info, const VkAllocationCallbacks *host, \
                                 Vk##type *out) {                                                                      \
        return made(UNLESS_FAILING(real_Create##type(device, inspect(info), host, out)));                              \
    }                                                                                                                  \
    static void Destroy##type(VkDevice device, Vk##type object, const VkAllocationCallbacks *host) {                   \
        knobs.alive -= object != VK_NULL_HANDLE;                                                                       \
        real_Destroy##type(device, object, host);                                                                      \
    }
OBJECTS(DEFINE_PAIR)

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name);

static PFN_vkVoidFunction intercept(const char *name, PFN_vkVoidFunction real) {
#define INTERCEPT(function)                                                                                            \
    if (real && strcmp(name, "vk" #function) == 0) {                                                                   \
        real_##function = (PFN_vk##function)real;                                                                      \
        return (PFN_vkVoidFunction)(function);                                                                         \
    }
#define INTERCEPT_PAIR(type) INTERCEPT(Create##type) INTERCEPT(Destroy##type)
    CHANGED(INTERCEPT)
    OBJECTS(INTERCEPT_PAIR)
    return real;
}

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
    return intercept(name, real_GetDeviceProcAddr(device, name));
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    return intercept(name, ((PFN_vkGetInstanceProcAddr)real_symbol("vk_icdGetInstanceProcAddr"))(instance, name));
}

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((VkResult (*)(uint32_t *))real_symbol("vk_icdNegotiateLoaderICDInterfaceVersion"))(version);
}

PFN_vkVoidFunction vk_icdGetPhysicalDeviceProcAddr(VkInstance instance, const char *name) {
    PFN_vkGetInstanceProcAddr find = (PFN_vkGetInstanceProcAddr)real_symbol("vk_icdGetPhysicalDeviceProcAddr");
    return find ? intercept(name, find(instance, name)) : NULL;
}
