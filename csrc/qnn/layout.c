/* With QNN_SDK_ROOT set, the build checks api.h against the SDK's own headers. */
#include <stddef.h>

#include "api.h"

#if __has_include(<QnnInterface.h>)
#include <QnnInterface.h>

#define SAME_PLACE(ours, our_field, theirs, their_field)                                                               \
    _Static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field), #their_field)
#define SAME_FUNCTION(ours, theirs) SAME_PLACE(qnn_provider, ours, QnnInterface_t, QNN_INTERFACE_VER_NAME.theirs)

_Static_assert(sizeof(qnn_tensor) == sizeof(Qnn_Tensor_t), "Qnn_Tensor_t");
_Static_assert(sizeof(qnn_parameter) == sizeof(Qnn_Param_t), "Qnn_Param_t");
_Static_assert(sizeof(qnn_op) == sizeof(Qnn_OpConfig_t), "Qnn_OpConfig_t");
SAME_PLACE(qnn_tensor, quantization, Qnn_Tensor_t, v1.quantizeParams);
SAME_PLACE(qnn_tensor, data, Qnn_Tensor_t, v1.clientBuf);
SAME_FUNCTION(create_context, contextCreate);
SAME_FUNCTION(execute, graphExecute);
SAME_FUNCTION(create_log, logCreate);
SAME_FUNCTION(create_device, deviceCreate);
#endif
