/* Weights as NumPy arrays of blocks: reading them in, and converting them from and to floats. */
#include "bridge.h"

#include <stdatomic.h>

#include "pool.h"

#define PIECE_WEIGHTS 65536 /* a thread's task: whole blocks of any format */
#define PIECES_AT_ONCE 256  /* between two looks for a signal */

static const pi_format *find_format(const char *name, pi_call *call) {
    const pi_format *format = pi_format_by_name(name);
    if (!format) pi_fail(call, PI_BAD_INPUT, "unknown weight type '%s'", name);
    return format;
}

static bool describe_tensor(const pi_format *format, PyArrayObject *blocks, int matrices, pi_tensor *tensor,
                            pi_call *call) {
    const npy_intp *shape = PyArray_DIMS(blocks), *strides = PyArray_STRIDES(blocks);
    if (PyArray_TYPE(blocks) != NPY_UINT8 || PyArray_NDIM(blocks) != 3 || PyArray_SIZE(blocks) == 0 || strides[0] < 0 ||
        (shape[1] > 1 && strides[1] != shape[2]) || strides[2] != 1)
        return pi_fail(call, PI_BAD_INPUT, "blocks must be uint8 [runs, rows, bytes], with each run contiguous");
    if (shape[2] % format->block_bytes)
        return pi_fail(call, PI_BAD_INPUT, "a row of %zd bytes is not whole %s blocks of %d", shape[2], format->name,
                       format->block_bytes);
    npy_intp rows = shape[0] * shape[1], columns = shape[2] / format->block_bytes * format->block_weights;
    if (rows > 4 * PI_MAX_WIDTH || columns > PI_MAX_WIDTH || matrices < 1 || rows % matrices)
        return pi_fail(call, PI_BAD_MODEL, "a tensor may have at most %d rows and %d columns", 4 * PI_MAX_WIDTH,
                       PI_MAX_WIDTH);
    *tensor = (pi_tensor){format,        PyArray_DATA(blocks), (int)rows, (int)columns,
                          (int)shape[1], (size_t)strides[0],   matrices,  py_is_in_file((PyObject *)blocks)};
    return true;
}

bool py_read_tensor(PyObject *description, pi_tensor *tensor) {
    const char *name;
    PyArrayObject *blocks;
    int matrices;
    if (!PyArg_ParseTuple(description, "sO!i", &name, &PyArray_Type, &blocks, &matrices)) return false;
    pi_call call = {0};
    const pi_format *format = find_format(name, &call);
    return (format && describe_tensor(format, blocks, matrices, tensor, &call)) || py_raise(&call);
}

typedef struct {
    const pi_format *format;
    float *floats;
    uint8_t *blocks;
    size_t count, done; /* weights */
    bool to_blocks;
    atomic_bool refused;
} conversion;

static void convert_pieces(void *context, const pi_worker *worker) {
    conversion *job = context;
    PI_FOR_EACH_TASK (piece, worker, (int)PI_MIN(PI_CEIL_DIV(job->count - job->done, PIECE_WEIGHTS), PIECES_AT_ONCE)) {
        size_t first = job->done + (size_t)piece * PIECE_WEIGHTS;
        int count = (int)PI_MIN(job->count - first, PIECE_WEIGHTS);
        uint8_t *blocks = job->blocks + first / (size_t)job->format->block_weights * (size_t)job->format->block_bytes;
        if (!job->to_blocks)
            pi_dequantize_row(
                &(pi_tensor){.format = job->format, .data = blocks, .rows = 1, .columns = count, .run_rows = 1}, 0,
                job->floats + first);
        else if (!pi_quantize_row(job->format, job->floats + first, count, blocks))
            job->refused = true;
    }
}

static void convert(conversion *job, int threads, pi_call *call) {
    pi_pool *pool = pi_pool_create((int)PI_MIN((size_t)PI_MAX(threads, 1), job->count / PIECE_WEIGHTS / 4 + 1), call);
    for (; pool && job->done < job->count && !job->refused; job->done += (size_t)PIECES_AT_ONCE * PIECE_WEIGHTS)
        if (!pi_keep_going(call, 0) || !pi_pool_run(pool, convert_pieces, job, call)) break;
    pi_pool_destroy(pool);
    if (job->refused) pi_fail(call, PI_BAD_INPUT, "a weight is not finite, or is too large for %s", job->format->name);
}

/* Both directions take a type, a flat array and a thread count, and return a flat array. */
static PyObject *convert_array(PyObject *arguments, bool to_blocks) {
    const char *name;
    PyObject *source;
    int threads;
    if (!PyArg_ParseTuple(arguments, "sOi", &name, &source, &threads)) return NULL;
    void *from = py_array_data(source, to_blocks ? NPY_FLOAT32 : NPY_UINT8, 1);
    if (!from) return NULL;
    py_call call = {0};
    const pi_format *format = find_format(name, &call.call);
    if (format && to_blocks && format->unpack && !format->pack)
        pi_fail(&call.call, PI_BAD_INPUT, "%s can be read but not written", name);
    if (!format || call.call.status != PI_OK) return py_raise(&call.call);
    npy_intp blocks = PyArray_SIZE((PyArrayObject *)source) / (to_blocks ? format->block_weights : format->block_bytes);
    npy_intp size = blocks * (to_blocks ? format->block_bytes : format->block_weights);
    PyObject *result = PyArray_SimpleNew(1, &size, to_blocks ? NPY_UINT8 : NPY_FLOAT32);
    if (!result) return NULL;
    void *to = PyArray_DATA((PyArrayObject *)result);
    conversion job = {format,
                      to_blocks ? from : to,
                      to_blocks ? to : from,
                      (size_t)blocks * (size_t)format->block_weights,
                      0,
                      to_blocks,
                      false};
    convert(&job, threads, py_call_begin(&call, NULL));
    if (!py_call_end(&call)) Py_CLEAR(result);
    return result;
}

PyObject *py_quantize(PyObject *module, PyObject *arguments) { return convert_array(arguments, true); }

PyObject *py_dequantize(PyObject *module, PyObject *arguments) { return convert_array(arguments, false); }

static void unpack_block(const pi_format *format, const uint8_t *bytes, int8_t *codes, float *scales) {
    int family = format->family, group = family & PI_HALF_GROUPS ? PI_GROUP / 2 : PI_GROUP;
    int middle = family >= PI_TABLE ? 0 : 1 << ((family & PI_BITS) - 1);
    pi_block block;
    format->unpack(bytes, &block);
    for (int i = 0; i < format->block_weights; i++)
        codes[i] = (int8_t)(family >= PI_TABLE ? pi_table_of(family)[block.codes[i]] : block.codes[i] - middle);
    for (int first = 0; first < format->block_weights; first += group, scales += 2) {
        pi_block_scales(family, &block, first, &scales[0], &scales[1]);
        scales[1] = family & PI_MINIMUM ? scales[0] * (float)middle - scales[1] : 0;
    }
}

PyObject *py_unpack(PyObject *module, PyObject *arguments) {
    const char *name;
    PyObject *source;
    if (!PyArg_ParseTuple(arguments, "sO", &name, &source)) return NULL;
    const uint8_t *bytes = py_array_data(source, NPY_UINT8, 1);
    const pi_format *format = pi_format_by_name(name);
    if (!bytes) return NULL;
    if (!format || !format->unpack) return PyErr_Format(PyExc_ValueError, "%s has no codes", name);
    npy_intp blocks = PyArray_SIZE((PyArrayObject *)source) / format->block_bytes, weights = format->block_weights;
    npy_intp groups = weights / PI_GROUP * (format->family & PI_HALF_GROUPS ? 2 : 1);
    PyArrayObject *codes = (PyArrayObject *)PyArray_SimpleNew(2, ((npy_intp[]){blocks, weights}), NPY_INT8);
    PyArrayObject *scales = (PyArrayObject *)PyArray_SimpleNew(3, ((npy_intp[]){blocks, groups, 2}), NPY_FLOAT32);
    for (npy_intp b = 0; codes && scales && b < blocks; b++)
        unpack_block(format, bytes + b * format->block_bytes, PyArray_GETPTR1(codes, b), PyArray_GETPTR1(scales, b));
    return Py_BuildValue("NNi", codes, scales, format->family >= PI_TABLE ? 8 : format->family & PI_BITS);
}

PyObject *py_set_grid(PyObject *module, PyObject *arguments) {
    const char *format;
    const uint8_t *grid;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "sy#", &format, &grid, &size)) return NULL;
    if (!pi_set_grid(format, grid, (size_t)size))
        return PyErr_Format(PyExc_ValueError, "%s has no grid of that size", format);
    Py_RETURN_NONE;
}
