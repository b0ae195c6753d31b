/* Sends the weights to the device. Threads repack into one staging buffer while the other is being copied. */
#include <stdatomic.h>
#include <stdlib.h>

#include "half.h"
#include "model.h"
#include "platform.h"
#include "pool.h"

#define SLAB_BYTES ((size_t)1 << 30) /* the largest allocation that every device must allow */
#define STAGING_BYTES ((size_t)32 << 20)
#define ALIGNMENT 256

typedef enum { UNUSED, AS_VECTOR, AS_TILES } layout;

typedef struct {
    pi_vk_model *model;
    pi_pool *pool;
    layout *layouts; /* for each tensor */
    size_t total, placed, slab_used;
    pi_vk_buffer staging[2];
    VkCommandBuffer commands[2];
    int current;
    size_t staged; /* bytes in the current staging buffer */
} uploader;

typedef struct {
    const pi_tensor *tensor;
    int first_tile, tile_count;
    uint8_t *out;
    atomic_uint largest_bits;
} packing;

static void pack_tiles(void *context, const pi_worker *worker) {
    packing *job = context;
    size_t tile_bytes = pi_vk_tile_bytes(job->tensor);
    PI_FOR_EACH_TASK (i, worker, job->tile_count) {
        float largest = pi_vk_pack_tile(job->tensor, pi_find_band(job->tensor, TILE_ROWS, job->first_tile + i),
                                        job->out + i * tile_bytes);
        unsigned bits = pi_float_bits(largest), seen = atomic_load(&job->largest_bits);
        while (bits > seen && !atomic_compare_exchange_weak(&job->largest_bits, &seen, bits)) continue;
    }
}

static int tile_count(const pi_tensor *tensor) { return tensor->matrices * pi_bands_in_matrix(tensor, TILE_ROWS); }

/* Tiles come after a header, which ends with their half gain. */
static size_t device_bytes(const pi_tensor *tensor, layout kind) {
    if (kind == AS_TILES) return ALIGNMENT + (size_t)tile_count(tensor) * pi_vk_tile_bytes(tensor);
    return kind == AS_VECTOR ? pi_row_bytes(tensor) : 0;
}

static bool flush(uploader *up, pi_call *call) {
    pi_vk_gpu *gpu = &up->model->gpu;
    VkCommandBuffer full = up->commands[up->current];
    pi_vk_barrier(full, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
    up->current ^= 1;
    up->staged = 0;
    return VK_TRY(call, EndCommandBuffer, full) && pi_vk_submit(gpu, full, call) &&
           pi_vk_begin_commands(gpu, &up->commands[up->current], call);
}

/* Returns room for `size` bytes, which will be copied to `offset` in the newest slab. */
static uint8_t *stage(uploader *up, size_t offset, size_t size, pi_call *call) {
    if (up->staged + size > up->staging[up->current].size && !flush(up, call)) return NULL;
    const pi_vk_buffer *staging = &up->staging[up->current];
    VkBufferCopy copy = {up->staged, offset, size};
    pi_vk.CmdCopyBuffer(up->commands[up->current], staging->handle, up->model->slabs[up->model->slab_count - 1].handle,
                        1, &copy);
    up->staged += PI_ROUND_UP(size, ALIGNMENT);
    return staging->mapped + copy.srcOffset;
}

static bool stage_copy(uploader *up, size_t offset, const void *data, size_t size, pi_call *call) {
    uint8_t *room = stage(up, offset, size, call);
    if (room) memcpy(room, data, size);
    return room != NULL;
}

static bool stage_tiles(uploader *up, const pi_tensor *tensor, size_t offset, pi_call *call) {
    size_t tile_bytes = pi_vk_tile_bytes(tensor);
    int tiles = tile_count(tensor), at_once = (int)(up->staging[0].size / tile_bytes);
    packing job = {.tensor = tensor};
    for (; job.first_tile < tiles; job.first_tile += at_once) {
        job.tile_count = PI_MIN(at_once, tiles - job.first_tile);
        job.out = stage(up, offset + job.first_tile * tile_bytes, job.tile_count * tile_bytes, call);
        if (!job.out || !pi_keep_going(call, (double)up->placed / (double)up->total) ||
            !pi_pool_run(up->pool, pack_tiles, &job, call))
            return false;
    }
    pi_drop_rows(tensor, 0, tensor->rows);
    float half_gain = pi_bits_float((268 - PI_MAX(job.largest_bits >> 23, 30)) << 23); /* as in common.glsl */
    return stage_copy(up, offset - sizeof half_gain, &half_gain, sizeof half_gain, call);
}

/* Starts a slab that holds tensor `first`, and as many whole tensors after it as fit. */
static bool add_slab(uploader *up, int first, pi_call *call) {
    pi_vk_model *model = up->model;
    size_t size = 0;
    for (int t = first; t < model->graph->tensor_count; t++) {
        size_t bytes = PI_ROUND_UP(device_bytes(&model->graph->tensors[t], up->layouts[t]), ALIGNMENT);
        if (size && size + bytes > SLAB_BYTES) break;
        size += bytes;
    }
    up->slab_used = 0;
    if (!pi_reserve((void *)&model->slabs, &model->slab_capacity, model->slab_count + 1, sizeof *model->slabs, call))
        return false;
    return pi_vk_create_buffer(&model->gpu, size, false, &model->slabs[model->slab_count++], call);
}

static bool upload_tensor(uploader *up, int t, pi_call *call) {
    pi_vk_model *model = up->model;
    const pi_tensor *tensor = &model->graph->tensors[t];
    size_t size = device_bytes(tensor, up->layouts[t]);
    bool full = !model->slab_count || up->slab_used == model->slabs[model->slab_count - 1].size;
    if (full && !add_slab(up, t, call)) return false;
    size_t offset = up->slab_used + (up->layouts[t] == AS_TILES ? ALIGNMENT : 0);
    model->weights[t] = model->slabs[model->slab_count - 1].address + offset;
    up->slab_used += PI_ROUND_UP(size, ALIGNMENT);
    up->placed += size;
    return up->layouts[t] == AS_TILES ? stage_tiles(up, tensor, offset, call)
                                      : stage_copy(up, offset, tensor->data, size, call);
}

static bool upload_all(uploader *up, pi_call *call) {
    const pi_graph *graph = up->model->graph;
    pi_vk_gpu *gpu = &up->model->gpu;
    for (const pi_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        if (node->bias) up->layouts[node->bias - graph->tensors] = AS_VECTOR;
        if (node->weight && node->op != PI_OP_ROPE)
            up->layouts[node->weight - graph->tensors] =
                pi_multiplies(node->op) || node->op == PI_OP_EMBED ? AS_TILES : AS_VECTOR;
    }
    size_t largest_piece = 0;
    for (int t = 0; t < graph->tensor_count; t++) {
        up->total += device_bytes(&graph->tensors[t], up->layouts[t]);
        const pi_tensor *tensor = &graph->tensors[t];
        largest_piece =
            PI_MAX(largest_piece, up->layouts[t] == AS_TILES ? pi_vk_tile_bytes(tensor) : pi_row_bytes(tensor));
    }
    size_t staging_bytes = PI_MAX(largest_piece, PI_MIN(up->total, STAGING_BYTES));
    for (int i = 0; i < 2; i++)
        if (!pi_vk_create_buffer(gpu, staging_bytes, true, &up->staging[i], call)) return false;
    if (!pi_vk_begin_commands(gpu, &up->commands[0], call)) return false;
    for (int t = 0; t < graph->tensor_count; t++)
        if (up->layouts[t] != UNUSED && !upload_tensor(up, t, call)) return false;
    return flush(up, call);
}

bool pi_vk_upload_weights(pi_vk_model *model, pi_call *call) {
    uploader up = {.model = model, .pool = pi_pool_create(model->threads, call)};
    up.layouts = pi_alloc((size_t)model->graph->tensor_count, sizeof *up.layouts, call);
    bool uploaded = up.pool && up.layouts && upload_all(&up, call);
    uploaded &= pi_vk_wait(&model->gpu, call);
    for (int i = 0; i < 2; i++) {
        pi_vk_free_commands(&model->gpu, up.commands[i]);
        pi_vk_destroy_buffer(&model->gpu, &up.staging[i]);
    }
    pi_pool_destroy(up.pool);
    free(up.layouts);
    return uploaded;
}
