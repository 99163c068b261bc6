/* NEON with the dot-product instructions: Snapdragon from the 845, and Apple's M1. */
#include "internal.h"

#ifdef __aarch64__
#include <arm_neon.h>

#include "target.h"

#if defined(__clang__) || defined(__ARM_FEATURE_DOTPROD)
BEGIN_TARGET("+dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#include "neon.inc"

#define VARIANT npuc_neon_dot
#define VARIANT_NAME "neon-dot"

enum { TILE_ROWS = 4 };

#define multiply_blocks multiply_by_dot

#include "vector.inc"
END_TARGET
#endif
