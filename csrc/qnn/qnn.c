#include "qnn.h"

#include <stdio.h>
#include <string.h>

#include "platform.h"

#define LOG_ERROR 1
#define LOG_WARNING 2
#define HTP_SOC_MODEL 0
#define HTP_PRECISION 2
#define FLOAT16 1

/* The NPU's own options. A device's value follows its number at once, and a graph's at byte 8. */
typedef struct {
    uint32_t option, device_value;
    uint64_t value, other_options[14];
} htp_option;

#define HTP_CONFIG(qnn, ...)                                                                                           \
    ((qnn)->api->backend_id == QNN_HTP_ID                                                                              \
         ? (const qnn_config *[]){&(qnn_config){.own = &(htp_option){__VA_ARGS__}}, NULL}                              \
         : NULL)

static _Thread_local char complaint[256];

static void forward_message(const char *format, uint32_t level, uint64_t time, va_list arguments) {
    char message[sizeof complaint];
    vsnprintf(message, sizeof message, format, arguments);
    message[strcspn(message, "\n")] = 0;
    if (level == LOG_ERROR && !complaint[0]) memcpy(complaint, message, sizeof message);
    if (pi_log) pi_log("pyinfer.qnn", PI_LOG_INFO, message); /* what matters is raised, once */
}

bool pi_qnn_begin(const pi_qnn *qnn, pi_call *call) {
    complaint[0] = 0;
    return qnn->process == pi_process_id() ||
           pi_fail(call, PI_DEVICE_FAILED, "QNN can't be used after a fork; start workers with the spawn method");
}

bool pi_qnn_check(qnn_status status, pi_status failure, const char *doing, pi_call *call) {
    return !status || pi_fail(call, failure, "QNN could not %s (error %u%s%s)", doing, (unsigned)(uint16_t)status,
                              complaint[0] ? ": " : "", complaint);
}

static const qnn_provider *find_provider(const char *path, pi_call *call) {
    void *library = pi_library_open(path);
    fflush(stdout); /* the simulator announces itself, and the caller is collecting that */
    qnn_get_providers *list =
        library ? (qnn_get_providers *)pi_library_symbol(library, "QnnInterface_getProviders") : NULL;
    const qnn_provider **providers;
    uint32_t count = 0;
    if (!list || list(&providers, &count) || count == 0) {
        pi_fail(call, PI_DEVICE_FAILED, "%s does not load as a QNN library", path);
        return NULL;
    }
    for (uint32_t i = 0; i < count; i++)
        if (providers[i]->api.major == QNN_API_MAJOR && providers[i]->api.minor >= QNN_API_LEAST_MINOR)
            return providers[i];
    pi_fail(call, PI_DEVICE_FAILED, "%s has version %u.%u of QNN's interface, and pyinfer needs %d.%d or a later %d.x",
            path, providers[0]->api.major, providers[0]->api.minor, QNN_API_MAJOR, QNN_API_LEAST_MINOR, QNN_API_MAJOR);
    return NULL;
}

bool pi_qnn_open(pi_qnn *qnn, const char *path, uint32_t simulated_soc, pi_call *call) {
    *qnn = (pi_qnn){.api = find_provider(path, call), .process = pi_process_id()};
    qnn_handle log;
    if (!qnn->api || !QNN_TRY(qnn, call, PI_DEVICE_FAILED, "tell its version", get_build, &qnn->build) ||
        !QNN_TRY(qnn, call, PI_DEVICE_FAILED, "start its log", create_log, forward_message, LOG_WARNING, &log) ||
        !QNN_TRY(qnn, call, PI_DEVICE_FAILED, "start", create_backend, log, NULL, &qnn->backend))
        return false;
    return qnn->api->backend_id != QNN_HTP_ID ||
           QNN_TRY(qnn, call, PI_DEVICE_FAILED, "open the NPU", create_device, log,
                   simulated_soc ? HTP_CONFIG(qnn, HTP_SOC_MODEL, simulated_soc) : NULL, &qnn->device);
}

qnn_handle pi_qnn_context(const pi_qnn *qnn, const void *binary, size_t size, pi_call *call) {
    qnn_handle context;
    bool made = binary ? QNN_TRY(qnn, call, PI_DEVICE_FAILED, "load a compiled model", load_context, qnn->backend,
                                 qnn->device, NULL, binary, size, &context, NULL)
                       : QNN_TRY(qnn, call, PI_DEVICE_FAILED, "make a context", create_context, qnn->backend,
                                 qnn->device, NULL, &context);
    return made ? context : NULL;
}

void pi_qnn_free_context(const pi_qnn *qnn, qnn_handle context) {
    if (qnn->process == pi_process_id()) qnn->api->free_context(context, NULL);
}

qnn_handle pi_qnn_create_graph(const pi_qnn *qnn, qnn_handle context, const char *name, pi_call *call) {
    qnn_handle graph;
    return QNN_TRY(qnn, call, PI_DEVICE_FAILED, "make a graph", create_graph, context, name,
                   HTP_CONFIG(qnn, HTP_PRECISION, .value = FLOAT16), &graph)
               ? graph
               : NULL;
}
