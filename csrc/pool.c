#include "pool.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "platform.h"

/* How long a thread spins before it sleeps. In a loop, a longer wait means that a task's thread has lost its core, and
 * needs this one. Between runs, it bridges the gap from one token to the next. */
#define LOOP_SECONDS 0.0001
#define IDLE_SECONDS 0.001
#define CLOSED (1U << 31)

typedef struct {
    atomic_uint value;
    char own_cache_line[124];
} counter;

typedef struct {
    pi_worker worker;
    pi_thread *thread;
    unsigned loop, held; /* the loop that it is in, and how many tasks it has claimed there and not yet reported */
    char own_cache_line[96];
} member;

struct pi_pool {
    _Atomic uint64_t next_task; /* with the loop's number in the high half */
    counter tasks_done, loops_done, runs, sleepers;
    counter inside; /* the threads in the run, the calling one aside; plus CLOSED if no more may enter */
    int threads, started;
    long process;                                         /* in which the threads were started, or 0 */
    void (*work)(void *context, const pi_worker *worker); /* NULL tells the threads to end */
    void *context;
    pi_bell *bell;
    member members[];
};

static void await_change(pi_pool *pool, const counter *watched, unsigned seen, double seconds) {
    double deadline = 0;
    for (unsigned spins = 1; atomic_load(&watched->value) == seen; spins++) {
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        if (spins % 32) continue;
        double now = pi_seconds();
        if (deadline == 0) deadline = now + seconds;
        if (now < deadline) continue;
        atomic_fetch_add(&pool->sleepers.value, 1);
        pi_bell_await(pool->bell, &watched->value, seen);
        atomic_fetch_sub(&pool->sleepers.value, 1);
    }
}

static void change(pi_pool *pool, counter *watched, int by) {
    atomic_fetch_add(&watched->value, (unsigned)by);
    if (atomic_load(&pool->sleepers.value)) pi_bell_ring(pool->bell);
}

bool pi_claim(const pi_worker *worker, int total, pi_range *range) {
    pi_pool *pool = worker->pool;
    member *self = &pool->members[worker->index];
    int turns = PI_MAX(total, 1); /* an empty loop must end too */
    if (self->held && atomic_fetch_add(&pool->tasks_done.value, self->held) + self->held == (unsigned)turns) {
        atomic_store_explicit(&pool->tasks_done.value, 0, memory_order_relaxed);
        atomic_store_explicit(&pool->next_task, (uint64_t)(self->loop + 1) << 32, memory_order_release);
        change(pool, &pool->loops_done, 1);
    }
    uint64_t next = atomic_load(&pool->next_task);
    while (next >> 32 == self->loop && (int)(uint32_t)next < turns) {
        int begin = (int)(uint32_t)next, count = PI_CEIL_DIV(turns - begin, 2 * pool->threads);
        if (!atomic_compare_exchange_weak(&pool->next_task, &next, next + (uint64_t)count)) continue;
        self->held = (unsigned)count;
        *range = (pi_range){begin, PI_MIN(begin + count, total)};
        return true;
    }
    self->held = 0;
    await_change(pool, &pool->loops_done, self->loop++, LOOP_SECONDS);
    return false;
}

static bool enter(pi_pool *pool) {
    unsigned inside = atomic_load(&pool->inside.value);
    while (!(inside & CLOSED) && !atomic_compare_exchange_weak(&pool->inside.value, &inside, inside + 1)) continue;
    return !(inside & CLOSED);
}

static void serve(void *argument) {
    member *self = argument;
    pi_pool *pool = self->worker.pool;
    for (unsigned seen = 0;;) {
        await_change(pool, &pool->runs, seen, IDLE_SECONDS);
        seen = atomic_load(&pool->runs.value);
        if (!enter(pool)) continue;
        if (!pool->work) return;
        self->loop = 0;
        pool->work(pool->context, &self->worker);
        change(pool, &pool->inside, -1);
    }
}

static void announce(pi_pool *pool, void (*work)(void *, const pi_worker *), void *context) {
    pool->work = work;
    pool->context = context;
    pool->members[0].loop = 0;
    atomic_store(&pool->next_task, 0);
    atomic_store(&pool->loops_done.value, 0);
    atomic_store(&pool->inside.value, 0);
    change(pool, &pool->runs, 1);
}

static void stop_threads(pi_pool *pool) {
    if (pool->process != pi_process_id()) return;
    announce(pool, NULL, NULL);
    for (int i = 1; i < pool->started; i++) pi_thread_join(pool->members[i].thread);
    pi_bell_destroy(pool->bell);
    pool->process = 0;
}

static bool start_threads(pi_pool *pool, pi_call *call) {
    pi_bell *bell = pi_bell_create(call);
    if (!bell) return false;
    *pool = (pi_pool){.threads = pool->threads, .process = pi_process_id(), .bell = bell};
    for (int i = 0; i < pool->threads; i++) pool->members[i] = (member){.worker = {pool, i}};
    for (pool->started = 1; pool->started < pool->threads; pool->started++) {
        member *next = &pool->members[pool->started];
        next->thread = pi_thread_start(serve, next, call);
        if (!next->thread) {
            stop_threads(pool);
            return false;
        }
    }
    return true;
}

bool pi_pool_run(pi_pool *pool, void (*work)(void *, const pi_worker *), void *context, pi_call *call) {
    if (pool->process != pi_process_id() && !start_threads(pool, call)) return false;
    announce(pool, work, context);
    work(context, &pool->members[0].worker);
    for (unsigned inside = atomic_fetch_or(&pool->inside.value, CLOSED) | CLOSED; inside != CLOSED;
         inside = atomic_load(&pool->inside.value))
        await_change(pool, &pool->inside, inside, LOOP_SECONDS);
    return true;
}

pi_pool *pi_pool_create(int threads, pi_call *call) {
    pi_pool *pool = pi_alloc(1, sizeof *pool + (size_t)threads * sizeof(member), call);
    if (!pool) return NULL;
    pool->threads = threads;
    return pool;
}

void pi_pool_destroy(pi_pool *pool) {
    if (pool) stop_threads(pool);
    free(pool);
}
