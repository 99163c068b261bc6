/* Reads one step program, and checks each instruction against the types of its buffers. */
#include <stdlib.h>
#include <string.h>

#include "core/adapter.h"
#include "system/report.h"

static const char *const KINDS[] = {"prefill", "decode", "verify", "encode", NULL};
static const char *const POOLINGS[] = {"mean", "max", "first", "last", NULL};
static const char *const OPS[] = {
    "tokens",      "positions",  "parents",     "wanted", "extent", "mask", "rope_table",
    "wanted_rows", "cache_read", "cache_write", "call",   "logits", "kept", "token_types",
    "pool",        "embedding",  "score",       "features", "place",
    "added",       "held",       NULL,
};

static Cache *find_cache(const Bundle *bundle, const char *name) {
    for (int index = 0; index < bundle->all_cache_count; index++)
        if (strcmp(bundle->caches[index].name, name) == 0) return &bundle->caches[index];
    fail("damaged", "a step uses the cache %s, which the bundle does not have", name);
}

static Graph *find_graph(const Bundle *bundle, const char *name) {
    for (int index = 0; index < bundle->graph_count; index++)
        if (strcmp(bundle->graphs[index].name, name) == 0) return &bundle->graphs[index];
    fail("damaged", "a step calls the graph %s, which the bundle does not have", name);
}

static bool has_ports(const Instruction *instruction, int inputs, int outputs) {
    return instruction->inputs == inputs && instruction->count == inputs + outputs;
}

static bool is_list(const Buffer *buffer, int least) {
    return buffer->dtype == INT32 && buffer->rank == 1 && buffer->shape[0] >= least;
}

static bool is_real_matrix(const Buffer *buffer) {
    return buffer->rank == 2 && buffer->bytes && buffer_holds_reals(buffer);
}

static bool holds_entries(const Buffer *buffer, const Cache *cache, int least) {
    const Buffer *whole = &cache->buffer;
    if (!cache->token_axis)
        return !buffer->is_open && buffer->dtype == whole->dtype && buffer->bytes == whole->bytes;
    int tokens = buffer->shape[cache->token_axis], other_axis = 3 - cache->token_axis;
    return buffer->rank == 3 && !buffer->is_open && buffer->dtype == whole->dtype &&
           buffer->shape[0] == whole->shape[0] &&
           buffer->shape[other_axis] == whole->shape[other_axis] && tokens >= least;
}

static bool read_mask(Instruction *instruction, const Json *options, const Program *program,
                      const Bundle *bundle) {
    const Json *window = json_find(options, "window"), *cache = json_find(options, "cache");
    const Json *both_ways = json_find(options, "bidirectional");
    instruction->is_bidirectional = both_ways && both_ways->number;
    instruction->window = window ? json_integer(window, 1, LONGEST_AXIS) : 0;
    int past = window ? MIN(program->past, instruction->window) : program->past;
    const Buffer *mask = instruction->buffers[instruction->inputs];
    if (instruction->inputs && !is_list(instruction->buffers[0], program->rows)) return false;
    if (!is_real_matrix(mask) || mask->shape[0] != program->rows) return false;
    if (!cache) return mask->shape[1] >= past + program->rows;
    instruction->cache = find_cache(bundle, json_string(cache));
    return instruction->cache->for_request && mask->shape[1] == instruction->cache->capacity;
}

static bool read_pool(Instruction *pool, const Json *options, const Program *program) {
    if (!has_ports(pool, 1, 1) || program->kind != ENCODE) return false;
    const Buffer *rows = pool->buffers[0], *texts = pool->buffers[1];
    if (!is_real_matrix(rows) || !is_real_matrix(texts)) return false;
    pool->pooling = json_choice(json_member(options, "mode"), POOLINGS);
    pool->sums = NEW(float, 2 * (size_t)rows->shape[1]);
    return rows->shape[0] == program->rows && texts->is_open && rows->shape[1] == texts->shape[1];
}

static bool can_be_read(const Buffer *buffer, const Cache *cache, int past) {
    if (cache->for_request) past = cache->capacity;
    return holds_entries(buffer, cache, cache->forgets ? MIN(past, cache->capacity) : past) &&
           buffer->bytes <= cache->buffer.bytes;
}

static float *read_floats(const Json *list) {
    float *floats = NEW(float, list->count);
    for (int index = 0; index < list->count; index++)
        floats[index] = json_number(&list->items[index]);
    return floats;
}

static bool read_rope_table(Instruction *instruction, const Json *options, Bundle *bundle) {
    const Json *frequencies = json_list(options, "frequencies");
    instruction->frequencies = read_floats(frequencies);
    if (json_find(options, "limit")) {
        const Json *later = json_list(options, "long_frequencies");
        int limit = json_integer(json_member(options, "limit"), 1, LONGEST_AXIS);
        if (later->count != frequencies->count || (bundle->limit && bundle->limit != limit))
            return false;
        instruction->long_frequencies = read_floats(later), bundle->limit = limit;
    }
    Buffer **buffers = instruction->buffers;
    int inputs = instruction->inputs;
    if (!inputs || !has_ports(instruction, inputs, 2)) return false;
    for (int input = 0; input < inputs; input++)
        if (!is_list(buffers[input], MAX(buffers[0]->shape[0], 1))) return false;
    const Json *axes = json_find(options, "axes") ? json_list(options, "axes") : NULL;
    if (axes && axes->count != frequencies->count) return false;
    instruction->axes = NEW(int, frequencies->count);
    for (int at = 0; axes && at < axes->count; at++)
        instruction->axes[at] = json_integer(&axes->items[at], 0, inputs - 1);
    for (int table = inputs; table < inputs + 2; table++)
        if (!is_real_matrix(buffers[table]) || buffers[table]->shape[0] != buffers[0]->shape[0] ||
            buffers[table]->shape[1] != frequencies->count)
            return false;
    return true;
}

/* Its buffers' sizes are checked against its graph's once that is loaded. */
static bool read_call(Instruction *instruction, const Json *options, const Bundle *bundle) {
    const Json *batch = json_find(options, "batch");
    Graph *graph = find_graph(bundle, json_string(json_member(options, "graph")));
    instruction->graph = graph;
    instruction->batch = batch ? json_integer(batch, 1, LONGEST_AXIS) : 0;
    instruction->ports = NEW(Buffer *, instruction->count);
    for (int port = 0; port < instruction->count; port++) {
        Buffer *buffer = instruction->ports[port] = instruction->buffers[port];
        if (buffer->is_open != (batch != NULL)) return false;
        if (!batch) continue;
        instruction->ports[port] = NEW(Buffer, 1);
        instruction->ports[port]->bytes = instruction->batch * buffer->row_bytes;
    }
    return has_ports(instruction, graph->inputs, graph->ports - graph->inputs);
}

static bool read_held(Buffer *view, const Json *options, const Bundle *bundle) {
    Held *held = held_named(bundle, json_string(json_member(options, "tensor")));
    if (held) view->view_of = &held->buffer;
    return held && !view->is_open && view->bytes == held->buffer.bytes;
}

static bool read_output(const Instruction *instruction, Program *program, bool is_declared) {
    if (!is_declared || !has_ports(instruction, 1, 0)) return false;
    program->output = instruction->buffers[0];
    return is_real_matrix(program->output);
}

/* The tower's step gives a part, and a step that generates takes one. */
static bool read_added(Instruction *added, const Json *options, Program *program,
                       const Entry *entry) {
    bool gives = entry->gives == GIVES_ROWS;
    added->part = port_number(options, "part", 0);
    if (!has_ports(added, gives, !gives) || added->part >= entry->parts) return false;
    Buffer *rows = program->parts[added->part] = added->buffers[0];
    return is_real_matrix(rows) && rows->shape[1] == entry->part_width &&
           rows->shape[0] >= program->rows / (gives ? entry->rows_a_token : 1) &&
           (gives || program->kind != ENCODE);
}

/* Whether its buffers are what its op needs. */
static bool read_op(Instruction *instruction, const Json *options, Program *program,
                    const Entry *entry, Bundle *bundle) {
    Buffer **buffers = instruction->buffers;
    switch (instruction->op) {
    case OP_TOKENS:
    case OP_TOKEN_TYPES:
    case OP_POSITIONS:
    case OP_PARENTS: return has_ports(instruction, 0, 1) && is_list(buffers[0], program->rows);
    case OP_FEATURES:
        return has_ports(instruction, 0, 1) && program->kind == ENCODE &&
               is_real_matrix(buffers[0]) && buffers[0]->shape[0] >= program->rows &&
               buffers[0]->shape[1] == entry->width;
    case OP_WANTED:
        program->selects_rows = true;
        return has_ports(instruction, 0, 1) && is_list(buffers[0], 1);
    case OP_EXTENT: return has_ports(instruction, 0, 1) && is_list(buffers[0], 3);
    case OP_MASK:
        return has_ports(instruction, instruction->inputs > 0, 1) &&
               read_mask(instruction, options, program, bundle);
    case OP_PLACE:
        if (json_find(options, "of"))
            instruction->place = json_choice(json_member(options, "of"), PLACE_NAMES);
        return has_ports(instruction, 0, 1) && is_list(buffers[0], program->rows);
    case OP_ADDED: return read_added(instruction, options, program, entry);
    case OP_POOL: return read_pool(instruction, options, program);
    case OP_KEPT: return has_ports(instruction, 0, 1) && is_list(buffers[0], 1);
    case OP_ROPE_TABLE: return read_rope_table(instruction, options, bundle);
    case OP_WANTED_ROWS:
        program->selects_rows = true;
        return program->kind != ENCODE && has_ports(instruction, 1, 1) &&
               buffers[0]->shape[0] >= program->rows && buffers[1]->is_open &&
               buffers[0]->row_bytes == buffers[1]->row_bytes;
    case OP_CACHE_READ:
        instruction->cache = find_cache(bundle, json_string(json_member(options, "cache")));
        if (!has_ports(instruction, 0, 1)) return false;
        buffers[0]->view_of = &instruction->cache->buffer;
        return can_be_read(buffers[0], instruction->cache, program->past);
    case OP_CACHE_WRITE:
        instruction->cache = find_cache(bundle, json_string(json_member(options, "cache")));
        return has_ports(instruction, 1, 0) &&
               holds_entries(buffers[0], instruction->cache, program->rows);
    case OP_HELD: return has_ports(instruction, 0, 1) && read_held(buffers[0], options, bundle);
    case OP_CALL: return read_call(instruction, options, bundle);
    case OP_LOGITS: return read_output(instruction, program, entry->gives == GIVES_LOGITS);
    case OP_EMBEDDING: return read_output(instruction, program, entry->gives == GIVES_EMBEDDING);
    case OP_SCORE: return read_output(instruction, program, entry->gives == GIVES_SCORE);
    }
    return false;
}

static void read_operands(Instruction *instruction, const Json *entry, Program *program,
                          bool *is_defined) {
    const Json *inputs = json_list(entry, "inputs"), *outputs = json_list(entry, "outputs");
    instruction->inputs = inputs->count;
    instruction->count = inputs->count + outputs->count;
    instruction->buffers = NEW(Buffer *, instruction->count);
    for (int port = 0; port < instruction->count; port++) {
        bool is_input = port < inputs->count;
        const Json *number =
            is_input ? &inputs->items[port] : &outputs->items[port - inputs->count];
        int slot = json_integer(number, 0, program->buffer_count - 1);
        require_sound(is_defined[slot] == is_input, "the step %s %s", program->name,
                      is_input ? "reads a buffer that it has not written"
                               : "writes a buffer twice");
        is_defined[slot] = true;
        instruction->buffers[port] = &program->buffers[slot];
        instruction->only_for_logits |= !is_input && program->buffers[slot].is_open;
    }
}

/* A cache's memory has one layout at a time, and each step of a sequence must add to its caches.
 * Only a step that reads a whole text writes a request's. */
static void check_caches(const Program *program, const Bundle *bundle) {
    bool encodes = program->kind == ENCODE;
    for (const Cache *cache = bundle->caches; cache < bundle->caches + bundle->all_cache_count;
         cache++) {
        int writes = 0;
        const Buffer *read = NULL;
        for (int index = 0; index < program->instruction_count; index++) {
            const Instruction *instruction = &program->instructions[index];
            if (instruction->cache != cache || instruction->op == OP_MASK) continue;
            if (instruction->op == OP_CACHE_WRITE) {
                writes++;
                continue;
            }
            require_sound(!read || read->bytes == instruction->buffers[0]->bytes,
                          "the step %s reads %s at two lengths", program->name, cache->name);
            read = instruction->buffers[0];
        }
        bool fits = cache->for_request ? !writes || encodes
                                       : writes == !encodes && !(encodes && read);
        require_sound(fits, "the step %s writes %s %d times", program->name, cache->name, writes);
    }
}

static void read_costs(Program *program, const Json *step) {
    const Json *costs = json_find(step, "costs") ? json_list(step, "costs") : NULL;
    bool has_costs = costs && costs->count;
    program->costs = NEW(double, program->cost_count = has_costs ? costs->count : program->rows);
    for (int at = 0; at < program->cost_count; at++) {
        /* The first bundles have none. The NPU computes every row, and the CPU those in use. */
        double guess = 1 + (program->on_npu ? program->rows / 128.0 : at / 8.0);
        program->costs[at] = has_costs ? json_number(&costs->items[at]) : guess;
        require_sound(program->costs[at] > 0, "the step %s costs nothing", program->name);
    }
}

void program_read(Program *program, const Json *step, const Entry *entry, Bundle *bundle) {
    program->name = json_string(json_member(step, "name"));
    program->kind = json_choice(json_member(step, "kind"), KINDS);
    program->context = json_integer(json_member(step, "context"), 1, LONGEST_AXIS);
    program->rows = json_integer(json_member(step, "rows"), 1, program->context);
    program->past = json_integer(json_member(step, "past"), 0, LONGEST_AXIS);
    require_sound((program->kind == ENCODE) != (entry->gives == GIVES_LOGITS),
                  "the step %s is of the wrong kind for %s", program->name, entry->name);

    const Json *types = json_list(step, "buffers"), *listed = json_list(step, "instructions");
    program->buffers = NEW(Buffer, program->buffer_count = types->count);
    for (int slot = 0; slot < types->count; slot++)
        program->buffers[slot] = buffer_read(&types->items[slot], program->rows);

    program->parts = NEW(Buffer *, entry->parts);
    bool *is_defined = NEW(bool, types->count);
    program->instructions = NEW(Instruction, program->instruction_count = listed->count);
    for (int index = 0; index < listed->count; index++) {
        const Json *each = &listed->items[index];
        Instruction *instruction = &program->instructions[index];
        instruction->op = json_choice(json_member(each, "op"), OPS);
        read_operands(instruction, each, program, is_defined);
        require_sound(read_op(instruction, json_object(each, "options"), program, entry, bundle),
                      "the step %s gives '%s' buffers that don't fit it", program->name,
                      OPS[instruction->op]);
    }
    release(is_defined);
    const Buffer *output = program->output;
    require_sound(output ? program->selects_rows || output->shape[0] >= program->rows
                         : entry->gives == GIVES_NOTHING || entry->gives == GIVES_ROWS,
                  "the step %s does not end with its output", program->name);
    for (int part = 0; part < entry->parts; part++)
        require_sound(program->parts[part], "the step %s lacks its added rows", program->name);
    check_caches(program, bundle);
    read_costs(program, step);
}
