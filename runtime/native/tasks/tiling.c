/* The sizes are computed in the processors' order of operations, since they round the results. */
#include "tasks/tiling.h"

#include <math.h>
#include <string.h>

#include "core/bundle.h"
#include "system/report.h"

enum { MOST_PIXELS = 1 << 26, LONGEST_SIDE = 1 << 15, LONGEST_EDGE = 4096, MOST_TILES = 64 };
enum { MOST_A_SIDE = 128 }; /* of a patch, a block or the learned grid */
/* What counts as a tile, for a model that cuts none. */
enum { PIXELS_A_TILE = 512 * 512 };

static const char *const FILTERS[] = {"lanczos", "bilinear", "bicubic", NULL};
static const char *const ALIGNMENTS[] = {"centres", "corners", NULL};

static int setting(const Json *settings, const char *name, int least, int most) {
    return json_integer(json_member(settings, name), least, most);
}

static int pixels_of(const Tiling *tiling, const char *name) {
    return setting(tiling->settings, name, 0, INT32_MAX);
}

static bool is_set(const Tiling *tiling, const char *name) {
    return json_member(tiling->settings, name)->number;
}

static int64_t area(Size size) { return (int64_t)size.width * size.height; }

Tiling tiling_read(const Json *port) {
    const Json *settings = json_find(port, "tiling"), *aligns = json_find(port, "aligns");
    require(settings, "request", "this model does not say how to prepare an image");
    Tiling tiling = {.settings = settings};
    tiling.method.filter = json_choice(json_member(settings, "filter"), FILTERS);
    tiling.method.starts_across = is_set(&tiling, "starts_across");
    int patch = tiling.patch = port_number(port, "patch", 1);
    int merge = tiling.merge = port_number(port, "merge", 1), grid = port_number(port, "grid", 0);
    tiling.grid = grid, tiling.width = port_number(port, "width", 1);
    require_sound(MIN(patch, merge) > 0 && MAX(MAX(patch, merge), grid) <= MOST_A_SIDE &&
                      tiling.width == COLOURS * patch * patch + grid * grid,
                  "the rows of the port for pixels are of the wrong width");
    int block = tiling.block = patch * merge;
    tiling.token = port_number(port, "token", 0);
    tiling.aligns_corners = aligns && json_choice(aligns, ALIGNMENTS);
    tiling.tile = setting(settings, "tile", !pixels_of(&tiling, "most_pixels"), LONGEST_EDGE);
    tiling.most_blocks =
        MIN(port_number(port, "longest", 1) / (merge * merge), MOST_PIXELS / (block * block));
    bool cuts = is_set(&tiling, "covers") || json_list(settings, "grids")->count;
    int across = tiling.tile / tiling.block;
    require_sound(tiling.tile % block < patch && across >= (cuts || tiling.tile) &&
                      MAX(across * across, 1) <= tiling.most_blocks,
                  "the tower cannot take tiles of %d pixels", tiling.tile);
    return tiling;
}

/* The size with this longest edge, and the same shape. */
static Size with_edge(Size size, int edge, bool is_even) {
    double shape = (double)size.width / size.height;
    int other = size.width >= size.height ? edge / shape : edge * shape;
    other = MAX(other + (is_even && other % 2), 1);
    return size.width >= size.height ? (Size){edge, other} : (Size){other, edge};
}

static int tiles_in(const Tiling *tiling, int length) { return (length - 1) / tiling->tile + 1; }

/* The edge is shortened a tile at a time, until there are few enough. */
static Layout cover(const Tiling *tiling, Size size, int edge, int max_tiles) {
    Size scaled = with_edge(size, edge, true);
    int along = tiles_in(tiling, MAX(scaled.width, scaled.height));
    Size stretched = with_edge(scaled, along * tiling->tile, false);
    int columns = tiles_in(tiling, stretched.width), rows = tiles_in(tiling, stretched.height);
    if (columns * rows > max_tiles && edge > tiling->tile)
        return cover(tiling, size, (tiles_in(tiling, edge) - 1) * tiling->tile, max_tiles);
    return (Layout){columns, rows, .scaled = scaled};
}

static Layout nearest_grid(const Tiling *tiling, Size size, int max_tiles) {
    Layout best = {.scaled = size};
    double least = INFINITY, shape = (double)size.width / size.height;
    const Json *grids = json_list(tiling->settings, "grids");
    for (const Json *grid = grids->items; grid < grids->items + grids->count; grid++) {
        require_sound(grid->type == JSON_LIST && grid->count == 2, "a grid of tiles is damaged");
        int columns = json_integer(&grid->items[0], 1, MOST_TILES);
        int rows = json_integer(&grid->items[1], 1, MOST_TILES);
        double distance = fabs(shape - (double)columns / rows);
        bool fills_half = 2 * area(size) > (int64_t)tiling->tile * tiling->tile * columns * rows;
        if (columns * rows <= max_tiles && (distance < least || (distance == least && fills_half)))
            least = distance, best.columns = columns, best.rows = rows;
    }
    return best;
}

/* Each side to the nearest whole number of blocks, or to the even one of two. */
static Size rounded(const Tiling *tiling, Size size, int least) {
    double block = tiling->block;
    return (Size){MAX(rint(size.width / block) * block, least),
                  MAX(rint(size.height / block) * block, least)};
}

/* Whole blocks, in about the image's shape, with a number of pixels between the limits. */
static Size in_blocks(const Tiling *tiling, Size size, int max_tiles) {
    int block = tiling->block;
    double most = MIN(pixels_of(tiling, "most_pixels"), tiling->most_blocks * block * block);
    if (max_tiles && !tiling->tile) most = MIN(most, (double)max_tiles * PIXELS_A_TILE);
    double least = MAX(MIN(pixels_of(tiling, "least_pixels"), most), 1);
    Size near = rounded(tiling, size, setting(tiling->settings, "least_side", 0, block));
    int across = near.width / block, down = near.height / block;
    if (area(near) > most) {
        double shrink = sqrt(area(size) / most);
        across = size.width / shrink / block, down = size.height / shrink / block;
    } else if (area(near) < least) {
        double growth = sqrt(least / area(size));
        across = ceil(size.width * growth / block), down = ceil(size.height * growth / block);
    }
    /* A thin image can still have too many blocks for the tower. */
    across = MAX(across, 1), down = MAX(down, 1);
    while ((int64_t)across * down > tiling->most_blocks) --*(across > down ? &across : &down);
    return (Size){across * block, down * block};
}

Layout tiling_lay_out(const Tiling *tiling, Size size, int max_tiles) {
    require(MIN(size.width, size.height) > 0 && MAX(size.width, size.height) <= LONGEST_SIDE &&
                area(size) <= MOST_PIXELS,
            "request", "an image is %d by %d, but may have from 1 to %d pixels, and %d a side",
            size.width, size.height, MOST_PIXELS, LONGEST_SIDE);
    bool covers = is_set(tiling, "covers");
    int edge = setting(tiling->settings, "longest_edge", covers, LONGEST_EDGE);
    int most = max_tiles ? MIN(max_tiles, MOST_TILES) : MOST_TILES;
    Layout layout = {.scaled = edge ? with_edge(size, edge, true) : size};
    if (covers) layout = cover(tiling, size, edge, most);
    else if (area(rounded(tiling, size, tiling->patch)) > pixels_of(tiling, "cut_above") && !edge)
        layout = nearest_grid(tiling, size, most);
    if (layout.columns * layout.rows == 1) layout.columns = layout.rows = 0;
    if (layout.rows && !is_set(tiling, "has_overview")) return layout;
    layout.whole = pixels_of(tiling, "most_pixels") ? in_blocks(tiling, size, max_tiles)
                                                    : (Size){tiling->tile, tiling->tile};
    return layout;
}

typedef struct {
    char *items;
    int count;
} Written;

static void write_mark(Written *text, const Tiling *tiling, const char *name, int row, int column) {
    for (const char *next = json_string(json_member(tiling->settings, name)); *next; next++) {
        bool is_row = !strncmp(next, "{row}", 5);
        bool is_number = is_row || !strncmp(next, "{column}", 8);
        const char *part = is_number ? formatted("%d", is_row ? row : column) : (char[]){*next, 0};
        while (*part) *APPEND(text->items, text->count) = *part++;
        if (is_number) next = strchr(next, '}');
    }
}

static void write_view(Written *text, const Tiling *tiling, Size size) {
    for (int left = count_blocks(tiling, size); left > 0; left--)
        write_mark(text, tiling, "placeholder", 0, 0);
}

char *tiling_text(const Tiling *tiling, Layout layout) {
    Written text = {0};
    write_mark(&text, tiling, "opening", 0, 0);
    for (int row = 1; row <= layout.rows; row++) {
        for (int column = 1; column <= layout.columns; column++) {
            write_mark(&text, tiling, "before_tile", row, column);
            write_view(&text, tiling, (Size){tiling->tile, tiling->tile});
        }
        write_mark(&text, tiling, "after_row", row, 0);
    }
    if (layout.whole.width)
        write_mark(&text, tiling, layout.rows ? "before_overview" : "before_uncut", 0, 0);
    write_view(&text, tiling, layout.whole);
    write_mark(&text, tiling, "closing", 0, 0);
    *APPEND(text.items, text.count) = 0;
    return text.items;
}

Pixels *tiling_cut(const Tiling *tiling, Layout layout, Pixels image) {
    Pixels *views = NEW(Pixels, count_views(layout)), scaled = {0}, stretched = {0};
    Size tile = {tiling->tile, tiling->tile};
    if (memcmp(&layout.scaled, &image.size, sizeof image.size))
        image = scaled = resized(image, layout.scaled, tiling->method);
    if (layout.rows) {
        Size grid = {layout.columns * tile.width, layout.rows * tile.height};
        stretched = resized(image, grid, tiling->method);
        if (is_set(tiling, "covers")) image = stretched;
    }
    for (int at = 0; at < layout.columns * layout.rows; at++) {
        size_t corner = at / layout.columns * stretched.stride + at % layout.columns * COLOURS;
        Pixels part = {stretched.data + corner * tiling->tile, tile, stretched.stride};
        views[at] = resized(part, tile, tiling->method);
    }
    if (layout.whole.width)
        views[count_views(layout) - 1] = resized(image, layout.whole, tiling->method);
    release(scaled.data), release(stretched.data);
    return views;
}

static double of_colour(const Tiling *tiling, const char *name, int colour) {
    const Json *list = json_list(tiling->settings, name);
    require_sound(list->count == COLOURS, "the images' %s is not one for each colour", name);
    return json_number(&list->items[colour]);
}

/* For each of `count` patches along a side, its share in each of the learned positions. */
static float *shares_for(const Tiling *tiling, int count) {
    int grid = tiling->grid;
    float *all = NEW(float, (size_t)count * grid), *shares = all;
    for (int at = 0; at < count; at++, shares += grid) {
        double centre = (at + 0.5) * grid / count - 0.5;
        double reach = MAX((double)grid / count, 1), sum = 0;
        if (tiling->aligns_corners) centre = at * (grid - 1.) / MAX(count - 1, 1), reach = 1;
        for (int to = 0; to < grid; to++) sum += shares[to] = MAX(1 - fabs(to - centre) / reach, 0);
        for (int to = 0; to < grid; to++) shares[to] /= sum;
    }
    return all;
}

int count_blocks(const Tiling *tiling, Size view) {
    return (view.width / tiling->block) * (view.height / tiling->block);
}

int count_patches(const Tiling *tiling, Size view) {
    return count_blocks(tiling, view) * tiling->merge * tiling->merge;
}

void tiling_patches(const Tiling *tiling, Pixels view, float *rows, int32_t (*places)[2]) {
    float levels[COLOURS][256];
    for (int colour = 0; colour < COLOURS; colour++) {
        double mean = of_colour(tiling, "mean", colour);
        double deviation = of_colour(tiling, "deviation", colour);
        require_sound(fabs(mean) < 1e20 && deviation > 1e-15, "the images' colours have no scale");
        for (int at = 0; at < 256; at++) levels[colour][at] = (at / 255. - mean) / deviation;
    }
    int patch = tiling->patch, merge = tiling->merge, grid = tiling->grid;
    int blocks_across = view.size.width / tiling->block;
    float *down = shares_for(tiling, view.size.height / patch);
    float *across = shares_for(tiling, view.size.width / patch);
    for (int at = 0; at < count_patches(tiling, view.size); at++) {
        int block = at / (merge * merge), within = at % (merge * merge);
        int y = places[at][0] = block / blocks_across * merge + within / merge;
        int x = places[at][1] = block % blocks_across * merge + within % merge;
        const uint8_t *line = view.data + y * patch * view.stride + x * patch * COLOURS;
        for (int left = patch; left > 0; left--, line += view.stride)
            for (int byte = 0; byte < patch * COLOURS; byte++)
                *rows++ = levels[byte % COLOURS][line[byte]];
        for (int to = 0; to < grid * grid; to++)
            *rows++ = down[y * grid + to / grid] * across[x * grid + to % grid];
    }
    release(down), release(across);
}
