/* All that differs between instruction sets. The compiler vectorizes the other loops itself.
 *
 * A `lanes` holds LANES 32-bit lanes, each a sum or a pair of 16-bit numbers. A tile of a product
 * is 6 rows by TILE_VECTORS of them, which with its operands fills the registers. */
#if defined(TWIN_PORTABLE) || defined(__aarch64__)
enum { LANES = 4 };
#elif defined(__AVX512BW__)
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif
#if defined(__aarch64__) || (defined(__AVX512BW__) && !defined(TWIN_PORTABLE))
enum { TILE_VECTORS = 4 };
#else
enum { TILE_VECTORS = 2 };
#endif

typedef int32_t lanes __attribute__((vector_size(4 * LANES), may_alias));
typedef int16_t halves __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t unsigned_halves __attribute__((vector_size(4 * LANES), may_alias));

/* Each variant defines these:
 *
 *   add_products(sums, pairs, x)  adds to each lane its pair's dot product with the pair x, where
 *                                 `pairs` has been through ARRANGED
 *   add_dot(sums, a, b)           adds the products of all the halves, two to each lane
 *   pieces(from, stride)          LANES / 4 runs of 16 bytes, side by side
 *   ZIP(half, bits, a, b)         interleaves the `lo` or `hi` halves of each such run */
#if defined(TWIN_PORTABLE)
#define ZIP(half, bits, a, b) ZIP_##half##bits(a, b)
#define ZIP_lo32(a, b) ((lanes){a[0], b[0], a[1], b[1]})
#define ZIP_hi32(a, b) ((lanes){a[2], b[2], a[3], b[3]})
#define ZIP_lo64(a, b) ((lanes){a[0], a[1], b[0], b[1]})
#define ZIP_hi64(a, b) ((lanes){a[2], a[3], b[2], b[3]})

INLINE lanes low_halves(lanes pairs) { return ((pairs & 0xFFFF) ^ 0x8000) - 0x8000; }
INLINE lanes add_dot(lanes sums, lanes a, lanes b) {
    return sums + low_halves(a) * low_halves(b) + (a >> 16) * (b >> 16);
}
INLINE lanes pieces(const uint8_t *from, int64_t stride) {
    lanes piece;
    memcpy(&piece, from, sizeof piece);
    return piece;
}

#elif defined(__aarch64__)
#include <arm_neon.h>

#define ARRANGED(pairs) \
    ((lanes)vqtbl1q_u8((uint8x16_t)(pairs), \
                       (uint8x16_t){0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15}))
#define ZIP(half, bits, a, b) ((lanes)ZIP_##half##bits(a, b))
#define ZIP_lo32(a, b) vzip1q_s32((int32x4_t)(a), (int32x4_t)(b))
#define ZIP_hi32(a, b) vzip2q_s32((int32x4_t)(a), (int32x4_t)(b))
#define ZIP_lo64(a, b) vzip1q_s64((int64x2_t)(a), (int64x2_t)(b))
#define ZIP_hi64(a, b) vzip2q_s64((int64x2_t)(a), (int64x2_t)(b))

INLINE lanes add_products(lanes sums, lanes pairs, int32_t x) {
    int16x4_t both = vreinterpret_s16_s32(vdup_n_s32(x));
    int32x4_t half = vmlal_lane_s16((int32x4_t)sums, vget_low_s16((int16x8_t)pairs), both, 0);
    return (lanes)vmlal_high_lane_s16(half, (int16x8_t)pairs, both, 1);
}
INLINE lanes add_dot(lanes sums, lanes a, lanes b) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    const int32x4_t half = vmlal_s16((int32x4_t)sums, vget_low_s16(x), vget_low_s16(y));
    return (lanes)vmlal_high_s16(half, x, y);
}
INLINE lanes pieces(const uint8_t *from, int64_t stride) { return (lanes)vld1q_u8(from); }

#else
#include <immintrin.h>

#define PIECE(index) _mm_loadu_si128((const __m128i *)(from + (index) * stride))

#ifdef __AVX512BW__
#define ZIP(half, bits, a, b) ((lanes)_mm512_unpack##half##_epi##bits((__m512i)(a), (__m512i)(b)))

INLINE lanes add_dot(lanes sums, lanes a, lanes b) {
#ifdef __AVX512VNNI__
    /* Given the intrinsic, GCC copies every sum to another register and back. */
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    return sums + (lanes)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
}
INLINE lanes pieces(const uint8_t *from, int64_t stride) {
    __m512i all = _mm512_inserti32x4(_mm512_castsi128_si512(PIECE(0)), PIECE(1), 1);
    return (lanes)_mm512_inserti32x4(_mm512_inserti32x4(all, PIECE(2), 2), PIECE(3), 3);
}

#else
#define ZIP(half, bits, a, b) ((lanes)_mm256_unpack##half##_epi##bits((__m256i)(a), (__m256i)(b)))

INLINE lanes add_dot(lanes sums, lanes a, lanes b) {
    return sums + (lanes)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
INLINE lanes pieces(const uint8_t *from, int64_t stride) {
    return (lanes)_mm256_inserti128_si256(_mm256_castsi128_si256(PIECE(0)), PIECE(1), 1);
}
#endif
#endif

#ifndef ARRANGED
#define ARRANGED(pairs) (pairs)
INLINE lanes add_products(lanes sums, lanes pairs, int32_t x) {
    return add_dot(sums, pairs, (lanes){0} + x);
}
#endif
