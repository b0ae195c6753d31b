#version 460
// Writes keys and values into the cache ahead of attention, for steps in which a sequence has several tokens.
#include "common.glsl"
#include "cache.glsl"

void main() {
    uint team = gl_GlobalInvocationID.x / TEAM, row = min(team / KV_HEADS, args.count - 1), kv_head = team % KV_HEADS;
    Entry entry = make_entry(row, kv_head);
    uint position = position_of(row);
    if (team / KV_HEADS < args.count) store_entry(find_head(row, position, kv_head), position % PI_PAGE_TOKENS, entry);
}
