/* A model on a GPU: its weights, its programs, and the recording of a step. */
#pragma once

#include "device.h"

#define RECORDINGS 16        /* kept for each program */
#define MAX_PARTIAL_ROWS 256 /* rows times spans, in a split attention */

typedef struct {
    pi_device base;
    pi_vk_gpu gpu;
    int threads;
    const pi_graph *graph;
    Address *weights; /* for each tensor; 0 if no shader reads it */
    pi_vk_buffer *slabs;
    int slab_count, slab_capacity;
    size_t *cache_offsets; /* for each node */
    size_t page_bytes[PI_PAGE_KINDS];
    pi_vk_buffer slice_sums;  /* see interface.h */
    VkCommandBuffer clearing; /* of new buffers */
} pi_vk_model;

/* All that the commands of a step depend on. The rest reaches the shaders through memory. */
typedef struct {
    int rows, runs, kept, first_stage, end_stage;
    int longest; /* no sequence has more positions; rounded up, so that a recording serves many steps */
    int page_slots;
    int timed, sieved;
} pi_vk_shape;

typedef struct {
    pi_vk_shape shape;
    VkCommandBuffer *commands; /* each is submitted by itself, and is short enough for a driver's watchdog */
    int command_count, allocated, capacity;
    uint64_t last_used;
} pi_vk_recording;

/* Where a step's parts lie in the buffers that carry them. */
typedef struct {
    size_t rows, runs, kept, rotations, pages, size;
} pi_vk_step_layout;

/* Kernels read and write the first ones in turn. Stages on the side have their own, and so disturb nothing. */
enum { OPERAND_ASIDE = 3, OPERAND_COUNT };

typedef struct {
    pi_program base;
    pi_vk_buffer arenas[PI_ARENA_COUNT], operands[OPERAND_COUNT], partials, sorted, host_step, device_step;
    pi_vk_buffer logits, maxima, host_maxima; /* of a sieved step; they grow with the rows */
    pi_vk_recording recordings[RECORDINGS];
    uint64_t runs;
    VkQueryPool timestamps; /* before the first stage and after each; made when first needed */
} pi_vk_program;

static inline pi_vk_step_layout pi_vk_lay_out_step(const pi_graph *graph, const pi_vk_shape *shape) {
    size_t rows = (size_t)shape->rows, runs = rows * sizeof(pi_row), kept = runs + rows * sizeof(pi_run);
    size_t rotations = PI_ROUND_UP(kept + rows * sizeof(int32_t), 16);
    size_t pages = PI_ROUND_UP(rotations + rows * (size_t)graph->rotation_width * sizeof(float), 16);
    return (pi_vk_step_layout){0, runs, kept, rotations, pages, pages + (size_t)shape->page_slots * sizeof(Address)};
}

/* tiles.c: the layout that interface.h describes. Packing returns a bound on the weights' magnitude. */
size_t pi_vk_tile_bytes(const pi_tensor *tensor);
float pi_vk_pack_tile(const pi_tensor *tensor, pi_band band, uint8_t *tile);

/* upload.c. The second gives the constant PIECE_BYTES for a kernel that reads the matrix. */
bool pi_vk_upload_weights(pi_vk_model *model, pi_call *call);
uint32_t pi_vk_piece_bytes(const pi_vk_model *model, const pi_tensor *matrix);

/* record_linear.c: the room that a matrix stage needs for its operand, in steps of up to that many rows. */
size_t pi_vk_operand_bytes(const pi_vk_traits *traits, const pi_stage *stage, int rows);

/* record.c. The first only notes the pipelines that are missing, and its recording is then useless. */
bool pi_vk_try_recording(pi_vk_model *model, pi_vk_program *program, const pi_vk_shape *shape,
                         pi_vk_recording *recording, pi_call *call);
bool pi_vk_record(pi_vk_model *model, pi_vk_program *program, const pi_vk_shape *shape, pi_vk_recording *recording,
                  pi_call *call);
