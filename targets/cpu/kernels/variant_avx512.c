/* AVX-512 without VNNI: Intel's Skylake servers and workstations. */
#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>

#include "target.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

enum { Q4_GAIN = 1 };
#include "avx512.inc"

#define VARIANT npuc_avx512
#define VARIANT_NAME "avx512"

/* Keeps a running sum where it is written. GCC would otherwise put off the additions, and spill. */
INLINE __m512i settled(__m512i value) {
    __asm__("" : "+v"(value));
    return value;
}

INLINE __m512i widened(__m512i pairs) { return _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)); }

/* `maddubs` wants unsigned weights, and saturates at 16 bits. At 4 bits the weights get 8 added,
 * and a whole block's sum fits. At 8 their signs move to the inputs, and each pair is widened. */
INLINE void multiply_codes(product_tile products, const uint8_t *codes, const block_pair *x,
                           int blocks, bool is_q4, int rows) {
    const __m512i zero = _mm512_setzero_si512();
    UNROLLED for (int row = 0; row < rows; row++) products[row][0] = products[row][1] = zero;
    UNROLLED for (int group = 0; group < BLOCK / 4; group++) {
        __m512i weights[2];
        __mmask64 negative[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            int at = (is_q4 ? group / 2 : group) * PANEL + half * LANES;
            __m512i bytes = _mm512_loadu_si512(codes + at * 4);
            __m512i low = _mm512_and_si512(group % 2 ? _mm512_srli_epi16(bytes, 4) : bytes,
                                           _mm512_set1_epi8(15));
            weights[half] = is_q4 ? _mm512_xor_si512(low, _mm512_set1_epi8(8)) : _mm512_abs_epi8(bytes);
            negative[half] = _mm512_movepi8_mask(bytes);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            __m512i inputs = _mm512_set1_epi32(four_codes(&x[row / 2 * blocks], row % 2, group));
            UNROLLED for (int half = 0; half < 2; half++) {
                __m512i turned = is_q4 ? inputs : _mm512_mask_sub_epi8(inputs, negative[half], zero, inputs);
                __m512i pairs = _mm512_maddubs_epi16(weights[half], turned);
                products[row][half] = settled(is_q4 ? _mm512_add_epi16(products[row][half], pairs)
                                                    : _mm512_add_epi32(products[row][half], widened(pairs)));
            }
        }
    }
    if (!is_q4) return;
    UNROLLED for (int row = 0; row < rows; row++) {
        __m512i offset = _mm512_srai_epi32(_mm512_set1_epi32(x[row / 2 * blocks].offsets[row % 2]), 4);
        UNROLLED for (int half = 0; half < 2; half++)
            products[row][half] = _mm512_add_epi32(widened(products[row][half]), offset);
    }
}

#include "vector.inc"
END_TARGET
#endif
