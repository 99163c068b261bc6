#include <string.h>

#include "host/host.h"
#include "host/requests.h"
#include "tasks/entries.h"

static Errand send(void *serve, Errand errand) {
    ((Serve *)serve)(&errand);
    require(errand.is_done, "request", "a callback failed");
    return errand;
}

static void send_line(void *serve, const char *line) { send(serve, (Errand){LOG, .line = line}); }

static void send_progress(void *serve, int done, int total) {
    send(serve, (Errand){PROGRESS, .done = done, .total = total});
}

static void ask_for_mask(void *serve, const int32_t *reply, int count, uint32_t *allowed) {
    send(serve, (Errand){FILL_MASK, .text = {reply, count}, .allowed = allowed});
}

static void run_graph(const Instruction *call) {
    const Bundle *bundle = call->graph->state;
    Errand errand = *(const Errand *)call->binding;
    errand.rows = bundle->wanted, errand.of_draft = bundle->is_draft;
    send(attempt_under_way()->listener->user, errand); /* that of the conversation whose step it is */
}

/* A graph that takes rows in batches is handed all of them, so that the twin can read its weights
 * once for all the batches. */
static void lend_graphs(Bundle *bundle) {
    for EVERY_PROGRAM(program, bundle) {
        for EACH_INSTRUCTION(call, program) {
            if (call->op != OP_CALL || !call->graph->on_npu) continue;
            Errand errand = {RUN_GRAPH, .step = program - bundle->all_programs,
                             .instruction = call - program->instructions};
            call->binding = copy_of(&errand, 1, sizeof errand);
            call->batch = 0, call->ports = call->buffers;
            call->graph->run = run_graph, call->graph->state = bundle;
            call->graph->port_bytes = NULL;
        }
    }
}

static npuc_options served_by(Serve *serve) {
    npuc_options options = npuc_default_options();
    options.progress = send_progress, options.log = send_line, options.user = (void *)serve;
    return options;
}

npuc_result npuc_host_open(const char *folder, const char *receipts, const char *cpu_table,
                           const char *kernels, int threads, Serve *serve, npuc_model **model) {
    npuc_options options = served_by(serve);
    options.receipts = receipts, options.cpu_table = cpu_table;
    options.kernels = kernels, options.threads = threads;
    return model_open(folder, &options, lend_graphs, model);
}

npuc_result npuc_host_converse(const npuc_model *model, Serve *serve, npuc_model **conversation) {
    npuc_options options = served_by(serve);
    return npuc_open_conversation(model, &options, conversation);
}

void *npuc_host_buffer(const npuc_model *model, bool of_draft, int step, int slot) {
    return (of_draft ? model->bundle->draft : model->bundle)->all_programs[step].buffers[slot].data;
}

typedef struct {
    Drafter drafter;
    void *serve;
} LentDrafter;

static void ask_for_draft(Drafter *drafter, Text text, int rows, Draft *draft) {
    Errand errand = {FILL_DRAFT, .rows = rows, .text = text, .draft = draft};
    drafter->gives_chances = send(((LentDrafter *)drafter)->serve, errand).gives_chances;
}

static void show_step(Drafter *drafter, Text text, const Draft *checked, Logits *logits) {
    (void)logits;
    send(((LentDrafter *)drafter)->serve,
         (Errand){OBSERVE, .text = text, .draft = (Draft *)checked,
                  .gives_chances = drafter->gives_chances});
}

static Drafter *lend_drafter(const npuc_model *model, const npuc_settings *settings) {
    (void)settings;
    LentDrafter lent = {{ask_for_draft, show_step, false, NULL}, model->listener.user};
    return copy_of(&lent, 1, sizeof lent);
}

static void reply(npuc_model *model, const char *text, bool lends_drafter, const npuc_image *images,
                  int image_count) {
    Json request = request_parse(text, strlen(text));
    npuc_settings settings = npuc_default_settings();
    Text prompt = request_reply(&request, &settings);
    if (request_has(&request, "masked")) settings.mask = ask_for_mask;
    settings.images = images, settings.image_count = image_count;
    settings.user = model->listener.user;
    reply_to_tokens(model, prompt, &settings, lends_drafter ? lend_drafter : built_in_drafter);
}

npuc_result npuc_host_reply(npuc_model *model, const char *request, bool lends_drafter,
                            const npuc_image *images, int image_count) {
    RETURN_RESULT_OF(model, reply(model, request, lends_drafter, images, image_count));
}

static void run(npuc_model *model, const char *text, const float *features, int step,
                float *results) {
    Json request = request_parse(text, strlen(text));
    const Entry *entry = entry_named(model, json_string(json_member(&request, "entry")));
    int count, place = step - (entry->programs - model->bundle->all_programs);
    require(step < 0 || (place >= 0 && place < entry->program_count), "request",
            "that step is not one of %s", entry->name);
    Sample *samples = request_samples(&request, &count);
    for (Sample *sample = samples; sample < samples + count; sample++)
        if (!sample->tokens && features)
            sample->features = features, features += (size_t)sample->count * entry->width;
    entry_run(model, entry, samples, count, step < 0 ? NULL : entry->programs + place, results);
}

npuc_result npuc_host_run(npuc_model *model, const char *request, const float *features, int step,
                          float *results) {
    RETURN_RESULT_OF(model, run(model, request, features, step, results));
}
