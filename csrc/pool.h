/* A team of threads that runs one function together, as a series of loops over tasks.
 *
 * A loop ends when its tasks are done, not when every thread has come to its end. So a thread that has lost its core
 * to another process holds nobody up unless it has a task, and it later skips through the loops that it missed.
 * Outside a task, a thread may therefore be late, and must touch nothing that tasks write. */
#pragma once

#include "call.h"

typedef struct pi_pool pi_pool;

typedef struct {
    pi_pool *pool;
    int index; /* 0 is the calling thread */
} pi_worker;

typedef struct {
    int begin, end;
} pi_range;

pi_pool *pi_pool_create(int threads, pi_call *call);
void pi_pool_destroy(pi_pool *pool);

/* Threads start on first use, and again in a forked child. */
bool pi_pool_run(pi_pool *pool, void (*work)(void *context, const pi_worker *worker), void *context, pi_call *call);

/* Hands out the tasks 0 to total - 1 in shrinking runs, so that a slow thread takes fewer. Returns false once all are
 * done, by whichever thread. */
bool pi_claim(const pi_worker *worker, int total, pi_range *range);

#define PI_FOR_EACH_TASK(task, worker, total)                                                                          \
    for (pi_range claimed; pi_claim(worker, total, &claimed);)                                                         \
        for (int task = claimed.begin; (task) < claimed.end; (task)++)
