#include "sequence.h"

#include <stdlib.h>

static pi_page *take_page(pi_page_pool *pool, pi_call *call) {
    pi_page *page = atomic_load(&pool->free);
    /* With a single taker, a page can't leave the list and come back between the load and the exchange. */
    while (page && !atomic_compare_exchange_weak(&pool->free, &page, page->next_free)) continue;
    if (page) return page;
    page = pool->device->backend->create_page(pool->device, call);
    if (!page) return NULL;
    page->next_made = pool->made;
    pool->made = page;
    return page;
}

bool pi_sequence_grow(pi_sequence *sequence, pi_page_pool *pool, int positions, pi_call *call) {
    int needed = PI_CEIL_DIV(positions, PI_PAGE_TOKENS);
    if (!pi_reserve((void *)&sequence->pages, &sequence->page_capacity, needed, sizeof(pi_page *), call)) return false;
    while (sequence->page_count < needed) {
        pi_page *page = take_page(pool, call);
        if (!page) return false;
        sequence->pages[sequence->page_count++] = page;
    }
    return true;
}

void pi_sequence_release(pi_sequence *sequence, pi_page_pool *pool) {
    while (sequence->page_count) {
        pi_page *page = sequence->pages[--sequence->page_count];
        page->next_free = atomic_load(&pool->free);
        while (!atomic_compare_exchange_weak(&pool->free, &page->next_free, page)) continue;
    }
    sequence->cached = 0;
}

bool pi_sequence_append(pi_sequence *sequence, const int32_t *tokens, int count, pi_call *call) {
    if (!pi_reserve((void *)&sequence->tokens, &sequence->token_capacity, sequence->token_count + count, sizeof *tokens,
                    call))
        return false;
    memcpy(sequence->tokens + sequence->token_count, tokens, (size_t)count * sizeof *tokens);
    sequence->token_count += count;
    return true;
}

void pi_sequence_free(pi_sequence *sequence) {
    free(sequence->tokens);
    free((void *)sequence->pages);
}

void pi_page_pool_free(pi_page_pool *pool) {
    while (pool->made) {
        pi_page *page = pool->made;
        pool->made = page->next_made;
        pool->device->backend->destroy_page(pool->device, page);
    }
}
