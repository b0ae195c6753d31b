#include "pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "platform.h"

/* How long a thread spins before it sleeps. At a barrier, a longer wait means that another thread has lost its core,
 * and needs this one. Between runs, it bridges the gap from one token to the next. */
#define BARRIER_SECONDS 0.0001
#define IDLE_SECONDS 0.001

typedef struct {
    atomic_uint value;
    char own_cache_line[124];
} counter;

typedef struct {
    pi_worker worker;
    pthread_t thread;
} member;

struct pi_pool {
    counter next_task, arrived, barriers_passed, runs, sleepers;
    int threads, started;
    long process;                                         /* in which the threads were started, or 0 */
    void (*work)(void *context, const pi_worker *worker); /* NULL tells the threads to end */
    void *context;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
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
        pthread_mutex_lock(&pool->mutex);
        atomic_fetch_add(&pool->sleepers.value, 1);
        while (atomic_load(&watched->value) == seen) pthread_cond_wait(&pool->wake, &pool->mutex);
        atomic_fetch_sub(&pool->sleepers.value, 1);
        pthread_mutex_unlock(&pool->mutex);
    }
}

static void advance(pi_pool *pool, counter *watched) {
    atomic_fetch_add(&watched->value, 1);
    if (!atomic_load(&pool->sleepers.value)) return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

void pi_barrier(const pi_worker *worker) {
    pi_pool *pool = worker->pool;
    unsigned passed = atomic_load(&pool->barriers_passed.value);
    if (atomic_fetch_add(&pool->arrived.value, 1) + 1 < (unsigned)pool->threads) {
        await_change(pool, &pool->barriers_passed, passed, BARRIER_SECONDS);
        return;
    }
    atomic_store_explicit(&pool->arrived.value, 0, memory_order_relaxed);
    atomic_store_explicit(&pool->next_task.value, 0, memory_order_relaxed);
    advance(pool, &pool->barriers_passed);
}

bool pi_claim(const pi_worker *worker, int total, pi_range *range) {
    pi_pool *pool = worker->pool;
    unsigned begin = atomic_load_explicit(&pool->next_task.value, memory_order_relaxed);
    while ((int)begin < total) {
        int end = (int)begin + PI_CEIL_DIV(total - (int)begin, 2 * pool->threads);
        if (atomic_compare_exchange_weak(&pool->next_task.value, &begin, (unsigned)end)) {
            *range = (pi_range){(int)begin, end};
            return true;
        }
    }
    return false;
}

static void *serve(void *argument) {
    const pi_worker *worker = argument;
    pi_pool *pool = worker->pool;
    for (unsigned done = 0;; done++) {
        await_change(pool, &pool->runs, done, IDLE_SECONDS);
        if (!pool->work) return NULL;
        pool->work(pool->context, worker);
        pi_barrier(worker);
    }
}

static void announce(pi_pool *pool, void (*work)(void *, const pi_worker *), void *context) {
    pool->work = work;
    pool->context = context;
    advance(pool, &pool->runs);
}

static void stop_threads(pi_pool *pool) {
    if (pool->process != pi_process_id()) return;
    announce(pool, NULL, NULL);
    for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
    pool->process = 0;
}

static bool start_threads(pi_pool *pool, pi_call *call) {
    *pool = (pi_pool){.threads = pool->threads, .process = pi_process_id()};
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (pool->started = 1; pool->started < pool->threads; pool->started++) {
        member *next = &pool->members[pool->started];
        int error = pthread_create(&next->thread, NULL, serve, &next->worker);
        if (error) {
            stop_threads(pool);
            return pi_fail(call, PI_DEVICE_FAILED, "can't start %d threads: %s", pool->threads, strerror(error));
        }
    }
    return true;
}

bool pi_pool_run(pi_pool *pool, void (*work)(void *, const pi_worker *), void *context, pi_call *call) {
    if (pool->process != pi_process_id() && !start_threads(pool, call)) return false;
    announce(pool, work, context);
    work(context, &pool->members[0].worker);
    pi_barrier(&pool->members[0].worker);
    return true;
}

pi_pool *pi_pool_create(int threads, pi_call *call) {
    pi_pool *pool = pi_alloc(1, sizeof *pool + (size_t)threads * sizeof(member), call);
    if (!pool) return NULL;
    pool->threads = threads;
    for (int i = 0; i < threads; i++) pool->members[i].worker = (pi_worker){pool, i};
    return pool;
}

void pi_pool_destroy(pi_pool *pool) {
    if (pool) stop_threads(pool);
    free(pool);
}
