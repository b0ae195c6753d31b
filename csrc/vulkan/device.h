/* An open GPU: what it can do, its memory, its pipelines and its queue. It knows nothing of models. */
#pragma once

#include "loader.h"
#include "vulkan.h"

typedef uint64_t Address;
typedef uint32_t uint;
#include "interface.h"

#define PUSH_BYTES 128

typedef struct {
    pi_vulkan_description description;
    VkPhysicalDevice physical;
    VkPhysicalDeviceLimits limits;
    VkPhysicalDeviceMemoryProperties memory;
    uint32_t queue_family;
    uint32_t subgroup;                     /* no subgroup is smaller */
    uint32_t matrix_m, matrix_n, matrix_k; /* in the matrix tier */
    bool is_software, is_portability_subset;
} pi_vk_traits;

#define SHADERS(X)                                                                                                     \
    X(rows)                                                                                                            \
    X(matvec)                                                                                                          \
    X(matvec_dot)                                                                                                      \
    X(halves) X(matmul) X(matmul_few) X(remember) X(attend) X(merge) X(attend_many) X(route) X(sort) X(conv) X(delta)
#define DECLARE_SHADER(name) SHADER_##name,
typedef enum { SHADERS(DECLARE_SHADER) SHADER_COUNT } pi_vk_shader;

/* A shader with its specialization constants. */
#define DECLARE_CONSTANT(id, name) uint32_t name;
typedef struct {
    SHADER_CONSTANTS(DECLARE_CONSTANT)
    pi_vk_shader shader;
} pi_vk_kernel;

typedef struct {
    pi_vk_kernel kernel;
    VkPipeline handle;
} pi_vk_pipeline;

typedef struct {
    pi_vk_traits traits;
    VkDevice handle;
    VkQueue queue;
    VkCommandPool command_pool;
    VkFence fence;
    bool busy; /* the fence has yet to be waited for */
    VkPipelineLayout layout;
    pi_vk_pipeline *pipelines;
    int pipeline_count, pipeline_capacity;
} pi_vk_gpu;

typedef struct {
    VkBuffer handle;
    VkDeviceMemory memory;
    Address address;
    size_t size;
    uint8_t *mapped; /* if it is in the host's memory */
} pi_vk_buffer;

/* traits.c */
bool pi_vk_read_traits(int index, pi_vk_traits *traits, pi_call *call);

/* device.c. Close the GPU whether or not it opened. One submission is in flight at a time. */
bool pi_vk_open_gpu(pi_vk_gpu *gpu, pi_call *call);
void pi_vk_close_gpu(pi_vk_gpu *gpu);
bool pi_vk_begin_commands(pi_vk_gpu *gpu, VkCommandBuffer *commands, pi_call *call); /* allocates them if null */
void pi_vk_free_commands(pi_vk_gpu *gpu, VkCommandBuffer commands);
void pi_vk_barrier(VkCommandBuffer commands, VkPipelineStageFlags from, VkPipelineStageFlags to);
bool pi_vk_submit(pi_vk_gpu *gpu, VkCommandBuffer commands, pi_call *call);
bool pi_vk_wait(pi_vk_gpu *gpu, pi_call *call);

/* memory.c. A buffer that fails to be made is left empty. */
bool pi_vk_create_buffer(pi_vk_gpu *gpu, size_t size, bool on_host, pi_vk_buffer *buffer, pi_call *call);
void pi_vk_destroy_buffer(pi_vk_gpu *gpu, pi_vk_buffer *buffer);

/* pipelines.c. Pipelines are made on first use. */
VkPipeline pi_vk_pipeline_for(pi_vk_gpu *gpu, const pi_vk_kernel *kernel, pi_call *call);
