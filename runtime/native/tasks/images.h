/* A prompt's images: their views, the rows that the tower makes of those, and where they stand. */
#ifndef NPUC_IMAGES_H
#define NPUC_IMAGES_H

#include "core/stepper.h"
#include "npuc.h"
#include "system/report.h"
#include "tasks/draft.h"
#include "tasks/tiling.h"

/* The images of a conversation's last prompt. The next one mostly has them too, and then needs no
 * tower for them, even where the cache has had to let their tokens go. */
typedef struct {
    Heap *heap;
    struct Picture *pictures;
} Gallery;

/* Each list has an item for every token of the context. With no image, they are all NULL. */
typedef struct {
    const Entry *tower;
    Tiling tiling;
    uint64_t *origins; /* a digest of the view that a placeholder stands for, or 0 */
    int32_t *places[PLACES];
    int32_t *behind; /* how much less its position is than its number */
    struct View **views;
    const float **added;
} Shown;

/* Fails if the bundle has none. */
const Entry *tower_of(const Bundle *bundle);

/* What the images come to in a prompt, whose placeholders must be just theirs. It allocates from
 * the reply's heap, and lasts until the next call. The tower does not run yet. */
Shown images_place(Gallery *gallery, const Bundle *bundle, Text prompt,
                   const npuc_settings *settings);

/* Runs the tower, if this token stands for a view that it has not seen. */
void images_see(Shown *shown, Stepper *stepper, int token);

/* One step of the tower, the cheapest or `only`. Each block gets a row of every part in `added`. */
void tower_run(Stepper *stepper, const Program *only, const float *features,
               const int32_t (*places)[2], int count, float *added);

#endif
