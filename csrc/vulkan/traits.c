/* Finds out what each physical device can do. */
#include <stdio.h>
#include <stdlib.h>

#include "device.h"

#define MAX_QUEUE_FAMILIES 16
#define MAX_MATRIX_SHAPES 128
#define USUAL_CORES 32

typedef struct {
    VkPhysicalDeviceProperties2 core;
    VkPhysicalDeviceVulkan11Properties v11;
    VkPhysicalDeviceVulkan12Properties v12;
    VkPhysicalDeviceVulkan13Properties v13;
    VkPhysicalDeviceShaderSMBuiltinsPropertiesNV cores;
} properties;

typedef struct {
    VkPhysicalDeviceFeatures2 core;
    VkPhysicalDeviceVulkan12Features v12;
    VkPhysicalDeviceVulkan13Features v13;
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrix;
} features;

static bool find_queue_family(pi_vk_traits *traits) {
    VkQueueFamilyProperties families[MAX_QUEUE_FAMILIES];
    uint32_t count = MAX_QUEUE_FAMILIES;
    pi_vk.GetPhysicalDeviceQueueFamilyProperties(traits->physical, &count, families);
    for (traits->queue_family = 0; traits->queue_family < count; traits->queue_family++)
        if (families[traits->queue_family].queueFlags & VK_QUEUE_COMPUTE_BIT) return true;
    return false;
}

static bool is_tile_side(uint32_t size) { return size == 8 || size == 16; }

static bool find_matrix_shape(pi_vk_traits *traits) {
    VkCooperativeMatrixPropertiesKHR shapes[MAX_MATRIX_SHAPES] = {0};
    uint32_t count = MAX_MATRIX_SHAPES;
    for (uint32_t i = 0; i < count; i++) shapes[i].sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR;
    if (pi_vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR(traits->physical, &count, shapes) < VK_SUCCESS)
        return false;
    for (const VkCooperativeMatrixPropertiesKHR *shape = shapes; shape < shapes + count; shape++) {
        bool halves_in = shape->AType == VK_COMPONENT_TYPE_FLOAT16_KHR && shape->BType == shape->AType;
        bool floats_out = shape->CType == VK_COMPONENT_TYPE_FLOAT32_KHR && shape->ResultType == shape->CType;
        if (!halves_in || !floats_out || shape->scope != VK_SCOPE_SUBGROUP_KHR) continue;
        if (!is_tile_side(shape->MSize) || !is_tile_side(shape->NSize) || !is_tile_side(shape->KSize)) continue;
        if (shape->NSize > traits->subgroup || shape->MSize * shape->NSize < 4 * traits->subgroup)
            continue; /* too much, or too little, for each thread */
        if (shape->MSize * shape->NSize * shape->KSize <= traits->matrix_m * traits->matrix_n * traits->matrix_k)
            continue;
        traits->matrix_m = shape->MSize;
        traits->matrix_n = shape->NSize;
        traits->matrix_k = shape->KSize;
    }
    return traits->matrix_m != 0;
}

static bool read_extensions(pi_vk_traits *traits, pi_call *call) {
    uint32_t count = 0;
    if (!VK_TRY(call, EnumerateDeviceExtensionProperties, traits->physical, NULL, &count, NULL)) return false;
    VkExtensionProperties *all = pi_alloc(count, sizeof *all, call);
    bool listed = all && VK_TRY(call, EnumerateDeviceExtensionProperties, traits->physical, NULL, &count, all);
    traits->has_budget = listed && pi_vk_has_extension(all, count, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    traits->has_matrices = listed && pi_vk_has_extension(all, count, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
    traits->counts_cores = listed && pi_vk_has_extension(all, count, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME);
    traits->is_portability_subset = listed && pi_vk_has_extension(all, count, "VK_KHR_portability_subset");
    free(all);
    return listed;
}

/* Returns what the device lacks, or NULL. */
static const char *read_abilities(pi_vk_traits *traits, uint32_t version) {
    if (version < VK_API_VERSION_1_2) return "Vulkan 1.2";
    bool modern = version >= VK_API_VERSION_1_3;
    properties has = {
        .core = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &has.v11},
        .v11 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, .pNext = &has.v12},
        .v12 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES, .pNext = modern ? &has.v13 : NULL},
        .v13 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES,
                .pNext = traits->counts_cores ? &has.cores : NULL},
        .cores = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV,
                  .shaderSMCount = USUAL_CORES}};
    features can = {
        .core = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &can.v12},
        .v12 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .pNext = modern ? &can.v13 : NULL},
        .v13 = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES,
                .pNext = traits->has_matrices ? &can.matrix : NULL},
        .matrix = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR}};
    pi_vk.GetPhysicalDeviceProperties2(traits->physical, &has.core);
    pi_vk.GetPhysicalDeviceFeatures2(traits->physical, &can.core);

    VkSubgroupFeatureFlags operations = VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    traits->subgroup = modern ? has.v13.minSubgroupSize : has.v11.subgroupSize;
    traits->cores = has.cores.shaderSMCount;
    traits->largest_allocation = has.v11.maxMemoryAllocationSize;
    const VkPhysicalDeviceProperties *basics = &has.core.properties;
    snprintf(traits->description.driver, sizeof traits->description.driver,
             "%s %s (version %#x, device %04x:%04x, subgroups of %u)", has.v12.driverName, has.v12.driverInfo,
             basics->driverVersion, basics->vendorID, basics->deviceID, traits->subgroup);
    if (!find_queue_family(traits)) return "a compute queue";
    if (!can.v12.bufferDeviceAddress) return "buffer device addresses";
    if ((has.v11.subgroupSupportedOperations & operations) != operations || traits->subgroup < 4)
        return "subgroups of at least 4, with arithmetic and shuffles";
    /* With subgroups of 16, lavapipe 26 overruns its stack when it joins two words into an address. */
    traits->has_wide_addresses =
        has.v12.driverID == VK_DRIVER_ID_MESA_LLVMPIPE && traits->subgroup > 8 && can.core.features.shaderInt64;

    if (!can.v13.shaderIntegerDotProduct) return NULL;
    traits->description.tier = PI_VULKAN_DOT;
    bool sized_subgroups = can.v13.subgroupSizeControl && can.v13.computeFullSubgroups &&
                           has.v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT;
    /* lavapipe offers its 8x8 matrices at any subgroup size, but its compiler crashes on them at other sizes than 8. */
    if (traits->is_software && traits->subgroup != 8) return NULL;
    if (can.matrix.cooperativeMatrix && can.v12.shaderFloat16 && can.v12.vulkanMemoryModel && sized_subgroups &&
        traits->limits.maxComputeSharedMemorySize >= 32768 && find_matrix_shape(traits))
        traits->description.tier = PI_VULKAN_MATRIX;
    traits->has_quartets = has.v12.driverID == VK_DRIVER_ID_NVIDIA_PROPRIETARY && traits->subgroup == 32 &&
                           traits->matrix_m * traits->matrix_n * traits->matrix_k == 16 * 16 * 16;
    return NULL;
}

static void read_memory(pi_vk_traits *traits) {
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                             .pNext = traits->has_budget ? &budget : NULL};
    pi_vk.GetPhysicalDeviceMemoryProperties2(traits->physical, &all);
    traits->memory = all.memoryProperties;
    for (uint32_t i = 0; i < traits->memory.memoryHeapCount; i++) {
        VkMemoryHeap heap = traits->memory.memoryHeaps[i];
        if (!(heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) || heap.size <= traits->description.memory) continue;
        VkDeviceSize allowed = traits->has_budget ? budget.heapBudget[i] : heap.size;
        traits->description.memory = heap.size;
        traits->description.free_memory = allowed - PI_MIN(allowed, budget.heapUsage[i]);
    }
}

static bool read_traits(VkPhysicalDevice physical, pi_vk_traits *traits, pi_call *call) {
    static const char *const kinds[] = {"software", "integrated", "discrete", "virtual", "software"};
    VkPhysicalDeviceProperties basics;
    pi_vk.GetPhysicalDeviceProperties(physical, &basics);
    *traits = (pi_vk_traits){.physical = physical, .limits = basics.limits};
    traits->is_software = basics.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    pi_vulkan_description *description = &traits->description;
    snprintf(description->name, sizeof description->name, "%s", basics.deviceName);
    description->kind = kinds[(uint32_t)basics.deviceType % PI_COUNT(kinds)];
    if (!read_extensions(traits, call)) return false;
    description->lacking = read_abilities(traits, basics.apiVersion);
    if (!description->lacking) read_memory(traits);
    return true;
}

static int list_devices(VkPhysicalDevice devices[PI_VULKAN_MAX_DEVICES], pi_call *call) {
    uint32_t count = PI_VULKAN_MAX_DEVICES;
    if (!VK_TRY(call, EnumeratePhysicalDevices, pi_vk.instance, &count, devices)) return 0;
    if (count == 0) pi_fail(call, PI_DEVICE_FAILED, "the Vulkan drivers found no device");
    return (int)count;
}

int pi_vulkan_describe(bool validate, pi_vulkan_description descriptions[PI_VULKAN_MAX_DEVICES], pi_call *call) {
    VkPhysicalDevice devices[PI_VULKAN_MAX_DEVICES];
    int count = pi_vk_start(validate, call) ? list_devices(devices, call) : 0;
    for (int i = 0; i < count; i++) {
        pi_vk_traits traits;
        pi_call own = {0}; /* one broken driver must not hide the others */
        if (!read_traits(devices[i], &traits, &own)) traits.description.lacking = "a driver that answers";
        descriptions[i] = traits.description;
    }
    return count;
}

bool pi_vk_read_traits(int index, pi_vk_traits *traits, pi_call *call) {
    VkPhysicalDevice devices[PI_VULKAN_MAX_DEVICES];
    int count = pi_vk_start(false, call) ? list_devices(devices, call) : 0;
    if (index < 0 || index >= count) return pi_fail(call, PI_DEVICE_FAILED, "there is no Vulkan device %d", index);
    if (!read_traits(devices[index], traits, call)) return false;
    const pi_vulkan_description *about = &traits->description;
    return !about->lacking || pi_fail(call, PI_DEVICE_FAILED, "%s lacks %s", about->name, about->lacking);
}
