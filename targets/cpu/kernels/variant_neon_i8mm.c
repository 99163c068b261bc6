/* NEON with the 8-bit matrix instructions: Snapdragon from the 8 Gen 1, and Apple's M2. */
#include "internal.h"

#ifdef __aarch64__
#include <arm_neon.h>

#include "target.h"

#if defined(__clang__) || defined(__ARM_FEATURE_DOTPROD)
BEGIN_TARGET("+dotprod+i8mm")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")
#endif
#include "neon.inc"

#define VARIANT npuc_neon_i8mm
#define VARIANT_NAME "neon-i8mm"

enum { TILE_ROWS = 8 };

/* SMMLA takes eight inputs of each of two outputs. These make that from two groups of four inputs:
 * for outputs 0 and 1, or for 2 and 3. */
INLINE int8x16_t join_groups(int8x16_t first, int8x16_t second, int half) {
    int32x4_t a = vreinterpretq_s32_s8(first), b = vreinterpretq_s32_s8(second);
    return vreinterpretq_s8_s32(half ? vzip2q_s32(a, b) : vzip1q_s32(a, b));
}

/* Four outputs at a time, by up to four pairs of rows. An accumulator holds two outputs of a pair's
 * first row, and then of its second. An odd row's partner is computed from whatever is there. */
INLINE void multiply_by_smmla(float sums[][PANEL], const uint8_t *panel, const block_pair *x,
                              int blocks, lookahead ahead, bool is_q4, int pairs) {
    for (int output = 0; output < PANEL; output += LANES, ahead.lines = 0) {
        vec totals[TILE_ROWS / 2][2];
        UNROLLED for (int pair = 0; pair < pairs; pair++)
            totals[pair][0] = totals[pair][1] = vec_splat(0);
        const uint8_t *tile = panel;
        for (int block = 0; block < blocks; block++) {
            fetch_ahead(&ahead);
            int32x4_t products[TILE_ROWS / 2][2];
            UNROLLED for (int pair = 0; pair < pairs; pair++)
                products[pair][0] = products[pair][1] = vdupq_n_s32(0);
            UNROLLED for (int run = 0; run < BLOCK / 8; run++) {
                int8x16_t bytes = load_group(tile, output, is_q4 ? run : 2 * run);
                int8x16_t first = is_q4 ? low_codes(bytes) : bytes;
                int8x16_t second = is_q4 ? high_codes(bytes) : load_group(tile, output, 2 * run + 1);
                UNROLLED for (int pair = 0; pair < pairs; pair++) {
                    int8x16_t inputs = vld1q_s8((const void *)x[pair * blocks + block].codes[run]);
                    UNROLLED for (int half = 0; half < 2; half++)
                        products[pair][half] = vmmlaq_s32(products[pair][half], inputs,
                                                          join_groups(first, second, half));
                }
            }
            vec four = vec_load_f16((const uint16_t *)tile + output);
            vec scales[2] = {vcombine_f32(vget_low_f32(four), vget_low_f32(four)),
                             vcombine_f32(vget_high_f32(four), vget_high_f32(four))};
            UNROLLED for (int pair = 0; pair < pairs; pair++) {
                vec two = vcombine_f32(vld1_f32(x[pair * blocks + block].scales), vdup_n_f32(0));
                UNROLLED for (int half = 0; half < 2; half++)
                    totals[pair][half] =
                        vec_fma(product_as_float(products[pair][half], is_q4),
                                vec_mul(scales[half], vzip1q_f32(two, two)), totals[pair][half]);
            }
            tile += is_q4 ? Q4_TILE_BYTES : Q8_TILE_BYTES;
        }
        UNROLLED for (int pair = 0; pair < pairs; pair++) {
            vec left = totals[pair][0], right = totals[pair][1];
            vec_store(sums[2 * pair] + output, vcombine_f32(vget_low_f32(left), vget_low_f32(right)));
            vec_store(sums[2 * pair + 1] + output,
                      vcombine_f32(vget_high_f32(left), vget_high_f32(right)));
        }
    }
}

/* For one or two rows, rearranging the weights would cost what SMMLA saves. */
INLINE void multiply_blocks(float sums[][PANEL], const uint8_t *panel, const block_pair *x,
                            int blocks, lookahead ahead, bool is_q4, int rows) {
    if (rows <= 2) multiply_by_dot(sums, panel, x, blocks, ahead, is_q4, rows);
    else multiply_by_smmla(sums, panel, x, blocks, ahead, is_q4, divide_up(rows, 2));
}

#include "vector.inc"
END_TARGET
#endif
