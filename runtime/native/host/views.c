/* The library's processor of images, with no model. runtime/images.py declares these. */
#include <string.h>

#include "host/requests.h"
#include "tasks/model.h"
#include "tasks/tiling.h"

static Tiling tiling_of(const char *port) {
    Json parsed = request_parse(port, strlen(port));
    return tiling_read(&parsed);
}

NPUC_PUBLIC npuc_result npuc_host_lay_out(const char *port, int width, int height, int max_tiles,
                                          Layout *layout) {
    RETURN_RESULT_ALONE(Tiling tiling = tiling_of(port);
                        *layout = tiling_lay_out(&tiling, (Size){width, height}, max_tiles));
}

static void cut(Tiling tiling, Pixels image, int max_tiles, float *rows, int32_t (*places)[2]) {
    Layout layout = tiling_lay_out(&tiling, image.size, max_tiles);
    Pixels *views = tiling_cut(&tiling, layout, image);
    for (size_t at = 0, done = 0; at < (size_t)count_views(layout); at++) {
        tiling_patches(&tiling, views[at], rows + done * tiling.width, places + done);
        done += count_patches(&tiling, views[at].size);
    }
}

/* The views' rows follow one another. */
NPUC_PUBLIC npuc_result npuc_host_cut(const char *port, int width, int height, int max_tiles,
                                      const uint8_t *pixels, float *rows, int32_t (*places)[2]) {
    Pixels image = {pixels, {width, height}, (size_t)width * COLOURS};
    RETURN_RESULT_ALONE(cut(tiling_of(port), image, max_tiles, rows, places));
}
