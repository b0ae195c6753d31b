/* A back end made of two others, which take turns at the stages of one plan. */
#pragma once

#include "backend.h"

/* Takes over the devices, even if it fails or the call already has. Device i runs the nodes of part i. */
pi_device *pi_relay_open(pi_device *devices[PI_MAX_PARTS], pi_call *call);
