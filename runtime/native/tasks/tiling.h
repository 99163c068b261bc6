/* From an image to the views that its tower takes, as the model's own processor does it.
 * dialects/model/tiling.py, and `Pixels` in ports.py there, explain the settings. */
#ifndef NPUC_TILING_H
#define NPUC_TILING_H

#include "system/json.h"
#include "tasks/resize.h"

typedef struct {
    const Json *settings;
    Resampling method;
    int patch, merge, block, tile;
    int most_blocks; /* in one view */
    int token, grid, width;
    bool aligns_corners;
} Tiling;

/* A grid of tiles, and then the whole image. Either may be 0 by 0. */
typedef struct {
    int columns, rows;
    Size whole;
    Size scaled; /* what they are all made from */
} Layout;

Tiling tiling_read(const Json *port);

/* Fails if the size is past the limits. A `max_tiles` of 0 leaves the model's own. */
Layout tiling_lay_out(const Tiling *tiling, Size size, int max_tiles);

static inline int count_views(Layout layout) {
    return layout.columns * layout.rows + (layout.whole.width > 0);
}

/* What takes the place of the template's mark. */
char *tiling_text(const Tiling *tiling, Layout layout);

/* Each view's `data` is its own, and may be released. */
Pixels *tiling_cut(const Tiling *tiling, Layout layout, Pixels image);

/* A tile may have a rim that is thinner than a patch, which the tower leaves out. */
int count_blocks(const Tiling *tiling, Size view);
int count_patches(const Tiling *tiling, Size view);

/* Fills a row of `width` numbers for each patch, and its y and x. */
void tiling_patches(const Tiling *tiling, Pixels view, float *rows, int32_t (*places)[2]);

#endif
