/* Which instruction sets this CPU can run, asked when the program runs. */
#ifndef NPUC_CPU_FEATURES_H
#define NPUC_CPU_FEATURES_H

#include <stdbool.h>

#if defined(__aarch64__) && (defined(__APPLE__) || defined(_WIN32) || defined(__linux__))
#define HAS_ARM_FEATURES
#endif

#if defined(__x86_64__)
#include <cpuid.h>

/* Whether the CPU has all these bits of CPUID leaves 1 and 7, and the system saves the registers. */
static inline bool x86_has(unsigned saved, unsigned leaf7_ebx, unsigned leaf7_ecx) {
    const unsigned leaf1_ecx = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & leaf1_ecx) != leaf1_ecx) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & saved) != saved || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return false;
    return (b & leaf7_ebx) == leaf7_ebx && (c & leaf7_ecx) == leaf7_ecx;
}

enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };

static inline bool has_avx2(void) { return x86_has(YMM_STATE, bit_AVX2, 0); }
static inline bool has_avx512(void) {
    unsigned needed = bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
    return x86_has(ZMM_STATE, needed, 0);
}
static inline bool has_avx512_vnni(void) {
    return has_avx512() && x86_has(ZMM_STATE, 0, bit_AVX512VNNI);
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static inline bool has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}
static inline bool has_dot(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static inline bool has_i8mm(void) { return has_dot() && has_feature("hw.optional.arm.FEAT_I8MM"); }

#elif defined(__aarch64__) && defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

/* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE, which older
 * headers lack. A Windows that doesn't know a number answers no. */
enum { FEATURE_DOT = 43, FEATURE_I8MM = 66 };

static inline bool has_dot(void) { return IsProcessorFeaturePresent(FEATURE_DOT); }
static inline bool has_i8mm(void) { return has_dot() && IsProcessorFeaturePresent(FEATURE_I8MM); }

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

/* The kernel's HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack. */
enum { CAPABILITY_DOT = 1 << 20, CAPABILITY2_I8MM = 1 << 13 };

static inline bool has_dot(void) { return getauxval(AT_HWCAP) & CAPABILITY_DOT; }
static inline bool has_i8mm(void) { return has_dot() && getauxval(AT_HWCAP2) & CAPABILITY2_I8MM; }
#endif

#endif
