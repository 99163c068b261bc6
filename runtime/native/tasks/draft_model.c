/* The tree is grown by its chances, as retrieval's is. A pass of the draft model then predicts what
 * follows those of its rows that promise most, and it is grown again, until a pass would not pay.
 *
 * Only certain tokens enter the draft's cache, so each pass runs its rows' ancestors again. That
 * costs the NPU nothing, and works for rings and recurrent state, which cannot take a guess back.
 *
 * A prediction head is a draft model that also takes, with each token, the hidden row of the token
 * before it: the large model's for the text, and its own for guesses. */
#include "tasks/draft_model.h"

#include <math.h>
#include <string.h>

#include "core/planning.h"
#include "system/report.h"

enum { MOST_NODES = 64, NO_NODE = -1 };
/* The draft's reading of a prompt must pay within so many steps. */
enum { LONGEST_OUTLOOK = 100, USUAL_EDIT = 16 };

/* Fitted to SmolLM2. A greedy model follows its draft as if that were sampled at GREEDY_SPREAD. */
static const double GREEDY_SPREAD = 0.8, SPREAD_A_DEGREE = 0.75, TRUST = 0.95;
/* What a prediction is expected to gain, over the chance that its first choice is right. */
static const double GAIN = 1.2;
/* The record starts as if from so many first choices, which were this often right. */
static const double PRIOR_TRIES = 3, PRIOR_CHANCE = 0.7, PRIOR_HONESTY = 4;
/* How much of it is kept at each try, and at each step without one, so that tries come again. */
static const double MEMORY = 0.97, MEMORY_AT_REST = 0.99;

struct DraftModel {
    Stepper stepper, *model;
    const Decoder *decoder;
    int vocabulary; /* that it takes */
    int width;      /* of a head's hidden rows, or 0 */
    int32_t *text;  /* its cache holds the first `stepper.cached` of these */
    /* For one step's rows. */
    int32_t *tokens, *positions, *parents;
    int *in_order;
    const float **features;
    float *hidden;
};

/* A guess, or the text's last token, after which the draft model has made a prediction. */
typedef struct {
    int token, parent;
    double claimed; /* for its first choice, before the record corrected that */
    Prediction prediction;
    float *hidden;
} Node;

typedef struct {
    Drafter drafter, *retrieval;
    DraftModel *model;
    double spread;
    int known; /* the length of the text that the nodes follow */
    Node nodes[MOST_NODES];
    int node_count;
    double tries, right, claimed; /* of recent first choices */
    /* With recurrent state, right guesses wait for the next step to enter the large model's cache.
     * These are their hidden rows, which were those of the last step from `first_guess` on. */
    float *waiting;
    int first_guess;
} ModelDrafter;

/* The rows of one pass: the end of the text, then `path`, which are rows of the draft. */
typedef struct {
    int lag, count, most, path[MOST_NODES];
    double gain;
} Pass;

static const Cache *hidden_cache(const Bundle *bundle) {
    for EACH_CACHE(cache, bundle)
        if (cache->holds_hidden) return cache;
    return NULL;
}

static int hidden_width(const Bundle *bundle) {
    const Cache *cache = hidden_cache(bundle);
    if (!cache || cache->token_axis != 1 || cache->forgets) return 0;
    const Buffer *rows = &cache->buffer;
    return rows->shape[0] == 1 && buffer_holds_reals(rows) ? rows->shape[2] : 0;
}

/* What the last step proposed for that cache. */
static const Buffer *hidden_rows(const Stepper *stepper) {
    for EACH_INSTRUCTION(write, stepper->last)
        if (write->op == OP_CACHE_WRITE && write->cache == hidden_cache(stepper->bundle))
            return write->buffers[0];
    fail("damaged", "the step %s keeps no hidden rows", stepper->last->name);
}

void draft_model_check(const Bundle *draft, const Bundle *model) {
    require_sound(draft->identity == bundle_checksum(model, DRAFT_MANIFEST),
                  "%s does not match its checksum", DRAFT_MANIFEST);
    const Entry *entry = bundle_entry(draft, GIVES_LOGITS);
    require_sound(entry && draft->context == model->context && entry->vocabulary &&
                      draft->vocabulary <= model->vocabulary,
                  "the draft model does not go with the model");
    int width = entry->part_width;
    require_sound(!entry->parts || (entry->parts == 1 && width && hidden_width(draft) == width &&
                                    hidden_width(model) == width),
                  "the prediction head does not take the model's hidden rows");
}

DraftModel *draft_model_open(Bundle *draft, Decoder *decoder) {
    const Entry *entry = bundle_entry(draft, GIVES_LOGITS);
    int most = 0, width = entry->parts ? entry->part_width : 0;
    for EACH_PROGRAM(program, draft) most = MAX(most, program->rows);
    DraftModel *self = NEW(DraftModel, 1);
    *self = (DraftModel){
        stepper_open(draft), &decoder->stepper, decoder, entry->vocabulary, width,
        .text = NEW(int32_t, draft->context),
        .tokens = NEW(int32_t, most),
        .positions = NEW(int32_t, most),
        .parents = NEW(int32_t, most),
        .in_order = NEW(int, most),
        .features = NEW(const float *, most),
        .hidden = NEW(float, (size_t)most * width),
    };
    for (int row = 0; row < most; row++) self->in_order[row] = row;
    return self;
}

/* ---- Running it ---- */

/* A head's row i has the text's token i + 1. */
static Text as_read(const DraftModel *model, Text text) {
    return model->width ? (Text){text.tokens + 1, text.count - 1} : text;
}

static void put_row(DraftModel *model, int row, int token, int parent, const float *hidden) {
    model->tokens[row] = token < model->vocabulary ? token : 0;
    model->parents[row] = parent;
    model->positions[row] = parent < 0 ? model->stepper.cached : model->positions[parent] + 1;
    model->features[row] = hidden;
}

static const float *hidden_at(const ModelDrafter *self, int position, int row) {
    DraftModel *model = self->model;
    size_t width = model->width;
    if (!width) return NULL;
    int cached = model->model->cached;
    if (position >= cached) return self->waiting + (position - cached) * width;
    stepper_enter(model->model);
    float *hidden = model->hidden + row * width;
    buffer_load(&hidden_cache(model->model->bundle)->buffer, position * width, width, hidden);
    return hidden;
}

static void put_text(const ModelDrafter *self, Text text, int count) {
    DraftModel *model = self->model;
    for (int row = 0, at = model->stepper.cached; row < count; row++, at++) {
        model->text[at] = text.tokens[at];
        put_row(model, row, text.tokens[at], row - 1, hidden_at(self, at, row));
    }
}

/* The first `certain` rows stay in its cache. */
static void run(DraftModel *model, const Program *program, int count, int certain,
                int first_wanted) {
    Rows rows = {count, first_wanted, model->tokens, model->positions, model->parents, certain,
                 .features = model->features};
    stepper_step(&model->stepper, program, &rows);
    if (certain) stepper_commit(&model->stepper, model->in_order, certain);
    report("drafted %d %d", (int)(program - model->stepper.bundle->all_programs), count);
}

/* Keeps what its cache shares with the text, but for the last token. */
static void rewind_to(DraftModel *model, Text text) {
    int shared = 0, most = MIN(model->stepper.cached, text.count - 1);
    while (shared < most && model->text[shared] == text.tokens[shared]) shared++;
    stepper_rewind(&model->stepper, shared);
    stepper_expect(&model->stepper, text.count);
}

/* All of the text but its last token. False if it was cancelled first. */
static bool read_text(const ModelDrafter *self, Text text) {
    Stepper *stepper = &self->model->stepper;
    int kept = stepper->cached, end = text.count - 1, settled = end - USUAL_EDIT;
    Move *moves = plan_prefill(stepper->bundle, kept, end - kept);
    while (stepper->cached < end && !atomic_load(self->model->decoder->is_cancelled)) {
        Move move = moves[stepper->cached - kept];
        if (stepper->cached <= settled && settled < stepper->cached + move.rows)
            stepper_take_snapshot(stepper);
        put_text(self, text, move.rows);
        run(self->model, move.program, move.rows, move.rows, move.rows);
    }
    release(moves);
    return stepper->cached == end;
}

/* ---- Its predictions, and their record ---- */

static int child_of(const ModelDrafter *self, int parent, int token) {
    for (int node = parent + 1; parent != NO_NODE && node < self->node_count; node++)
        if (self->nodes[node].parent == parent && self->nodes[node].token == token) return node;
    return NO_NODE;
}

static int node_of(const ModelDrafter *self, const Draft *draft, int row) {
    if (!row) return self->node_count ? 0 : NO_NODE;
    return child_of(self, node_of(self, draft, draft->parents[row]), draft->tokens[row]);
}

static const Prediction *prediction_after(const Drafter *drafter, const Draft *draft, int row) {
    const ModelDrafter *self = (const ModelDrafter *)drafter;
    int node = node_of(self, draft, row);
    return node == NO_NODE ? NULL : &self->nodes[node].prediction;
}

/* Chances shrink if first choices have been right less often than they claimed. If they have been
 * wrong less often, the first choice takes what the others lose. */
static void correct(const ModelDrafter *self, Prediction *made) {
    double hits = (self->right + PRIOR_HONESTY) / (self->claimed + PRIOR_HONESTY);
    double misses = (self->tries - self->right + PRIOR_HONESTY) /
                    (self->tries - self->claimed + PRIOR_HONESTY);
    for (int at = 0; at < made->count; at++) made->next[at].weight *= TRUST * MIN(hits, misses);
    if (misses < 1) made->next[0].weight += 1 - misses;
}

static void add_node(ModelDrafter *self, int token, int parent, int row, int first_wanted) {
    DraftModel *model = self->model;
    Node *node = &self->nodes[self->node_count++];
    logits_turn_to(&model->stepper.logits, row - first_wanted, NULL);
    node->token = token, node->parent = parent;
    node->prediction = predict(&model->stepper.logits, self->spread, MOST_PREDICTED);
    node->claimed = TRUST * node->prediction.next[0].weight;
    correct(self, &node->prediction);
    size_t width = model->width;
    if (width) buffer_load(hidden_rows(&model->stepper), row * width, width, node->hidden);
}

/* Scores the predictions that the text has now gone through. */
static void move_on(ModelDrafter *self, Text text) {
    int node = self->node_count ? 0 : NO_NODE;
    double kept = self->node_count ? 1 : MEMORY_AT_REST;
    self->tries *= kept, self->right *= kept, self->claimed *= kept;
    for (int at = self->known; node != NO_NODE && at < text.count; at++) {
        const Node *made = &self->nodes[node];
        self->tries = MEMORY * self->tries + 1;
        self->right = MEMORY * self->right + (made->prediction.next[0].token == text.tokens[at]);
        self->claimed = MEMORY * self->claimed + made->claimed;
        node = child_of(self, node, text.tokens[at]);
    }
    self->known = text.count, self->node_count = 0;
}

/* ---- Choosing a pass ---- */

/* The tokens that a prediction after this row should add, over the guesses that are there now. */
static double gain_after(const ModelDrafter *self, const Draft *draft, int row, Outlook outlook) {
    double accuracy = (self->right + PRIOR_TRIES * PRIOR_CHANCE) / (self->tries + PRIOR_TRIES);
    double gain = draft->chances[row] * GAIN * accuracy - outlook.row_price;
    for (int child = row + 1; child < draft->count; child++)
        if (draft->parents[child] == row) gain -= MAX(0, draft->chances[child] - outlook.row_price);
    return gain;
}

static double pass_cost(const ModelDrafter *self, const Pass *pass) {
    const Stepper *stepper = &self->model->stepper;
    return step_cost(stepper, MAX(1, pass->lag + pass->count));
}

static int place_in(const Pass *pass, int row) {
    for (int at = 0; at < pass->count; at++)
        if (pass->path[at] == row) return at;
    return -1;
}

/* Adds a row after its ancestors. False if the pass cannot take them. */
static bool take_in(const ModelDrafter *self, Pass *pass, const Draft *draft, int row) {
    if (!row || place_in(pass, row) >= 0) return true;
    int parent = draft->parents[row];
    if (self->model->width && node_of(self, draft, parent) == NO_NODE) return false;
    if (!take_in(self, pass, draft, parent) || pass->count == pass->most) return false;
    bool is_in_line = parent == (pass->count ? pass->path[pass->count - 1] : 0);
    pass->path[pass->count++] = row;
    return is_in_line || !self->model->stepper.bundle->has_state;
}

static Pass choose_pass(const ModelDrafter *self, Text text, const Draft *draft, Outlook outlook) {
    const Stepper *stepper = &self->model->stepper;
    Pass pass = {.lag = text.count - stepper->cached};
    pass.most = MIN(room_to_verify(stepper) - pass.lag, MOST_NODES - 1 - self->node_count);
    for (int row = 0; row < draft->count && pass.most >= 0; row++) {
        double gain = gain_after(self, draft, row, outlook);
        Pass wider = pass;
        if (gain <= 0 || node_of(self, draft, row) != NO_NODE) continue;
        if (!take_in(self, &wider, draft, row)) continue;
        wider.gain += gain;
        if (gain > outlook.rate * (pass_cost(self, &wider) - pass_cost(self, &pass))) pass = wider;
    }
    return pass;
}

/* The rows that have no prediction yet go last, since only they want logits. */
static void run_pass(ModelDrafter *self, Text text, const Draft *draft, const Pass *pass) {
    DraftModel *model = self->model;
    Pass sorted = {.lag = pass->lag};
    for (int at = 0; at < pass->count; at++)
        if (node_of(self, draft, pass->path[at]) != NO_NODE)
            sorted.path[sorted.count++] = pass->path[at];
    int old = sorted.count, lag = pass->lag, first_wanted = lag ? lag - 1 : old;
    for (int at = 0; at < pass->count; at++)
        if (place_in(&sorted, pass->path[at]) < 0) sorted.path[sorted.count++] = pass->path[at];

    put_text(self, text, lag);
    for (int at = 0; at < sorted.count; at++) {
        int row = sorted.path[at], parent = draft->parents[row];
        float *hidden = model->width ? self->nodes[node_of(self, draft, parent)].hidden : NULL;
        put_row(model, lag + at, draft->tokens[row], lag + place_in(&sorted, parent), hidden);
    }
    int count = lag + sorted.count;
    const Program *program = cheapest(model->stepper.bundle, model->stepper.cached, count);
    run(model, program, count, lag, first_wanted);
    if (lag) add_node(self, draft->tokens[0], NO_NODE, first_wanted, first_wanted);
    for (int at = old; at < sorted.count; at++) {
        int row = sorted.path[at], parent = node_of(self, draft, draft->parents[row]);
        add_node(self, draft->tokens[row], parent, lag + at, first_wanted);
    }
}

/* Whether drafts should win back the time that it takes to read so many tokens. */
static bool is_worth_reading(const ModelDrafter *self, int tokens, const Draft *draft,
                             Outlook outlook) {
    const Stepper *stepper = &self->model->stepper;
    double a_token = INFINITY;
    for EACH_PROGRAM(program, stepper->bundle)
        a_token = MIN(a_token, program_cost(program, program->rows) / program->rows);
    double a_step = gain_after(self, draft, 0, outlook) - outlook.rate * step_cost(stepper, 1);
    return a_step * MIN(outlook.most_tokens / 2, LONGEST_OUTLOOK) > outlook.rate * a_token * tokens;
}

static double improve(Drafter *drafter, Text text, const Draft *draft, Outlook outlook) {
    ModelDrafter *self = (ModelDrafter *)drafter;
    Stepper *stepper = &self->model->stepper;
    text = as_read(self->model, text);
    if (!self->node_count) {
        rewind_to(self->model, text);
        int lag = text.count - stepper->cached;
        if (lag > room_to_verify(stepper) &&
            !(is_worth_reading(self, lag, draft, outlook) && read_text(self, text)))
            return 0;
    }
    Pass pass = choose_pass(self, text, draft, outlook);
    double cost = pass_cost(self, &pass);
    if (pass.gain <= outlook.rate * cost) return 0;
    run_pass(self, text, draft, &pass);
    return cost;
}

static void propose(Drafter *drafter, Text text, int rows, Draft *draft) {
    ModelDrafter *self = (ModelDrafter *)drafter;
    /* It keeps no more of an earlier reply than the large model did, which knows what else its
     * cache was made under, and how much of another's prompt may show in the time. */
    int reused = self->model->decoder->reused - (self->model->width > 0);
    if (!self->known) stepper_rewind(&self->model->stepper, MAX(reused, 0));
    if (text.count != self->known) move_on(self, text);
    self->first_guess = text.count - self->model->model->cached;
    retrieval_grow(self->retrieval, text, rows, draft, prediction_after, drafter);
}

/* Retrieval reads the large model's logits only while it drafts alone. */
static void observe(Drafter *drafter, Text text, const Draft *checked, Logits *logits) {
    ModelDrafter *self = (ModelDrafter *)drafter;
    if (!self->node_count) self->retrieval->observe(self->retrieval, text, checked, logits);
    const Stepper *model = self->model->model;
    size_t width = self->model->width;
    if (width && model->bundle->has_state)
        buffer_load(hidden_rows(model), self->first_guess * width, (checked->count - 1) * width,
                    self->waiting);
}

Drafter *draft_model_drafter(DraftModel *model, double temperature) {
    ModelDrafter *self = NEW(ModelDrafter, 1);
    self->drafter = (Drafter){propose, observe, .gives_chances = true, .improve = improve};
    self->retrieval = retrieval_create(), self->model = model;
    self->spread = hypot(GREEDY_SPREAD, SPREAD_A_DEGREE * temperature);
    int most = 0;
    for EACH_PROGRAM(program, model->model->bundle)
        if (program->kind == VERIFY) most = MAX(most, program->rows);
    self->waiting = NEW(float, (size_t)most * model->width);
    for (int node = 0; node < MOST_NODES; node++)
        self->nodes[node].hidden = NEW(float, model->width);
    return &self->drafter;
}
