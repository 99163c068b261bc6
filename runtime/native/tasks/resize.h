/* Resizing RGB pixels, to the same bytes as Pillow, whose results the models were trained on. */
#ifndef NPUC_RESIZE_H
#define NPUC_RESIZE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { COLOURS = 3 };

typedef struct {
    int width, height;
} Size;

typedef struct {
    const uint8_t *data;
    Size size;
    size_t stride; /* the bytes from one line to the next */
} Pixels;

typedef enum { LANCZOS, BILINEAR, BICUBIC } Filter;

/* Each axis is rounded in turn, so their order shows. Pillow 13 may start with the height. */
typedef struct {
    Filter filter;
    bool starts_across;
} Resampling;

/* The result is always a copy, whose `data` the caller may release. */
Pixels resized(Pixels from, Size size, Resampling method);

#endif
