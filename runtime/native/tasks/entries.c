#include "tasks/entries.h"

#include <math.h>
#include <string.h>

#include "core/planning.h"

static const char *const ACTIVATIONS[] = {"none", "sigmoid", NULL};

static const Entry *find_entry(const Bundle *bundle, const char *name) {
    for (int at = 0; name && at < bundle->entry_count; at++)
        if (strcmp(bundle->entries[at].name, name) == 0) return &bundle->entries[at];
    return NULL;
}

static const char *entry_names(const Bundle *bundle) {
    const char *names = "";
    for (int at = 0; at < bundle->entry_count; at++)
        names = formatted("%s%s%s", names, at ? ", " : "", bundle->entries[at].name);
    return names;
}

const Entry *entry_named(const npuc_model *model, const char *name) {
    const Entry *entry = find_entry(model->bundle, name);
    require(entry, "request", "this model has no entry '%s', only %s", name ? name : "",
            entry_names(model->bundle));
    return entry;
}

const Entry *entry_giving(const npuc_model *model, Gives gives) {
    static const char *const OUTPUTS[] = {"", "logits", "embeddings", "scores", "rows"};
    const Entry *entry = bundle_entry(model->bundle, gives);
    require(entry, "request", "this model gives no %s: it can only %s", OUTPUTS[gives],
            entry_names(model->bundle));
    return entry;
}

int entry_longest(const Entry *entry) {
    int rows = 0;
    for EACH_PROGRAM(program, entry) rows = MAX(rows, program->rows);
    const Json *port = entry->features_port ? entry->features_port : entry->tokens_port;
    return port ? MIN(rows, port_number(port, "longest", rows)) : rows;
}

static void check_ids(const int32_t *ids, int count, int size, const char *what) {
    for (int at = 0; at < count; at++)
        require(ids[at] >= 0 && ids[at] < size, "request", "%s %d is not among the model's %d",
                what, ids[at], size);
}

static void check_features(const Entry *entry, Sample sample, int longest) {
    const Json *is_fixed = json_find(entry->features_port, "is_fixed");
    int least = is_fixed && is_fixed->number ? longest : 1;
    require(sample.features, "request", "the entry '%s' takes features, not tokens", entry->name);
    require(sample.count >= least && sample.count <= longest, "request",
            "the entry '%s' takes from %d to %d rows, not %d", entry->name, least, longest,
            sample.count);
    for (size_t at = 0; at < (size_t)sample.count * entry->width; at++)
        require(isfinite(sample.features[at]), "request", "a feature is not a finite number");
}

static void check_text(const Entry *entry, Sample sample, int longest) {
    require(sample.tokens && sample.count > 0, "request", "a text has no tokens");
    require(sample.count <= longest, "context", "a text has %d tokens, but the model takes %d",
            sample.count, longest);
    check_ids(sample.tokens, sample.count, entry->vocabulary, "token");
    if (sample.token_types && entry->token_types)
        check_ids(sample.token_types, sample.count, entry->token_types, "token type");
}

static void step_on(Stepper *stepper, const Program *program, int width, const Sample *samples,
                    int count) {
    int most = program->rows, row = 0;
    int32_t *tokens = NEW(int32_t, 4 * (size_t)most), *types = tokens + most;
    int32_t *positions = types + most, *parents = positions + most;
    const float **features = NEW(const float *, most);
    for (const Sample *sample = samples; sample < samples + count; sample++) {
        for (int at = 0; at < sample->count; at++, row++) {
            if (width) features[row] = sample->features + (size_t)at * width;
            else tokens[row] = sample->tokens[at];
            types[row] = sample->token_types ? sample->token_types[at] : 0;
            positions[row] = at;
            parents[row] = at ? row - 1 : -1;
        }
    }
    Rows rows = {row, 0, tokens, positions, parents, row, types, .features = features};
    stepper_step(stepper, program, &rows);
    release(tokens), release(features);
}

/* Does what the output port leaves to the runtime. */
static void finish(const Json *port, float *row, int size) {
    const Json *normalize = json_find(port, "normalize");
    const Json *activation = json_find(port, "activation");
    double squares = 0;
    for (int at = 0; at < size; at++) squares += (double)row[at] * row[at];
    require(isfinite(squares), "logits", "the model's results are not finite");
    double length = normalize && normalize->number ? MAX(sqrt(squares), 1e-12) : 1;
    bool is_sigmoid = activation && json_choice(activation, ACTIVATIONS);
    for (int at = 0; at < size; at++)
        row[at] = is_sigmoid ? 1 / (1 + exp(-row[at])) : row[at] / length;
}

void entry_run(npuc_model *model, const Entry *entry, const Sample *samples, int count,
               const Program *only, float *results) {
    reply_displace(model);
    int size = entry->output_size, longest = entry_longest(entry);
    require(entry->gives != GIVES_LOGITS, "request", "the entry '%s' writes text: start a reply",
            entry->name);
    require(entry->gives != GIVES_ROWS, "request", "the entry '%s' takes the images of a reply",
            entry->name);
    require(count == 0 || (count > 0 && samples && (results || !size)), "request",
            "the texts or the place for their results is NULL");
    require(count <= 1 || entry->gives != GIVES_NOTHING, "request",
            "the entry '%s' keeps the state of one text", entry->name);
    int *lengths = NEW(int, count);
    for (int at = 0; at < count; at++) {
        int most = only ? MIN(longest, only->rows) : longest;
        (entry->features_port ? check_features : check_text)(entry, samples[at], most);
        lengths[at] = samples[at].count;
    }
    const Batch *batches = plan_texts(only ? only : entry->programs,
                                      only ? 1 : entry->program_count, lengths, count);
    /* A call's limit is on its work with text. Steps free what they take, however many they are. */
    heap_use(&model->of_reply);
    model_hurry(model, true);
    for (int done = 0; done < count; done += batches[done].texts) {
        report_progress(done, count);
        require(!atomic_load(&model->is_cancelled), "request", "the call was cancelled");
        Batch batch = batches[done];
        step_on(&model->decoder.stepper, batch.program, entry->width, samples + done, batch.texts);
        for (int text = 0; size && text < batch.texts; text++) {
            float *row = results + (size_t)(done + text) * size;
            buffer_load(batch.program->output, (size_t)text * size, size, row);
            finish(entry->output_port, row, size);
        }
    }
    heap_use(&model->of_call);
    report_progress(count, count);
}

npuc_result npuc_run(npuc_model *model, const char *entry, const npuc_sample *samples, int count,
                     float *results) {
    RETURN_RESULT_OF(model,
                     entry_run(model, entry_named(model, entry), samples, count, NULL, results));
}

int npuc_result_size(const npuc_model *model, const char *name) {
    const Entry *entry = model ? find_entry(model->bundle, name) : NULL;
    return entry ? entry->output_size : 0;
}
