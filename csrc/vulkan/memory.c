/* Buffers, each with its own allocation. Callers make few and large ones. */
#include "device.h"

static int find_memory_type(const pi_vk_gpu *gpu, uint32_t allowed, VkMemoryPropertyFlags wanted) {
    const VkPhysicalDeviceMemoryProperties *memory = &gpu->traits.memory;
    for (uint32_t i = 0; i < memory->memoryTypeCount; i++)
        if (allowed >> i & 1 && (memory->memoryTypes[i].propertyFlags & wanted) == wanted) return (int)i;
    return -1;
}

static bool allocate(pi_vk_gpu *gpu, bool on_host, pi_vk_buffer *buffer, pi_call *call) {
    VkMemoryRequirements needs;
    pi_vk.GetBufferMemoryRequirements(gpu->handle, buffer->handle, &needs);
    VkMemoryPropertyFlags required = on_host
                                         ? VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
                                         : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    int type =
        on_host ? find_memory_type(gpu, needs.memoryTypeBits, required | VK_MEMORY_PROPERTY_HOST_CACHED_BIT) : -1;
    if (type < 0) type = find_memory_type(gpu, needs.memoryTypeBits, required);
    if (type < 0) return pi_fail(call, PI_DEVICE_FAILED, "the device has no suitable kind of memory");
    VkMemoryAllocateFlagsInfo flags = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, (uint32_t)type};
    VkDeviceMemory memory;
    if (!VK_TRY(call, AllocateMemory, gpu->handle, &info, NULL, &memory)) return false;
    buffer->memory = memory;
    gpu->allocations++;
    return VK_TRY(call, BindBufferMemory, gpu->handle, buffer->handle, memory, 0) &&
           (!on_host || VK_TRY(call, MapMemory, gpu->handle, memory, 0, VK_WHOLE_SIZE, 0, (void **)&buffer->mapped));
}

bool pi_vk_create_buffer(pi_vk_gpu *gpu, size_t size, bool on_host, pi_vk_buffer *buffer, pi_call *call) {
    VkBufferCreateInfo info = {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                               .size = PI_MAX(size, 16),
                               .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                                        VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    VkBuffer handle;
    *buffer = (pi_vk_buffer){0};
    if (size > gpu->traits.largest_allocation)
        return pi_fail(call, PI_DEVICE_FAILED,
                       "out of device memory: %zu MB is needed at once, and the device allows %zu", size >> 20,
                       gpu->traits.largest_allocation >> 20);
    if (gpu->allocations >= gpu->traits.limits.maxMemoryAllocationCount)
        return pi_fail(call, PI_DEVICE_FAILED, "out of device memory: it allows only %u allocations", gpu->allocations);
    if (!pi_vk_refuse_if_forked(call) || !VK_TRY(call, CreateBuffer, gpu->handle, &info, NULL, &handle)) return false;
    *buffer = (pi_vk_buffer){.handle = handle, .size = size};
    if (!allocate(gpu, on_host, buffer, call)) {
        pi_vk_destroy_buffer(gpu, buffer);
        return false;
    }
    VkBufferDeviceAddressInfo address = {.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = handle};
    buffer->address = pi_vk.GetBufferDeviceAddress(gpu->handle, &address);
    return true;
}

void pi_vk_destroy_buffer(pi_vk_gpu *gpu, pi_vk_buffer *buffer) {
    if (buffer->handle && !pi_vk_forked()) {
        pi_vk.DestroyBuffer(gpu->handle, buffer->handle, NULL);
        pi_vk.FreeMemory(gpu->handle, buffer->memory, NULL);
        gpu->allocations -= buffer->memory != VK_NULL_HANDLE;
    }
    *buffer = (pi_vk_buffer){0};
}
