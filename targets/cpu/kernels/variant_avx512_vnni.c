/* AVX-512 with VNNI: Intel from Ice Lake, AMD from Zen 4. */
#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>

#include "target.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

enum { Q4_GAIN = 16 };
#include "avx512.inc"

#define VARIANT npuc_avx512_vnni
#define VARIANT_NAME "avx512-vnni"

/* Four inputs' weights for 16 outputs, plus 128: VNNI wants them unsigned. A 4-bit code goes in
 * the high half of its byte, which multiplies it by 16. */
INLINE __m512i load_weights(const uint8_t *codes, int group, bool is_q4) {
    __m512i bytes = _mm512_loadu_si512(codes + (is_q4 ? group / 2 : group) * PANEL * 4);
    if (is_q4 && group % 2 == 0) bytes = _mm512_slli_epi32(bytes, 4);
    if (is_q4) bytes = _mm512_and_si512(bytes, _mm512_set1_epi8(-16));
    return _mm512_xor_si512(bytes, _mm512_set1_epi8(-128));
}

/* GCC copies the accumulator around the intrinsic, and then runs out of registers. */
INLINE __m512i add_products(__m512i total, __m512i weights, __m512i inputs) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(inputs));
    return total;
}

INLINE void multiply_codes(product_tile products, const uint8_t *codes, const block_pair *x,
                           int blocks, bool is_q4, int rows) {
    UNROLLED for (int row = 0; row < rows; row++)
        products[row][0] = products[row][1] =
            _mm512_set1_epi32(x[row / 2 * blocks].offsets[row % 2]);
    UNROLLED for (int group = 0; group < BLOCK / 4; group++) {
        __m512i left = load_weights(codes, group, is_q4);
        __m512i right = load_weights(codes + LANES * 4, group, is_q4);
        UNROLLED for (int row = 0; row < rows; row++) {
            __m512i inputs = _mm512_set1_epi32(four_codes(&x[row / 2 * blocks], row % 2, group));
            products[row][0] = add_products(products[row][0], left, inputs);
            products[row][1] = add_products(products[row][1], right, inputs);
        }
    }
}

#include "vector.inc"
END_TARGET
#endif
