/* Lets a test call the runner's sampler on rows of its own. */
#include "sampler.h"

void sample_rows(void *codes, int dtype, int item_bytes, float scale, float offset, int rows,
                 int vocabulary, double temperature, int top_k, double top_p,
                 const unsigned __int128 *generator, const Candidate *changes, int change_count,
                 const uint32_t *allowed, int *tokens) {
    Buffer buffer = {.dtype = dtype, .is_quantized = scale > 0, .scale = scale, .offset = offset,
                     .item_bytes = item_bytes, .data = codes};
    Sampler sampler = {.temperature = temperature, .top_k = top_k, .top_p = top_p,
                       .state = generator[0], .increment = generator[1]};
    Logits logits = logits_open(vocabulary);
    logits.buffer = &buffer;
    for (int row = 0; row < rows; row++) {
        logits_turn_to(&logits, row, &(Edits){changes, change_count, allowed});
        tokens[row] = sample(&sampler, &logits);
    }
    sampler_close(&sampler);
    logits_close(&logits);
}
