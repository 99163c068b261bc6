#include <string.h>

#include "core/planning.h"
#include "host/host.h"
#include "tasks/model.h"

/* The decoder no longer knows what the cache holds. */
static Stepper *borrow_stepper(npuc_model *model) {
    reply_displace(model);
    model->decoder.known = 0;
    stepper_enter(&model->decoder.stepper);
    return &model->decoder.stepper;
}

static void step_by(npuc_model *model, int step, Rows rows, const int32_t *places,
                    const float *added) {
    Stepper *stepper = borrow_stepper(model);
    const Bundle *bundle = model->bundle;
    require(rows.count > 0, "request", "a step needs a token");
    const Program *program =
        step < 0 ? cheapest(bundle, stepper->cached, rows.count) : &bundle->all_programs[step];
    bool fits = program && program_fits(program, stepper->cached, rows.count);
    require(fits && program->kind != ENCODE, "request",
            "no step takes %d tokens after %d cached ones", rows.count, stepper->cached);
    for (int row = 0; row < rows.count; row++) {
        require(rows.parents[row] >= -1 && rows.parents[row] < row, "request",
                "a row's parent does not come before it");
        require(!bundle->has_state || rows.parents[row] == row - 1, "request",
                "a model with recurrent state takes tokens in one line, not a tree");
    }
    const Entry *entry = bundle_entry(bundle, GIVES_LOGITS);
    const float **lines = NEW(const float *, rows.count);
    for (size_t row = 0; added && row < (size_t)rows.count; row++)
        lines[row] = added + row * entry->parts * entry->part_width;
    for (int place = 0; places && place < PLACES; place++)
        rows.places[place] = places + place * rows.count;
    rows.features = lines;
    stepper->reports_calls = true;
    stepper_step(stepper, program, &rows);
}

npuc_result npuc_host_step(npuc_model *model, int step, const int32_t *tokens,
                           const int32_t *positions, const int32_t *parents, int count,
                           int first_wanted, const int32_t *places, const float *added) {
    Rows rows = {count, first_wanted, tokens, positions, parents, .kept = count};
    RETURN_RESULT_OF(model, step_by(model, step, rows, places, added));
}

static void see(npuc_model *model, int step, const float *features, const int32_t (*places)[2],
                int count, float *added) {
    const Entry *tower = tower_of(model->bundle);
    int place = step - (tower->programs - model->bundle->all_programs);
    require(step < 0 || (place >= 0 && place < tower->program_count), "request",
            "that step is not one of %s", tower->name);
    reply_displace(model);
    model->decoder.stepper.reports_calls = true;
    tower_run(&model->decoder.stepper, step < 0 ? NULL : tower->programs + place, features, places,
              count, added);
}

npuc_result npuc_host_see(npuc_model *model, int step, const float *features,
                          const int32_t (*places)[2], int count, float *added) {
    RETURN_RESULT_OF(model, see(model, step, features, places, count, added));
}

static void commit(npuc_model *model, const int *rows, int count) {
    Stepper *stepper = borrow_stepper(model);
    require(stepper->last && count > 0, "request", "there are no rows to keep");
    require(stepper->cached + count <= model->bundle->context, "request",
            "the cache holds only %d tokens", model->bundle->context);
    for (int at = 0; at < count; at++)
        require(rows[at] > (at ? rows[at - 1] : -1) && rows[at] < stepper->last->rows, "request",
                "the rows to keep must be the last step's, in order");
    stepper_commit(stepper, rows, count);
}

npuc_result npuc_host_commit(npuc_model *model, const int *rows, int count) {
    RETURN_RESULT_OF(model, commit(model, rows, count));
}

npuc_result npuc_host_rewind(npuc_model *model, int tokens) {
    RETURN_RESULT_OF(model, stepper_rewind(borrow_stepper(model), MAX(tokens, 0)));
}

npuc_result npuc_host_expect(npuc_model *model, int tokens) {
    RETURN_RESULT_OF(model, stepper_expect(borrow_stepper(model), tokens));
}

static void adapt(npuc_model *model, const char *adapter, double strength) {
    Stepper *stepper = borrow_stepper(model);
    adapter_choose(&stepper->adapter, model->bundle, adapter, strength, &model->lasting);
    stepper_rewind(stepper, 0);
    adapter_apply(stepper->adapter, model->bundle);
}

npuc_result npuc_host_adapt(npuc_model *model, const char *adapter, double strength) {
    RETURN_RESULT_OF(model, adapt(model, adapter, strength));
}

int npuc_host_cached(const npuc_model *model) { return model->decoder.stepper.cached; }

void npuc_host_logits(const npuc_model *model, float *reals) {
    const Stepper *stepper = &model->decoder.stepper;
    size_t size = stepper->logits.vocabulary;
    buffer_load(stepper->logits.buffer, stepper->logits.first_row * size,
                model->bundle->wanted * size, reals);
}

static void copy_entries(Stepper *stepper, const char *name, void *entries) {
    stepper_enter(stepper);
    for EACH_CACHE(cache, stepper->bundle)
        if (strcmp(cache->name, name) == 0)
            cache_transfer(cache, stepper->cached, copy_out, &entries);
}

npuc_result npuc_host_entries(npuc_model *model, const char *name, void *entries) {
    RETURN_RESULT_OF(model, copy_entries(&model->decoder.stepper, name, entries));
}

static Bundle outlined(const Outline *steps, int count) {
    Bundle bundle = {.programs = NEW(Program, count), .program_count = count};
    for (int at = 0; at < count; at++) {
        Outline step = steps[at];
        bundle.programs[at] = (Program){.kind = step.kind, .rows = step.rows, .past = step.past,
                                        .context = step.context, .on_npu = step.on_npu,
                                        .costs = step.costs, .cost_count = step.cost_count};
    }
    return bundle;
}

static int choose(Bundle bundle, int cached, int rows) {
    const Program *program = cheapest(&bundle, cached, rows);
    return program ? program - bundle.programs : -1;
}

npuc_result npuc_host_cheapest(const Outline *steps, int step_count, int cached, int rows,
                               int *step) {
    RETURN_RESULT_ALONE(*step = choose(outlined(steps, step_count), cached, rows));
}

static void plan(Bundle bundle, int cached, int count, int (*numbers)[2]) {
    const Move *moves = plan_prefill(&bundle, cached, count);
    for (int done = 0; done < count; done += moves[done].rows) {
        numbers[done][0] = moves[done].program - bundle.programs;
        numbers[done][1] = moves[done].rows;
    }
}

npuc_result npuc_host_plan(const Outline *steps, int step_count, int cached, int count,
                           int (*moves)[2]) {
    RETURN_RESULT_ALONE(plan(outlined(steps, step_count), cached, count, moves));
}

int npuc_host_before_stop(const char *text, int length, const char *const *stops,
                          const int *lengths, int count, bool *has_stopped) {
    Bytes listed[count + 1];
    for (int at = 0; at < count; at++) listed[at] = (Bytes){(char *)stops[at], lengths[at]};
    return before_stop((Bytes){(char *)text, length}, listed, count, has_stopped);
}
