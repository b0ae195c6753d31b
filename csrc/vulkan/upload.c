/* Sends the weights to the device. Threads repack into one staging buffer while the other is being copied. */
#include <stdatomic.h>
#include <stdlib.h>

#include "half.h"
#include "model.h"
#include "platform.h"
#include "pool.h"

#define SLAB_BYTES ((size_t)1 << 30)
#define MOST_PIECE_BYTES ((size_t)1 << 31)
#define STAGING_BYTES ((size_t)32 << 20)
#define ALIGNMENT 256

/* A table that is only looked up in stays in the host's memory, since a step reads just a row of it for each token. */
typedef enum { UNUSED, AS_VECTOR, AS_HOST_TILES, AS_TILES } layout;

typedef struct {
    pi_vk_model *model;
    pi_pool *pool;
    layout *layouts;                 /* for each tensor */
    size_t total, placed, slab_used; /* the first two count padding */
    pi_vk_buffer staging[2];
    VkCommandBuffer commands[2];
    int current;
    size_t staged; /* bytes in the current staging buffer */
} uploader;

typedef struct {
    int slab;
    size_t offset;
} place;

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

static size_t most_piece_bytes(const pi_vk_model *model) {
    return PI_MIN(model->gpu.traits.largest_allocation / 8 * 7, MOST_PIECE_BYTES); /* with room for a header */
}

static int tiles_in_piece(const pi_vk_model *model, const pi_tensor *tensor) {
    return (int)PI_MAX(most_piece_bytes(model) / pi_vk_tile_bytes(tensor), 1);
}

uint32_t pi_vk_piece_bytes(const pi_vk_model *model, const pi_tensor *matrix) {
    return tile_count(matrix) > tiles_in_piece(model, matrix) ? (uint32_t)most_piece_bytes(model) : 0;
}

static int piece_count(const uploader *up, int t) {
    const pi_tensor *tensor = &up->model->graph->tensors[t];
    return up->layouts[t] >= AS_HOST_TILES ? PI_CEIL_DIV(tile_count(tensor), tiles_in_piece(up->model, tensor))
                                           : up->layouts[t] == AS_VECTOR;
}

static size_t header_bytes(const uploader *up, int t) {
    return up->layouts[t] >= AS_HOST_TILES ? PI_ROUND_UP((size_t)PIECE_BEFORE(piece_count(up, t) - 1), ALIGNMENT) : 0;
}

static pi_range tiles_of_piece(const uploader *up, const pi_tensor *tensor, int piece) {
    int most = tiles_in_piece(up->model, tensor);
    return (pi_range){piece * most, piece * most + PI_MIN(most, tile_count(tensor) - piece * most)};
}

static size_t piece_bytes(const uploader *up, int t, int piece) {
    const pi_tensor *tensor = &up->model->graph->tensors[t];
    if (up->layouts[t] == AS_VECTOR) return PI_ROUND_UP(pi_row_bytes(tensor), ALIGNMENT);
    pi_range tiles = tiles_of_piece(up, tensor, piece);
    return (piece ? 0 : header_bytes(up, t)) +
           PI_ROUND_UP((size_t)(tiles.end - tiles.begin) * pi_vk_tile_bytes(tensor), ALIGNMENT);
}

static bool flush(uploader *up, pi_call *call) {
    pi_vk_gpu *gpu = &up->model->gpu;
    VkCommandBuffer full = up->commands[up->current];
    pi_vk_barrier(full, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
    up->current ^= 1;
    up->staged = 0;
    return VK_TRY(call, EndCommandBuffer, full) && pi_vk_submit(gpu, full, call) && pi_vk_wait(gpu, 1, call) &&
           pi_vk_begin_commands(gpu, &up->commands[up->current], call);
}

/* Returns room for `size` bytes, which will be copied to the place. */
static uint8_t *stage(uploader *up, place to, size_t size, pi_call *call) {
    if (up->staged + size > up->staging[up->current].size && !flush(up, call)) return NULL;
    const pi_vk_buffer *staging = &up->staging[up->current];
    VkBufferCopy copy = {up->staged, to.offset, size};
    pi_vk.CmdCopyBuffer(up->commands[up->current], staging->handle, up->model->slabs[to.slab].handle, 1, &copy);
    up->staged += PI_ROUND_UP(size, ALIGNMENT);
    return staging->mapped + copy.srcOffset;
}

static bool stage_copy(uploader *up, place to, const void *data, size_t size, pi_call *call) {
    uint8_t *room = stage(up, to, size, call);
    if (room) memcpy(room, data, size);
    return room != NULL;
}

static bool stage_tiles(uploader *up, packing *job, pi_range tiles, place to, pi_call *call) {
    size_t tile_bytes = pi_vk_tile_bytes(job->tensor);
    for (job->first_tile = tiles.begin; job->first_tile < tiles.end; job->first_tile += job->tile_count) {
        job->tile_count = PI_MIN((int)(up->staging[0].size / tile_bytes), tiles.end - job->first_tile);
        job->out = stage(up, to, job->tile_count * tile_bytes, call);
        to.offset += job->tile_count * tile_bytes;
        if (!job->out || !pi_keep_going(call, (double)up->placed / (double)up->total) ||
            !pi_pool_run(up->pool, pack_tiles, job, call))
            return false;
    }
    return true;
}

/* The size of a slab that holds this piece, and as many whole pieces after it as fit. */
static size_t slab_bytes(const uploader *up, int t, int piece) {
    size_t size = 0, most = PI_MIN(SLAB_BYTES, most_piece_bytes(up->model));
    bool on_host = up->layouts[t] == AS_HOST_TILES;
    for (; t < up->model->graph->tensor_count; t++, piece = 0) {
        for (; piece < piece_count(up, t); piece++) {
            if (size && (size + piece_bytes(up, t, piece) > most || on_host != (up->layouts[t] == AS_HOST_TILES)))
                return size;
            size += piece_bytes(up, t, piece);
        }
    }
    return size;
}

/* Finds room for a piece. The place is that of its data, after any header. */
static bool place_piece(uploader *up, int t, int piece, place *found, pi_call *call) {
    pi_vk_model *model = up->model;
    if (!model->slab_count || up->slab_used == model->slabs[model->slab_count - 1].size) {
        up->slab_used = 0;
        if (!pi_reserve((void *)&model->slabs, &model->slab_capacity, model->slab_count + 1, sizeof *model->slabs,
                        call))
            return false;
        pi_vk_buffer *slab = &model->slabs[model->slab_count++];
        if (!pi_vk_create_buffer(&model->gpu, slab_bytes(up, t, piece), up->layouts[t] == AS_HOST_TILES, slab, call))
            return false;
    }
    *found = (place){model->slab_count - 1, up->slab_used + (piece ? 0 : header_bytes(up, t))};
    up->slab_used += piece_bytes(up, t, piece);
    up->placed += piece_bytes(up, t, piece);
    return true;
}

static bool upload_tensor(uploader *up, int t, pi_call *call) {
    pi_vk_model *model = up->model;
    const pi_tensor *tensor = &model->graph->tensors[t];
    place first, next;
    if (!place_piece(up, t, 0, &first, call)) return false;
    model->weights[t] = model->slabs[first.slab].address + first.offset;
    if (up->layouts[t] == AS_VECTOR) return stage_copy(up, first, tensor->data, pi_row_bytes(tensor), call);
    packing job = {.tensor = tensor};
    for (int piece = 0; piece < piece_count(up, t); piece++) {
        next = first;
        if (piece && !place_piece(up, t, piece, &next, call)) return false;
        Address address = model->slabs[next.slab].address + next.offset;
        if (!stage_copy(up, (place){first.slab, first.offset - PIECE_BEFORE(piece)}, &address, sizeof address, call) ||
            !stage_tiles(up, &job, tiles_of_piece(up, tensor, piece), next, call))
            return false;
    }
    pi_drop_rows(tensor, 0, tensor->rows);
    float half_gain = pi_bits_float((268 - PI_MAX(job.largest_bits >> 23, 30)) << 23); /* as in common.glsl */
    return stage_copy(up, (place){first.slab, first.offset - sizeof half_gain}, &half_gain, sizeof half_gain, call);
}

static bool upload_all(uploader *up, pi_call *call) {
    const pi_graph *graph = up->model->graph;
    pi_vk_gpu *gpu = &up->model->gpu;
    for (const pi_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        if (node->part != up->model->base.part) continue;
        if (node->bias) up->layouts[node->bias - graph->tensors] = AS_VECTOR;
        if (!node->weight || node->op == PI_OP_ROPE) continue;
        layout *chosen = &up->layouts[node->weight - graph->tensors];
        *chosen = PI_MAX(*chosen, pi_multiplies(node->op)   ? AS_TILES
                                  : node->op == PI_OP_EMBED ? AS_HOST_TILES
                                                            : AS_VECTOR);
    }
    size_t largest_item = ALIGNMENT;
    for (int t = 0; t < graph->tensor_count; t++) {
        for (int piece = 0; piece < piece_count(up, t); piece++) up->total += piece_bytes(up, t, piece);
        if (up->layouts[t] >= AS_HOST_TILES) largest_item = PI_MAX(largest_item, pi_vk_tile_bytes(&graph->tensors[t]));
        if (up->layouts[t] == AS_VECTOR) largest_item = PI_MAX(largest_item, pi_row_bytes(&graph->tensors[t]));
    }
    if (largest_item > most_piece_bytes(up->model))
        return pi_fail(call, PI_DEVICE_FAILED, "the rows of a matrix are too long for the device's allocations");
    size_t staging_bytes = PI_MAX(largest_item, PI_MIN(PI_MIN(up->total, STAGING_BYTES), most_piece_bytes(up->model)));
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
    uploaded &= pi_vk_wait(&model->gpu, 0, call);
    for (int i = 0; i < 2; i++) {
        pi_vk_free_commands(&model->gpu, up.commands[i]);
        pi_vk_destroy_buffer(&model->gpu, &up.staging[i]);
    }
    pi_pool_destroy(up.pool);
    free(up.layouts);
    return uploaded;
}
