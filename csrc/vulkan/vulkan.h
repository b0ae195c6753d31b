/* The Vulkan back end. The loader is opened on first use; that first use must not race with another. */
#pragma once

#include "backend.h"

#define PI_VULKAN_MAX_DEVICES 16

/* Each tier adds to the one before. */
typedef enum { PI_VULKAN_PORTABLE, PI_VULKAN_DOT, PI_VULKAN_MATRIX } pi_vulkan_tier;

typedef struct {
    char name[256];
    char driver[640];    /* its name and version, with all else that a verdict on its kernels depends on */
    const char *kind;    /* "discrete", "integrated", "virtual" or "software" */
    const char *lacking; /* what the back end needs and this device doesn't have, or NULL */
    pi_vulkan_tier tier;
    uint64_t memory, free_memory;
} pi_vulkan_description;

/* Returns how many devices it described, or fails with the reason that there are none.
 * `validate` counts on the first call only: it sends the validation layer's messages to pi_log. */
int pi_vulkan_describe(bool validate, pi_vulkan_description devices[PI_VULKAN_MAX_DEVICES], pi_call *call);

/* The shaders that another can stand in for. Those left make the portable tier. */
#define PI_VULKAN_FAST_SHADERS(X) X(matvec_dot) X(matmul) X(attend_many) X(merge) X(sieve)

typedef struct {
    int index; /* a place in that list */
    pi_vulkan_tier highest_tier;
    unsigned avoided;      /* a bit for each of the fast shaders that must not be used */
    int threads;           /* that repack the weights */
    const char *pipelines; /* what pi_vulkan_save_pipelines gave for this driver, or nothing */
    size_t pipeline_bytes;
} pi_vulkan_options;

pi_device *pi_vulkan_open(const pi_vulkan_options *options, pi_call *call);

/* The driver's compiled pipelines, for free(); or NULL if it has compiled none since the last call. */
void *pi_vulkan_save_pipelines(pi_device *device, size_t *size);
