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
    uint64_t memory;
} pi_vulkan_description;

/* Returns how many devices it described, or fails with the reason that there are none.
 * `validate` counts on the first call only: it sends the validation layer's messages to pi_log. */
int pi_vulkan_describe(bool validate, pi_vulkan_description devices[PI_VULKAN_MAX_DEVICES], pi_call *call);

/* `index` is a place in that list. `threads` repack the weights. */
pi_device *pi_vulkan_open(int index, pi_vulkan_tier highest_tier, int threads, pi_call *call);
