/* Which instruction sets the processor has, and the system has switched on. */
#include "platform.h"

#if defined(__x86_64__)
#include <cpuid.h>

#define YMM_STATE 0x06U
#define ZMM_STATE 0xE6U
#define TILE_STATE (3U << 17)
#define AMX_TILE_AND_INT8 (3U << 24)

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>

/* Linux lends the tiles to a process that asks. Older headers lack the request's number. */
static bool may_use_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#else
static bool may_use_tiles(void) { return true; }
#endif

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

bool pi_processor_has(pi_instruction_set set) {
    unsigned a, b, c, d, state;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return false;
    __asm__("xgetbv" : "=a"(state), "=d"(d) : "c"(0));
    if (!has_all(state, YMM_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return false;
    if (set == PI_AVX_VNNI) return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI;
    bool has_avx512 = has_all(state, ZMM_STATE) && c & bit_AVX512VNNI &&
                      has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    if (set == PI_AMX)
        return has_avx512 && has_all(state, TILE_STATE) && has_all(d, AMX_TILE_AND_INT8) && may_use_tiles();
    return set == PI_AVX2 || (set == PI_AVX512_VNNI && has_avx512);
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

bool pi_processor_has(pi_instruction_set set) {
    int has = 0;
    const char *name = set == PI_NEON_I8MM ? "hw.optional.arm.FEAT_I8MM" : "hw.optional.arm.FEAT_DotProd";
    return set >= PI_NEON_DOT && sysctlbyname(name, &has, &(size_t){sizeof has}, NULL, 0) == 0 && has;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

bool pi_processor_has(pi_instruction_set set) {
    return set == PI_NEON_I8MM ? getauxval(AT_HWCAP2) >> 13 & 1 : set == PI_NEON_DOT && getauxval(AT_HWCAP) >> 20 & 1;
}

#else
bool pi_processor_has(pi_instruction_set set) { return false; }
#endif
