/* Lets a test call the library's sampler on rows of its own. */
#include "system/heap.h"
#include "tasks/sampler.h"

void sample_rows(void *codes, int dtype, int item_bytes, float scale, float offset, int rows,
                 int vocabulary, double temperature, int top_k, double top_p,
                 double min_p, uint64_t seed, const Candidate *changes, int change_count,
                 const uint32_t *allowed, int *tokens) {
    Buffer buffer = {.dtype = dtype, .is_quantized = scale > 0, .scale = scale, .offset = offset,
                     .item_bytes = item_bytes, .data = codes};
    npuc_settings settings = {.temperature = temperature, .top_k = top_k, .top_p = top_p,
                              .min_p = min_p};
    Sampler sampler = {0};
    Heap heap = {0};
    heap_use(&heap);
    sampler_seed(&sampler, seed);
    Logits logits = logits_open(vocabulary);
    logits.buffer = &buffer;
    for (int row = 0; row < rows; row++) {
        logits_turn_to(&logits, row, &(Edits){changes, change_count, allowed});
        tokens[row] = sample(&sampler, &settings, &logits);
    }
    heap_clear(&heap);
}
