/* Contexts, and the one table that chooses an instruction set. */
#include <stdlib.h>

#include "internal.h"

static bool always(void) { return true; }

#if defined(__x86_64__)
#include <cpuid.h>

/* Whether the CPU has all these bits of CPUID leaves 1 and 7, and the system saves the registers. */
static bool x86_has(unsigned saved, unsigned leaf7_ebx, unsigned leaf7_ecx) {
    const unsigned leaf1_ecx = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & leaf1_ecx) != leaf1_ecx) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & saved) != saved || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return false;
    return (b & leaf7_ebx) == leaf7_ebx && (c & leaf7_ecx) == leaf7_ecx;
}

enum { YMM_STATE = 0x06, ZMM_STATE = 0xE6 };

static bool has_avx2(void) { return x86_has(YMM_STATE, bit_AVX2, 0); }
static bool has_avx512(void) {
    unsigned needed = bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
    return x86_has(ZMM_STATE, needed, 0);
}
static bool has_avx512_vnni(void) { return has_avx512() && x86_has(ZMM_STATE, 0, bit_AVX512VNNI); }

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}
static bool has_dot(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static bool has_i8mm(void) { return has_dot() && has_feature("hw.optional.arm.FEAT_I8MM"); }

#elif defined(__aarch64__) && defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

/* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE, which older
 * headers lack. A Windows that doesn't know a number answers no. */
enum { FEATURE_DOT = 43, FEATURE_I8MM = 66 };

static bool has_dot(void) { return IsProcessorFeaturePresent(FEATURE_DOT); }
static bool has_i8mm(void) { return has_dot() && IsProcessorFeaturePresent(FEATURE_I8MM); }

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

/* The kernel's HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack. */
enum { CAPABILITY_DOT = 1 << 20, CAPABILITY2_I8MM = 1 << 13 };

static bool has_dot(void) { return getauxval(AT_HWCAP) & CAPABILITY_DOT; }
static bool has_i8mm(void) { return has_dot() && getauxval(AT_HWCAP2) & CAPABILITY2_I8MM; }
#endif

static const struct {
    const npuc_variant *variant;
    bool (*is_supported)(void);
} fastest_first[] = {
#if defined(__x86_64__)
    {&npuc_avx512_vnni, has_avx512_vnni},
    {&npuc_avx512, has_avx512},
    {&npuc_avx2, has_avx2},
#elif defined(__aarch64__) && (defined(__APPLE__) || defined(_WIN32) || defined(__linux__))
    {&npuc_neon_i8mm, has_i8mm},
    {&npuc_neon_dot, has_dot},
#endif
    {&npuc_portable, always},
};

static const npuc_variant *supported_variant(int index) {
    for (size_t row = 0; row < sizeof fastest_first / sizeof *fastest_first; row++)
        if (fastest_first[row].is_supported() && index-- == 0) return fastest_first[row].variant;
    return NULL;
}

const char *npuc_variant_name(int index) {
    const npuc_variant *variant = supported_variant(index);
    return variant ? variant->name : NULL;
}

npuc_context *npuc_context_create(int threads, const char *name) {
    const npuc_variant *variant = supported_variant(0);
    for (int index = 1; name && variant && strcmp(name, variant->name) != 0; index++)
        variant = supported_variant(index);
    if (!variant || threads < 1 || threads > NPUC_MAX_THREADS) return NULL;

    npuc_context *context = malloc(sizeof *context);
    npuc_pool *pool = context ? npuc_pool_create(threads) : NULL;
    if (!pool) {
        free(context);
        return NULL;
    }
    *context = (npuc_context){.variant = variant, .pool = pool, .threads = threads};
    return context;
}

void npuc_context_destroy(npuc_context *context) {
    if (!context) return;
    npuc_pool_destroy(context->pool);
    free(context->workspace);
    free(context);
}

void npuc_fail(npuc_context *context, npuc_status status) {
    if (context->status == NPUC_OK) context->status = status;
}

npuc_status npuc_take_status(npuc_context *context) {
    npuc_status status = context->status;
    context->status = NPUC_OK;
    return status;
}

bool npuc_check_indices(npuc_context *context, const int32_t *indices, int count, int limit) {
    for (int at = 0; at < count; at++) {
        if (indices[at] < 0 || indices[at] >= limit) {
            npuc_fail(context, NPUC_BAD_INDEX);
            return false;
        }
    }
    return true;
}

void *npuc_workspace(npuc_context *context, size_t bytes) {
    if (bytes > context->workspace_bytes) {
        free(context->workspace);
        context->workspace = calloc(1, bytes + CACHE_LINE);
        context->workspace_bytes = context->workspace ? bytes : 0;
    }
    if (!context->workspace) {
        npuc_fail(context, NPUC_OUT_OF_MEMORY);
        return NULL;
    }
    return (uint8_t *)context->workspace + (-(uintptr_t)context->workspace & (CACHE_LINE - 1));
}
