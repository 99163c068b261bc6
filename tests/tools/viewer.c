/* Chats about an image, as an app would, and prints each reply's tokens. The arguments are a bundle
 * and a file for a cache. The image's lines come on standard input, with bytes to spare. */
#include <assert.h>
#include <stdio.h>

#include "npuc.h"

enum { WIDTH = 64, HEIGHT = 48, STRIDE = 3 * WIDTH + 5 };

static uint8_t pixels[HEIGHT][STRIDE];
static npuc_message chat[] = {{"user", "Où: <image> this?", 0}};
static npuc_settings settings;
static int failing_in = -1;

void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size) {
    return failing_in >= 0 && failing_in-- == 0 ? NULL : __real_calloc(count, size);
}

static npuc_result reply(npuc_model *model, bool prints) {
    npuc_piece piece = {0};
    npuc_result result = npuc_chat(model, chat, 1, &settings);
    while (!result && !piece.ending)
        if (!(result = npuc_next(model, &piece)) && prints)
            printf("%d%c", piece.token, piece.ending ? '\n' : ' ');
    return result;
}

static int read_afresh(const npuc_model *model) {
    return npuc_count(model).prompt_tokens - npuc_count(model).reused_tokens;
}

int main(int count, char **words) {
    npuc_model *model, *other;
    assert(count == 3 && fread(pixels, sizeof pixels, 1, stdin));
    assert(!npuc_open(words[1], NULL, &model) && npuc_takes_images(model));
    const npuc_image right = {pixels[0], WIDTH, HEIGHT, STRIDE, 0, 4};
    npuc_image image;
    settings = npuc_default_settings();
    settings.images = &image, settings.image_count = 1, settings.max_tokens = 6;
#define REFUSES(change) (image = right, image.change, assert(reply(model, 0) == NPUC_ERROR_REQUEST))
    REFUSES(pixels = NULL), REFUSES(width = 0), REFUSES(height = -1), REFUSES(width = INT32_MAX);
    REFUSES(stride = 1), REFUSES(message = 1), REFUSES(message = -1), REFUSES(offset = 99);
    REFUSES(offset = 2); /* within a character */
    image = right;
    assert(npuc_complete(model, "<image>", 0, &settings) == NPUC_ERROR_REQUEST);
    assert(npuc_continue(model, (int32_t[]){1, 257}, 2, &settings) == NPUC_ERROR_REQUEST);
    assert(!reply(model, true) && !npuc_save(model, words[2]));

    assert(!npuc_open_conversation(model, NULL, &other) && !npuc_restore(other, words[2]));
    pixels[0][STRIDE - 1] ^= 1; /* no pixel's */
    assert(!reply(other, true) && read_afresh(other) == 1);
    pixels[HEIGHT - 1][3 * WIDTH - 1] ^= 1;
    assert(!npuc_restore(other, words[2]) && !reply(other, false) && read_afresh(other) > 20);
    pixels[HEIGHT - 1][3 * WIDTH - 1] ^= 1;

    /* The image is new to it at first, and each try stops further on. */
    int tokens[512], length = npuc_count(model).prompt_tokens;
    memcpy(tokens, npuc_count(model).prompt, length * sizeof *tokens);
    for (int allowed = 0;; allowed++) {
        npuc_piece piece;
        failing_in = allowed;
        npuc_result result = npuc_continue(other, tokens, length, &settings);
        if (!result && !(result = npuc_next(other, &piece))) break;
        assert(result == NPUC_ERROR_MEMORY);
    }
    failing_in = -1;
    assert(!reply(other, true));
    npuc_close(model), npuc_close(other);
}
