/* Every CPU kernel, written over the primitives that types.h lists. A tier includes this last. */
#pragma once

// clang-format off
#include "vector.h"
#include "unpack.h"
#include "unit.h"
#include "tile.h"
#include "rows.h"
#include "operands.h"
#include "linear.h"
#include "attention.h"
#include "recurrent.h"
// clang-format on

#define TIER(name) {name, PANEL_ROWS, KERNELS, pack_shorts}
#define KERNELS                                                                                                        \
    {                                                                                                                  \
        [PI_OP_EMBED] = run_on_rows, [PI_OP_NORM] = run_on_rows,        [PI_OP_LINEAR] = run_linear,                   \
        [PI_OP_ROPE] = run_on_rows,  [PI_OP_ATTENTION] = run_attention, [PI_OP_GLU] = run_on_rows,                     \
        [PI_OP_ADD] = run_on_rows,   [PI_OP_SCALE] = run_on_rows,       [PI_OP_SLICE] = run_on_rows,                   \
        [PI_OP_ROUTE] = run_on_rows, [PI_OP_EXPERTS] = run_experts,     [PI_OP_MIX] = run_on_rows,                     \
        [PI_OP_CONV] = run_conv,     [PI_OP_DELTA] = run_delta,         [PI_OP_KEEP_ROWS] = run_keep_rows,             \
    }
