#include "loader.h"

#include <string.h>

#include "platform.h"

#define MAX_INSTANCE_EXTENSIONS 128

pi_vk_library pi_vk;

bool pi_vk_check(VkResult result, const char *function, pi_call *call) {
    const char *meaning = "the driver reported an error";
    switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY: meaning = "out of host memory"; break;
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: meaning = "out of device memory"; break;
    case VK_ERROR_DEVICE_LOST: meaning = "the device was lost"; break;
    case VK_ERROR_INITIALIZATION_FAILED: meaning = "no driver could start"; break;
    case VK_ERROR_INCOMPATIBLE_DRIVER: meaning = "no Vulkan driver is installed"; break;
    default: break;
    }
    return result >= VK_SUCCESS || pi_fail(call, PI_DEVICE_FAILED, "%s (%s gave %d)", meaning, function, result);
}

bool pi_vk_has_extension(const VkExtensionProperties *extensions, uint32_t count, const char *name) {
    for (uint32_t i = 0; i < count; i++)
        if (strcmp(extensions[i].extensionName, name) == 0) return true;
    return false;
}

bool pi_vk_forked(void) { return pi_vk.instance && pi_vk.process != pi_process_id(); }

bool pi_vk_refuse_if_forked(pi_call *call) {
    return !pi_vk_forked() ||
           pi_fail(call, PI_DEVICE_FAILED, "Vulkan can't be used after a fork; start workers with the spawn method");
}

static PFN_vkGetInstanceProcAddr open_loader(void) {
    static const char *const names[] = {
#if defined(_WIN32)
        "vulkan-1.dll",
#elif defined(__APPLE__)
        "libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
        "libMoltenVK.dylib",
#else
        "libvulkan.so.1",
        "libvulkan.so", /* the second is Android's */
#endif
    };
    for (int i = 0; i < PI_COUNT(names); i++) {
        void *library = pi_library_open(names[i]);
        if (library) return (PFN_vkGetInstanceProcAddr)pi_library_symbol(library, "vkGetInstanceProcAddr");
    }
    return NULL;
}

static VkBool32 forward_message(VkDebugUtilsMessageSeverityFlagBitsEXT severity, VkDebugUtilsMessageTypeFlagsEXT type,
                                const VkDebugUtilsMessengerCallbackDataEXT *data, void *user) {
    if (pi_log)
        pi_log("pyinfer.vulkan",
               severity & VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT ? PI_LOG_ERROR : PI_LOG_WARNING,
               data->pMessage);
    return VK_FALSE;
}

static const VkDebugUtilsMessengerCreateInfoEXT messenger_info = {
    .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
    .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT | VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
    .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT | VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
    .pfnUserCallback = forward_message,
};

static VkResult create_instance(PFN_vkGetInstanceProcAddr find, bool validate, VkInstance *instance) {
    static const char *const layer = "VK_LAYER_KHRONOS_validation";
    VkExtensionProperties offered[MAX_INSTANCE_EXTENSIONS];
    uint32_t count = MAX_INSTANCE_EXTENSIONS;
    PFN_vkVoidFunction list_extensions = find(NULL, "vkEnumerateInstanceExtensionProperties");
    if (((PFN_vkEnumerateInstanceExtensionProperties)list_extensions)(NULL, &count, offered) < VK_SUCCESS) count = 0;

    const char *extensions[2];
    VkApplicationInfo application = {
        .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "pyinfer", .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo info = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                 .pApplicationInfo = &application,
                                 .enabledLayerCount = validate,
                                 .ppEnabledLayerNames = &layer,
                                 .ppEnabledExtensionNames = extensions};
    if (validate) extensions[info.enabledExtensionCount++] = VK_EXT_DEBUG_UTILS_EXTENSION_NAME;
    if (pi_vk_has_extension(offered, count, VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME)) {
        extensions[info.enabledExtensionCount++] = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
        info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    }
    return ((PFN_vkCreateInstance)find(NULL, "vkCreateInstance"))(&info, NULL, instance);
}

bool pi_vk_start(bool validate, pi_call *call) {
    if (pi_vk.instance) return pi_vk_refuse_if_forked(call);
    PFN_vkGetInstanceProcAddr find = open_loader();
    if (!find) return pi_fail(call, PI_DEVICE_FAILED, "the Vulkan loader (libvulkan) is not installed");
    VkInstance instance;
    VkResult result = create_instance(find, validate, &instance);
    if (validate && result == VK_ERROR_LAYER_NOT_PRESENT) {
        if (pi_log)
            pi_log("pyinfer.vulkan", PI_LOG_WARNING,
                   "the Vulkan validation layer is not installed; going on without it");
        validate = false;
        result = create_instance(find, validate, &instance);
    }
    if (!pi_vk_check(result, "vkCreateInstance", call)) return false;
#define FIND_FUNCTION(name) pi_vk.name = (PFN_vk##name)find(instance, "vk" #name);
    INSTANCE_FUNCTIONS(FIND_FUNCTION)
    pi_vk.instance = instance;
    pi_vk.process = pi_process_id();
    VkDebugUtilsMessengerEXT messenger;
    return !validate || VK_TRY(call, CreateDebugUtilsMessengerEXT, instance, &messenger_info, NULL, &messenger);
}
