/* Turns a word into tokens: its characters are merged pair by pair, the best pair first. */
#pragma once

#include "map.h"

#define PI_MOST_SPELLING 3 /* bytes for one of the text's */

typedef struct {
    pi_map pieces;           /* to their ids */
    pi_map merges;           /* from "left right" to its rank; unused if there are scores */
    const float *scores;     /* for each id. Then any two merge that spell a piece */
    pi_text spellings[256];  /* of each byte of text in the pieces */
    const int32_t *byte_ids; /* for a character that is no piece: its bytes' tokens, or -1... */
    int32_t unknown;         /* ...or else this one for a run of such, or -1 */
    bool whole_words;        /* a word that is a piece is taken whole */
} pi_vocabulary;

typedef struct {
    int32_t *items;
    int count, capacity;
} pi_numbers;

/* What merging works in. It starts as zeros. */
typedef struct {
    char *spelled;
    struct pi_symbol *symbols;
    struct pi_pair *pairs; /* a heap */
    int spelled_capacity, symbol_capacity, pair_capacity, pair_count, size;
} pi_merger;

bool pi_append_numbers(pi_numbers *numbers, const int32_t *more, int count, pi_call *call);

/* Appends the word's tokens to `ids`. */
bool pi_merge_word(const pi_vocabulary *vocabulary, pi_merger *merger, pi_text word, pi_numbers *ids, pi_call *call);

void pi_merger_free(pi_merger *merger);
