#include "tasks/model.h"

#include <stdlib.h>
#include <string.h>

#include "core/chips.h"
#include "core/npu.h"
#include "core/placement.h"
#include "cpu/executor.h"
#include "system/archive.h"
#include "system/checksum.h"

enum { MOST_THREADS = 256, MOST_BYTES_A_CALL = 512 << 20 };

static const char NO_MODEL[] = "the model is NULL";

int npuc_version(void) { return 1000 * NPUC_VERSION_MAJOR + NPUC_VERSION_MINOR; }

const char *npuc_error(void) { return failure_message(); }

static npuc_result result_of(const char *failure) {
    int result = NPUC_SUCCESS;
    while (failure && strcmp(failure, FAILURE_KINDS[result]) != 0) result++;
    return result;
}

npuc_result alone_end(Heap *heap, Attempt *attempt) {
    heap_clear(heap);
    return result_of(attempt_end(attempt));
}

/* For a failure that comes before a model's attempt can begin. */
static npuc_result refuse(const char *kind, const char *message) {
    RETURN_RESULT_ALONE(fail(kind, "%s", message));
}

npuc_result call_begin(npuc_model *model, Attempt *attempt) {
    if (!model) return refuse("request", NO_MODEL);
    if (atomic_flag_test_and_set(&model->is_busy))
        return refuse("request", "the model is in another call; only npuc_cancel may overlap one");
    attempt_begin(attempt, &model->of_call, &model->listener);
    return NPUC_SUCCESS;
}

npuc_result call_end(npuc_model *model, Attempt *attempt) {
    npuc_result result = result_of(attempt_end(attempt));
    if (!model->is_replying) reply_end(model);
    heap_clear(&model->of_call);
    atomic_flag_clear(&model->is_busy);
    return result;
}

void read_sized(void *defaults, const void *given, const char *name) {
    if (!given) return;
    size_t size = *(const size_t *)given;
    require(size > sizeof size && size <= *(size_t *)defaults, "request",
            "the %s must start from npuc_default_%s() of a header no newer than the library", name,
            name);
    memcpy(defaults, given, size);
}

static npuc_options read_options(npuc_model *model, const npuc_options *given) {
    npuc_options options = npuc_default_options();
    read_sized(&options, given, "options");
    require(options.threads >= 0 && options.threads <= MOST_THREADS, "request",
            "the threads must be from 1 to %d, not %d", MOST_THREADS, options.threads);
    model->listener = (Listener){options.progress, options.log, options.user};
    return options;
}

/* The file ends with its own checksum, and holds that of the tokenizer that it was made from. */
static void load_text(Loaded *loaded) {
    Mapping file;
    if (!map_file(formatted("%s/" TEXT_TABLES, loaded->bundle->folder), &file)) return;
    uint32_t sum = 0;
    if (file.size >= sizeof sum) memcpy(&sum, file.data + (file.size -= sizeof sum), sizeof sum);
    require_sound(checksum(0, file.data, file.size) == sum, "%s does not match its checksum",
                  TEXT_TABLES);
    loaded->tables = tables_open(file.data, file.size);
    const Json *header = &loaded->tables.header;
    require_sound(json_number(json_member(header, "made_from")) ==
                      bundle_checksum(loaded->bundle, "tokenizer.json"),
                  "%s is another model's", TEXT_TABLES);
    loaded->stop_tokens = table_at(&loaded->tables, header, "stop_tokens");
    loaded->template = json_find(header, "template");
    if (!json_find(header, "tokenizer")) return;
    Tokenizer tokenizer = tokenizer_open(&loaded->tables);
    loaded->tokenizer = copy_of(&tokenizer, 1, sizeof tokenizer);
}

void model_hurry(npuc_model *model, bool is_busy) {
    is_busy = is_busy && model->bundle->npu;
    if (is_busy != model->is_hurrying) device_hurry(model->is_hurrying = is_busy);
}

/* Its large files are checked, and its binaries are then loaded too. */
static double bytes_to_load(const Bundle *bundle) {
    const Json *files = json_object(&bundle->manifest, "files");
    double bytes = 1; /* for the end */
    for (const Json *file = files->items; file < files->items + files->count; file++) {
        const char *kind = strrchr(file->key, '.');
        int passes = !kind ? 0 : strcmp(kind, ".bin") == 0 ? 2 : strcmp(kind, ".pack") == 0;
        bytes += passes * json_integer(json_member(file, "size"), 0, (int64_t)1 << 48);
    }
    return bytes;
}

/* With its graphs ready to call: on `device`, by `lend`, or on the NPU that the options ask for. */
static Bundle *load_bundle(npuc_model *model, const char *folder, const npuc_options *options,
                           const Device *device, Lend *lend, const Bundle *drafts_for) {
    Bundle *bundle = bundle_open(folder, options->receipts);
    bundle->queue = &model->loaded->queue;
    if (drafts_for) {
        draft_model_check(bundle, drafts_for);
        bundle->is_draft = true, bundle->threads = drafts_for->threads;
    } else {
        progress_expect(bytes_to_load(bundle));
    }
    if (json_find(&bundle->manifest, "cpu")) cpu_load(bundle, options);
    uint64_t npu_bytes = bytes_on_npu(bundle);
    model->loaded->npu_bytes += npu_bytes;
    if (lend) {
        lend(bundle);
    } else if (json_list(&bundle->manifest, "binaries")->count) {
        bundle->npu = npu_open(device ? device : device_open(options->emulated_soc));
        device_reserve(npu_bytes, options->npu_memory);
        if (!model->is_hurrying) device_hurry(model->is_hurrying = true);
        npu_describe(bundle);
    }
    place_buffers(bundle);
    if (bundle->npu) npu_load(bundle);
    if (!drafts_for && json_find(json_object(&bundle->manifest, "files"), DRAFT_MANIFEST))
        bundle->draft = load_bundle(model, formatted("%s/" DRAFT_FOLDER, folder), options, device,
                                    lend, bundle);
    return bundle;
}

static void converse(npuc_model *model) {
    heap_use(&model->lasting);
    model->bundle = model->loaded->bundle;
    model->decoder = decoder_open(model->bundle, &model->is_cancelled);
    Bundle *draft = model->bundle->draft;
    if (draft) model->draft_model = draft_model_open(draft, &model->decoder);
}

static void load_from(npuc_model *model, const char *folder, const npuc_options *options,
                      const Device *device, Lend *lend) {
    Loaded *loaded = model->loaded;
    loaded->bundle = load_bundle(model, folder, options, device, lend, NULL);
    load_text(loaded);
    bool is_on_npu = json_list(&loaded->bundle->manifest, "binaries")->count;
    loaded->choice.soc = is_on_npu ? json_string(json_member(&loaded->bundle->manifest, "soc")) : CPU_ONLY;
    if (is_on_npu) report("fact npu_bytes %.0f", (double)loaded->npu_bytes);
    progress_add(attempt_under_way()->bytes_to_load);
}

static void load_for_chip(npuc_model *model, Chips chips, const npuc_options *options, Lend *lend) {
    const Device *device = NULL;
    const char *folder = choose_bundle(chips, options, &device);
    load_from(model, folder, options, device, lend);
}

/* The kind of its failure, or NULL. One that fails leaves nothing behind. */
static const char *try_chip(npuc_model *model, Chips chips, const npuc_options *options, Lend *lend) {
    Heap *heap = heap_within();
    Attempt attempt;
    attempt_begin(&attempt, heap, &model->listener);
    if (!setjmp(attempt.escape)) load_for_chip(model, chips, options, lend);
    if (!attempt_end(&attempt)) return NULL;
    model_hurry(model, false);
    release(heap);
    model->loaded->npu_bytes = 0;
    return attempt.failure;
}

/* A damaged bundle or a wrong argument is the app's to mend, so those are not hidden. */
static void load_with_fallback(npuc_model *model, Chips chips, const npuc_options *options,
                               Lend *lend) {
    const char *failure = try_chip(model, chips, options, lend);
    if (!failure) return;
    npuc_choice *choice = &model->loaded->choice;
    choice->cause = result_of(failure), choice->reason = formatted("%s", failure_message());
    require(choice->cause != NPUC_ERROR_DAMAGED && choice->cause != NPUC_ERROR_REQUEST, failure,
            "%s", choice->reason);
    report("warning the model runs on the CPU, because %s", choice->reason);
    load_from(model, chips.fallback, options, NULL, lend);
}

/* Where a bundle is: in a folder, or in a folder of a zip that is part of an open file. */
typedef struct {
    const char *folder;
    bool is_in_file;
    int file;
    int64_t offset, length;
} Source;

static void load(npuc_model *model, Source source, const npuc_options *given, Lend *lend) {
    npuc_options options = read_options(model, given);
    require(source.folder, "request", "the folder is NULL");
    heap_use(&model->loaded->heap);
    if (source.is_in_file)
        source.folder = archive_path(source.file, source.offset, source.length, source.folder);
    Chips chips = chips_read(source.folder);
    if (!options.npu_memory) options.npu_memory = chips.npu_memory;
    model->loaded->choice.reason = "";
    if (chips.fallback && !options.soc)
        load_with_fallback(model, chips, &options, lend);
    else if (chips.fallback && strcmp(options.soc, CPU_ONLY) == 0)
        load_from(model, chips.fallback, &options, NULL, lend);
    else
        load_for_chip(model, chips, &options, lend);
    converse(model);
}

static npuc_result try_loading(npuc_model *model, Source source, const npuc_options *options,
                               Lend *lend) {
    RETURN_RESULT_OF(model, load(model, source, options, lend));
}

/* A conversation with `loaded`, or with a model that is still to be loaded. */
static npuc_result create(Loaded *loaded, npuc_model **made) {
    if (!made) return refuse("request", "the place for the model is NULL");
    npuc_model *model = *made = calloc(1, sizeof *model);
    if (!model || !(model->loaded = loaded ? loaded : calloc(1, sizeof *loaded))) {
        free(model), *made = NULL;
        return refuse("memory", "cannot allocate a model");
    }
    model->loaded->conversations++;
    model->of_call.limit = MOST_BYTES_A_CALL;
    return NPUC_SUCCESS;
}

static npuc_result close_if_failed(npuc_result result, npuc_model **opened) {
    if (result) npuc_close(*opened), *opened = NULL;
    return result;
}

static npuc_result open_from(Source source, const npuc_options *options, Lend *lend,
                             npuc_model **opened) {
    npuc_result result = create(NULL, opened);
    return result ? result : close_if_failed(try_loading(*opened, source, options, lend), opened);
}

npuc_result npuc_open(const char *folder, const npuc_options *options, npuc_model **opened) {
    return model_open(folder, options, NULL, opened);
}

npuc_result npuc_open_in(int file, int64_t offset, int64_t length, const char *folder,
                         const npuc_options *options, npuc_model **opened) {
    return open_from((Source){folder, true, file, offset, length}, options, NULL, opened);
}

npuc_result model_open(const char *folder, const npuc_options *options, Lend *lend,
                       npuc_model **opened) {
    return open_from((Source){.folder = folder}, options, lend, opened);
}

npuc_choice npuc_chosen(const npuc_model *model) {
    return model ? model->loaded->choice : (npuc_choice){"", NPUC_ERROR_REQUEST, NO_MODEL};
}

static npuc_result try_conversing(npuc_model *model, const npuc_options *options) {
    RETURN_RESULT_OF(model, if (options) read_options(model, options); converse(model));
}

npuc_result npuc_open_conversation(const npuc_model *model, const npuc_options *options,
                                   npuc_model **opened) {
    if (opened) *opened = NULL;
    npuc_result result = model ? create(model->loaded, opened) : refuse("request", NO_MODEL);
    if (result) return result;
    (*opened)->listener = model->listener;
    return close_if_failed(try_conversing(*opened, options), opened);
}

void npuc_close(npuc_model *model) {
    if (!model) return;
    Loaded *loaded = model->loaded;
    model_hurry(model, false);
    bool has_turn = turn_is_held(&loaded->queue);
    if (!has_turn) queue_enter(&loaded->queue);
    heap_clear(&model->of_reply);
    heap_clear(&model->lasting);
    if (!has_turn) queue_leave(&loaded->queue);
    free(model);
    if (--loaded->conversations) return;
    heap_clear(&loaded->heap);
    free(loaded);
}

static npuc_result try_probing(npuc_model *model, const npuc_options *options) {
    RETURN_RESULT_OF(model, npu_open(device_open(read_options(model, options).emulated_soc)));
}

npuc_result npuc_probe(const npuc_options *options) {
    npuc_model model = {.is_busy = ATOMIC_FLAG_INIT};
    return try_probing(&model, options);
}

int npuc_context_size(const npuc_model *model) {
    if (model && model->bundle->context) return model->bundle->context;
    int most = 0;
    for (int at = 0; model && at < model->bundle->entry_count; at++)
        for EACH_PROGRAM(program, &model->bundle->entries[at]) most = MAX(most, program->context);
    return most;
}

int npuc_vocabulary_size(const npuc_model *model) { return model ? model->bundle->vocabulary : 0; }
