/* What the files that turn stages into dispatches share. */
#pragma once

#include "half.h"
#include "model.h"

/* What an operand buffer holds at this point of the recording. */
typedef struct {
    const pi_node *value, *norm;
    uint32_t forms;
} pi_vk_operand;

typedef struct {
    pi_vk_model *model;
    pi_vk_program *program;
    const pi_vk_shape *shape;
    const pi_vk_traits *traits;
    VkCommandBuffer commands;
    pi_call *call; /* once it has failed, nothing more is recorded */
    Address rows, runs, kept, rotations, pages;
    pi_vk_operand operands[OPERAND_ASIDE];
    int newest_operand, operand_in_use;
    const pi_node *sorted_route; /* whose slots are in the sorted buffer... */
    uint32_t share_tokens;       /* ...in shares of this many */
} pi_vk_recorder;

typedef struct {
    uint32_t x, y, z;
} pi_vk_grid;

void pi_vk_dispatch(pi_vk_recorder *recorder, pi_vk_kernel kernel, const void *arguments, size_t size, pi_vk_grid grid);

Address pi_vk_planned_value(const pi_vk_program *program, const pi_node *node);
/* The same, except that logits which are to be sieved stay on the device. */
Address pi_vk_value(const pi_vk_recorder *recorder, const pi_node *node);
Address pi_vk_weight(const pi_vk_recorder *recorder, const pi_tensor *tensor);

/* Sets up RoPE in a kernel. `rope` may be NULL. */
Address pi_vk_use_rope(const pi_vk_recorder *recorder, const pi_node *rope, pi_vk_kernel *kernel);

/* If the stage's result soon feeds a mat-vec, has `kernel` write that mat-vec's operand as well. */
NextOperand pi_vk_prepare_next(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel *kernel);

/* The largest power of two, up to `wanted`, that a workgroup can have. */
uint32_t pi_vk_threads(const pi_vk_recorder *recorder, uint32_t wanted);

void pi_vk_record_rows(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t rows);
void pi_vk_record_recurrent(pi_vk_recorder *recorder, const pi_stage *stage);
void pi_vk_record_sieve(pi_vk_recorder *recorder);
void pi_vk_record_linear(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t rows);
void pi_vk_record_attention(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t rows);

static inline uint32_t pi_vk_rows_of(const pi_vk_recorder *recorder, const pi_stage *stage) {
    return (uint32_t)pi_stage_rows(stage,
                                   &(pi_step){.row_count = recorder->shape->rows, .kept_count = recorder->shape->kept});
}

static inline uint32_t pi_vk_layer_offset(const pi_vk_recorder *recorder, const pi_node *node) {
    return (uint32_t)recorder->model->cache_offsets[pi_node_index(recorder->model->graph, node)];
}

static inline void pi_vk_use_matrices(const pi_vk_recorder *recorder, pi_vk_kernel *kernel) {
    kernel->MATRIX_M = recorder->traits->matrix_m;
    kernel->MATRIX_N = recorder->traits->matrix_n;
    kernel->MATRIX_K = recorder->traits->matrix_k;
    kernel->QUARTETS = recorder->traits->has_quartets;
}
