#include "map.h"

#include <stdlib.h>
#include <string.h>

#define FIRST_SLOTS 64

static uint32_t hash_of(const pi_map *map, pi_text key) {
    uint64_t hash = map->seed;
    for (int i = 0; i < key.size; i++) {
        hash = (hash + (uint8_t)key.bytes[i] + 1) * 0x9E3779B97F4A7C15U;
        hash ^= hash >> 29;
    }
    return (uint32_t)(hash >> 32);
}

static bool has_key(const pi_map *map, uint32_t entry, pi_text key) {
    int begin = entry ? map->entries[entry - 1].end : 0;
    return map->entries[entry].end - begin == key.size && memcmp(map->keys + begin, key.bytes, (size_t)key.size) == 0;
}

/* The key's slot, or the empty one that it would get. */
static uint64_t *find_slot(const pi_map *map, pi_text key, uint32_t hash) {
    for (uint32_t at = hash;; at++) {
        uint64_t *slot = &map->slots[at & (uint32_t)(map->slot_count - 1)];
        if (!*slot || (*slot >> 32 == hash && has_key(map, (uint32_t)*slot - 1, key))) return slot;
    }
}

static bool grow(pi_map *map, pi_call *call) {
    int count = PI_MAX(2 * map->slot_count, FIRST_SLOTS);
    uint64_t *slots = pi_alloc((size_t)count, sizeof *slots, call);
    if (!slots) return false;
    for (int i = 0; i < map->slot_count; i++) {
        if (!map->slots[i]) continue;
        uint32_t at = (uint32_t)(map->slots[i] >> 32);
        while (slots[at & (uint32_t)(count - 1)]) at++;
        slots[at & (uint32_t)(count - 1)] = map->slots[i];
    }
    free(map->slots);
    map->slots = slots;
    map->slot_count = count;
    return true;
}

int32_t pi_map_get(const pi_map *map, pi_text key) {
    uint32_t entry = map->count ? (uint32_t)*find_slot(map, key, hash_of(map, key)) : 0;
    return entry ? map->entries[entry - 1].value : -1;
}

int32_t pi_map_add(pi_map *map, pi_text key, int32_t value, pi_call *call) {
    if (2 * map->count >= map->slot_count && !grow(map, call)) return -1;
    uint32_t hash = hash_of(map, key);
    uint64_t *slot = find_slot(map, key, hash);
    if (*slot) return map->entries[(uint32_t)*slot - 1].value;
    if (key.size > PI_MOST_TEXT_BYTES - map->key_bytes) pi_fail(call, PI_BAD_MODEL, "its strings pass 1 GiB");
    if (call->status != PI_OK ||
        !pi_reserve((void *)&map->keys, &map->key_capacity, map->key_bytes + key.size + 1, 1, call) ||
        !pi_reserve((void *)&map->entries, &map->entry_capacity, map->count + 1, sizeof *map->entries, call))
        return -1;
    memcpy(map->keys + map->key_bytes, key.bytes, (size_t)key.size);
    map->key_bytes += key.size;
    map->entries[map->count++] = (pi_map_entry){map->key_bytes, value};
    *slot = (uint64_t)hash << 32 | (uint32_t)map->count;
    return value;
}

void pi_map_free(pi_map *map) {
    free(map->keys);
    free(map->entries);
    free(map->slots);
}
