#include "gguf.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_ITEMS (1 << 20) /* metadata keys, and tensors */
#define MAX_HEADER_BYTES ((uint64_t)128 << 20)
#define MAX_STRINGS (1 << 22) /* in all arrays together */
#define MAX_DIM INT32_MAX
#define MAX_BYTES ((uint64_t)1 << 56) /* keeps every sum of sizes from wrapping */
#define SHOWN(string) (int)PI_MIN((string).size, 100), (string).text

/* After a failure every read gives zeros, so callers check once, at the end. */
typedef struct {
    pi_mapping file;
    size_t at, strings;
    pi_call *call;
} reader;

static const uint8_t type_sizes[PI_GGUF_TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

static bool healthy(const reader *in) { return in->call->status == PI_OK; }

static bool cut_off(const reader *in, const char *part, uint64_t needed) {
    return pi_fail(in->call, PI_BAD_MODEL, "the file is cut off: it has %zu bytes, and its %s at least %" PRIu64,
                   in->file.size, part, needed);
}

static const uint8_t *take(reader *in, uint64_t count, size_t size) {
    uint64_t bytes = PI_MIN(count, MAX_BYTES) * size;
    if (bytes > in->file.size - in->at) cut_off(in, "header needs", in->at + bytes);
    if (in->at + bytes > MAX_HEADER_BYTES)
        pi_fail(in->call, PI_BAD_MODEL, "the metadata passes the limit of %" PRIu64 " MiB", MAX_HEADER_BYTES >> 20);
    if (!healthy(in)) return NULL;
    in->at += bytes;
    return in->file.data + in->at - bytes;
}

static uint64_t read_integer(reader *in, size_t size) {
    uint64_t value = 0;
    const uint8_t *bytes = take(in, 1, size);
    if (bytes) memcpy(&value, bytes, size);
    return value;
}

static pi_string read_string(reader *in) {
    uint64_t size = read_integer(in, 8);
    const uint8_t *text = take(in, size, 1);
    return text ? (pi_string){(const char *)text, size} : (pi_string){"", 0};
}

pi_string pi_gguf_next_string(const uint8_t **data) {
    uint64_t size;
    memcpy(&size, *data, sizeof size);
    *data += sizeof size + size;
    return (pi_string){(const char *)*data - size, size};
}

static bool starts_with(const pi_mapping *file, const char *prefix) {
    return file->size >= strlen(prefix) && memcmp(file->data, prefix, strlen(prefix)) == 0;
}

static const char *identify(const pi_mapping *file) {
    static const char *const old_ggml = "it has a GGML format from before GGUF";
    if (file->size == 0) return "it is empty";
    if (starts_with(file, "version https://git-lfs")) return "it is a Git LFS pointer; run `git lfs pull`";
    if (starts_with(file, "<")) return "it is a web page; download the file itself, not the page about it";
    if (starts_with(file, "lmgg") || starts_with(file, "fmgg") || starts_with(file, "tjgg")) return old_ggml;
    if (file->size > 8 && file->data[7] == 0 && file->data[8] == '{')
        return "it is a safetensors file; give the checkpoint's folder";
    return "it does not start with the letters GGUF";
}

static bool read_preamble(reader *in, pi_gguf *gguf) {
    if (!starts_with(&in->file, "GGUF"))
        return pi_fail(in->call, PI_BAD_MODEL, "not a GGUF file: %s", identify(&in->file));
    in->at = 4;
    uint64_t version = read_integer(in, 4);
    if (version && version % 0x10000 == 0) return pi_fail(in->call, PI_BAD_MODEL, "big-endian GGUF is not supported");
    if (version != 2 && version != 3)
        return pi_fail(in->call, PI_BAD_MODEL, "GGUF version %" PRIu64 " is not supported, only 2 and 3", version);
    gguf->tensor_count = read_integer(in, 8);
    gguf->entry_count = read_integer(in, 8);
    if (gguf->tensor_count > MAX_ITEMS || gguf->entry_count > MAX_ITEMS)
        return pi_fail(in->call, PI_BAD_MODEL, "the header claims %zu tensors and %zu keys; the limit is %d of each",
                       gguf->tensor_count, gguf->entry_count, MAX_ITEMS);
    return healthy(in);
}

static bool read_entry(reader *in, pi_gguf_entry *entry) {
    entry->key = read_string(in);
    uint64_t type = read_integer(in, 4);
    entry->is_array = type == PI_GGUF_ARRAY;
    if (entry->is_array) type = read_integer(in, 4);
    entry->count = entry->is_array ? read_integer(in, 8) : 1;
    if (type >= PI_GGUF_TYPE_COUNT || type == PI_GGUF_ARRAY)
        return pi_fail(in->call, PI_BAD_MODEL, "metadata '%.*s' has the unsupported value type %" PRIu64,
                       SHOWN(entry->key), type);
    if (type == PI_GGUF_STRING && entry->count > MAX_STRINGS - in->strings)
        return pi_fail(in->call, PI_BAD_MODEL, "metadata '%.*s' passes the limit of %d strings in a file",
                       SHOWN(entry->key), MAX_STRINGS);
    if (type == PI_GGUF_STRING) in->strings += entry->count;
    entry->type = (pi_gguf_type)type;
    entry->data = take(in, entry->count, type_sizes[type]);
    for (size_t i = 0; type == PI_GGUF_STRING && i < entry->count && healthy(in); i++) read_string(in);
    return healthy(in);
}

static bool read_tensor(reader *in, pi_gguf_tensor *tensor) {
    tensor->name = read_string(in);
    uint64_t dim_count = read_integer(in, 4), weights = 1;
    if (dim_count > PI_GGUF_MAX_DIMS)
        return pi_fail(in->call, PI_BAD_MODEL, "tensor '%.*s' has %" PRIu64 " dimensions; the limit is %d",
                       SHOWN(tensor->name), dim_count, PI_GGUF_MAX_DIMS);
    tensor->dim_count = (int)PI_MAX(dim_count, 1);
    tensor->dims[0] = 1;
    for (uint64_t i = 0; i < dim_count; i++) {
        uint64_t dim = tensor->dims[i] = read_integer(in, 8);
        if (dim == 0 || dim > MAX_DIM || dim > MAX_BYTES / 4 / weights)
            return pi_fail(in->call, PI_BAD_MODEL, "tensor '%.*s' has an impossible shape", SHOWN(tensor->name));
        weights *= dim;
    }
    tensor->type = (uint32_t)read_integer(in, 4);
    tensor->offset = read_integer(in, 8);
    const pi_format *format = tensor->format = pi_format_by_type(tensor->type);
    if (format && tensor->dims[0] % (uint64_t)format->block_weights)
        return pi_fail(in->call, PI_BAD_MODEL, "tensor '%.*s' has rows of %" PRIu64 ", which %s blocks don't divide",
                       SHOWN(tensor->name), tensor->dims[0], format->name);
    if (format) tensor->size = weights / (uint64_t)format->block_weights * (uint64_t)format->block_bytes;
    return healthy(in);
}

static uint32_t read_alignment(const pi_gguf *gguf, pi_call *call) {
    static const char key[] = "general.alignment";
    uint32_t alignment = 32;
    for (size_t i = 0; i < gguf->entry_count; i++) {
        const pi_gguf_entry *entry = &gguf->entries[i];
        if (entry->key.size != strlen(key) || memcmp(entry->key.text, key, strlen(key)) != 0) continue;
        alignment = 0;
        if (entry->type == PI_GGUF_U32 && !entry->is_array) memcpy(&alignment, entry->data, sizeof alignment);
    }
    if (alignment && alignment % 8 == 0) return alignment;
    pi_fail(call, PI_BAD_MODEL, "%s must be a 32-bit multiple of 8", key);
    return 0;
}

static int by_offset(const void *left, const void *right) {
    uint64_t a = ((const pi_gguf_tensor *)left)->offset, b = ((const pi_gguf_tensor *)right)->offset;
    return (a > b) - (a < b);
}

static bool place_tensors(const reader *in, pi_gguf *gguf) {
    uint64_t alignment = read_alignment(gguf, in->call), end = 0;
    if (!alignment) return false;
    uint64_t start = PI_ROUND_UP(in->at, alignment);
    qsort(gguf->tensors, gguf->tensor_count, sizeof *gguf->tensors, by_offset);
    for (size_t i = 0; i < gguf->tensor_count; i++) {
        pi_gguf_tensor *tensor = &gguf->tensors[i];
        if (tensor->offset > MAX_BYTES || tensor->offset % alignment)
            return pi_fail(in->call, PI_BAD_MODEL, "tensor '%.*s' has the invalid offset %" PRIu64, SHOWN(tensor->name),
                           tensor->offset);
        tensor->offset += start;
        if (tensor->offset < end)
            return pi_fail(in->call, PI_BAD_MODEL, "tensor '%.*s' overlaps '%.*s'", SHOWN(tensor[-1].name),
                           SHOWN(tensor->name));
        end = tensor->offset + tensor->size;
    }
    return end <= in->file.size || cut_off(in, "tensors need", end);
}

bool pi_gguf_open(const char *path, pi_gguf *gguf, pi_call *call) {
    *gguf = (pi_gguf){0};
    if (!pi_map_file(path, &gguf->file, call)) return false;
    reader in = {.file = gguf->file, .call = call};
    if (!read_preamble(&in, gguf)) return false;
    gguf->entries = pi_alloc(gguf->entry_count, sizeof *gguf->entries, call);
    gguf->tensors = pi_alloc(gguf->tensor_count, sizeof *gguf->tensors, call);
    if (!gguf->entries || !gguf->tensors) return false;
    for (size_t i = 0; i < gguf->entry_count; i++)
        if (!read_entry(&in, &gguf->entries[i])) return false;
    for (size_t i = 0; i < gguf->tensor_count; i++)
        if (!read_tensor(&in, &gguf->tensors[i])) return false;
    return place_tensors(&in, gguf);
}

void pi_gguf_close(pi_gguf *gguf) {
    free(gguf->entries);
    free(gguf->tensors);
    pi_unmap(&gguf->file);
}
