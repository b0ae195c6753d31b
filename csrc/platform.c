#include "platform.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#define HUGE_PAGE ((size_t)2 << 20)

static bool map_descriptor(int file, pi_mapping *mapping, pi_call *call) {
    struct stat status;
    if (fstat(file, &status)) return pi_fail(call, PI_BAD_MODEL, "%s", strerror(errno));
    if (!S_ISREG(status.st_mode)) return pi_fail(call, PI_BAD_MODEL, "not a regular file");
    if (status.st_size == 0) return true;
    void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED) return pi_fail(call, PI_BAD_MODEL, "can't map the file: %s", strerror(errno));
    *mapping = (pi_mapping){data, (size_t)status.st_size};
    return true;
}

bool pi_map_file(const char *path, pi_mapping *mapping, pi_call *call) {
    *mapping = (pi_mapping){0};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a named pipe must not block */
    if (file < 0) return pi_fail(call, PI_BAD_MODEL, "%s", strerror(errno));
    bool mapped = map_descriptor(file, mapping, call);
    close(file);
    return mapped;
}

bool pi_map_memory(size_t size, bool huge, pi_mapping *mapping, pi_call *call) {
    size_t slack = huge ? HUGE_PAGE : 0;
    size = huge ? PI_ROUND_UP(size + 1, HUGE_PAGE) : size + 1;
    uint8_t *data = mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return pi_fail(call, PI_DEVICE_FAILED, "out of memory: %zu MB more is needed", size >> 20);
    if (huge) {
        size_t head = -(uintptr_t)data % HUGE_PAGE;
        if (head) munmap(data, head);
        data += head;
        munmap(data + size, slack - head);
#ifdef MADV_HUGEPAGE
        madvise(data, size, MADV_HUGEPAGE);
#endif
    }
    *mapping = (pi_mapping){data, size};
    return true;
}

void pi_unmap(pi_mapping *mapping) {
    if (mapping->data) munmap(mapping->data, mapping->size);
    *mapping = (pi_mapping){0};
}

void pi_drop_file_pages(const uint8_t *data, size_t size) {
    size_t before = (uintptr_t)data % (size_t)sysconf(_SC_PAGESIZE);
    madvise((void *)(data - before), size + before, MADV_DONTNEED);
}

bool pi_processor_has(pi_instruction_set set) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return false; /* all such have F16C */
    unsigned features, other; /* not every compiler has a name for AVX-VNNI */
    if (set == PI_AVX_VNNI) return __get_cpuid_count(7, 1, &features, &other, &other, &other) && features & 1U << 4;
    return set == PI_AVX2 ||
           (set == PI_AVX512_VNNI && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
            __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"));
#elif defined(__aarch64__) && defined(__APPLE__)
    int has = 0;
    const char *name = set == PI_NEON_I8MM ? "hw.optional.arm.FEAT_I8MM" : "hw.optional.arm.FEAT_DotProd";
    return set >= PI_NEON_DOT && sysctlbyname(name, &has, &(size_t){sizeof has}, NULL, 0) == 0 && has;
#elif defined(__aarch64__) && defined(__linux__)
    return set == PI_NEON_I8MM ? getauxval(AT_HWCAP2) >> 13 & 1 : set == PI_NEON_DOT && getauxval(AT_HWCAP) >> 20 & 1;
#else
    return false;
#endif
}

double pi_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

long pi_process_id(void) { return getpid(); }

void pi_nap(void) { nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL); }

void *pi_library_open(const char *name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

void *pi_library_symbol(void *library, const char *name) { return dlsym(library, name); }
