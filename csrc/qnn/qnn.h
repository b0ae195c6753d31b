/* One of Qualcomm's QNN libraries, opened at run time. pyinfer/qnn lowers models to its graphs.
 * One thread at a time may use a library, and it stays open. */
#pragma once

#include "api.h"
#include "call.h"

typedef struct {
    const qnn_provider *api;
    qnn_handle backend, device;
    const char *build;
    long process;
} pi_qnn;

/* `simulated_soc` is the model of chip that the x86 library stands for, or 0 on a chip. */
bool pi_qnn_open(pi_qnn *qnn, const char *path, uint32_t simulated_soc, pi_call *call);

/* With no binary, a new one. */
qnn_handle pi_qnn_context(const pi_qnn *qnn, const void *binary, size_t size, pi_call *call);
void pi_qnn_free_context(const pi_qnn *qnn, qnn_handle context);

qnn_handle pi_qnn_create_graph(const pi_qnn *qnn, qnn_handle context, const char *name, pi_call *call);

/* These go around each call into the library. A failure has the library's own first complaint in its message. */
bool pi_qnn_begin(const pi_qnn *qnn, pi_call *call);
bool pi_qnn_check(qnn_status status, pi_status failure, const char *doing, pi_call *call);
#define QNN_TRY(qnn, call, failure, doing, function, ...)                                                              \
    (pi_qnn_begin(qnn, call) && pi_qnn_check((qnn)->api->function(__VA_ARGS__), failure, doing, call))
