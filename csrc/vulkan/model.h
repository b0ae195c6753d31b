/* A model on a GPU: its weights, its programs, and the recording of a step. */
#pragma once

#include "device.h"

#define RECORDINGS 16        /* kept for each program */
#define MAX_PARTIAL_ROWS 256 /* rows times spans, in a split attention */

typedef struct {
    Address address; /* 0 if no shader reads the tensor */
    float half_gain;
} pi_vk_weight;

typedef struct {
    pi_device base;
    pi_vk_gpu gpu;
    int threads;
    const pi_graph *graph;
    pi_vk_weight *weights; /* for each tensor */
    pi_vk_buffer *slabs;
    int slab_count, slab_capacity;
    uint32_t *cache_offsets; /* for each node */
    size_t page_bytes;
} pi_vk_model;

/* All that the commands of a step depend on. The rest reaches the shaders through memory. */
typedef struct {
    int rows, kept;
    int longest; /* no sequence has more positions; rounded up, so that a recording serves many steps */
    int page_slots;
    int decoding; /* no two rows are of one sequence */
    int timed;
} pi_vk_shape;

typedef struct {
    pi_vk_shape shape;
    VkCommandBuffer commands;
    uint64_t last_used;
} pi_vk_recording;

/* Where a step's parts lie in the buffers that carry them. */
typedef struct {
    size_t rows, kept, rotations, pages, size;
} pi_vk_step_layout;

enum { OPERAND_ASIDE = 2, OPERAND_COUNT }; /* a kernel reads one of the first two while it writes the other */

typedef struct {
    pi_program base;
    pi_vk_buffer arenas[PI_ARENA_COUNT], operands[OPERAND_COUNT], partials, host_step, device_step;
    pi_vk_recording recordings[RECORDINGS];
    uint64_t runs;
    VkQueryPool timestamps; /* before the first stage and after each; made when first needed */
} pi_vk_program;

static inline pi_vk_step_layout pi_vk_lay_out_step(const pi_graph *graph, const pi_vk_shape *shape) {
    size_t rows = (size_t)shape->rows, kept = rows * sizeof(pi_row),
           rotations = PI_ROUND_UP(kept + rows * sizeof(int32_t), 16);
    size_t pages = PI_ROUND_UP(rotations + rows * (size_t)graph->rotation_width * sizeof(float), 16);
    return (pi_vk_step_layout){0, kept, rotations, pages, pages + (size_t)shape->page_slots * sizeof(Address)};
}

/* tiles.c: the layout that interface.h describes. Packing returns a bound on the weights' magnitude. */
size_t pi_vk_tile_bytes(const pi_tensor *tensor);
float pi_vk_pack_tile(const pi_tensor *tensor, int first_row, uint8_t *tile);

/* upload.c */
bool pi_vk_upload_weights(pi_vk_model *model, pi_call *call);

/* record.c */
bool pi_vk_record(pi_vk_model *model, pi_vk_program *program, const pi_vk_shape *shape, VkCommandBuffer commands,
                  pi_call *call);
