/* Products of float matrices, by way of 8-bit codes. See ../products.py.
 *
 * Without AVX-512 VNNI this is built only to say that the CPU lacks it. */
#include <stdint.h>
#include <string.h>

#include "cpu_features.h"

#ifdef _WIN32
#define API __declspec(dllexport)
#else
#define API
#endif

#if !defined(__x86_64__)
API int is_usable(void) { return 0; }
#else
#include <immintrin.h>

API int is_usable(void) { return has_avx512_vnni(); }

#define VNNI __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
#define INLINE VNNI static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum {
    LANES = 16,
    TERMS = 256,
    TILE_ROWS = 8,   /* by so many panels, whose sums and operands fill the registers */
    TILE_PANELS = 3,
    HELD_PANELS = 8, /* of the left side, by so many blocks, which stay in the cache */
    HELD_BLOCKS = 8,
    STRIP_PANELS = 16,
};

/* TERMS terms of a panel of LANES rows. Each int32 holds four codes of one row. */
typedef struct {
    int32_t codes[TERMS / 4][LANES];
    float scales[LANES];
    int32_t starts[LANES]; /* -128 times a row's sum, since the other side is read as code + 128 */
} block;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE __mmask16 first_lanes(int64_t count) {
    return count >= LANES ? 0xFFFF : count > 0 ? (__mmask16)((1u << count) - 1) : 0;
}

/* Magnitudes are compared as integers, so that a NaN is the greatest and reaches the result. */
INLINE __m512i higher(__m512i peaks, __m512 x) {
    return _mm512_max_epi32(peaks, _mm512_castps_si512(_mm512_abs_ps(x)));
}

INLINE __m512 scales_for(__m512i peaks) {
    const __m512i smallest = _mm512_castps_si512(_mm512_set1_ps(1e-30f));
    return _mm512_castsi512_ps(_mm512_max_epi32(peaks, smallest)) / 127;
}

INLINE void finish(block *to) {
    __m512i sums = _mm512_setzero_si512();
    for (int four = 0; four < TERMS / 4; four++)
        sums = _mm512_dpbusd_epi32(sums, _mm512_set1_epi8(-128),
                                   _mm512_loadu_si512(to->codes[four]));
    _mm512_storeu_si512(to->starts, _mm512_sub_epi32(_mm512_setzero_si512(), sums));
}

/* From a matrix whose rows lie `stride` apart. `to` is [panels][blocks]. */
VNNI API void pack_rows(const float *from, int64_t stride, int64_t rows, int64_t terms, block *to,
                        int64_t panel_stride) {
    for (int64_t first = 0; first < rows; first += LANES, to += panel_stride)
        for (int64_t term = 0; term < terms; term += TERMS) {
            block *own = to + term / TERMS;
            for (int row = 0; row < LANES; row++) {
                const float *x = from + least(first + row, rows - 1) * stride + term;
                __m512 values[TERMS / LANES];
                __m512i peaks = _mm512_setzero_si512();
                UNROLLED for (int v = 0; v < TERMS / LANES; v++) {
                    const __mmask16 there = first_lanes(terms - term - v * LANES);
                    values[v] = _mm512_maskz_loadu_ps(there, x + v * LANES);
                    peaks = higher(peaks, values[v]);
                }
                const __m512 scale = scales_for(_mm512_set1_epi32(_mm512_reduce_max_epi32(peaks)));
                const __m512 inverse = 1 / scale;
                int32_t fours[TERMS / 4];
                UNROLLED for (int v = 0; v < TERMS / LANES; v++)
                    _mm_storeu_si128((__m128i *)(fours + 4 * v),
                                     _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(values[v] * inverse)));
                for (int four = 0; four < TERMS / 4; four++) own->codes[four][row] = fours[four];
                own->scales[row] = scale[0];
            }
            finish(own);
        }
}

/* The same from its transpose, whose terms lie `stride` apart. */
VNNI API void pack_columns(const float *from, int64_t stride, int64_t rows, int64_t terms, block *to,
                           int64_t panel_stride) {
    for (int64_t term = 0; term < terms; term += TERMS)
        for (int64_t first = 0; first < rows; first += STRIP_PANELS * LANES) {
            const int64_t count = least(TERMS, terms - term), left = rows - first;
            const int64_t panels = least(STRIP_PANELS, (left + LANES - 1) / LANES);
            const float *x = from + term * stride + first;
            block *own = to + first / LANES * panel_stride + term / TERMS;
            __m512i peaks[STRIP_PANELS] = {0};
            __m512 inverses[STRIP_PANELS];
#define AT(t, p) \
    _mm512_maskz_loadu_ps(first_lanes(left - (p) * LANES), x + (t) * stride + (p) * LANES)
            for (int t = 0; t < count; t++)
                for (int p = 0; p < panels; p++) peaks[p] = higher(peaks[p], AT(t, p));
            for (int p = 0; p < panels; p++) {
                _mm512_storeu_ps(own[p * panel_stride].scales, scales_for(peaks[p]));
                inverses[p] = 1 / scales_for(peaks[p]);
            }
            for (int t = 0; t < TERMS; t += 4)
                for (int p = 0; p < panels; p++) {
                    __m512i fours = _mm512_setzero_si512();
                    UNROLLED for (int byte = 0; byte < 4; byte++) {
                        if (t + byte >= count) continue;
                        const __m512i codes = _mm512_cvtps_epi32(AT(t + byte, p) * inverses[p]);
                        fours |= _mm512_slli_epi32(codes & _mm512_set1_epi32(0xFF), 8 * byte);
                    }
                    _mm512_storeu_si512(own[p * panel_stride].codes[t / 4], fours);
                }
            for (int p = 0; p < panels; p++) finish(own + p * panel_stride);
        }
}

typedef __m512 tile[TILE_ROWS][TILE_PANELS];

/* Adds the products of some rows of the left block, from `row` on, with the right blocks. */
INLINE void add_block(tile totals, const block *left, int row, const block *right[], int fours) {
    __m512i sums[TILE_ROWS][TILE_PANELS], others[TILE_PANELS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        UNROLLED for (int p = 0; p < TILE_PANELS; p++)
            sums[r][p] = _mm512_set1_epi32(left->starts[row + r]);
    for (int64_t four = 0; four < fours; four++) {
        UNROLLED for (int p = 0; p < TILE_PANELS; p++)
            others[p] = _mm512_loadu_si512(right[p]->codes[four]) ^ _mm512_set1_epi8(-128);
        UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
            const __m512i own = _mm512_set1_epi32((left->codes[four] + row)[r]);
            /* Given the intrinsic, GCC copies every sum to another register and back. */
            UNROLLED for (int p = 0; p < TILE_PANELS; p++)
                __asm__("vpdpbusd %2, %1, %0" : "+v"(sums[r][p]) : "v"(others[p]), "v"(own));
        }
    }
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        UNROLLED for (int p = 0; p < TILE_PANELS; p++) {
            const __m512 scales = _mm512_loadu_ps(right[p]->scales) * left->scales[row + r];
            totals[r][p] = _mm512_fmadd_ps(_mm512_cvtepi32_ps(sums[r][p]), scales, totals[r][p]);
        }
}

typedef struct {
    const block *left;
    int64_t left_stride; /* from a panel to the next */
    const block *right;
    int64_t right_stride;
    float *result;
    int64_t stride, rows, columns, terms;
} job;

VNNI static void multiply_tile(const job *j, int64_t row, int64_t column, int64_t first) {
    const int64_t end = least(j->terms, first + HELD_BLOCKS * TERMS);
    const int64_t rows = least(TILE_ROWS, j->rows - row), last = (j->columns - 1) / LANES;
    float *to = j->result + row * j->stride + column;
    tile totals = {0};
    for (int r = 0; r < rows; r++)
        UNROLLED for (int p = 0; p < TILE_PANELS; p++)
            __builtin_prefetch(to + r * j->stride + p * LANES);
    for (int64_t term = first; term < end; term += TERMS) {
        const block *right[TILE_PANELS];
        UNROLLED for (int p = 0; p < TILE_PANELS; p++)
            right[p] = j->right + least(column / LANES + p, last) * j->right_stride + term / TERMS;
        const block *left = j->left + row / LANES * j->left_stride + term / TERMS;
        add_block(totals, left, row % LANES, right, (int)(least(TERMS, end - term) + 3) / 4);
    }
    for (int r = 0; r < rows; r++, to += j->stride)
        UNROLLED for (int p = 0; p < TILE_PANELS; p++) {
            const __mmask16 there = first_lanes(j->columns - column - p * LANES);
            const __m512 before = _mm512_maskz_loadu_ps(first ? there : 0, to + p * LANES);
            _mm512_mask_storeu_ps(to + p * LANES, there, before + totals[r][p]);
        }
}

/* left times right's transpose. */
VNNI API void multiply(const job *j) {
    for (int64_t term = 0; term < j->terms; term += HELD_BLOCKS * TERMS)
        for (int64_t first = 0; first < j->rows; first += HELD_PANELS * LANES)
            for (int64_t column = 0; column < j->columns; column += TILE_PANELS * LANES)
                for (int64_t row = first; row < least(j->rows, first + HELD_PANELS * LANES);
                     row += TILE_ROWS)
                    multiply_tile(j, row, column, term);
}
#endif
