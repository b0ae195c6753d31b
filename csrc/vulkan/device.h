/* An open GPU: what it can do, its memory, its pipelines and its queue. It knows nothing of models. */
#pragma once

#include "loader.h"
#include "vulkan.h"

typedef uint64_t Address;
typedef uint32_t uint;
#include "interface.h"

#define PUSH_BYTES 128
#define IN_FLIGHT 2 /* submissions: one runs while the next waits behind it */

typedef struct {
    pi_vulkan_description description;
    VkPhysicalDevice physical;
    VkPhysicalDeviceLimits limits;
    VkPhysicalDeviceMemoryProperties memory;
    uint32_t queue_family;
    uint32_t subgroup;                     /* no subgroup is smaller */
    uint32_t matrix_m, matrix_n, matrix_k; /* in the matrix tier */
    bool has_quartets;                     /* see QUARTETS in interface.h */
    bool has_wide_addresses;               /* see common.glsl */
    uint32_t cores; /* that each run workgroups by themselves; a guess if the driver does not say */
    size_t largest_allocation;
    unsigned avoided; /* a bit for each shader */
    bool is_software, is_portability_subset, has_matrices, has_budget, counts_cores;
} pi_vk_traits;

#define SHADERS(X)                                                                                                     \
    PI_VULKAN_FAST_SHADERS(X) X(rows) X(matvec) X(halves) X(remember) X(attend) X(route) X(sort) X(conv) X(delta)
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
    VkResult result; /* of making it */
} pi_vk_pipeline;

typedef struct {
    pi_vk_traits traits;
    VkDevice handle;
    VkQueue queue;
    VkCommandPool command_pool;
    VkFence fences[IN_FLIGHT];
    uint64_t submitted, finished;
    bool lost;
    uint32_t allocations;
    VkPipelineLayout layout;
    VkPipelineCache cache;
    pi_vk_pipeline *pipelines;
    int pipeline_count, pipelines_wanted; /* those that are yet to be made come last */
    int pipeline_capacity;
    size_t saved_bytes; /* of the cache, as it is on disk */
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

/* device.c. Close the GPU whether or not it opened. */
bool pi_vk_open_gpu(pi_vk_gpu *gpu, const pi_vulkan_options *options, pi_call *call);
void pi_vk_close_gpu(pi_vk_gpu *gpu);
bool pi_vk_begin_commands(pi_vk_gpu *gpu, VkCommandBuffer *commands, pi_call *call); /* allocates them if null */
void pi_vk_free_commands(pi_vk_gpu *gpu, VkCommandBuffer commands);
void pi_vk_barrier(VkCommandBuffer commands, VkPipelineStageFlags from, VkPipelineStageFlags to);
bool pi_vk_submit(pi_vk_gpu *gpu, VkCommandBuffer commands, pi_call *call);
bool pi_vk_wait(pi_vk_gpu *gpu, int left_running, pi_call *call); /* after a failure, nothing is running */

/* memory.c. A buffer that fails to be made is left empty. */
bool pi_vk_create_buffer(pi_vk_gpu *gpu, size_t size, bool on_host, pi_vk_buffer *buffer, pi_call *call);
void pi_vk_destroy_buffer(pi_vk_gpu *gpu, pi_vk_buffer *buffer);

/* pipelines.c. Asking for a pipeline that is yet to be made gives none, and adds it to those that the second call makes
 * together. That call forgets them if `call` has failed. */
VkPipeline pi_vk_pipeline_for(pi_vk_gpu *gpu, const pi_vk_kernel *kernel, pi_call *call);
bool pi_vk_make_pipelines(pi_vk_gpu *gpu, int threads, pi_call *call);
void *pi_vk_save_pipelines(pi_vk_gpu *gpu, size_t *size);

static inline bool pi_vk_may_use(const pi_vk_traits *traits, pi_vk_shader shader) {
    pi_vulkan_tier needed = shader == SHADER_merge || shader == SHADER_sieve ? PI_VULKAN_PORTABLE
                            : shader == SHADER_matvec_dot                    ? PI_VULKAN_DOT
                                                                             : PI_VULKAN_MATRIX;
    return traits->description.tier >= needed && !(traits->avoided >> shader & 1);
}
