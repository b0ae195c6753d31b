#include "merging.h"

#include <stdlib.h>

/* A symbol is known by the byte of the spelled word at which it starts. One that was merged away has no size. */
typedef struct pi_symbol {
    int size, previous;
} symbol;

typedef struct pi_pair {
    float score;
    int left, size; /* it is void once the two no longer have that size together */
} pair;

bool pi_append_numbers(pi_numbers *numbers, const int32_t *more, int count, pi_call *call) {
    if (count > INT32_MAX - numbers->count) return pi_fail(call, PI_BAD_INPUT, "the text has too many tokens");
    if (!pi_reserve((void *)&numbers->items, &numbers->capacity, numbers->count + count, sizeof *more, call))
        return false;
    for (int i = 0; i < count; i++) numbers->items[numbers->count++] = more[i];
    return true;
}

static bool comes_first(pair a, pair b) { return a.score > b.score || (a.score == b.score && a.left < b.left); }

static void push(pi_merger *merger, pair added) {
    int at = merger->pair_count++;
    for (; at && comes_first(added, merger->pairs[(at - 1) / 2]); at = (at - 1) / 2)
        merger->pairs[at] = merger->pairs[(at - 1) / 2];
    merger->pairs[at] = added;
}

static pair pop(pi_merger *merger) {
    pair *heap = merger->pairs, best = heap[0], last = heap[--merger->pair_count];
    int at = 0;
    for (int child = 1; child < merger->pair_count; at = child, child = 2 * at + 1) {
        if (child + 1 < merger->pair_count && comes_first(heap[child + 1], heap[child])) child++;
        if (!comes_first(heap[child], last)) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return best;
}

/* Queues the symbol at `left` with the next one, if they can merge. */
static void consider(const pi_vocabulary *vocabulary, pi_merger *merger, int left) {
    int right = left < 0 ? merger->size : left + merger->symbols[left].size;
    if (right == merger->size) return;
    int size = right - left + merger->symbols[right].size;
    if (vocabulary->scores) {
        int32_t id = pi_map_get(&vocabulary->pieces, (pi_text){merger->spelled + left, size});
        if (id >= 0) push(merger, (pair){vocabulary->scores[id], left, size});
        return;
    }
    char *key = merger->spelled + merger->size;
    for (int i = left; i < left + size; i++) key[i - left + (i >= right)] = merger->spelled[i];
    key[right - left] = ' ';
    int32_t rank = pi_map_get(&vocabulary->merges, (pi_text){key, size + 1});
    if (rank >= 0) push(merger, (pair){-(float)rank, left, size});
}

static int character_size(char first) {
    return (uint8_t)first < 0xC0 ? 1 : (uint8_t)first < 0xE0 ? 2 : (uint8_t)first < 0xF0 ? 3 : 4;
}

static void merge(const pi_vocabulary *vocabulary, pi_merger *merger) {
    symbol *symbols = merger->symbols;
    for (int at = 0, previous = -1; at < merger->size; previous = at, at += symbols[at].size) {
        symbols[at] = (symbol){PI_MIN(character_size(merger->spelled[at]), merger->size - at), previous};
        consider(vocabulary, merger, previous);
    }
    while (merger->pair_count) {
        pair best = pop(merger);
        int right = best.left + symbols[best.left].size, end = best.left + best.size;
        if (right == best.left || right >= end || right + symbols[right].size != end) continue;
        symbols[right].size = 0;
        symbols[best.left].size = best.size;
        if (end < merger->size) symbols[end].previous = best.left;
        consider(vocabulary, merger, symbols[best.left].previous);
        consider(vocabulary, merger, best.left);
    }
}

static bool add_symbol(const pi_vocabulary *vocabulary, pi_text text, pi_numbers *ids, int first, pi_call *call) {
    int32_t id = pi_map_get(&vocabulary->pieces, text), bytes[4];
    if (id >= 0) return pi_append_numbers(ids, &id, 1, call);
    if (text.size > character_size(text.bytes[0]))
        return pi_fail(call, PI_BAD_MODEL, "a merge makes a piece that is no token");
    bool has_bytes = true;
    for (int i = 0; i < text.size; i++) has_bytes &= (bytes[i] = vocabulary->byte_ids[(uint8_t)text.bytes[i]]) >= 0;
    if (has_bytes) return pi_append_numbers(ids, bytes, text.size, call);
    if (vocabulary->unknown < 0) return pi_fail(call, PI_BAD_MODEL, "it can't spell a character of the text");
    bool in_a_run = ids->count > first && ids->items[ids->count - 1] == vocabulary->unknown;
    return in_a_run || pi_append_numbers(ids, &vocabulary->unknown, 1, call);
}

bool pi_merge_word(const pi_vocabulary *vocabulary, pi_merger *merger, pi_text word, pi_numbers *ids, pi_call *call) {
    if (word.size > PI_MOST_TEXT_BYTES / 4) return pi_fail(call, PI_BAD_INPUT, "a word may have at most 256 MiB");
    /* Behind the spelled word is room for a key. Each merge takes one pair off the heap, and adds at most two. */
    if (!pi_reserve((void *)&merger->spelled, &merger->spelled_capacity, 2 * PI_MOST_SPELLING * word.size + 1, 1, call))
        return false;
    merger->size = 0;
    for (int i = 0; i < word.size; i++) {
        pi_text spelling = vocabulary->spellings[(uint8_t)word.bytes[i]];
        for (int k = 0; k < spelling.size; k++) merger->spelled[merger->size++] = spelling.bytes[k];
    }
    int32_t whole = vocabulary->whole_words && merger->size
                        ? pi_map_get(&vocabulary->pieces, (pi_text){merger->spelled, merger->size})
                        : -1;
    if (whole >= 0) return pi_append_numbers(ids, &whole, 1, call);
    if (!pi_reserve((void *)&merger->symbols, &merger->symbol_capacity, merger->size, sizeof(symbol), call) ||
        !pi_reserve((void *)&merger->pairs, &merger->pair_capacity, 2 * merger->size, sizeof(pair), call))
        return false;
    merge(vocabulary, merger);
    for (int at = 0, first = ids->count; at < merger->size; at += merger->symbols[at].size)
        if (!add_symbol(vocabulary, (pi_text){merger->spelled + at, merger->symbols[at].size}, ids, first, call))
            return false;
    return true;
}

void pi_merger_free(pi_merger *merger) {
    free(merger->spelled);
    free(merger->symbols);
    free(merger->pairs);
}
