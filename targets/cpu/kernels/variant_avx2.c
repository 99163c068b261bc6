/* AVX2 with FMA and F16C: Intel from Haswell, AMD from Zen. */
#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>

#include "target.h"

BEGIN_TARGET("avx2,fma,f16c")
#include "x86.inc"

#define VARIANT npuc_avx2
#define VARIANT_NAME "avx2"

enum { LANES = 8, REGISTERS = 16, TILE_ROWS = 4 };

typedef __m256 vec;

#define vec_splat _mm256_set1_ps
#define vec_load _mm256_loadu_ps
#define vec_store _mm256_storeu_ps
#define vec_add _mm256_add_ps
#define vec_sub _mm256_sub_ps
#define vec_mul _mm256_mul_ps
#define vec_div _mm256_div_ps
#define vec_fma _mm256_fmadd_ps
#define vec_max _mm256_max_ps
#define vec_min _mm256_min_ps
#define vec_sum sum_of_eight
#define vec_largest largest_of_eight

INLINE vec vec_abs(vec a) { return _mm256_andnot_ps(vec_splat(-0.0f), a); }
INLINE vec vec_load_f16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}
INLINE vec vec_load_u8(const uint8_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from)));
}
INLINE vec vec_load_u16(const uint16_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)));
}
INLINE vec vec_shift_to_exponent(vec a) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a), 23));
}
INLINE void vec_store_f16(uint16_t *to, vec a) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
INLINE __m128i low_words(vec a, int mask) {
    __m256i low = _mm256_and_si256(_mm256_cvtps_epi32(a), _mm256_set1_epi32(mask));
    return _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
INLINE void vec_store_low8(uint8_t *to, vec a) {
    __m128i words = low_words(a, 0xFF);
    _mm_storel_epi64((void *)to, _mm_packus_epi16(words, words));
}
INLINE void vec_store_low16(uint16_t *to, vec a) { _mm_storeu_si128((void *)to, low_words(a, 0xFFFF)); }

/* Keeps a running sum where it is written. GCC would otherwise put off the additions, and spill. */
INLINE __m256i settled(__m256i value) {
    __asm__("" : "+x"(value));
    return value;
}

/* A block's products are made for two vectors of outputs at a time, which share each broadcast. */
typedef __m256i product_tile[TILE_ROWS][2];

INLINE __m256i load_codes(const uint8_t *codes, int group, int half) {
    return _mm256_loadu_si256((const void *)(codes + (group * PANEL + half * LANES) * 4));
}

/* `maddubs` takes one unsigned operand, and saturates at 16 bits. So the weights' signs move to the
 * inputs, and each pair of products is widened at once. */
INLINE void multiply_q8(product_tile products, const uint8_t *codes, const block_pair *x, int blocks,
                        int rows) {
    UNROLLED for (int group = 0; group < BLOCK / 4; group++) {
        __m256i weights[2] = {load_codes(codes, group, 0), load_codes(codes, group, 1)};
        __m256i magnitudes[2] = {_mm256_abs_epi8(weights[0]), _mm256_abs_epi8(weights[1])};
        UNROLLED for (int row = 0; row < rows; row++) {
            __m256i inputs = _mm256_set1_epi32(four_codes(&x[row / 2 * blocks], row % 2, group));
            UNROLLED for (int half = 0; half < 2; half++) {
                __m256i turned = _mm256_sign_epi8(inputs, weights[half]);
                __m256i pairs = _mm256_maddubs_epi16(magnitudes[half], turned);
                __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
                products[row][half] =
                    settled(group ? _mm256_add_epi32(products[row][half], fours) : fours);
            }
        }
    }
}

/* With weights + 8, a block's 16 products in a lane are at most 16 * 15 * 127, and fit 16 bits. */
INLINE void multiply_q4(product_tile products, const uint8_t *codes, const block_pair *x, int blocks,
                        int rows) {
    __m256i bytes[2], weights[2];
    UNROLLED for (int group = 0; group < BLOCK / 4; group++) {
        UNROLLED for (int half = 0; half < 2; half++) {
            bytes[half] = group % 2 ? _mm256_srli_epi16(bytes[half], 4)
                                    : _mm256_xor_si256(load_codes(codes, group / 2, half),
                                                       _mm256_set1_epi8((char)0x88));
            weights[half] = _mm256_and_si256(bytes[half], _mm256_set1_epi8(15));
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            __m256i inputs = _mm256_set1_epi32(four_codes(&x[row / 2 * blocks], row % 2, group));
            UNROLLED for (int half = 0; half < 2; half++) {
                __m256i pairs = _mm256_maddubs_epi16(weights[half], inputs);
                products[row][half] =
                    settled(group ? _mm256_add_epi16(products[row][half], pairs) : pairs);
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        __m256i offset = _mm256_set1_epi32(x[row / 2 * blocks].offsets[row % 2]);
        UNROLLED for (int half = 0; half < 2; half++)
            products[row][half] =
                _mm256_add_epi32(_mm256_madd_epi16(products[row][half], _mm256_set1_epi16(1)),
                                 _mm256_srai_epi32(offset, 4));
    }
}

/* Half a panel by up to four rows at a time. There are too few registers for the float sums. */
INLINE void multiply_blocks(float sums[][PANEL], const uint8_t *tile, const block_pair *x,
                            int blocks, lookahead ahead, bool is_q4, int rows) {
    memset(sums, 0, rows * sizeof *sums);
    for (int block = 0; block < blocks; block++, x++) {
        fetch_ahead(&ahead);
        for (int output = 0; output < PANEL; output += 2 * LANES) {
            /* Or GCC would hoist all the broadcasts out of this loop, onto the stack. */
            __asm__ volatile("" : "+r"(x));
            product_tile products;
            if (is_q4) multiply_q4(products, tile + SCALE_BYTES + output * 4, x, blocks, rows);
            else multiply_q8(products, tile + SCALE_BYTES + output * 4, x, blocks, rows);
            UNROLLED for (int half = 0; half < 2; half++) {
                vec scales = vec_load_f16((const uint16_t *)tile + output + half * LANES);
                UNROLLED for (int row = 0; row < rows; row++) {
                    vec both = vec_mul(scales, vec_splat(x[row / 2 * blocks].scales[row % 2]));
                    float *sum = sums[row] + output + half * LANES;
                    vec_store(sum, vec_fma(_mm256_cvtepi32_ps(products[row][half]), both, vec_load(sum)));
                }
            }
        }
        tile += is_q4 ? Q4_TILE_BYTES : Q8_TILE_BYTES;
    }
}

#include "vector.inc"
END_TARGET
#endif
