/* One head's attention, from its queries to its result, on only the entries that its rows can see.
 *
 * The graph gives a hidden entry a score of `floor`, which is the row's lowest score plus a
 * negative number. If that lies NEGLIGIBLE below the highest score, the 16-bit softmax gives it a
 * weight of exactly 0, and leaving it out changes no code. Leaving entries out can only raise the
 * floor, so the test is safe to make on those that remain. Rows that fail it are done again with
 * every entry.
 *
 * The entries come in `depth` segments, such as the cached and the new. The instruction is followed
 * by a PRODUCT for each segment's keys, and then one for each one's values. `dims[3]` counts the
 * entries, and `real` is softmax's beta. */

enum { QUERY = 1, VISIBLE, SCORES, FLOOR, WEIGHTS, DROP }; /* three of them are only encodings */
enum { MOST_SEGMENTS = 4 };
#define NEGLIGIBLE 11.0f /* e^-11 < 2^-15 */

/* In each segment, the entries from the first that any of the rows sees to the last. */
static void find_visible(const context *c, const instruction *op, span rows, span *spans) {
    const int count = op->dims[3];
    uint8_t *restrict seen = (uint8_t *)(c->scores + QUERIES * c->stride);
    memset(seen, 0, count);
    for (int row = 0; row < rows.count; row++) {
        const uint8_t *visible = row_of(c, op, operands_of(c, op) + VISIBLE, rows.first + row);
        EACH seen[i] |= visible[i];
    }
    for (int segment = 0; segment < op->depth; seen += op[++segment].dims[3]) {
        int first = 0, end = op[1 + segment].dims[3];
        while (end > 0 && !seen[end - 1]) end--;
        while (first < end && !seen[first]) first++;
        spans[segment] = (span){first, end - first};
    }
}

/* Fills the rows of `scores` with the spans' scores, side by side. Gives how many a row has. */
static int score(const context *c, const instruction *op, span rows, const span *spans) {
    const operand *query = operands_of(c, op) + QUERY;
    const int depth = op[1].depth;
    int width = 0;
    for (int row = 0; row < rows.count; row++)
        pack_left(query, row_of(c, op, query, rows.first + row), c->left + row * c->stride, depth);
    pack_ones(c->left + rows.count * c->stride, c->stride, depth);
    for (int segment = 0; segment < op->depth; segment++) {
        const instruction *keys = op + 1 + segment;
        for (int done = 0; done < spans[segment].count; done += COLUMNS) {
            const span columns = {spans[segment].first + done,
                                  least(COLUMNS, spans[segment].count - done)};
            accumulate(c, keys, c->left, rows.count, (span){0, depth}, columns, true);
            scaling s;
            find_scaling(c, keys, c->space->sums[rows.count], columns, &s);
            for (int row = 0; row < rows.count; row++)
                finish(c, keys, &s, c->space->sums[row], c->scores + row * c->stride + width,
                       columns.count);
            width += columns.count;
        }
    }
    return width;
}

/* Turns a row's scores into weights. Says whether a hidden entry surely weighs nothing. */
static bool weigh(const context *c, const instruction *op, int row, uint16_t *codes, int width,
                  const span *spans) {
    const operand *at = operands_of(c, op);
    float *restrict x = c->reals, floor, drop;
    uint16_t floor_code;
    decode(at + SCORES, codes, x, width);
    decode(at + DROP, start_of(c, at + DROP), &drop, 1);
    floor = extreme(x, width, -1) + drop;
    encode(at + FLOOR, &floor, &floor_code, 1);
    decode(at + SCORES, &floor_code, &floor, 1);
    const float hidden = floor;
    const uint8_t *visible = row_of(c, op, at + VISIBLE, row);
    for (int segment = 0; segment < op->depth; visible += op[++segment].dims[3]) {
        const int count = spans[segment].count;
        const uint8_t *restrict part = visible + spans[segment].first;
        EACH {
            const float own = x[i];
            x[i] = part[i] ? own : hidden;
        }
        x += count;
    }
    x -= width;
    const float top = softmax(c, x, width, op->real, true);
    encode(at + WEIGHTS, x, codes, width);
    return hidden * op->real - top < -NEGLIGIBLE;
}

static void mix_values(const context *c, const instruction *op, span rows, const span *spans) {
    const instruction *values = op + 1 + op->depth;
    const operand *y = operands_of(c, op);
    int16_t *lefts[MOST_SEGMENTS], *left = c->left;
    const uint16_t *weights = c->scores;
    for (int segment = 0; segment < op->depth; segment++) {
        const int count = spans[segment].count;
        for (int row = 0; row < rows.count; row++)
            pack_left(y + WEIGHTS, weights + row * c->stride, left + row * c->stride, count);
        pack_ones(left + rows.count * c->stride, c->stride, count);
        lefts[segment] = left, left += rounded_up(count, 4), weights += count;
    }
    for (int column = 0; column < values->dims[3]; column += COLUMNS) {
        const span columns = {column, least(COLUMNS, values->dims[3] - column)};
        for (int segment = 0; segment < op->depth; segment++)
            accumulate(c, values + segment, lefts[segment], rows.count, spans[segment], columns,
                       lefts[segment] == c->left);
        scaling s;
        find_scaling(c, values, c->space->sums[rows.count], columns, &s);
        for (int row = 0; row < rows.count; row++)
            finish(c, values, &s, c->space->sums[row],
                   row_of(c, op, y, rows.first + row) + column * bytes_of(y), columns.count);
    }
}

/* Whether the spans' entries were enough to find the weights. */
static bool find_weights(const context *c, const instruction *op, span rows, const span *spans) {
    const int width = score(c, op, rows, spans);
    bool is_enough = width > 0;
    for (int row = 0; row < rows.count && is_enough; row++)
        is_enough = weigh(c, op, rows.first + row, c->scores + row * c->stride, width, spans) ||
                    width == op->dims[3];
    return is_enough;
}

static void run_attention(const context *c, const instruction *op, int part) {
    const int blocks = (rows_of(op) + QUERIES - 1) / QUERIES;
    c->space->packed = NULL;
    for (int block = share(op, part, blocks); block < share(op, part + 1, blocks); block++) {
        const span rows = {block * QUERIES, least(QUERIES, rows_of(op) - block * QUERIES)};
        span spans[MOST_SEGMENTS];
        find_visible(c, op, rows, spans);
        while (!find_weights(c, op, rows, spans))
            for (int segment = 0; segment < op->depth; segment++)
                spans[segment] = (span){0, op[1 + segment].dims[3]};
        mix_values(c, op, rows, spans);
    }
}
