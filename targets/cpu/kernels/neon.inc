/* What the two Arm variants share: NEON's vectors, and the product by SDOT. */

enum { LANES = 4, REGISTERS = 32 };

typedef float32x4_t vec;

#define vec_splat vdupq_n_f32
#define vec_load vld1q_f32
#define vec_store vst1q_f32
#define vec_add vaddq_f32
#define vec_sub vsubq_f32
#define vec_mul vmulq_f32
#define vec_div vdivq_f32
#define vec_max vmaxnmq_f32
#define vec_min vminnmq_f32
#define vec_abs vabsq_f32
#define vec_largest vmaxnmvq_f32

INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vec_load_f16(const uint16_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
INLINE vec vec_load_u8(const uint8_t *from) {
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four)))));
}
INLINE vec vec_load_u16(const uint16_t *from) { return vcvtq_f32_u32(vmovl_u16(vld1_u16(from))); }
INLINE vec vec_shift_to_exponent(vec a) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23));
}
INLINE void vec_store_f16(uint16_t *to, vec a) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(a))); }
INLINE uint16x4_t low_words(vec a) { return vmovn_u32(vreinterpretq_u32_s32(vcvtq_s32_f32(a))); }
INLINE void vec_store_low16(uint16_t *to, vec a) { vst1_u16(to, low_words(a)); }
INLINE void vec_store_low8(uint8_t *to, vec a) {
    uint8x8_t bytes = vmovn_u16(vcombine_u16(low_words(a), low_words(a)));
    uint32_t four = vget_lane_u32(vreinterpret_u32_u8(bytes), 0);
    memcpy(to, &four, sizeof four);
}
INLINE float vec_sum(vec a) { return vaddv_f32(vadd_f32(vget_low_f32(a), vget_high_f32(a))); }

/* The bytes that hold a group of four inputs for four outputs, or two groups of 4-bit codes. */
INLINE int8x16_t load_group(const uint8_t *tile, int output, int group) {
    return vld1q_s8((const int8_t *)tile + SCALE_BYTES + (group * PANEL + output) * 4);
}

/* A 4-bit code goes in the high half of its byte, which keeps its sign and multiplies it by 16. */
INLINE int8x16_t low_codes(int8x16_t bytes) { return vshlq_n_s8(bytes, 4); }
INLINE int8x16_t high_codes(int8x16_t bytes) { return vandq_s8(bytes, vdupq_n_s8(-16)); }
INLINE vec product_as_float(int32x4_t product, bool is_q4) {
    return is_q4 ? vcvtq_n_f32_s32(product, 4) : vcvtq_f32_s32(product);
}

/* Adds the products of eight inputs: `first` and `second` are the weights of four each. */
INLINE int32x4_t add_products(int32x4_t total, int8x16_t first, int8x16_t second, int8x16_t pair,
                              int side) {
    if (side == 0) return vdotq_laneq_s32(vdotq_laneq_s32(total, first, pair, 0), second, pair, 1);
    return vdotq_laneq_s32(vdotq_laneq_s32(total, first, pair, 2), second, pair, 3);
}

/* Up to four rows, by as many outputs at a time as make eight accumulators. */
INLINE void multiply_by_dot(float sums[][PANEL], const uint8_t *panel, const block_pair *x,
                            int blocks, lookahead ahead, bool is_q4, int rows) {
    const int vectors = rows == 1 ? 8 : rows == 2 ? 4 : 2;
    for (int output = 0; output < PANEL; output += vectors * LANES, ahead.lines = 0) {
        vec totals[8];
        UNROLLED for (int sum = 0; sum < rows * vectors; sum++) totals[sum] = vec_splat(0);
        const uint8_t *tile = panel;
        for (int block = 0; block < blocks; block++) {
            fetch_ahead(&ahead);
            int32x4_t products[8];
            UNROLLED for (int sum = 0; sum < rows * vectors; sum++) products[sum] = vdupq_n_s32(0);
            UNROLLED for (int run = 0; run < BLOCK / 8; run++) {
                UNROLLED for (int part = 0; part < vectors; part++) {
                    int at = output + part * LANES;
                    int8x16_t bytes = load_group(tile, at, is_q4 ? run : 2 * run);
                    int8x16_t first = is_q4 ? low_codes(bytes) : bytes;
                    int8x16_t second = is_q4 ? high_codes(bytes) : load_group(tile, at, 2 * run + 1);
                    UNROLLED for (int row = 0; row < rows; row++) {
                        int8x16_t pair = vld1q_s8((const void *)x[row / 2 * blocks + block].codes[run]);
                        int sum = row * vectors + part;
                        products[sum] = add_products(products[sum], first, second, pair, row % 2);
                    }
                }
            }
            UNROLLED for (int part = 0; part < vectors; part++) {
                vec scales = vec_load_f16((const uint16_t *)tile + output + part * LANES);
                UNROLLED for (int row = 0; row < rows; row++) {
                    vec both = vmulq_n_f32(scales, x[row / 2 * blocks + block].scales[row % 2]);
                    int sum = row * vectors + part;
                    totals[sum] = vec_fma(product_as_float(products[sum], is_q4), both, totals[sum]);
                }
            }
            tile += is_q4 ? Q4_TILE_BYTES : Q8_TILE_BYTES;
        }
        UNROLLED for (int sum = 0; sum < rows * vectors; sum++)
            vec_store(sums[sum / vectors] + output + sum % vectors * LANES, totals[sum]);
    }
}
