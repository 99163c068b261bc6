#include "core/buffer.h"

#include <math.h>
#include <string.h>

#include "system/report.h"

static const char *const DTYPES[] = {"float32", "float16", "uint8",  "uint16", "int8", "int16",
                                     "int32",   "uint32",  "int64", "bool",   NULL};
static const int ITEM_BYTES[] = {4, 2, 1, 2, 1, 2, 4, 4, 8, 1};

static const size_t LARGEST_BUFFER = INT32_MAX;

Buffer buffer_read(const Json *type, int open_rows) {
    const Json *shape = json_list(type, "shape"), *encoding = json_find(type, "encoding");
    require_sound(shape->count <= MOST_AXES, "a buffer has %d axes", shape->count);
    Buffer buffer = {.dtype = json_choice(json_member(type, "dtype"), DTYPES),
                     .rank = shape->count};
    buffer.bytes = buffer.item_bytes = ITEM_BYTES[buffer.dtype];
    for (int axis = buffer.rank - 1; axis >= 0; axis--) {
        int size = json_integer(&shape->items[axis], axis == 0 && open_rows ? -1 : 0, LONGEST_AXIS);
        buffer.is_open = size < 0;
        buffer.shape[axis] = buffer.is_open ? open_rows : size;
        buffer.row_bytes = buffer.bytes;
        buffer.bytes *= buffer.shape[axis];
        require_sound(buffer.bytes <= LARGEST_BUFFER, "a buffer is larger than 2 GB");
    }
    if (encoding) {
        buffer.is_quantized = true;
        buffer.scale = json_number(json_member(encoding, "scale"));
        buffer.offset = json_integer(json_member(encoding, "offset"), INT32_MIN, INT32_MAX);
        require_sound(buffer.scale > 0 && isfinite(buffer.scale),
                      "a buffer's scale is not positive");
    }
    return buffer;
}

bool buffer_holds_reals(const Buffer *buffer) {
    if (buffer->is_quantized) return buffer->dtype >= UINT8 && buffer->dtype <= INT16;
    return buffer->dtype == FLOAT32 || buffer->dtype == FLOAT16;
}

enum { HALF_SIGN = 0x8000, HALF_INFINITY = 0x7C00, HALF_DIGITS = 10, HALF_LEAST_EXPONENT = -14 };

static uint16_t to_half(float real) {
    int exponent = real == 0 ? HALF_LEAST_EXPONENT : MAX(ilogbf(real), HALF_LEAST_EXPONENT);
    /* The leading digit adds one to the exponent's field, as does rounding up to the next power. */
    int digits = (int)rintf(ldexpf(fabsf(real), HALF_DIGITS - exponent));
    int magnitude = ((exponent - HALF_LEAST_EXPONENT) << HALF_DIGITS) + digits;
    return (signbit(real) ? HALF_SIGN : 0) | MIN(magnitude, HALF_INFINITY);
}

static float from_half(uint16_t half) {
    int magnitude = half & ~HALF_SIGN;
    /* In a float32's fields, a half is too small by the difference of the two exponent biases. */
    union { uint32_t bits; float real; } widened = {(uint32_t)magnitude << 13};
    float real = widened.real * 0x1p112f;
    if (magnitude >= HALF_INFINITY) real = magnitude == HALF_INFINITY ? INFINITY : NAN;
    return half & HALF_SIGN ? -real : real;
}

static float nearest_code(const Buffer *buffer, float real, float lowest, float highest) {
    return fminf(fmaxf(rintf(real / buffer->scale) - buffer->offset, lowest), highest);
}

void buffer_store(const Buffer *buffer, size_t index, float real) {
#define STORE(type, value) ((type *)buffer->data)[index] = (type)(value); break
    switch (buffer->dtype) {
    case FLOAT16: STORE(uint16_t, to_half(real));
    case UINT8: STORE(uint8_t, nearest_code(buffer, real, 0, UINT8_MAX));
    case UINT16: STORE(uint16_t, nearest_code(buffer, real, 0, UINT16_MAX));
    case INT8: STORE(int8_t, nearest_code(buffer, real, INT8_MIN, INT8_MAX));
    case INT16: STORE(int16_t, nearest_code(buffer, real, INT16_MIN, INT16_MAX));
    default: STORE(float, real);
    }
#undef STORE
}

void buffer_load(const Buffer *buffer, size_t first, size_t count, float *reals) {
    const float scale = buffer->scale, offset = buffer->offset;
#define LOAD(type, real)                                      \
    for (size_t at = 0; at < count; at++) {                   \
        type code = ((const type *)buffer->data)[first + at]; \
        reals[at] = (real);                                   \
    }                                                         \
    break
    switch (buffer->dtype) {
    case FLOAT16: LOAD(uint16_t, from_half(code));
    case UINT8: LOAD(uint8_t, (code + offset) * scale);
    case UINT16: LOAD(uint16_t, (code + offset) * scale);
    case INT8: LOAD(int8_t, (code + offset) * scale);
    case INT16: LOAD(int16_t, (code + offset) * scale);
    default: LOAD(float, code);
    }
#undef LOAD
}

void buffer_fill(const Buffer *buffer, size_t first, size_t count, float real) {
    uint8_t *items = buffer->data + first * buffer->item_bytes;
    size_t total = count * buffer->item_bytes;
    if (count) buffer_store(buffer, first, real);
    for (size_t done = buffer->item_bytes; done < total; done *= 2)
        memcpy(items + done, items, MIN(done, total - done));
}
