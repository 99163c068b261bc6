/* Contexts, and the one table that chooses an instruction set. */
#include <stdlib.h>

#include "cpu_features.h"
#include "internal.h"

static bool always(void) { return true; }

static const struct {
    const npuc_variant *variant;
    bool (*is_supported)(void);
} fastest_first[] = {
#if defined(__x86_64__)
    {&npuc_avx512_vnni, has_avx512_vnni},
    {&npuc_avx512, has_avx512},
    {&npuc_avx2, has_avx2},
#elif defined(HAS_ARM_FEATURES)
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

size_t npuc_storage_bytes(npuc_storage storage) { return storage_bytes(storage); }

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
