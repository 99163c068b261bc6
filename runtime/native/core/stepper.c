#include "core/stepper.h"

#include <math.h>
#include <string.h>

#include "system/report.h"

static const float FLOAT_MASK = -16384.0f;

static size_t snapshot_bytes(const Bundle *bundle, int tokens) {
    size_t bytes = 0;
    for EACH_CACHE(cache, bundle) bytes += cache->forgets ? cache_bytes(cache, tokens) : 0;
    return bytes;
}

Stepper stepper_open(Bundle *bundle) {
    Stepper stepper = {bundle, seat_open(bundle), .logits = logits_open(bundle->vocabulary)};
    size_t bytes = snapshot_bytes(bundle, bundle->context);
    for (int at = 0; bytes && at < 2; at++) stepper.snapshots[at].data = NEW(uint8_t, bytes);
    return stepper;
}

void stepper_enter(Stepper *stepper) {
    turn_take(stepper->bundle->queue);
    if (seat_take(stepper->seat, &stepper->cached)) stepper->last = NULL;
}

static void write_list(Buffer *buffer, const int32_t *values, int count, int32_t filler) {
    for (int at = 0; at < buffer->shape[0]; at++)
        ((int32_t *)buffer->data)[at] = at < count ? values[at] : filler;
}

static void write_features(const Buffer *buffer, const Rows *rows) {
    size_t width = buffer->shape[1], used = rows->count * width;
    for (size_t at = 0; at < used; at++)
        buffer_store(buffer, at, rows->features[at / width][at % width]);
    buffer_fill(buffer, used, buffer->shape[0] * width - used, 0);
}

/* A step with no image in it pays only for the fill. */
static void write_added(const Buffer *buffer, const Rows *rows, int part) {
    size_t width = buffer->shape[1];
    buffer_fill(buffer, 0, buffer->shape[0] * width, 0);
    for (int row = 0; rows->features && row < rows->count; row++)
        for (size_t at = 0; rows->features[row] && at < width; at++)
            buffer_store(buffer, row * width + at, rows->features[row][part * width + at]);
}

static void write_place(Buffer *buffer, const Rows *rows, Place place, bool encodes) {
    write_list(buffer, rows->places[place], rows->places[place] ? rows->count : 0, 0);
    int32_t *values = (int32_t *)buffer->data;
    for (int row = 0; row < rows->count; row++) {
        if (place != PLACE_AHEAD) values[row] += encodes ? 0 : rows->positions[row];
        else
            require(values[row] >= 0 && values[row] < rows->count - row, "request",
                    "a step ends within an image whose tokens attend to each other");
    }
}

/* Hides the token that a row's parent was the last to see within the window. */
static void hide_oldest(const Buffer *mask, const Rows *rows, int row, int cached, int window) {
    size_t line = (size_t)row * mask->shape[1], first_new = mask->shape[1] - mask->shape[0];
    float hidden = mask->is_quantized ? -INFINITY : FLOAT_MASK;
    int back = 0;
    for (; back < window && rows->parents[row] >= 0; back++) row = rows->parents[row];
    int oldest = cached + back - window;
    if (back == window) buffer_store(mask, line + first_new + row, hidden);
    else if (oldest >= 0) buffer_store(mask, line + oldest % window, hidden);
}

/* A row sees the cache, its ancestors and itself. A spare row sees only itself. */
static void write_mask(const Buffer *mask, const Rows *rows, int cached, int window) {
    size_t width = mask->shape[1], first_new = width - mask->shape[0];
    buffer_fill(mask, 0, mask->shape[0] * width, mask->is_quantized ? -INFINITY : FLOAT_MASK);
    for (int row = 0; row < mask->shape[0]; row++) {
        uint8_t *line = mask->data + row * mask->row_bytes;
        if (row < rows->count && rows->parents[row] >= 0)
            memcpy(line, mask->data + rows->parents[row] * mask->row_bytes, mask->row_bytes);
        else if (row < rows->count)
            buffer_fill(mask, row * width, window ? MIN(cached, window) : cached, 0);
        if (row < rows->count && window) hide_oldest(mask, rows, row, cached, window);
        buffer_store(mask, row * width + first_new + row, 0);
    }
}

static void see_ahead(const Buffer *mask, const Rows *rows, const int32_t *ahead) {
    size_t width = mask->shape[1], first_new = width - mask->shape[0];
    for (int row = 0; row < rows->count; row++)
        if (ahead[row] > 0)
            buffer_fill(mask, row * width + first_new + row + 1,
                        MIN(ahead[row], rows->count - 1 - row), 0);
}

/* Where the text that starts at this row ends. */
static int end_of_text(const Rows *rows, int first) {
    int end = first + 1;
    while (end < rows->count && rows->parents[end] >= 0) end++;
    return end;
}

static int count_texts(const Rows *rows) {
    int count = 0;
    for (int first = 0; first < rows->count; first = end_of_text(rows, first)) count++;
    return count;
}

/* A row sees all of its own text, or else the filled part of a request's cache. */
static void write_whole_mask(const Buffer *mask, const Rows *rows, const Cache *cache) {
    size_t width = mask->shape[1];
    buffer_fill(mask, 0, mask->shape[0] * width, mask->is_quantized ? -INFINITY : FLOAT_MASK);
    for (int first = 0, end; first < mask->shape[0]; first = end) {
        end = end_of_text(rows, first);
        int start = cache ? 0 : first, count = cache ? cache->filled : end - first;
        for (int row = first; row < end; row++) buffer_fill(mask, row * width + start, count, 0);
    }
}

static void pool_texts(const Instruction *pool, const Rows *rows) {
    size_t width = pool->buffers[0]->shape[1], written = 0;
    float *sums = pool->sums, *next = sums + width;
    bool takes_max = pool->pooling == POOL_MAX;
    for (int first = 0, end; first < rows->count; first = end) {
        end = end_of_text(rows, first);
        int from = pool->pooling == POOL_LAST ? end - 1 : first;
        int count = pool->pooling == POOL_FIRST ? 1 : end - from;
        buffer_load(pool->buffers[0], from * width, width, sums);
        for (int row = from + 1; row < from + count; row++) {
            buffer_load(pool->buffers[0], row * width, width, next);
            for (size_t at = 0; at < width; at++)
                sums[at] = takes_max ? MAX(sums[at], next[at]) : sums[at] + next[at];
        }
        for (size_t at = 0; at < width; at++)
            buffer_store(pool->buffers[1], written++, sums[at] / (takes_max ? 1 : count));
    }
}

static void write_request_state(Stepper *stepper, const Instruction *write, const Rows *rows) {
    require(count_texts(rows) == 1, "request", "the state %s holds one text", write->cache->name);
    require_sound(rows->count <= write->cache->capacity, "%s is too short", write->cache->name);
    int *in_order = NEW(int, rows->count);
    for (int row = 0; row < rows->count; row++) in_order[row] = row;
    cache_append(write->cache, 0, write->buffers[0], in_order, rows->count);
    release(in_order);
    write->cache->filled = rows->count;
    stepper_rewind(stepper, 0);
}

/* A sequence is long or short as a whole, and so is each text of an ENCODE step. */
static void write_rotations(const Stepper *stepper, const Instruction *table, const Rows *rows,
                            bool encodes) {
    const int32_t *positions = (const int32_t *)table->buffers[0]->data;
    const Buffer *cosines = table->buffers[table->inputs];
    const Buffer *sines = table->buffers[table->inputs + 1];
    int limit = table->long_frequencies ? stepper->bundle->limit : INT32_MAX;
    bool is_long = table->long_frequencies && stepper->is_long;
    size_t at = 0;
    for (int row = 0, end = 0; row < cosines->shape[0]; row++) {
        if (encodes && row == end) is_long = (end = end_of_text(rows, row)) - row > limit;
        require(is_long || positions[row] < limit, "request",
                "a text of more than %d tokens must be read from its start as a long one", limit);
        const float *frequencies = is_long ? table->long_frequencies : table->frequencies;
        for (int pair = 0; pair < cosines->shape[1]; pair++, at++) {
            /* The angle is a float32 product, because that is what models were trained with. */
            const Buffer *axis = table->buffers[table->axes[pair]];
            float angle = ((const int32_t *)axis->data)[row] * frequencies[pair];
            require_sound(isfinite(angle), "a RoPE frequency is too large");
            buffer_store(cosines, at, cos(angle));
            buffer_store(sines, at, sin(angle));
        }
    }
}

static void call_graph(const Stepper *stepper, const Instruction *call) {
    if (stepper->reports_calls) report("call %s", call->graph->name);
    call->graph->run(call);
}

/* Passes the wanted rows through a graph, `batch` at a time. */
static void call_by_rows(const Stepper *stepper, const Instruction *call, int wanted) {
    for (int first = 0; first < wanted; first += call->batch) {
        int count = MIN(call->batch, wanted - first);
        for (int port = 0; port < call->inputs; port++) {
            const Buffer *input = call->buffers[port];
            memcpy(call->ports[port]->data, input->data + first * input->row_bytes,
                   count * input->row_bytes);
        }
        call_graph(stepper, call);
        for (int port = call->inputs; port < call->count; port++) {
            const Buffer *output = call->buffers[port];
            memcpy(output->data + first * output->row_bytes, call->ports[port]->data,
                   count * output->row_bytes);
        }
    }
}

static void execute(Stepper *stepper, const Instruction *instruction, const Rows *rows,
                    bool encodes) {
    int cached = encodes ? 0 : stepper->cached, wanted = stepper->bundle->wanted;
    Buffer *const *buffers = instruction->buffers;
    switch (instruction->op) {
    case OP_TOKENS: write_list(buffers[0], rows->tokens, rows->count, 0); break;
    case OP_FEATURES: write_features(buffers[0], rows); break;
    case OP_POSITIONS: write_list(buffers[0], rows->positions, rows->count, 0); break;
    case OP_TOKEN_TYPES:
        write_list(buffers[0], rows->token_types, rows->token_types ? rows->count : 0, 0);
        break;
    case OP_PARENTS: write_list(buffers[0], rows->parents, rows->count, -1); break;
    case OP_WANTED:
        for (int at = 0; at < buffers[0]->shape[0]; at++)
            ((int32_t *)buffers[0]->data)[at] = at < wanted ? rows->first_wanted + at : 0;
        break;
    case OP_EXTENT: write_list(buffers[0], (int32_t[]){rows->count, cached, wanted}, 3, 0); break;
    case OP_MASK:
        if (instruction->cache || instruction->is_bidirectional)
            write_whole_mask(buffers[instruction->inputs], rows, instruction->cache);
        else
            write_mask(buffers[instruction->inputs], rows, cached, instruction->window);
        if (instruction->inputs && !instruction->cache)
            see_ahead(buffers[1], rows, (const int32_t *)buffers[0]->data);
        break;
    case OP_PLACE: write_place(buffers[0], rows, instruction->place, encodes); break;
    case OP_ADDED:
        if (!encodes) write_added(buffers[0], rows, instruction->part);
        break;
    case OP_POOL: pool_texts(instruction, rows); break;
    case OP_KEPT:
        for (int at = 0; at < buffers[0]->shape[0]; at++)
            ((int32_t *)buffers[0]->data)[at] = rows->kept + at;
        break;
    case OP_ROPE_TABLE: write_rotations(stepper, instruction, rows, encodes); break;
    case OP_WANTED_ROWS:
        memcpy(buffers[1]->data, buffers[0]->data + rows->first_wanted * buffers[0]->row_bytes,
               wanted * buffers[0]->row_bytes);
        break;
    case OP_CACHE_READ:
        require(!instruction->cache->for_request || instruction->cache->filled, "request",
                "no entry has written the state %s yet", instruction->cache->name);
        cache_lay_out(instruction->cache, buffers[0]->shape[instruction->cache->token_axis],
                      cached);
        buffers[0]->data = instruction->cache->buffer.data;
        break;
    case OP_CALL:
        if (instruction->batch)
            call_by_rows(stepper, instruction, wanted);
        else
            call_graph(stepper, instruction);
        break;
    case OP_CACHE_WRITE:
        if (instruction->cache->for_request) write_request_state(stepper, instruction, rows);
        break;
    case OP_HELD:
    case OP_LOGITS:
    case OP_EMBEDDING:
    case OP_SCORE: break;
    }
}

void stepper_step(Stepper *stepper, const Program *program, const Rows *rows) {
    bool encodes = program->kind == ENCODE;
    int wanted = encodes ? count_texts(rows) : rows->count - rows->first_wanted;
    require_sound(!program->output || (size_t)wanted <= (size_t)program->output->shape[0],
                  "the step %s gives too few rows", program->name);
    turn_take_for_step(stepper->bundle->queue);
    stepper_enter(stepper);
    adapter_apply(stepper->adapter, stepper->bundle);
    stepper->bundle->wanted = wanted, stepper->last = NULL;
    for (int at = 0; at < program->instruction_count; at++)
        if (wanted || !program->instructions[at].only_for_logits)
            execute(stepper, &program->instructions[at], rows, encodes);
    if (encodes) return;
    stepper->logits.buffer = program->output;
    stepper->logits.first_row = program->selects_rows ? 0 : rows->first_wanted;
    stepper->last = program;
}

void stepper_commit(Stepper *stepper, const int *rows, int count) {
    for (int at = 0; at < stepper->last->instruction_count; at++) {
        const Instruction *write = &stepper->last->instructions[at];
        if (write->op == OP_CACHE_WRITE)
            cache_append(write->cache, stepper->cached, write->buffers[0], rows, count);
    }
    stepper->cached += count;
}

static void fill_cache(Cache *cache, int tokens, Transfer *read, void *context) {
    cache_lay_out(cache, cache->capacity, 0);
    cache_transfer(cache, tokens, read, context);
}

static Snapshot latest_snapshot(const Stepper *stepper) {
    if (stepper->snapshot_count) return stepper->snapshots[stepper->snapshot_count - 1];
    return (Snapshot){0, stepper->snapshots[0].data};
}

void stepper_take_snapshot(Stepper *stepper) {
    Snapshot latest = latest_snapshot(stepper);
    if (!latest.data || latest.tokens == stepper->cached) return;
    stepper_enter(stepper);
    stepper->snapshot_count = MIN(stepper->snapshot_count + 1, 2);
    Snapshot *snapshot = &stepper->snapshots[stepper->snapshot_count - 1];
    snapshot->tokens = stepper->cached;
    uint8_t *next = snapshot->data;
    for EACH_CACHE(cache, stepper->bundle)
        if (cache->forgets) cache_transfer(cache, stepper->cached, copy_out, &next);
}

void stepper_rewind(Stepper *stepper, int tokens) {
    if (tokens >= stepper->cached) return;
    stepper_enter(stepper);
    while (latest_snapshot(stepper).tokens > tokens) stepper->snapshot_count--;
    bool has_forgotten = false;
    for EACH_CACHE(cache, stepper->bundle) has_forgotten |= stepper->cached > cache->capacity;
    Snapshot snapshot = latest_snapshot(stepper);
    stepper->cached = has_forgotten ? snapshot.tokens : tokens;
    seat_rewind(stepper->seat, stepper->cached);
    for EACH_CACHE(cache, stepper->bundle) {
        if (!has_forgotten || !cache->forgets) continue;
        if (snapshot.tokens) fill_cache(cache, snapshot.tokens, copy_in, &snapshot.data);
        else cache_clear(cache);
    }
}

bool stepper_suits(const Stepper *stepper, int tokens) {
    return stepper->is_long == (stepper->bundle->limit && tokens > stepper->bundle->limit);
}

void stepper_expect(Stepper *stepper, int tokens) {
    if (stepper_suits(stepper, tokens)) return;
    stepper_rewind(stepper, 0);
    stepper->is_long = !stepper->is_long;
}

/* The latest snapshot goes too, so that a restored model takes up a prompt where this one would. */
void stepper_save(Stepper *stepper, Transfer *write, void *context) {
    stepper_enter(stepper);
    for EACH_CACHE(cache, stepper->bundle) cache_transfer(cache, stepper->cached, write, context);
    Snapshot snapshot = latest_snapshot(stepper);
    if (!snapshot.data) return;
    size_t used = snapshot.tokens ? snapshot_bytes(stepper->bundle, snapshot.tokens) : 0;
    size_t bytes = snapshot_bytes(stepper->bundle, stepper->cached);
    memset(snapshot.data + used, 0, bytes - used); /* nothing of an earlier text may be left */
    write(context, &snapshot.tokens, sizeof snapshot.tokens);
    write(context, snapshot.data, bytes);
}

void stepper_restore(Stepper *stepper, int tokens, Transfer *read, void *context) {
    stepper_enter(stepper);
    stepper_expect(stepper, tokens);
    seat_rewind(stepper->seat, 0);
    for EACH_CACHE(cache, stepper->bundle) fill_cache(cache, tokens, read, context);
    stepper->cached = tokens;
    Snapshot *snapshot = &stepper->snapshots[0];
    if (!snapshot->data) return;
    read(context, &snapshot->tokens, sizeof snapshot->tokens);
    read(context, snapshot->data, snapshot_bytes(stepper->bundle, tokens));
    stepper->snapshot_count = snapshot->tokens > 0 && snapshot->tokens <= tokens;
}

size_t stepper_state_bytes(const Stepper *stepper, int tokens) {
    const Snapshot *snapshot = &stepper->snapshots[0];
    size_t bytes = 0;
    if (snapshot->data) bytes = sizeof snapshot->tokens + snapshot_bytes(stepper->bundle, tokens);
    for EACH_CACHE(cache, stepper->bundle) bytes += cache_bytes(cache, tokens);
    return bytes;
}
