#include "tasks/resize.h"

#include <math.h>
#include <string.h>

#include "system/report.h"

/* Weights are fixed-point. The bits that are left hold a byte, a sign and a filter's overshoot. */
enum { FRACTION_BITS = 22, HALF = 1 << (FRACTION_BITS - 1) };

static const double PI = 3.14159265358979323846;
static const double REACH[] = {[LANCZOS] = 3, [BILINEAR] = 1, [BICUBIC] = 2};

static double sinc(double x) { return x ? sin(PI * x) / (PI * x) : 1; }

static double weight_at(Filter filter, double offset) {
    double x = fabs(offset);
    if (x >= REACH[filter]) return 0;
    if (filter == LANCZOS) return sinc(x) * sinc(x / 3);
    if (filter == BILINEAR) return 1 - x;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

/* The old pixels, along one axis, that make one new pixel. */
typedef struct {
    int first, count;
    int32_t *weights;
} Taps;

/* Where it shrinks, the filter widens, so that every old pixel counts. Release the result whole. */
static Taps *taps_for(int old, int new, Filter filter) {
    double scale = (double)old / new, spread = MAX(scale, 1), reach = REACH[filter] * spread;
    size_t most = 2 * ceil(reach) + 1;
    Taps *all = allocate(new, sizeof *all + most * sizeof(int32_t));
    double *weights = NEW(double, most);
    for (int at = 0; at < new; at++) {
        double centre = (at + 0.5) * scale, sum = 0;
        int first = MAX((int)(centre - reach + 0.5), 0);
        int end = MIN((int)(centre + reach + 0.5), old);
        Taps taps = all[at] = (Taps){first, end - first, (int32_t *)(all + new) + at * most};
        for (int tap = 0; tap < taps.count; tap++)
            sum += weights[tap] = weight_at(filter, (first + tap - centre + 0.5) * (1 / spread));
        for (int tap = 0; tap < taps.count; tap++)
            taps.weights[tap] = lround(weights[tap] / sum * (1 << FRACTION_BITS));
    }
    release(weights);
    return all;
}

static uint8_t byte_of(int32_t sum) { return sum < 0 ? 0 : MIN(sum >> FRACTION_BITS, 255); }

static Pixels with_width(Pixels from, int width, Filter filter) {
    uint8_t *data = allocate(from.size.height, (size_t)width * COLOURS), *next = data;
    Taps *all = taps_for(from.size.width, width, filter);
    for (int y = 0; y < from.size.height; y++) {
        for (const Taps *taps = all; taps < all + width; taps++) {
            const uint8_t *old = from.data + y * from.stride + taps->first * COLOURS;
            int32_t red = HALF, green = HALF, blue = HALF;
            for (int tap = 0; tap < taps->count; tap++, old += COLOURS) {
                int32_t weight = taps->weights[tap];
                red += weight * old[0], green += weight * old[1], blue += weight * old[2];
            }
            *next++ = byte_of(red), *next++ = byte_of(green), *next++ = byte_of(blue);
        }
    }
    release(all);
    return (Pixels){data, {width, from.size.height}, (size_t)width * COLOURS};
}

static Pixels with_height(Pixels from, int height, Filter filter) {
    size_t line = (size_t)from.size.width * COLOURS;
    uint8_t *data = allocate(height, line);
    int32_t *sums = NEW(int32_t, line);
    Taps *all = taps_for(from.size.height, height, filter);
    for (int y = 0; y < height; y++) {
        memset(sums, 0, line * sizeof *sums);
        for (int tap = 0; tap < all[y].count; tap++) {
            const uint8_t *old = from.data + (all[y].first + tap) * from.stride;
            int32_t weight = all[y].weights[tap];
            for (size_t at = 0; weight && at < line; at++) sums[at] += weight * old[at];
        }
        for (size_t at = 0; at < line; at++) data[y * line + at] = byte_of(sums[at] + HALF);
    }
    release(all), release(sums);
    return (Pixels){data, {from.size.width, height}, line};
}

Pixels resized(Pixels from, Size size, Resampling method) {
    Filter filter = method.filter;
    int lower = from.size.height - size.height, narrower = from.size.width - size.width;
    if (!narrower) return with_height(from, size.height, filter);
    if (!lower) return with_width(from, size.width, filter);
    bool starts_down = !method.starts_across && lower > MAX(2 * narrower, 0);
    Pixels half =
        starts_down ? with_height(from, size.height, filter) : with_width(from, size.width, filter);
    Pixels done = resized(half, size, method);
    release(half.data);
    return done;
}
