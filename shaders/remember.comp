#version 460
// Writes keys and values into the cache ahead of attention, for steps in which a sequence has several tokens.
#include "common.glsl"
#include "cache.glsl"

void main() {
    uint team = GLOBAL_THREAD / TEAM, row = min(team / KV_HEADS, args.count - 1), kv_head = team % KV_HEADS;
    uvec4 key[CHUNKS], value[CHUNKS];
    vec2 scales = make_entry(row, kv_head, key, value);
    uint position = position_of(row);
    if (team / KV_HEADS < args.count) store_entry(find_head(row, position, kv_head), position % PI_PAGE_TOKENS, key, value, scales);
}
