/* The few types of QNN's C interface that pyinfer uses, with the sizes, order and values that Qualcomm's public API
 * reference gives. layout.c checks them against the SDK's headers, where those are at hand. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>

typedef uint64_t qnn_status; /* 0, or an error in the low 16 bits */
typedef void *qnn_handle;

#define QNN_API_MAJOR 2
#define QNN_API_LEAST_MINOR 20
#define QNN_HTP_ID 6
#define QNN_UNSET 0x7FFFFFFF
#define QNN_FLOAT_BLOCKS 11 /* weight = (code + offset) * scale, with a float scale and offset for each block */

typedef struct {
    uint32_t is_defined, encoding;
    uint32_t bits;
    const uint32_t *block_sizes;
    const float *scales_and_offsets;
    uint64_t other_encodings;
} qnn_quantization;

typedef struct {
    uint32_t version;
    _Alignas(8) uint32_t id;
    const char *name;
    uint32_t role, format, type;
    qnn_quantization quantization;
    uint32_t rank;
    const uint32_t *sizes;
    uint32_t memory_kind;
    void *data;
    uint32_t bytes;
    uint64_t later_versions[3];
} qnn_tensor;

typedef struct {
    uint32_t is_tensor;
    const char *name;
    union {
        struct {
            uint32_t type;
            uint64_t bits;
        } scalar;
        qnn_tensor tensor;
    };
} qnn_parameter;

typedef struct {
    uint32_t version;
    const char *name, *package, *type;
    uint32_t parameter_count;
    qnn_parameter *parameters;
    uint32_t input_count;
    qnn_tensor *inputs;
    uint32_t output_count;
    qnn_tensor *outputs;
} qnn_op;

/* Devices, contexts and graphs take null-terminated lists of these. Option 0 points at one of the back end's own. */
typedef struct {
    uint32_t option;
    const void *own;
    uint64_t other_options[4];
} qnn_config;

typedef struct {
    uint32_t major, minor, patch;
} qnn_version;

typedef void qnn_logger(const char *format, uint32_t level, uint64_t time, va_list arguments);

typedef struct {
    uint32_t backend_id;
    const char *name;
    qnn_version api, backend;
    void *unused_0;
    qnn_status (*create_backend)(qnn_handle log, const qnn_config **configs, qnn_handle *backend);
    void *unused_2[2];
    qnn_status (*get_build)(const char **build);
    void *unused_5[4];
    qnn_status (*create_context)(qnn_handle backend, qnn_handle device, const qnn_config **configs,
                                 qnn_handle *context);
    void *unused_10;
    qnn_status (*get_binary_size)(qnn_handle context, uint64_t *size);
    qnn_status (*get_binary)(qnn_handle context, void *binary, uint64_t room, uint64_t *size);
    qnn_status (*load_context)(qnn_handle backend, qnn_handle device, const qnn_config **configs, const void *binary,
                               uint64_t size, qnn_handle *context, qnn_handle profile);
    qnn_status (*free_context)(qnn_handle context, qnn_handle profile);
    qnn_status (*create_graph)(qnn_handle context, const char *name, const qnn_config **configs, qnn_handle *graph);
    void *unused_16[2];
    qnn_status (*add_op)(qnn_handle graph, qnn_op op);
    qnn_status (*finalize)(qnn_handle graph, qnn_handle profile, qnn_handle signal);
    qnn_status (*find_graph)(qnn_handle context, const char *name, qnn_handle *graph);
    qnn_status (*execute)(qnn_handle graph, const qnn_tensor *inputs, uint32_t input_count, qnn_tensor *outputs,
                          uint32_t output_count, qnn_handle profile, qnn_handle signal);
    void *unused_22[2];
    qnn_status (*create_tensor)(qnn_handle graph, qnn_tensor *tensor);
    qnn_status (*create_log)(qnn_logger *logger, uint32_t most_detail, qnn_handle *log);
    void *unused_26[14];
    qnn_status (*create_device)(qnn_handle log, const qnn_config **configs, qnn_handle *device);
} qnn_provider;

typedef qnn_status qnn_get_providers(const qnn_provider ***providers, uint32_t *count);
