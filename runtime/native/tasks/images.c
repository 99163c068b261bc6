#include "tasks/images.h"

#include <math.h>
#include <string.h>

#include "core/planning.h"
#include "system/checksum.h"

typedef struct View {
    Heap *heap;
    Pixels pixels; /* its `data` goes once it is seen */
    float *added;
} View;

typedef struct Picture {
    Heap *heap; /* holds all of it */
    struct Picture *next;
    uint64_t digest;
    bool is_wanted;
    View *views; /* NULL until they are all made */
} Picture;

const Entry *tower_of(const Bundle *bundle) {
    const Entry *tower = bundle_entry(bundle, GIVES_ROWS);
    require(tower, "request", "this model takes no images");
    return tower;
}

static Pixels pixels_given(const npuc_image *image) {
    size_t line = (size_t)image->width * COLOURS;
    require(image->pixels && (!image->stride || image->stride >= line), "request",
            "an image's pixels are NULL, or its stride is shorter than a line");
    return (Pixels){image->pixels, {image->width, image->height}, MAX(image->stride, line)};
}

static uint64_t digest_of(Pixels image, Layout layout) {
    uint64_t sum = digest(0, &layout, sizeof layout);
    for (int y = 0; y < image.size.height; y++)
        sum = digest(sum, image.data + y * image.stride, (size_t)image.size.width * COLOURS);
    return sum;
}

static Picture *picture_for(Gallery *gallery, uint64_t sum) {
    Picture *picture = gallery->pictures;
    while (picture && picture->digest != sum) picture = picture->next;
    if (!picture) {
        Heap *outer = heap_use(gallery->heap), *heap = heap_within();
        heap_use(heap);
        *(picture = NEW(Picture, 1)) = (Picture){heap, gallery->pictures, .digest = sum};
        gallery->pictures = picture;
        heap_use(outer);
    }
    picture->is_wanted = true;
    return picture;
}

static void drop_unwanted(Gallery *gallery) {
    for (Picture **link = &gallery->pictures, *picture; (picture = *link);) {
        if (picture->is_wanted) link = &picture->next;
        else *link = picture->next, release(picture->heap);
    }
}

static void make_views(Picture *picture, const Tiling *tiling, Layout layout, Pixels image) {
    Heap *outer = heap_use(picture->heap);
    Pixels *cut = tiling_cut(tiling, layout, image);
    View *views = NEW(View, count_views(layout));
    for (int at = 0; at < count_views(layout); at++)
        views[at] = (View){picture->heap, cut[at], NULL};
    picture->views = views;
    heap_use(outer);
}

static Layout layout_of(const Shown *shown, const npuc_settings *settings, int number) {
    const npuc_image *image = &settings->images[number];
    return tiling_lay_out(&shown->tiling, (Size){image->width, image->height}, settings->max_tiles);
}

static void check_placeholders(const Shown *shown, Text prompt, const npuc_settings *settings) {
    const Tiling *tiling = &shown->tiling;
    double found = 0, wanted = 0;
    for (int at = 0; at < prompt.count; at++) found += prompt.tokens[at] == tiling->token;
    for (int number = 0; number < settings->image_count; number++) {
        Layout layout = layout_of(shown, settings, number);
        wanted += count_blocks(tiling, layout.whole);
        wanted += (double)layout.columns * layout.rows *
                  count_blocks(tiling, (Size){tiling->tile, tiling->tile});
    }
    require(found == wanted, "request",
            "the prompt has %.0f placeholders, and its images need %.0f", found, wanted);
}

/* Gives the view the next run of placeholders from token `first` on. Returns where that ends. */
static int place_view(Shown *shown, Text prompt, int first, View *view, uint64_t origin) {
    int token = shown->tiling.token, across = view->pixels.size.width / shown->tiling.block;
    int count = count_blocks(&shown->tiling, view->pixels.size);
    while (prompt.tokens[first] != token) first++;
    for (int block = 0, at = first; block < count; block++, at++) {
        require(prompt.tokens[at] == token, "request", "a view's placeholders are not in one run");
        shown->views[at] = view, shown->origins[at] = origin;
        shown->places[PLACE_Y][at] = block / across, shown->places[PLACE_X][at] = block % across;
        shown->places[PLACE_AHEAD][at] = count - 1 - block;
    }
    return first + count;
}

/* M-RoPE: a view's tokens share one position, and the next token follows the furthest of them. */
static void hold_positions(Shown *shown, int context) {
    for (int at = 0, position = 0; at < context; at++) {
        shown->behind[at] = at - position;
        if (!shown->places[PLACE_AHEAD][at])
            position += 1 + MAX(shown->places[PLACE_Y][at], shown->places[PLACE_X][at]);
    }
}

static Shown shown_for(const Bundle *bundle) {
    const Entry *tower = tower_of(bundle);
    int most = bundle->context;
    return (Shown){tower,
                   tiling_read(tower->features_port),
                   NEW(uint64_t, most),
                   {NEW(int32_t, most), NEW(int32_t, most), NEW(int32_t, most)},
                   NEW(int32_t, most),
                   NEW(View *, most),
                   NEW(const float *, most)};
}

Shown images_place(Gallery *gallery, const Bundle *bundle, Text prompt,
                   const npuc_settings *settings) {
    int count = settings->image_count;
    Shown shown = count ? shown_for(bundle) : (Shown){0};
    if (count) check_placeholders(&shown, prompt, settings);
    for (Picture *each = gallery->pictures; each; each = each->next) each->is_wanted = false;
    Picture **pictures = NEW(Picture *, count);
    for (int at = 0; at < count; at++) {
        Layout layout = layout_of(&shown, settings, at);
        pictures[at] = picture_for(gallery, digest_of(pixels_given(&settings->images[at]), layout));
    }
    drop_unwanted(gallery);
    for (int at = 0, end = 0; at < count; at++) {
        Picture *picture = pictures[at];
        Layout layout = layout_of(&shown, settings, at);
        if (!picture->views)
            make_views(picture, &shown.tiling, layout, pixels_given(&settings->images[at]));
        for (int view = 0; view < count_views(layout); view++)
            end = place_view(&shown, prompt, end, &picture->views[view],
                             digest(picture->digest, &view, sizeof view));
    }
    if (count && bundle_entry(bundle, GIVES_LOGITS)->has_place[PLACE_Y])
        hold_positions(&shown, bundle->context);
    return shown;
}

static void see(View *view, const Shown *shown, Stepper *stepper) {
    const Entry *tower = shown->tower;
    int count = count_patches(&shown->tiling, view->pixels.size);
    float *features = NEW(float, (size_t)count * tower->width);
    int32_t(*places)[2] = allocate(count, sizeof *places);
    tiling_patches(&shown->tiling, view->pixels, features, places);
    size_t size = (size_t)count / tower->rows_a_token * tower->parts * tower->part_width;
    float *added = NEW(float, size);
    tower_run(stepper, NULL, features, places, count, added);
    Heap *outer = heap_use(view->heap);
    view->added = copy_of(added, size, sizeof *added);
    heap_use(outer);
    release(features), release(places), release(added), release(view->pixels.data);
}

void images_see(Shown *shown, Stepper *stepper, int token) {
    View *view = shown->views ? shown->views[token] : NULL;
    if (!view) return;
    if (!view->added) see(view, shown, stepper);
    size_t across = view->pixels.size.width / shown->tiling.block;
    size_t block = shown->places[PLACE_Y][token] * across + shown->places[PLACE_X][token];
    shown->added[token] = view->added + block * shown->tower->parts * shown->tower->part_width;
}

void tower_run(Stepper *stepper, const Program *only, const float *features,
               const int32_t (*places)[2], int count, float *added) {
    const Entry *tower = tower_of(stepper->bundle);
    require(count > 0 && (!only || count <= only->rows), "request",
            "that step takes no view of %d patches", count);
    Batch *batch =
        plan_texts(only ? only : tower->programs, only ? 1 : tower->program_count, &count, 1);
    int32_t *numbers = NEW(int32_t, 4 * (size_t)count), *parents = numbers + count;
    int32_t *y = parents + count, *x = y + count;
    const float **lines = NEW(const float *, count);
    for (int row = 0; row < count; row++) {
        numbers[row] = row, parents[row] = row - 1;
        y[row] = places[row][0], x[row] = places[row][1];
        lines[row] = features + (size_t)row * tower->width;
    }
    Rows rows = {count, 0, numbers, numbers, parents, count, NULL, lines, {y, x}};
    stepper_step(stepper, batch->program, &rows);
    size_t width = tower->part_width;
    for (int block = 0; block < count / tower->rows_a_token; block++) {
        for (int part = 0; part < tower->parts; part++) {
            buffer_load(batch->program->parts[part], block * width, width, added);
            for (const float *end = added + width; added < end; added++)
                require(isfinite(*added), "logits", "the rows made of an image are not finite");
        }
    }
    release(batch), release(numbers), release(lines);
}
