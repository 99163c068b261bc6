/* Plain C for any CPU. It is also the definition that the other variants match bit for bit. */
#include "internal.h"

#define VARIANT npuc_portable
#define VARIANT_NAME "portable"

enum { LANES = 4, REGISTERS = 16, TILE_ROWS = 2 };

typedef struct {
    float lane[LANES];
} vec;

#define EACH_LANE for (int i = 0; i < LANES; i++)
#define LANEWISE(value)                \
    vec result;                        \
    EACH_LANE result.lane[i] = (value); \
    return result

static inline vec vec_splat(float x) { LANEWISE(x); }
static inline vec vec_load(const float *from) { LANEWISE(from[i]); }
static inline vec vec_load_f16(const uint16_t *from) { LANEWISE(float_from_half(from[i])); }
static inline vec vec_load_u8(const uint8_t *from) { LANEWISE(from[i]); }
static inline vec vec_load_u16(const uint16_t *from) { LANEWISE(from[i]); }
static inline vec vec_add(vec a, vec b) { LANEWISE(a.lane[i] + b.lane[i]); }
static inline vec vec_sub(vec a, vec b) { LANEWISE(a.lane[i] - b.lane[i]); }
static inline vec vec_mul(vec a, vec b) { LANEWISE(a.lane[i] * b.lane[i]); }
static inline vec vec_div(vec a, vec b) { LANEWISE(a.lane[i] / b.lane[i]); }
static inline vec vec_fma(vec a, vec b, vec c) { LANEWISE(fmaf(a.lane[i], b.lane[i], c.lane[i])); }
static inline vec vec_max(vec a, vec b) { LANEWISE(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
static inline vec vec_min(vec a, vec b) { LANEWISE(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
static inline vec vec_abs(vec a) { LANEWISE(fabsf(a.lane[i])); }
static inline vec vec_shift_to_exponent(vec a) {
    LANEWISE(float_from_bits(bits_of_float(a.lane[i]) << 23));
}

static inline void vec_store(float *to, vec a) { EACH_LANE to[i] = a.lane[i]; }
static inline void vec_store_f16(uint16_t *to, vec a) { EACH_LANE to[i] = half_from_float(a.lane[i]); }
/* The low bits of whole numbers that fit in that many, signed or not. */
static inline void vec_store_low8(uint8_t *to, vec a) { EACH_LANE to[i] = (uint8_t)(int)a.lane[i]; }
static inline void vec_store_low16(uint16_t *to, vec a) { EACH_LANE to[i] = (uint16_t)(int)a.lane[i]; }

static inline float vec_sum(vec a) { return (a.lane[0] + a.lane[2]) + (a.lane[1] + a.lane[3]); }
static inline float vec_largest(vec a) {
    return fmaxf(fmaxf(a.lane[0], a.lane[2]), fmaxf(a.lane[1], a.lane[3]));
}

/* sums[row, output] = the sum over blocks, in order, of the codes' exact product times both scales.
 * `x` is [rows / 2, blocks]. */
static void multiply_blocks(float sums[][PANEL], const uint8_t *tile, const block_pair *x,
                            int blocks, lookahead ahead, bool is_q4, int rows) {
    memset(sums, 0, rows * sizeof *sums);
    for (int block = 0; block < blocks; block++, tile += is_q4 ? Q4_TILE_BYTES : Q8_TILE_BYTES) {
        fetch_ahead(&ahead);
        for (int output = 0; output < PANEL; output++) {
            int8_t weights[BLOCK];
            const uint8_t *codes = tile + SCALE_BYTES + output * 4;
            for (int group = 0; group < BLOCK / 4; group++) {
                uint32_t four;
                memcpy(&four, codes + (is_q4 ? group / 2 : group) * PANEL * 4, 4);
                if (is_q4) four = (group % 2 ? four : four << 4) & 0xF0F0F0F0; /* 16 * the code */
                memcpy(weights + group * 4, &four, 4);
            }
            float scale = float_from_half(((const uint16_t *)tile)[output]);
            for (int row = 0; row < rows; row++) {
                const block_pair *pair = &x[row / 2 * blocks + block];
                int8_t inputs[BLOCK];
                for (int run = 0; run < BLOCK / 8; run++)
                    memcpy(inputs + run * 8, pair->codes[run][row % 2], 8);
                int32_t product = 0;
                for (int at = 0; at < BLOCK; at++) product += weights[at] * inputs[at];
                sums[row][output] = fmaf((float)(is_q4 ? product / 16 : product),
                                         scale * pair->scales[row % 2], sums[row][output]);
            }
        }
    }
}

#include "vector.inc"
