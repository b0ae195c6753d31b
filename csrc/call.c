#include "call.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "platform.h"

#define POLL_SECONDS 0.1

void (*pi_log)(const char *logger, int level, const char *message);

bool pi_fail(pi_call *call, pi_status status, const char *format, ...) {
    if (call->status != PI_OK) return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(call->message, sizeof call->message, format, arguments);
    va_end(arguments);
    call->status = status;
    return false;
}

bool pi_keep_going(pi_call *call, double done) {
    double now = pi_seconds();
    if (call->next_poll == 0) call->next_poll = now + POLL_SECONDS;
    if (!call->poll || now < call->next_poll) return true;
    call->next_poll = now + POLL_SECONDS;
    return call->poll(call->user, done) || pi_fail(call, PI_INTERRUPTED, "interrupted");
}

void *pi_alloc(size_t count, size_t size, pi_call *call) {
    void *memory = calloc(PI_MAX(count, 1), size);
    if (!memory) pi_fail(call, PI_DEVICE_FAILED, "out of memory: %zu items of %zu bytes", count, size);
    return memory;
}

bool pi_reserve(void *items, int *capacity, int count, size_t size, pi_call *call) {
    if (count <= *capacity) return true;
    int grown = (int)PI_MIN(PI_MAX(2 * (int64_t)*capacity, count), INT_MAX);
    void *memory;
    memcpy((void *)&memory, items, sizeof memory);
    void *moved = realloc(memory, (size_t)grown * size);
    if (!moved) return pi_fail(call, PI_DEVICE_FAILED, "out of memory: %d items of %zu bytes", grown, size);
    memcpy(items, (const void *)&moved, sizeof moved);
    *capacity = grown;
    return true;
}
