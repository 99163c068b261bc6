/* The kernels that a table may call: the tensors that each takes, and how it is given them.
 * Each has the name, the operands and the options of an op of the `cpu` dialect. */
#include "cpu/table.h"
#include "system/report.h"

enum { WIDEST_HEAD = 1 << 16 };
/* A step's extent: its rows in use, the entries in the cache, and the rows that want logits. */
enum { ROWS, PAST, WANTED };

#define RUN(name) \
    static void run_##name(npuc_context *context, const Call *call, void *const *at, int rows)
#define READ(name) static bool read_##name(Call *call, const Json *options)
#define N(letter) SIZE(call, #letter[0])
#define STRIDE(index) (call->tensors[index]->stride)

static npuc_encoding encoding_of(const Tensor *tensor) {
    return (npuc_encoding){tensor->type, tensor->scale, tensor->offset};
}

static npuc_matrix matrix_at(const Call *call, void *const *at, int index) {
    const Tensor *matrix = call->tensors[index];
    return (npuc_matrix){at[index], matrix->type - TYPE_MATRIX, matrix->rows, matrix->width};
}

static int elements_of(const Tensor *tensor) { return tensor->rows * tensor->width; }

static int integer_or(const Json *options, const char *key, int least, int missing) {
    const Json *value = json_find(options, key);
    return value ? json_integer(value, least, MOST_ELEMENTS) : missing;
}

/* Whether a count that is data is within [0, most]. If not, the call fails. */
static bool is_count(npuc_context *context, int32_t count, int most) {
    if (count < 0 || count > most) npuc_fail(context, NPUC_BAD_EXTENT);
    return count >= 0 && count <= most;
}

/* ---- Products ---- */

RUN(embedding) { npuc_embedding(context, at[0], matrix_at(call, at, 1), at[2], rows); }
RUN(quantize_rows) { npuc_quantize_rows(context, at[0], at[1], STRIDE(1), rows, N(w)); }
RUN(matmul) { npuc_matmul(context, at[0], at[1], matrix_at(call, at, 2), at[3], rows); }
RUN(matmul_swiglu) { npuc_matmul_swiglu(context, at[0], at[1], matrix_at(call, at, 2), rows, N(w)); }

RUN(matmul_gelu) {
    npuc_matmul_gelu(context, at[0], at[1], matrix_at(call, at, 2), at[3], false, rows);
}
RUN(matmul_gelu_tanh) {
    npuc_matmul_gelu(context, at[0], at[1], matrix_at(call, at, 2), at[3], true, rows);
}

READ(matmul_swiglu) {
    (void)options;
    return N(m) == (2 * N(w) + NPUC_PANEL - 1) / NPUC_PANEL * NPUC_PANEL;
}

READ(low_rank) {
    (void)options;
    for (int index = 3; index < call->count; index++)
        if (call->tensors[index]->type != NPUC_F16) return false;
    return N(k) <= NPUC_MOST_RANK;
}

RUN(low_rank) {
    npuc_factors factors = {at[3], at[4], at[5], N(n), N(k), N(m)};
    npuc_low_rank(context, at[0], at[1], STRIDE(1), at[2], STRIDE(2), factors, rows);
}

/* ---- Experts ---- */

_Thread_local RouterWatcher *router_watcher;

READ(top_k) { return integer_or(options, "k", 1, 0) == N(k) && N(k) <= N(w); }

RUN(top_k) {
    (void)context;
    npuc_top_k(at[0], at[1], at[2], rows, N(w), N(k));
    if (router_watcher) router_watcher(at[1], rows, N(k));
}
RUN(pick) { npuc_pick(context, at[0], at[1], at[2], rows, N(w), N(k)); }
RUN(mix) { npuc_mix(context, at[0], at[1], at[2], rows, N(k), N(w)); }

static bool read_experts(Call *call, const Json *options, int matrices) {
    int count = call->choice = json_integer(json_member(options, "experts"), 1, N(m));
    int panels = (matrices * N(w) + NPUC_PANEL - 1) / NPUC_PANEL;
    return N(m) == (int64_t)count * panels * NPUC_PANEL;
}
READ(indexed) { return read_experts(call, options, 1); }
READ(gated) { return read_experts(call, options, 2); }

RUN(indexed) {
    bool is_gated = call->kernel->read == read_gated, is_by_slot = call->tensors[1]->width > N(n);
    npuc_experts experts = {matrix_at(call, at, 3), call->choice, N(w), is_gated};
    npuc_indexed_matmul(context, at[0], at[1], is_by_slot, at[2], experts, rows, N(k));
}

/* ---- Rows ---- */

READ(epsilon) {
    call->number = json_number(json_member(options, "epsilon"));
    return true;
}

RUN(rms_norm) {
    npuc_rms_norm(context, at[0], at[1], STRIDE(1), at[2], call->number, rows, N(g), N(w));
}
RUN(layer_norm) {
    npuc_layer_norm(context, at[0], at[1], STRIDE(1), at[2], at[3], call->number, rows, N(g), N(w));
}
RUN(add_rms_norm) {
    npuc_add_rms_norm(context, at[0], at[1], at[2], at[3], at[4], call->number, rows, N(w));
}
RUN(gelu) { npuc_gelu(context, at[0], at[1], STRIDE(1), rows, N(w)); }
RUN(gelu_tanh) { npuc_gelu_tanh(context, at[0], at[1], STRIDE(1), rows, N(w)); }
RUN(tanh) { npuc_tanh(context, at[0], at[1], STRIDE(1), rows, N(w)); }
RUN(sigmoid) { npuc_sigmoid(context, at[0], at[1], STRIDE(1), rows, N(w)); }
RUN(add) { npuc_add(context, at[0], at[1], at[2], rows, N(w)); }
RUN(mul) { npuc_mul(context, at[0], at[1], STRIDE(1), at[2], STRIDE(2), rows, N(w)); }
RUN(mul_by_row) { npuc_mul(context, at[0], at[1], STRIDE(1), at[2], 0, rows, N(w)); }
RUN(swiglu) { npuc_swiglu(context, at[0], at[1], STRIDE(1), at[2], STRIDE(2), rows, N(w)); }
RUN(rope) { npuc_rope(context, at[0], at[1], STRIDE(1), at[2], at[3], rows, N(h), N(w)); }

READ(rope) {
    (void)options;
    return N(w) == 2 * N(n);
}

RUN(encode) {
    npuc_encode(context, at[0], encoding_of(call->tensors[0]), at[1], STRIDE(1), rows, N(w));
}
RUN(decode) { npuc_decode(context, at[0], at[1], encoding_of(call->tensors[1]), at[2], rows, N(w)); }

RUN(wanted_rows) {
    const int32_t *extent = at[3];
    if (is_count(context, extent[ROWS], rows) && is_count(context, extent[WANTED], rows))
        npuc_gather_rows(context, at[0], at[1], STRIDE(1), extent[ROWS], at[2], extent[WANTED], N(w));
}

/* ---- Attention ---- */

static void make_entries(npuc_context *context, const Call *call, void *const *at, int rows,
                         bool are_keys) {
    npuc_cache_entries(context, at[0], N(r), encoding_of(call->tensors[0]), are_keys, at[1],
                       STRIDE(1), rows, N(h), N(w));
}
RUN(keys) { make_entries(context, call, at, rows, true); }
RUN(values) { make_entries(context, call, at, rows, false); }

READ(heads) {
    const Json *cap = json_find(options, "soft_cap");
    npuc_heads *heads = NEW(npuc_heads, 1);
    *heads = (npuc_heads){N(h), N(k), N(w), json_number(json_member(options, "scale")),
                          encoding_of(call->tensors[2]), encoding_of(call->tensors[3]),
                          integer_or(options, "window", 1, 0), .soft_cap = cap ? json_number(cap) : 0};
    call->more = heads;
    return N(h) % N(k) == 0 && N(w) <= WIDEST_HEAD;
}

static bool cache_fits(const Call *call, int first) {
    const Tensor *const *fresh = &call->tensors[2], *const *cache = &call->tensors[first];
    return !cache[0] ||
           (cache[1] && cache[0]->type == fresh[0]->type && cache[1]->type == fresh[1]->type);
}

READ(attention) { return cache_fits(call, 6) && read_heads(call, options); }
READ(attention_ahead) { return cache_fits(call, 7) && read_heads(call, options); }

static void attend(npuc_context *context, const Call *call, void *const *at, npuc_heads heads,
                   npuc_entries cache) {
    const int32_t *extent = at[5];
    if (is_count(context, extent[ROWS], N(r)) && is_count(context, extent[PAST], MOST_ELEMENTS))
        npuc_attention(context, at[0], at[1], STRIDE(1), cache, (npuc_entries){at[2], at[3], N(r)},
                       at[4], heads, extent[ROWS], extent[PAST]);
}

RUN(attention) {
    (void)rows;
    attend(context, call, at, *(const npuc_heads *)call->more, (npuc_entries){at[6], at[7], N(n)});
}

RUN(attention_ahead) {
    (void)rows;
    npuc_heads heads = *(const npuc_heads *)call->more;
    heads.ahead = at[6];
    attend(context, call, at, heads, (npuc_entries){at[7], at[8], N(n)});
}

READ(bidirectional) { return read_heads(call, options) && (!N(b) || N(b) % 2); }

RUN(bidirectional) {
    (void)rows;
    npuc_heads heads = *(const npuc_heads *)call->more;
    heads.sight = NPUC_SEES_TEXT, heads.distance_bias = at[6], heads.reach = N(b) / 2;
    attend(context, call, at, heads, (npuc_entries){0});
}

RUN(cross_attention) {
    npuc_heads heads = *(const npuc_heads *)call->more;
    heads.sight = NPUC_SEES_NONE;
    const float *mask = at[4];
    int filled = 0;
    while (filled < N(n) && mask[filled] >= 0) filled++;
    npuc_attention(context, at[0], at[1], STRIDE(1), (npuc_entries){at[2], at[3], N(n)},
                   (npuc_entries){0}, NULL, heads, rows, filled);
}

/* ---- State ---- */

READ(conv) {
    (void)options;
    return N(t) == N(n) + 1;
}

RUN(conv) {
    npuc_conv(context, at[0], at[1], at[2], STRIDE(2), at[3], at[4], *(int32_t *)at[5], rows, N(n),
              N(w));
}

READ(delta_rule) {
    const Json *given = json_find(options, "levels") ? json_list(options, "levels") : NULL;
    if (N(h) % N(k) || (given && given->count != N(h))) return false;
    float *levels = NEW(float, N(h));
    for (int head = 0; head < N(h); head++)
        levels[head] = given ? json_number(&given->items[head]) : 1;
    call->more = levels;
    return read_epsilon(call, options);
}

RUN(delta_rule) {
    npuc_delta rule = {{at[2], STRIDE(2)}, {at[3], STRIDE(3)}, {at[4], STRIDE(4)},
                       {at[5], STRIDE(5)}, {at[6], STRIDE(6)}, at[7], at[8], call->more,
                       call->number, N(k), N(h), N(n), N(w)};
    npuc_delta_rule(context, at[0], at[1], &rule, at[9], *(int32_t *)at[10], rows);
}

/* ---- Anything else ---- */

typedef struct {
    npuc_loops loops;
    int start;
} Walk;

/* Whether the last element that the strides lead to is within the operand. */
static bool read_strides(size_t *strides, const Json *given, const npuc_loops *loops, uint64_t last,
                         const Tensor *operand) {
    if (given->type != JSON_LIST || given->count != loops->rank + 1) return false;
    for (int axis = 0; axis <= loops->rank; axis++) {
        strides[axis] = json_integer(&given->items[axis], 0, MOST_ELEMENTS);
        last += (uint64_t)(loops->sizes[axis] - 1) * strides[axis];
    }
    return last < (uint64_t)elements_of(operand);
}

READ(strided) {
    static const char *const names[] = {"copy", "neg",  "sqrt", "rsqrt", "exp", "sigmoid",
                                        "add",  "sub",  "mul",  "div",   "pow", "maximum",
                                        "sum",  "mean", "max",  "dot",   NULL};
    const Tensor *y = call->tensors[0], *a = call->tensors[1], *b = call->tensors[2];
    const Json *strides = json_list(options, "strides");
    Walk *walk = NEW(Walk, 1);
    npuc_loops *loops = &walk->loops;
    call->more = walk;
    call->choice = json_choice(json_member(options, "function"), names);
    walk->start = integer_or(options, "start", 0, 0);
    for (; loops->rank < y->rank; loops->rank++) loops->sizes[loops->rank] = y->shape[loops->rank];
    loops->sizes[loops->rank] = integer_or(options, "depth", 1, 1);
    bool takes_two = (call->choice >= NPUC_ADD && call->choice <= NPUC_MAXIMUM) ||
                     call->choice == NPUC_DOT;
    return strides->count == 1 + takes_two && takes_two == (b != NULL) &&
           read_strides(loops->a_strides, &strides->items[0], loops, walk->start, a) &&
           (!b || read_strides(loops->b_strides, &strides->items[1], loops, 0, b));
}

RUN(strided) {
    (void)context;
    Walk walk = *(const Walk *)call->more;
    if (walk.loops.rank) walk.loops.sizes[0] = rows;
    npuc_strided(call->choice, at[0], (float *)at[1] + walk.start, at[2], &walk.loops);
}

READ(concat) {
    const Tensor *y = call->tensors[0];
    int axis = json_integer(json_member(options, "axis"), -y->rank, y->rank - 1), outer = 1;
    for (int at = 0; at < (axis + y->rank) % y->rank; at++) outer *= y->shape[at];
    call->choice = outer;
    return N(y) == N(a) + N(b) && N(a) % outer == 0;
}

RUN(concat) {
    (void)context, (void)rows;
    npuc_concat(at[0], at[1], N(a) / call->choice, at[2], N(b) / call->choice, call->choice);
}

const Kernel KERNELS[] = {
    {"embedding", "f:rn = m:mn i:r", .run = run_embedding},
    {"quantize_rows", "b:rw = f:rw*", .run = run_quantize_rows},
    {"matmul", "f:rm = b:rn q:mn f:m?", .run = run_matmul},
    {"matmul", "f:rm = f:rn p:mn f:m?", .run = run_matmul},
    {"matmul_activation.gelu", "b:rm = b:rn q:mn f:m?", .run = run_matmul_gelu},
    {"matmul_activation.gelu_tanh", "b:rm = b:rn q:mn f:m?", .run = run_matmul_gelu_tanh},
    {"matmul_swiglu", "f:rw = b:rn q:mn", run_matmul_swiglu, .read = read_matmul_swiglu},
    {"matmul_swiglu", "f:rw = f:rn p:mn", run_matmul_swiglu, .read = read_matmul_swiglu},
    {"low_rank", "f:rm = f:rm* f:rn* c:nk c:km c:m?", run_low_rank, .read = read_low_rank},
    {"top_k", "f:rk i:rk = f:rw", run_top_k, read_top_k, {"k"}},
    {"pick", "f:rk = f:rw i:rk", .run = run_pick},
    {"mix", "f:rw = f:rkw f:rk", .run = run_mix},
    {"indexed_matmul", "f:rkw = f:rn i:rk m:mn", run_indexed, read_indexed, {"experts"}},
    {"indexed_matmul", "f:rkw = f:rkn i:rk m:mn", run_indexed, read_indexed, {"experts"}},
    {"indexed_matmul.swiglu", "f:rkw = f:rn i:rk m:mn", run_indexed, read_gated, {"experts"}},
    {"indexed_matmul.swiglu", "f:rkw = f:rkn i:rk m:mn", run_indexed, read_gated, {"experts"}},
    {"rms_norm", "f:rgw = f:rgw* f:w?", run_rms_norm, read_epsilon, {"epsilon"}},
    {"layer_norm", "f:rgw = f:rgw* f:w? f:w?", run_layer_norm, read_epsilon, {"epsilon"}},
    {"add_rms_norm", "f:rw f:rw = f:rw f:rw f:w?", run_add_rms_norm, read_epsilon, {"epsilon"}},
    {"activation.gelu", "f:rw = f:rw*", .run = run_gelu},
    {"activation.gelu_tanh", "f:rw = f:rw*", .run = run_gelu_tanh},
    {"activation.tanh", "f:rw = f:rw*", .run = run_tanh},
    {"activation.sigmoid", "f:rw = f:rw*", .run = run_sigmoid},
    {"add", "f:rw = f:rw f:rw", .run = run_add},
    {"add", "f:rw = f:rw f:w", .run = run_decode},
    {"mul", "f:rw = f:rw* f:rw*", .run = run_mul},
    {"mul", "f:rw = f:rw* f:w", .run = run_mul_by_row},
    {"swiglu", "f:rw = f:rw* f:rw*", .run = run_swiglu},
    {"rope", "f:rhw = f:rhw* f:rn f:rn", run_rope, .read = read_rope},
    {"quantize", "c:rw = f:rw*", .run = run_encode},
    {"dequantize", "f:rw = c:rw", .run = run_decode},
    {"dequantize_add", "f:rw = c:rw f:w", .run = run_decode},
    {"wanted_rows", "f:rw = f:rw* i:r i:3", .run = run_wanted_rows},
    {"cache_entries.key", "c:hwr = f:rhw*", .run = run_keys},
    {"cache_entries.value", "c:hrw = f:rhw*", .run = run_values},
    {"attention", "f:rhw = f:rhw* c:kwr c:krw i:r i:3 c:kwn? c:knw?", run_attention, read_attention,
     {"scale", "soft_cap", "window"}},
    {"attention", "f:rhw = f:rhw* c:kwr c:krw i:r i:3 i:r c:kwn? c:knw?", run_attention_ahead,
     read_attention_ahead, {"scale", "soft_cap", "window"}},
    {"attention.bidirectional", "f:rhw = f:rhw* c:kwr c:krw i:r i:3 f:hb?", run_bidirectional,
     read_bidirectional, {"scale", "soft_cap"}},
    {"cross_attention", "f:rhw = f:rhw* c:kwn c:knw f:rn", run_cross_attention, read_heads,
     {"scale", "soft_cap"}},
    {"conv", "f:rw f:1nw = f:rw* f:tw f:1nw i:_", run_conv, .read = read_conv},
    {"delta_rule", "f:rhw f:hnw = f:rkn* f:rkn* f:rhw* f:rh* f:rh* f:h f:w f:hnw i:_",
     run_delta_rule, read_delta_rule, {"epsilon", "levels"}},
    {"strided", "f:r_ = f:_ f:_?", run_strided, read_strided,
     {"function", "strides", "depth", "start"}},
    {"concat", "f:y = f:a f:b", run_concat, read_concat, {"axis"}},
    {0},
};
