#include "tasks/log_mel.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "npuc.h"
#include "system/report.h"

enum { FRAME = 400, BINS = FRAME / 2 + 1, FRAMES_A_BLOCK = 10, FEWEST_BLOCKS = 10 };

static const double TURN = 6.283185307179586;
static const float LEAST_LOG = -10, SPAN_OF_LOGS = 8;
/* A syllable stands out by more than this from the usual tenth of a second, even in noise as loud
 * as itself. It is 2 dB, in the units of a frame. */
static const float LEAST_SYLLABLE = 0.05f;
/* A row's frames, counted from its own. The first convolution is made at three places, and the
 * first of those has frames of its own, which are zeros in a window's first row. */
static const int TAKEN[FRAMES_IN_A_ROW] = {-2, -1, 0, 0, 1, 2};

typedef struct {
    double real, imaginary;
} Complex;

typedef struct {
    int first, end;
    float weights[BINS];
} Filter;

struct LogMel {
    const float *samples;
    ptrdiff_t count, padded; /* silence makes a short sound up to one window */
    int bands, rows;
    Complex roots[FRAME];
    Filter *filters;
    float floor;
    float *frames, *window, *blocks;
    int heard; /* the frames of the last window that come before the sound's end */
};

/* Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above. */
static Filter filter_of(int band, int bands) {
    double step = log(6.4) / 27, highest = 15 + log(NPUC_SAMPLE_RATE / 2000.0) / step, edges[3];
    for (int at = 0; at < 3; at++) {
        double mel = highest * (band + at) / (bands + 1);
        edges[at] = mel < 15 ? mel * 200 / 3 : 1000 * exp((mel - 15) * step);
    }
    Filter filter = {.first = BINS};
    for (int bin = 0; bin < BINS; bin++) {
        double hertz = (double)bin * NPUC_SAMPLE_RATE / FRAME;
        double height = MIN((hertz - edges[0]) / (edges[1] - edges[0]),
                            (edges[2] - hertz) / (edges[2] - edges[1]));
        if (height <= 0) continue;
        filter.weights[bin] = height * 2 / (edges[2] - edges[0]);
        filter.first = MIN(filter.first, bin), filter.end = bin + 1;
    }
    return filter;
}

/* The Fourier transform of every `stride`-th number. A frame's length has the factors 2 and 5. */
static void transform(const Complex *roots, const double *signal, int stride, Complex *result) {
    int size = FRAME / stride, radix = size % 2 ? 5 : 2, part = size / radix;
    for (int at = 0; at < radix; at++) {
        if (part == 1) result[at] = (Complex){signal[at * stride], 0};
        else transform(roots, signal + at * stride, stride * radix, result + at * part);
    }
    for (int bin = 0; bin < part; bin++) {
        Complex parts[5];
        for (int at = 0; at < radix; at++) parts[at] = result[at * part + bin];
        for (int out = bin; out < size; out += part) {
            Complex sum = parts[0];
            for (int at = 1; at < radix; at++) {
                Complex root = roots[at * out * stride % FRAME];
                sum.real += parts[at].real * root.real - parts[at].imaginary * root.imaginary;
                sum.imaginary += parts[at].real * root.imaginary + parts[at].imaginary * root.real;
            }
            result[out] = sum;
        }
    }
}

/* The logarithm of each band's power. The sound is mirrored at its ends. */
static void measure(const LogMel *mel, int frame, float *logs) {
    double signal[FRAME];
    bool is_silent = true;
    for (int at = 0; at < FRAME; at++) {
        ptrdiff_t place = (ptrdiff_t)frame * SAMPLES_A_FRAME + at - FRAME / 2;
        place = place < 0 ? -place : MIN(place, 2 * (mel->padded - 1) - place);
        signal[at] = place < mel->count ? mel->samples[place] * (1 - mel->roots[at].real) / 2 : 0;
        is_silent &= signal[at] == 0;
    }
    Complex bins[FRAME] = {{0}};
    if (!is_silent) transform(mel->roots, signal, 1, bins);
    for (int band = 0; band < mel->bands; band++) {
        const Filter *filter = &mel->filters[band];
        double power = 0;
        for (int at = filter->first; at < filter->end; at++)
            power += filter->weights[at] *
                     (bins[at].real * bins[at].real + bins[at].imaginary * bins[at].imaginary);
        logs[band] = power > 0 ? MAX(log10(power), LEAST_LOG) : LEAST_LOG;
    }
}

LogMel *log_mel_open(const float *samples, size_t count, int bands, int rows) {
    size_t frames = (size_t)rows * FRAMES_A_ROW;
    LogMel *mel = NEW(LogMel, 1);
    mel->samples = samples, mel->count = count, mel->padded = MAX(count, frames * SAMPLES_A_FRAME);
    mel->bands = bands, mel->rows = rows;
    for (int at = 0; at < FRAME; at++)
        mel->roots[at] = (Complex){cos(TURN * at / FRAME), -sin(TURN * at / FRAME)};
    mel->filters = NEW(Filter, bands);
    for (int band = 0; band < bands; band++) mel->filters[band] = filter_of(band, bands);
    mel->frames = NEW(float, (frames + 1) * bands); /* and one of zeros */
    mel->window = NEW(float, (size_t)rows * (FRAMES_IN_A_ROW * bands + FLAGS_IN_A_ROW));
    mel->blocks = NEW(float, frames / FRAMES_A_BLOCK);
    mel->floor = LEAST_LOG;
    for (int frame = 0; frame < mel->padded / SAMPLES_A_FRAME; frame++) {
        measure(mel, frame, mel->frames);
        for (int band = 0; band < bands; band++)
            mel->floor = MAX(mel->floor, mel->frames[band] - SPAN_OF_LOGS);
    }
    return mel;
}

const float *log_mel_window(LogMel *mel, int first_frame) {
    int bands = mel->bands, frames = mel->rows * FRAMES_A_ROW;
    int known = MIN(frames, mel->padded / SAMPLES_A_FRAME - first_frame);
    mel->heard = MIN(frames, mel->count / SAMPLES_A_FRAME - first_frame);
    memset(mel->frames, 0, (size_t)frames * bands * sizeof(float));
    for (int frame = 0; frame < known; frame++) {
        float *logs = mel->frames + (size_t)frame * bands;
        measure(mel, first_frame + frame, logs);
        for (int band = 0; band < bands; band++) logs[band] = MAX(logs[band], mel->floor) / 4 + 1;
    }
    float *next = mel->window;
    for (int row = 0; row < mel->rows; row++) {
        for (int at = 0; at < FRAMES_IN_A_ROW; at++, next += bands) {
            size_t frame = row || at >= 3 ? FRAMES_A_ROW * row + TAKEN[at] : frames;
            memcpy(next, mel->frames + frame * bands, bands * sizeof(float));
        }
        for (int at = 0; at < FLAGS_IN_A_ROW; at++) *next++ = row == 0;
    }
    return mel->window;
}

static int compare(const void *first, const void *second) {
    float a = *(const float *)first, b = *(const float *)second;
    return (a > b) - (a < b);
}

bool log_mel_is_steady(const LogMel *mel) {
    int count = mel->heard / FRAMES_A_BLOCK, size = FRAMES_A_BLOCK * mel->bands;
    if (!count) return true;
    for (int block = 0; block < count; block++) {
        double sum = 0;
        for (int at = 0; at < size; at++) sum += mel->frames[(size_t)block * size + at];
        mel->blocks[block] = sum / size;
    }
    qsort(mel->blocks, count, sizeof(float), compare);
    /* One word may fill most of a short sound. */
    float usual = mel->blocks[count < FEWEST_BLOCKS ? 0 : count / 4];
    return mel->blocks[count - 1] - usual < LEAST_SYLLABLE;
}
