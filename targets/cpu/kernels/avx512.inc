/* What the two AVX-512 variants share: all but a block's integer products. */
#include "x86.inc"

enum { LANES = 16, REGISTERS = 32, TILE_ROWS = 6 };

typedef __m512 vec;

#define vec_splat _mm512_set1_ps
#define vec_load _mm512_loadu_ps
#define vec_store _mm512_storeu_ps
#define vec_add _mm512_add_ps
#define vec_sub _mm512_sub_ps
#define vec_mul _mm512_mul_ps
#define vec_div _mm512_div_ps
#define vec_fma _mm512_fmadd_ps
#define vec_max _mm512_max_ps
#define vec_min _mm512_min_ps
#define vec_abs _mm512_abs_ps

INLINE vec vec_load_f16(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}
INLINE vec vec_load_u8(const uint8_t *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from)));
}
INLINE vec vec_load_u16(const uint16_t *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)));
}
INLINE vec vec_shift_to_exponent(vec a) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23));
}
INLINE void vec_store_f16(uint16_t *to, vec a) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void vec_store_low8(uint8_t *to, vec a) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a)));
}
INLINE void vec_store_low16(uint16_t *to, vec a) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(a)));
}
INLINE float vec_sum(vec a) {
    return sum_of_eight(_mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps(a, 1)));
}
INLINE float vec_largest(vec a) {
    return largest_of_eight(_mm256_max_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps(a, 1)));
}

typedef __m512i product_tile[TILE_ROWS][2];

/* The variant's own. At 4 bits, its products are Q4_GAIN times the true ones. */
INLINE void multiply_codes(product_tile products, const uint8_t *codes, const block_pair *x,
                           int blocks, bool is_q4, int rows);

/* A whole panel by up to six rows: 12 integer and 12 float accumulators. */
INLINE void multiply_blocks(float sums[][PANEL], const uint8_t *tile, const block_pair *x,
                            int blocks, lookahead ahead, bool is_q4, int rows) {
    vec totals[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) totals[row][0] = totals[row][1] = vec_splat(0);
    for (int block = 0; block < blocks; block++, x++) {
        fetch_ahead(&ahead);
        product_tile products;
        multiply_codes(products, tile + SCALE_BYTES, x, blocks, is_q4, rows);
        UNROLLED for (int half = 0; half < 2; half++) {
            vec scales = vec_load_f16((const uint16_t *)tile + half * LANES);
            if (is_q4 && Q4_GAIN != 1) scales = vec_mul(scales, vec_splat(1.0f / Q4_GAIN));
            UNROLLED for (int row = 0; row < rows; row++) {
                vec both = vec_mul(scales, vec_splat(x[row / 2 * blocks].scales[row % 2]));
                totals[row][half] =
                    vec_fma(_mm512_cvtepi32_ps(products[row][half]), both, totals[row][half]);
            }
        }
        tile += is_q4 ? Q4_TILE_BYTES : Q8_TILE_BYTES;
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int half = 0; half < 2; half++)
            vec_store(sums[row] + half * LANES, totals[row][half]);
}
