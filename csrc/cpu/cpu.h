/* The CPU back end. */
#pragma once

#include "backend.h"

/* The tiers that this processor can run, fastest first; NULL past the last. */
const char *pi_cpu_tier_name(int index);

pi_device *pi_cpu_open(const char *tier, int threads, pi_call *call);
