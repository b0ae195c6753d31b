/* Turns text into tokens. Text repeats itself, so it is first cut into chunks, at spaces that are sure to start a word.
 * Only the distinct chunks are then cut into words, by the caller, and only the distinct words are merged. */
#pragma once

#include "merging.h"

/* It starts as zeros, but for the seed. */
typedef struct {
    pi_map chunks;    /* its keys, read as one text, are what the caller cuts */
    pi_numbers order; /* of the chunks in the text */
    pi_numbers word_sizes, ids;
} pi_encoding;

/* The two tables have a flag for each byte. Between two that have theirs, a space starts a word, whatever else is
 * around. */
bool pi_cut_chunks(pi_encoding *encoding, pi_text text, const uint8_t *before, const uint8_t *after, pi_call *call);

/* Fills `ids`, once the caller has filled `word_sizes`. */
bool pi_encode_chunks(pi_encoding *encoding, const pi_vocabulary *vocabulary, pi_call *call);

void pi_encoding_free(pi_encoding *encoding);
