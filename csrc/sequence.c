#include "sequence.h"

#include <stdlib.h>

static pi_page *take_page(pi_page_pool *pool, int kind, pi_call *call) {
    pi_page *page = atomic_load(&pool->free[kind]);
    /* With a single taker, a page can't leave the list and come back between the load and the exchange. */
    while (page && !atomic_compare_exchange_weak(&pool->free[kind], &page, page->next_free)) continue;
    if (page) return page;
    page = pool->device->backend->create_page(pool->device, kind, call);
    if (!page) return NULL;
    page->next_made = pool->made;
    pool->made = page;
    return page;
}

static void give_back(pi_sequence *sequence, pi_page_pool *pool, int index) {
    pi_page *page = sequence->pages[index];
    if (!page) return;
    sequence->pages[index] = NULL;
    if (atomic_fetch_sub(&page->sharers, 1) > 0) return;
    page->sharers = 0;
    page->next_free = atomic_load(&pool->free[index % PI_PAGE_KINDS]);
    while (!atomic_compare_exchange_weak(&pool->free[index % PI_PAGE_KINDS], &page->next_free, page)) continue;
}

static int first_page_in_window(const pi_graph *graph, int position) {
    return PI_MAX(position + 1 - graph->window, 0) / PI_PAGE_TOKENS;
}

bool pi_sequence_grow(pi_sequence *sequence, pi_page_pool *pool, int count, pi_call *call) {
    int needed = PI_CEIL_DIV(sequence->cached + count, PI_PAGE_TOKENS) * PI_PAGE_KINDS;
    if (!pi_reserve((void *)&sequence->pages, &sequence->page_capacity, needed, sizeof(pi_page *), call)) return false;
    while (sequence->page_count < needed) sequence->pages[sequence->page_count++] = NULL;
    int oldest = first_page_in_window(pool->graph, sequence->cached);
    for (int index = 0; index < needed; index++) {
        int page = index / PI_PAGE_KINDS, kind = index % PI_PAGE_KINDS;
        bool wanted = pool->graph->uses_pages[kind] &&
                      (kind == PI_PAGE_STATE ? page == 0 : kind == PI_PAGE_FULL || page >= oldest);
        if (!wanted) give_back(sequence, pool, index);
        if (wanted && !sequence->pages[index]) sequence->pages[index] = take_page(pool, kind, call);
    }
    return call->status == PI_OK;
}

void pi_sequence_release(pi_sequence *sequence, pi_page_pool *pool) {
    while (sequence->page_count) give_back(sequence, pool, --sequence->page_count);
    sequence->cached = 0;
}

void pi_sequence_truncate(pi_sequence *sequence, pi_page_pool *pool, int length) {
    const pi_graph *graph = pool->graph;
    sequence->token_count = PI_MIN(sequence->token_count, length);
    sequence->cached = PI_MIN(sequence->cached, length);
    int open = sequence->cached / PI_PAGE_TOKENS * PI_PAGE_KINDS; /* which the next tokens will be written to */
    for (int index = open; index < PI_MIN(open + PI_PAGE_STATE, sequence->page_count); index++)
        if (sequence->pages[index] && sequence->pages[index]->sharers)
            sequence->cached -= sequence->cached % PI_PAGE_TOKENS;
    while (sequence->page_count > PI_CEIL_DIV(sequence->cached, PI_PAGE_TOKENS) * PI_PAGE_KINDS)
        give_back(sequence, pool, --sequence->page_count);
    int oldest = first_page_in_window(graph, sequence->cached) * PI_PAGE_KINDS + PI_PAGE_WINDOW;
    bool window_lost = graph->window && oldest < sequence->page_count && !sequence->pages[oldest];
    if (length == 0 || window_lost || graph->uses_pages[PI_PAGE_STATE]) pi_sequence_release(sequence, pool);
}

bool pi_sequence_share(pi_sequence *sequence, const pi_sequence *other, const pi_graph *graph, int length,
                       pi_call *call) {
    int pages = PI_MIN(PI_MIN(length, other->cached), sequence->token_count - 1) / PI_PAGE_TOKENS,
        count = pages * PI_PAGE_KINDS;
    int oldest = first_page_in_window(graph, pages * PI_PAGE_TOKENS) * PI_PAGE_KINDS + PI_PAGE_WINDOW;
    bool window_lost = graph->window && oldest < count && !other->pages[oldest];
    if (pages <= 0 || sequence->page_count || window_lost || graph->uses_pages[PI_PAGE_STATE]) return true;
    if (!pi_reserve((void *)&sequence->pages, &sequence->page_capacity, count, sizeof(pi_page *), call)) return false;
    for (; sequence->page_count < count; sequence->page_count++) {
        pi_page *page = sequence->pages[sequence->page_count] = other->pages[sequence->page_count];
        if (page) page->sharers++;
    }
    sequence->cached = pages * PI_PAGE_TOKENS;
    return true;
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
    free(sequence->logprobs);
    free((void *)sequence->pages);
}

void pi_page_pool_free(pi_page_pool *pool) {
    while (pool->made) {
        pi_page *page = pool->made;
        pool->made = page->next_made;
        pool->device->backend->destroy_page(pool->device, page);
    }
}
