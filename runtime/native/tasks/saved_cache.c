/* A saved cache is a header, the tokens that it holds, the stepper's state, and a checksum of all
 * those. The stepper alone knows what its state is made of. In the second form, which is written
 * only if it is needed, each token's origin follows the tokens. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "system/checksum.h"
#include "tasks/model.h"

static const char MAGIC[8] = "npuc-kv1", WITH_ORIGINS[8] = "npuc-kv2";

typedef struct {
    char magic[sizeof MAGIC];
    uint32_t bundle, tokens;
} Header;

/* The file is written under another name, which is removed unless it takes the place of `path`. */
typedef struct {
    FILE *file;
    const char *path, *partial;
    uint32_t sum;
} Writer;

static void abandon(void *memory) {
    Writer *writer = memory;
    if (writer->file) fclose(writer->file);
    if (writer->partial) remove(writer->partial);
}

static void check_written(const Writer *writer, bool succeeded) {
    require(succeeded, "state", "cannot write %s: %s", writer->path, strerror(errno));
}

static void write_piece(void *context, void *data, size_t size) {
    Writer *writer = context;
    check_written(writer, fwrite(data, 1, size, writer->file) == size);
    writer->sum = checksum(writer->sum, data, size);
}

static void save(npuc_model *model, const char *path) {
    require(path, "request", "the path is NULL");
    Stepper *stepper = &model->decoder.stepper;
    Writer *writer = allocate_with(sizeof *writer, abandon);
    writer->path = path;
    const char *partial = formatted("%s.%08x.partial", path, (unsigned)random_seed());
    check_written(writer, (writer->file = fopen(partial, "wb")));
    writer->partial = partial;

    /* A restore tells LongRoPE's rotations by the count of tokens, so a long text that was
     * cancelled short of the limit is dropped. */
    stepper_expect(stepper, stepper->cached);
    Header header = {.bundle = model->bundle->identity, .tokens = stepper->cached};
    bool has_origins = false;
    for (int at = 0; at < stepper->cached; at++) has_origins |= model->decoder.origins[at] != 0;
    memcpy(header.magic, has_origins ? WITH_ORIGINS : MAGIC, sizeof MAGIC);
    write_piece(writer, &header, sizeof header);
    write_piece(writer, model->decoder.text, header.tokens * sizeof(int32_t));
    write_piece(writer, model->decoder.origins, has_origins * header.tokens * sizeof(uint64_t));
    stepper_save(stepper, write_piece, writer);
    write_piece(writer, &(uint32_t){writer->sum}, sizeof writer->sum);
    FILE *file = writer->file;
    writer->file = NULL;
    check_written(writer, fclose(file) == 0 && replace_file(partial, path));
    writer->partial = NULL;
}

npuc_result npuc_save(npuc_model *model, const char *path) {
    RETURN_RESULT_OF(model, save(model, path));
}

static void read_piece(void *context, void *data, size_t size) {
    const uint8_t **next = context;
    memcpy(data, *next, size);
    *next += size;
}

static void restore(npuc_model *model, const char *path) {
    require(path, "request", "the path is NULL");
    Stepper *stepper = &model->decoder.stepper;
    Mapping file;
    Header header;
    uint32_t sum;
    require(map_file(path, &file), "state", "%s is missing, or cannot be read", path);
    bool is_whole = file.size >= sizeof header + sizeof sum;
    bool has_origins = is_whole && !memcmp(file.data, WITH_ORIGINS, sizeof MAGIC);
    require(has_origins || (is_whole && !memcmp(file.data, MAGIC, sizeof MAGIC)),
            "state", "%s is not a cache that this library saved", path);
    const uint8_t *next = file.data;
    read_piece(&next, &header, sizeof header);
    require(header.bundle == model->bundle->identity, "state", "%s was saved from another bundle",
            path);
    size_t summed = file.size - sizeof sum, token_bytes = header.tokens * sizeof(int32_t);
    size_t origin_bytes = has_origins * header.tokens * sizeof(uint64_t);
    memcpy(&sum, file.data + summed, sizeof sum);
    require(
        header.tokens <= (uint32_t)model->bundle->context &&
            summed == sizeof header + token_bytes + origin_bytes +
                          stepper_state_bytes(stepper, header.tokens) &&
            checksum(0, file.data, summed) == sum,
        "state", "%s is damaged", path);

    stepper_enter(stepper);
    model->is_replying = false;
    read_piece(&next, model->decoder.text, token_bytes);
    memset(model->decoder.origins, 0, header.tokens * sizeof(uint64_t));
    read_piece(&next, model->decoder.origins, origin_bytes);
    model->decoder.known = header.tokens;
    stepper_restore(stepper, header.tokens, read_piece, &next);
}

npuc_result npuc_restore(npuc_model *model, const char *path) {
    RETURN_RESULT_OF(model, restore(model, path));
}
