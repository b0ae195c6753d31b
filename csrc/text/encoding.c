#include "encoding.h"

#include <stdlib.h>

#define BETWEEN_POLLS 4096

/* Lists of tokens, one after another. */
typedef struct {
    pi_numbers ids, ends;
} lists;

static bool end_list(lists *all, pi_call *call) { return pi_append_numbers(&all->ends, &all->ids.count, 1, call); }

static bool copy_list(const lists *all, int number, pi_numbers *to, pi_call *call) {
    int begin = number ? all->ends.items[number - 1] : 0, count = all->ends.items[number] - begin;
    return count == 0 || pi_append_numbers(to, all->ids.items + begin, count, call);
}

static bool keep_going(int done, pi_call *call) {
    return call->status == PI_OK && (done % BETWEEN_POLLS || pi_keep_going(call, 0));
}

bool pi_cut_chunks(pi_encoding *encoding, pi_text text, const uint8_t *before, const uint8_t *after, pi_call *call) {
    for (int begin = 0, end = 1; end <= text.size; end++) {
        const uint8_t *at = (const uint8_t *)text.bytes + end;
        if (end < text.size && !(end + 1 < text.size && *at == ' ' && before[at[-1]] && after[at[1]])) continue;
        int32_t chunk =
            pi_map_add(&encoding->chunks, (pi_text){text.bytes + begin, end - begin}, encoding->chunks.count, call);
        if (!keep_going(encoding->order.count, call) || !pi_append_numbers(&encoding->order, &chunk, 1, call))
            return false;
        begin = end;
    }
    return true;
}

static bool merge_chunks(const pi_encoding *encoding, const pi_vocabulary *vocabulary, lists *of_chunks,
                         pi_call *call) {
    const pi_map *chunks = &encoding->chunks;
    pi_map words = {.seed = chunks->seed};
    pi_merger merger = {0};
    lists of_words = {0};
    for (int i = 0, at = 0; i < encoding->word_sizes.count && at < chunks->key_bytes && keep_going(i, call); i++) {
        pi_text word = {chunks->keys + at, encoding->word_sizes.items[i]};
        int chunk_end = chunks->entries[of_chunks->ends.count].end;
        at += word.size;
        int32_t number = at <= chunk_end ? pi_map_add(&words, word, words.count, call) : -1;
        if (number < 0) break;
        if (number == of_words.ends.count &&
            !(pi_merge_word(vocabulary, &merger, word, &of_words.ids, call) && end_list(&of_words, call)))
            break;
        if (copy_list(&of_words, number, &of_chunks->ids, call) && at == chunk_end) end_list(of_chunks, call);
    }
    pi_map_free(&words);
    pi_merger_free(&merger);
    free(of_words.ids.items);
    free(of_words.ends.items);
    return of_chunks->ends.count == chunks->count || pi_fail(call, PI_BAD_MODEL, "its words don't make up the text");
}

bool pi_encode_chunks(pi_encoding *encoding, const pi_vocabulary *vocabulary, pi_call *call) {
    lists of_chunks = {0};
    if (merge_chunks(encoding, vocabulary, &of_chunks, call))
        for (int i = 0; i < encoding->order.count && keep_going(i, call); i++)
            copy_list(&of_chunks, encoding->order.items[i], &encoding->ids, call);
    free(of_chunks.ids.items);
    free(of_chunks.ends.items);
    return call->status == PI_OK;
}

void pi_encoding_free(pi_encoding *encoding) {
    pi_map_free(&encoding->chunks);
    free(encoding->order.items);
    free(encoding->word_sizes.items);
    free(encoding->ids.items);
}
