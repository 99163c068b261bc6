#include "stepper.h"

#include <math.h>
#include <string.h>

#include "report.h"

static const float FLOAT_MASK = -16384.0f;

Stepper stepper_open(Bundle *bundle) {
    return (Stepper){.bundle = bundle, .logits = logits_open(bundle->vocabulary)};
}

static void write_list(Buffer *buffer, const int32_t *values, int count, int32_t filler) {
    for (int at = 0; at < buffer->shape[0]; at++)
        ((int32_t *)buffer->data)[at] = at < count ? values[at] : filler;
}

/* Copies the item at `items` over the `count` that start there. */
static void spread(uint8_t *items, size_t count, size_t item_bytes) {
    size_t total = count * item_bytes;
    for (size_t done = item_bytes; done < total; done *= 2)
        memcpy(items + done, items, MIN(done, total - done));
}

/* A row sees the cache, its ancestors and itself. A spare row sees only itself. */
static void write_mask(const Buffer *mask, const Rows *rows, int cached) {
    size_t width = mask->shape[1], first_new = width - mask->shape[0], item = mask->item_bytes;
    buffer_store(mask, 0, mask->is_quantized ? -INFINITY : FLOAT_MASK);
    spread(mask->data, mask->shape[0] * width, item);
    for (int row = 0; row < mask->shape[0]; row++) {
        uint8_t *line = mask->data + row * mask->row_bytes;
        if (row < rows->count && rows->parents[row] >= 0) {
            memcpy(line, mask->data + rows->parents[row] * mask->row_bytes, mask->row_bytes);
        } else if (row < rows->count && cached) {
            buffer_store(mask, row * width, 0);
            spread(line, cached, item);
        }
        buffer_store(mask, row * width + first_new + row, 0);
    }
}

static void write_rotations(const Instruction *table) {
    const int32_t *positions = (const int32_t *)table->buffers[0]->data;
    const Buffer *cosines = table->buffers[1], *sines = table->buffers[2];
    size_t at = 0;
    for (int row = 0; row < cosines->shape[0]; row++) {
        for (int pair = 0; pair < cosines->shape[1]; pair++, at++) {
            /* The angle is a float32 product, because that is what models were trained with. */
            float angle = positions[row] * table->frequencies[pair];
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

static void execute(Stepper *stepper, const Instruction *instruction, const Rows *rows) {
    Buffer *const *buffers = instruction->buffers;
    int wanted = rows->count - rows->first_wanted;
    switch (instruction->op) {
    case OP_TOKENS: write_list(buffers[0], rows->tokens, rows->count, 0); break;
    case OP_POSITIONS: write_list(buffers[0], rows->positions, rows->count, 0); break;
    case OP_PARENTS: write_list(buffers[0], rows->parents, rows->count, -1); break;
    case OP_WANTED:
        for (int at = 0; at < buffers[0]->shape[0]; at++)
            ((int32_t *)buffers[0]->data)[at] = at < wanted ? rows->first_wanted + at : 0;
        break;
    case OP_EXTENT:
        write_list(buffers[0], (int32_t[]){rows->count, stepper->cached, wanted}, 3, 0);
        break;
    case OP_MASK: write_mask(buffers[0], rows, stepper->cached); break;
    case OP_ROPE_TABLE: write_rotations(instruction); break;
    case OP_WANTED_ROWS:
        memcpy(buffers[1]->data, buffers[0]->data + rows->first_wanted * buffers[0]->row_bytes,
               wanted * buffers[0]->row_bytes);
        break;
    case OP_CACHE_READ:
        cache_lay_out(instruction->cache, buffers[0]->shape[instruction->cache->token_axis],
                      stepper->cached);
        break;
    case OP_CALL:
        if (instruction->batch)
            call_by_rows(stepper, instruction, wanted);
        else
            call_graph(stepper, instruction);
        break;
    case OP_CACHE_WRITE:
    case OP_LOGITS: break;
    }
}

void stepper_step(Stepper *stepper, const Program *program, const Rows *rows) {
    size_t wanted = rows->count - rows->first_wanted;
    require_sound(wanted <= (size_t)program->logits->shape[0], "the step %s gives too few logits",
                  program->name);
    for (int at = 0; at < program->instruction_count; at++)
        if (wanted || !program->instructions[at].only_for_logits)
            execute(stepper, &program->instructions[at], rows);
    stepper->logits.buffer = program->logits;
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

void stepper_rewind(Stepper *stepper, int tokens) {
    stepper->cached = MIN(stepper->cached, tokens);
}

void stepper_save(Stepper *stepper, Transfer *write, void *context) {
    for (int index = 0; index < stepper->bundle->cache_count; index++)
        cache_transfer(&stepper->bundle->caches[index], stepper->cached, write, context);
}

void stepper_restore(Stepper *stepper, int tokens, Transfer *read, void *context) {
    for (int index = 0; index < stepper->bundle->cache_count; index++) {
        Cache *cache = &stepper->bundle->caches[index];
        cache_lay_out(cache, cache->capacity, 0);
        cache_transfer(cache, tokens, read, context);
    }
    stepper->cached = tokens;
}

size_t stepper_state_bytes(const Stepper *stepper, int tokens) {
    size_t bytes = 0;
    for (int index = 0; index < stepper->bundle->cache_count; index++)
        bytes += cache_bytes(&stepper->bundle->caches[index], tokens);
    return bytes;
}
