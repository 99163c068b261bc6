#include "cpu/table.h"

#include <string.h>

#include "core/buffer.h"
#include "system/report.h"

static const JsonSource SOURCE = {"damaged", CPU_TABLE};
static const char *const TYPES[] = {"float32", "float16", "uint8", "uint16", "int8", "int16",
                                    "int32",   "blocks",  "q8_0",  "q4_0",   "f32",  NULL};
static const char *const REGIONS[] = {"weights", "arena", NULL};
static const int64_t LARGEST_REGION = (int64_t)1 << 40;

enum { LARGEST_TABLE = 64 << 20 };

typedef struct {
    CpuFunction *function;
    Tensor *tensors;
    int tensor_count;
} Reader;

/* ---- Tensors ---- */

static size_t alignment_of(int type) {
    return type < TYPE_INT32 ? npuc_storage_bytes(type) : sizeof(float);
}

static uint64_t bytes_of(const Tensor *tensor) {
    if (tensor->type == TYPE_BLOCKS) return npuc_blocks_bytes(tensor->rows, tensor->width);
    if (tensor->type >= TYPE_MATRIX)
        return npuc_matrix_bytes(
            (npuc_matrix){NULL, tensor->type - TYPE_MATRIX, tensor->rows, tensor->width});
    uint64_t elements = (uint64_t)(tensor->rows - 1) * tensor->stride + tensor->width;
    return elements * alignment_of(tensor->type);
}

static void read_shape(Tensor *tensor, const Json *shape) {
    bool is_matrix = tensor->type >= TYPE_MATRIX;
    require_sound(tensor->type < TYPE_BLOCKS ? shape->count <= NPUC_MAX_RANK : shape->count == 2,
                  "%s has a %s tensor of %d axes", CPU_TABLE, TYPES[tensor->type], shape->count);
    int64_t elements = 1;
    for (tensor->rank = 0; tensor->rank < shape->count; tensor->rank++) {
        int most = is_matrix ? LONGEST_MATRIX_SIDE : MOST_ELEMENTS;
        elements *= tensor->shape[tensor->rank] = json_integer(&shape->items[tensor->rank], 1, most);
        require(is_matrix || elements <= MOST_ELEMENTS, "memory",
                "a tensor on the CPU has more than %d elements", MOST_ELEMENTS);
    }
    tensor->rows = tensor->rank ? tensor->shape[0] : 1;
    tensor->stride = tensor->width = elements / tensor->rows;
}

static Tensor read_tensor(const Json *entry, const CpuFunction *function) {
    Tensor tensor = {.type = json_choice(json_member(entry, "type"), TYPES)};
    read_shape(&tensor, json_list(entry, "shape"));
    const Json *stride = json_find(entry, "stride"), *region = json_member(entry, "in");
    if (stride) tensor.stride = json_integer(stride, tensor.width, MOST_ELEMENTS);
    if (tensor.type >= NPUC_U8 && tensor.type <= NPUC_S16) {
        tensor.scale = json_number(json_member(entry, "scale"));
        tensor.offset = json_integer(json_member(entry, "offset"), INT32_MIN, INT32_MAX);
    }
    tensor.region = region->type == JSON_STRING
                        ? json_choice(region, REGIONS)
                        : REGION_PORTS + json_integer(region, 0, function->ports - 1);
    uint64_t start = json_integer(json_member(entry, "at"), 0, LARGEST_REGION);
    uint64_t bytes = bytes_of(&tensor), room = function->region_bytes[tensor.region];
    require_sound(start + bytes <= room && start % alignment_of(tensor.type) == 0,
                  "%s puts a tensor of %s outside its memory, or out of alignment", CPU_TABLE,
                  function->name);
    tensor.start = start;
    tensor.bytes = bytes;
    return tensor;
}

/* ---- Signatures ----
 * Each word is a kind of tensor, a colon, a size for each of one to three axes, and perhaps marks.
 *
 *   kinds  f: float32. c: floats or codes, in any npuc_storage. i: int32. b: 8-bit blocks.
 *          q: a matrix of Q8_0 or Q4_0. p: a matrix of floats. m: either.
 *   sizes  A digit is itself, "_" is any, and a letter is the same wherever it stands. A call may
 *          compute fewer rows than "r". One size counts all the elements. Two are the first axis
 *          and all the rest. Three are the first, all those between, and the last.
 *   marks  "*": its rows need not be adjacent. "?": it may be left out, with all that follow it.
 */

static bool is_of_kind(int type, char kind) {
    switch (kind) {
    case 'f': return type == NPUC_F32;
    case 'c': return type < TYPE_INT32;
    case 'i': return type == TYPE_INT32;
    case 'b': return type == TYPE_BLOCKS;
    case 'q': return type >= TYPE_MATRIX && type != TYPE_MATRIX + NPUC_WEIGHTS_F32;
    case 'p': return type == TYPE_MATRIX + NPUC_WEIGHTS_F32;
    default: return type >= TYPE_MATRIX;
    }
}

static bool has_size(Call *call, char letter, int size) {
    if (letter < 'a') return letter == '_' || size == letter - '0';
    if (!SIZE(call, letter)) SIZE(call, letter) = size;
    return SIZE(call, letter) == size;
}

static bool fits_word(Call *call, const Tensor *tensor, const char *word) {
    const char *sizes = word + 2;
    int axes = strcspn(sizes, "*? "), last = tensor->rank > 1 ? tensor->shape[tensor->rank - 1] : 1;
    bool is_dense = tensor->stride == tensor->width || tensor->rows == 1;
    if (!is_of_kind(tensor->type, *word) || !(is_dense || sizes[axes] == '*')) return false;
    if (axes == 1) return has_size(call, sizes[0], tensor->rows * tensor->width);
    if (!has_size(call, sizes[0], tensor->rows)) return false;
    if (axes == 2) return has_size(call, sizes[1], tensor->width);
    return has_size(call, sizes[1], tensor->width / last) && has_size(call, sizes[2], last);
}

static bool fits_signature(Call *call, int results) {
    int index = 0;
    memset(call->sizes, 0, sizeof call->sizes);
    for (const char *word = call->kernel->signature; *word; word += strspn(word, " ")) {
        const char *end = word + strcspn(word, " ");
        if (*word == '=') {
            if (index != results) return false;
        } else if (index == call->count) {
            return end[-1] == '?';
        } else if (!fits_word(call, call->tensors[index++], word)) {
            return false;
        }
        word = end;
    }
    return index == call->count;
}

/* ---- Calls ---- */

static const Tensor *tensor_numbered(const Reader *reader, const Json *number) {
    return &reader->tensors[json_integer(number, 0, reader->tensor_count - 1)];
}

static bool overlap(const Tensor *a, const Tensor *b) {
    return a->region == b->region && a->start < b->start + b->bytes &&
           b->start < a->start + a->bytes;
}

/* A kernel checks its indices once, so it must not be able to write over them. */
static bool writes_safely(const Call *call, int results, const CpuFunction *function) {
    for (int result = 0; result < results; result++) {
        const Tensor *written = call->tensors[result];
        if (written->region != REGION_ARENA && written->region < REGION_PORTS + function->inputs)
            return false;
        for (int other = result + 1; other < call->count; other++)
            if (overlap(written, call->tensors[other])) return false;
    }
    return true;
}

static void check_options(const Kernel *kernel, const Json *options) {
    for (int at = 0; at < options->count; at++) {
        const char *const *known = kernel->options, *key = options->items[at].key;
        while (*known && strcmp(*known, key) != 0) known++;
        require(*known, "version", "the bundle gives the kernel %s the option '%s', which needs a "
                "newer library", kernel->name, key);
    }
}

static bool choose_kernel(Call *call, const char *name, int results, const Json *options) {
    for (const Kernel *kernel = KERNELS; kernel->name; kernel++) {
        if (strcmp(kernel->name, name) != 0) continue;
        check_options(call->kernel = kernel, options);
        if (fits_signature(call, results)) return !kernel->read || kernel->read(call, options);
    }
    require(call->kernel, "version", "the bundle calls the kernel %s, which needs a newer library",
            name);
    return false;
}

static void read_call(Call *call, const Json *entry, const Reader *reader) {
    const char *name = json_string(json_member(entry, "kernel")), *owner = reader->function->name;
    const Json *results = json_list(entry, "results"), *operands = json_list(entry, "operands");
    const Json *live = json_find(entry, "live");
    require_sound(results->count + operands->count <= MOST_OPERANDS, "%s gives %s in %s %d tensors",
                  CPU_TABLE, name, owner, results->count + operands->count);
    for (int at = 0; at < results->count; at++)
        call->tensors[call->count++] = tensor_numbered(reader, &results->items[at]);
    for (int at = 0; at < operands->count; at++)
        call->tensors[call->count++] = tensor_numbered(reader, &operands->items[at]);
    call->live = live ? tensor_numbered(reader, live) : NULL;
    require_sound(choose_kernel(call, name, results->count, json_object(entry, "options")) &&
                      (!live || call->live->type == TYPE_INT32),
                  "%s gives %s in %s tensors that don't fit it", CPU_TABLE, name, owner);
    require_sound(writes_safely(call, results->count, reader->function),
                  "%s has %s in %s write over an input or a weight", CPU_TABLE, name, owner);
}

static void read_regions(CpuFunction *function, const Json *entry, size_t weight_bytes) {
    const Json *inputs = json_list(entry, "inputs"), *outputs = json_list(entry, "outputs");
    function->inputs = inputs->count;
    function->ports = inputs->count + outputs->count;
    function->regions = NEW(uint8_t *, REGION_PORTS + function->ports);
    size_t *bytes = function->region_bytes = NEW(size_t, REGION_PORTS + function->ports);
    *bytes++ = weight_bytes;
    *bytes++ = json_integer(json_member(entry, "arena"), 0, MIN(LARGEST_REGION, PTRDIFF_MAX));
    for (int at = 0; at < inputs->count; at++) *bytes++ = buffer_read(&inputs->items[at], 0).bytes;
    for (int at = 0; at < outputs->count; at++) *bytes++ = buffer_read(&outputs->items[at], 0).bytes;
}

static void read_function(CpuFunction *function, const Json *entry, size_t weight_bytes) {
    function->name = formatted("%s", json_string(json_member(entry, "name")));
    read_regions(function, entry, weight_bytes);
    const Json *tensors = json_list(entry, "tensors"), *calls = json_list(entry, "calls");
    Reader reader = {function, NEW(Tensor, tensors->count), tensors->count};
    for (int at = 0; at < tensors->count; at++)
        reader.tensors[at] = read_tensor(&tensors->items[at], function);
    function->calls = NEW(Call, function->call_count = calls->count);
    for (int at = 0; at < calls->count; at++)
        read_call(&function->calls[at], &calls->items[at], &reader);
}

static void clear_heap(void *heap) { heap_clear(heap); }

CpuTable table_read(Mapping text, size_t weight_bytes) {
    require_sound(text.size <= LARGEST_TABLE, "%s is larger than 64 MB", CPU_TABLE);
    /* The parsed text is many times the size of what is kept of it. */
    Heap *for_text = allocate_with(sizeof(Heap), clear_heap), *lasting = heap_use(for_text);
    Json document = json_parse((const char *)text.data, text.size, &SOURCE);
    heap_use(lasting);

    double expected = json_number(json_member(&document, "weight_bytes"));
    require_sound(expected == weight_bytes, "%s is for %.0f bytes of weights, not %.0f", CPU_TABLE,
                  expected, (double)weight_bytes);
    const Json *functions = json_list(&document, "functions");
    CpuTable table = {NEW(CpuFunction, functions->count), functions->count, 0};
    for (int at = 0; at < functions->count; at++) {
        read_function(&table.functions[at], &functions->items[at], weight_bytes);
        table.arena_bytes = MAX(table.arena_bytes, table.functions[at].region_bytes[REGION_ARENA]);
    }
    release(for_text);
    return table;
}
