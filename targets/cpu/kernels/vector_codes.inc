/* Between floats and stored numbers. Part of vector.inc. */

INLINE vec decode_vector(const uint8_t *codes, npuc_storage storage, npuc_encoding encoding) {
    if (storage == NPUC_F32) return vec_load((const float *)codes);
    if (storage == NPUC_F16) return vec_load_f16((const uint16_t *)codes);
    vec numbers = storage == NPUC_U8 ? vec_load_u8(codes) : vec_load_u16((const uint16_t *)codes);
    return vec_mul(vec_add(numbers, vec_splat(encoding.offset)), vec_splat(encoding.scale));
}

INLINE float decode_one(const uint8_t *code, npuc_storage storage, npuc_encoding encoding) {
    if (storage == NPUC_F32) return *(const float *)code;
    if (storage == NPUC_F16) return float_from_half(*(const uint16_t *)code);
    int number = storage == NPUC_U8    ? *code
                 : storage == NPUC_U16 ? *(const uint16_t *)code
                 : storage == NPUC_S8  ? *(const int8_t *)code
                                       : *(const int16_t *)code;
    return ((float)number + encoding.offset) * encoding.scale;
}

INLINE void decode_as(npuc_storage storage, float *to, size_t to_stride, const uint8_t *from,
                      size_t from_stride, npuc_encoding encoding, int rows, int width) {
    size_t bytes = storage_bytes(storage);
    /* Signed activations are too rare to be worth vectors. */
    int whole = storage == NPUC_S8 || storage == NPUC_S16 ? 0 : width / LANES * LANES;
    for (int row = 0; row < rows; row++, to += to_stride, from += from_stride * bytes) {
        for (int at = 0; at < whole; at += LANES)
            vec_store(to + at, decode_vector(from + at * bytes, storage, encoding));
        for (int at = whole; at < width; at++)
            to[at] = decode_one(from + at * bytes, storage, encoding);
    }
}

/* Decodes a rectangle that starts `first` elements into `codes`. */
static void decode_rectangle(float *to, size_t to_stride, const void *codes, size_t first,
                             size_t stride, npuc_encoding encoding, int rows, int width) {
    const uint8_t *from = (const uint8_t *)codes + first * storage_bytes(encoding.storage);
#define DECODE(storage) decode_as(storage, to, to_stride, from, stride, encoding, rows, width)
    switch (encoding.storage) {
        case NPUC_F32: DECODE(NPUC_F32); break;
        case NPUC_F16: DECODE(NPUC_F16); break;
        case NPUC_U8: DECODE(NPUC_U8); break;
        case NPUC_U16: DECODE(NPUC_U16); break;
        case NPUC_S8: DECODE(NPUC_S8); break;
        case NPUC_S16: DECODE(NPUC_S16); break;
    }
#undef DECODE
}

static void decode_rows(const row_job *job, int first, int end) {
    int width = job->width;
    for (size_t row = first; row < (size_t)end; row++) {
        float *y = (float *)job->y + row * width;
        decode_rectangle(y, 0, job->x, row * width, 0, job->encoding, 1, width);
        for (int at = 0; job->weights && at < width; at += LANES) {
            vec bias = vec_load_some(job->weights + at, width - at);
            vec_store_some(y + at, vec_add(vec_load_some(y + at, width - at), bias), width - at);
        }
    }
}

INLINE void encode_vector(uint8_t *codes, npuc_encoding encoding, vec x) {
    static const float least[] = {[NPUC_S8] = -128, [NPUC_S16] = -32768};
    static const float most[] = {
        [NPUC_U8] = 255, [NPUC_U16] = 65535, [NPUC_S8] = 127, [NPUC_S16] = 32767};
    npuc_storage storage = encoding.storage;
    if (storage == NPUC_F32) {
        vec_store((float *)codes, x);
    } else if (storage == NPUC_F16) {
        vec_store_f16((uint16_t *)codes, vec_clamp(x, -65504.0f, 65504.0f));
    } else {
        vec steps = vec_clamp(vec_div(x, vec_splat(encoding.scale)),
                              least[storage] + encoding.offset, most[storage] + encoding.offset);
        vec numbers = vec_sub(vec_round(steps), vec_splat(encoding.offset));
        if (storage_bytes(storage) == 1) vec_store_low8(codes, numbers);
        else vec_store_low16((uint16_t *)codes, numbers);
    }
}

static void encode_rows(const row_job *job, int first, int end) {
    size_t bytes = storage_bytes(job->encoding.storage);
    int width = job->width, whole = width / LANES * LANES;
    for (size_t row = first; row < (size_t)end; row++) {
        const float *x = (const float *)job->x + row * job->stride;
        uint8_t *codes = (uint8_t *)job->y + row * width * bytes;
        for (int at = 0; at < whole; at += LANES)
            encode_vector(codes + at * bytes, job->encoding, vec_load(x + at));
        if (whole < width) {
            _Alignas(float) uint8_t last[LANES * sizeof(float)];
            encode_vector(last, job->encoding, vec_load_some(x + whole, width - whole));
            memcpy(codes + whole * bytes, last, (width - whole) * bytes);
        }
    }
}

INLINE float peak_of_block(const float *x) {
    vec peaks = vec_splat(0);
    UNROLLED for (int at = 0; at < BLOCK; at += LANES)
        peaks = vec_max(peaks, vec_abs(vec_load(x + at)));
    return vec_largest(peaks);
}

/* Callers find several blocks' peaks first, so that the work on them overlaps. */
INLINE void quantize_block(block_pair *pair, int side, const float *x, float peak) {
    vec inverse = vec_splat(peak > 0x1p-100f ? 127.0f / peak : 0.0f), total = vec_splat(0);
    uint8_t codes[BLOCK];
    UNROLLED for (int at = 0; at < BLOCK; at += LANES) {
        vec numbers = vec_round(vec_mul(vec_load(x + at), inverse));
        vec_store_low8(codes + at, numbers);
        total = vec_add(total, numbers);
    }
    UNROLLED for (int run = 0; run < BLOCK / 8; run++)
        memcpy(pair->codes[run][side], codes + run * 8, 8);
    pair->scales[side] = peak * (1.0f / 127);
    pair->offsets[side] = (int32_t)(vec_sum(total) * -128.0f);
}

static void quantize_rows(const row_job *job, int first, int end) {
    enum { AT_ONCE = 16 };
    int whole = job->width / BLOCK, blocks = divide_up(job->width, BLOCK);
    for (size_t row = first; row < (size_t)end; row++) {
        const float *x = (const float *)job->x + row * job->stride;
        block_pair *pairs = (block_pair *)job->y + row / 2 * blocks;
        for (int start = 0; start < whole; start += AT_ONCE) {
            float peaks[AT_ONCE];
            int count = smaller(AT_ONCE, whole - start);
            for (int i = 0; i < count; i++) peaks[i] = peak_of_block(x + (start + i) * BLOCK);
            for (int i = 0; i < count; i++)
                quantize_block(&pairs[start + i], row % 2, x + (start + i) * BLOCK, peaks[i]);
        }
        if (whole < blocks) {
            float last[BLOCK] = {0};
            memcpy(last, x + whole * BLOCK, job->width % BLOCK * sizeof(float));
            quantize_block(&pairs[whole], row % 2, last, peak_of_block(last));
        }
    }
}
