/* A hash map from byte strings to numbers. It keeps its keys one after another, in the order in which they came. */
#pragma once

#include "call.h"

#define PI_MOST_TEXT_BYTES (1 << 30)

typedef struct {
    const char *bytes;
    int size;
} pi_text;

typedef struct {
    int end; /* of its key */
    int32_t value;
} pi_map_entry;

/* It starts as zeros, with a seed that the author of the keys can't know. */
typedef struct {
    uint64_t seed;
    char *keys;
    pi_map_entry *entries;
    uint64_t *slots; /* half of a hash, and an entry's number from 1 */
    int count, key_bytes, key_capacity, entry_capacity, slot_count;
} pi_map;

/* The key's value, or -1. */
int32_t pi_map_get(const pi_map *map, pi_text key);

/* The key's value; a new key gets `value`. Returns -1 on failure. */
int32_t pi_map_add(pi_map *map, pi_text key, int32_t value, pi_call *call);

void pi_map_free(pi_map *map);
