/* How a call into the engine fails, reports progress and is interrupted. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PI_MIN(a, b) ((a) < (b) ? (a) : (b))
#define PI_MAX(a, b) ((a) > (b) ? (a) : (b))
#define PI_CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define PI_ROUND_UP(a, b) (PI_CEIL_DIV(a, b) * (b))
#define PI_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

typedef enum {
    PI_OK,
    PI_BAD_INPUT,
    PI_BAD_MODEL,
    PI_DEVICE_FAILED,
    PI_KERNEL_FAILED, /* the device works, but one of its kernels does not */
    PI_NOT_FINITE,
    PI_CONTEXT_FULL,
    PI_INTERRUPTED, /* by the caller's own callback, which knows why */
} pi_status;

typedef struct {
    pi_status status;
    char message[512];
    /* Asked now and then on the calling thread, with the share of the work done; false interrupts. */
    bool (*poll)(void *user, double done);
    void *user;
    double next_poll;
} pi_call;

/* Keeps the first failure, and returns false so that callers can `return pi_fail(...)`. */
bool pi_fail(pi_call *call, pi_status status, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Cheap enough to call between any two kernels. */
bool pi_keep_going(pi_call *call, double done);

/* Zeroed memory for free(), or NULL after failing the call. */
void *pi_alloc(size_t count, size_t size, pi_call *call);

/* Grows the array that `items` points at to hold `count` items. The old ones survive a failure. */
bool pi_reserve(void *items, int *capacity, int count, size_t size, pi_call *call);

/* Where messages from drivers go. It may be called on any thread. */
enum { PI_LOG_INFO = 20, PI_LOG_WARNING = 30, PI_LOG_ERROR = 40 }; /* as in Python's logging */
extern void (*pi_log)(const char *logger, int level, const char *message);
