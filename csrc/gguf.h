/* A GGUF reader over a mapped file. Whatever it returns has been checked to lie inside the file. */
#pragma once

#include "formats/formats.h"
#include "platform.h"

#define PI_GGUF_MAX_DIMS 4

typedef enum {
    PI_GGUF_U8,
    PI_GGUF_I8,
    PI_GGUF_U16,
    PI_GGUF_I16,
    PI_GGUF_U32,
    PI_GGUF_I32,
    PI_GGUF_F32,
    PI_GGUF_BOOL,
    PI_GGUF_STRING,
    PI_GGUF_ARRAY,
    PI_GGUF_U64,
    PI_GGUF_I64,
    PI_GGUF_F64,
    PI_GGUF_TYPE_COUNT
} pi_gguf_type;

typedef struct {
    const char *text; /* not terminated */
    size_t size;
} pi_string;

typedef struct {
    pi_string key;
    pi_gguf_type type; /* of the items, for an array */
    bool is_array;
    size_t count;
    const uint8_t *data; /* not aligned */
} pi_gguf_entry;

typedef struct {
    pi_string name;
    uint32_t type;
    const pi_format *format; /* NULL for an unknown type, whose size is then 0 */
    int dim_count;
    uint64_t dims[PI_GGUF_MAX_DIMS]; /* the row length first */
    uint64_t offset, size;           /* in bytes, from the start of the file */
} pi_gguf_tensor;

typedef struct {
    pi_mapping file;
    size_t entry_count, tensor_count;
    pi_gguf_entry *entries;
    pi_gguf_tensor *tensors; /* in the order of their data */
} pi_gguf;

/* Close it whether or not this succeeds. */
bool pi_gguf_open(const char *path, pi_gguf *gguf, pi_call *call);
void pi_gguf_close(pi_gguf *gguf);

/* Walks the strings of an entry, starting from its `data`. */
pi_string pi_gguf_next_string(const uint8_t **data);
