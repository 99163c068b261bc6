/* A product of codes: [rows, depth] times [depth, columns], summed exactly.
 *
 * Both sides become 16-bit numbers, two to a lane. Of four terms, the first pairs with the third
 * and the second with the fourth, since two shifts part a lane's bytes that way. The right side is
 * read where it lies, a panel at a time, so weights are never copied whole. Sums go from 32 bits
 * into float64, which holds them exactly and is what the semantics scale them in.
 *
 * The left side keeps its offset out of its numbers. A last row of ones gives each column's own
 * sum, by which that offset is then counted in. */

/* The operands. The right side and the multipliers have a row for each term or block of terms, and
 * GAIN, ZERO and BIAS have a float64 for each column. `block` is 0 without LPBQ, and `real` is the
 * zero point that a coarse gain scales. */
enum { RESULT, LEFT, RIGHT, GAIN, ZERO, BIAS, MULTIPLIERS };

typedef int32_t pair_of_terms __attribute__((may_alias));

INLINE int centre_of(const operand *x) { return x->type == U16 ? 32768 : 0; }

/* One row of the left side, filled out with zeros to a multiple of four terms. */
APART void pack_left(const operand *x, const void *from, int16_t *to, int count) {
    const int centre = centre_of(x);
#define CENTRED(T) EACH to[i] = (int16_t)(((const T *)from)[i] - centre)
    BY_TYPE(x, CENTRED)
    while (count % 4) to[count++] = 0;
    typedef uint64_t four __attribute__((may_alias));
    count /= 4;
    EACH {
        const uint64_t terms = ((four *)to)[i], swap = (terms ^ terms >> 16) & 0xFFFF0000;
        ((four *)to)[i] = terms ^ swap ^ swap << 16;
    }
}

/* The row of ones, and one of zeros after it since tiles have an even number of rows. */
APART void pack_ones(int16_t *to, int64_t stride, int count) {
    const int whole = count / 4 * 4, rest = count - whole;
    memset(to + stride, 0, (size_t)rounded_up(count, 4) * sizeof *to);
    for (int i = 0; i < whole; i++) to[i] = 1;
    if (rest) memcpy(to + whole, (int16_t[]){1, rest > 2, rest > 1, 0}, 4 * sizeof *to);
}

/* One byte of each of the right side's codes, which stands for (byte ^ flip) + offset. */
typedef struct {
    const uint8_t *first;
    int64_t down, across;
    int flip, offset;
    uintptr_t ahead; /* the next panel's weights, which are fetched in the order that they lie in */
} plane;

/* LANES columns by 4 * LANES terms, where a column's terms lie side by side. */
INLINE void pack_square(const plane *w, const uint8_t *from, int32_t (*panel)[COLUMNS],
                        int column) {
    lanes rows[LANES / 4][4];
    UNROLLED for (int row = 0; row < 4; row++) {
        UNROLLED for (int piece = 0; piece < LANES / 4; piece++) {
            const uint8_t *first = from + row * w->across + 16 * piece;
            rows[piece][row] = pieces(first, 4 * w->across);
        }
    }
    const uint16_t flip = (uint16_t)(w->flip * 0x101);
    const int16_t offset = (int16_t)w->offset;
    UNROLLED for (int piece = 0; piece < LANES / 4; piece++) {
        const lanes *r = rows[piece];
        const lanes a = ZIP(lo, 32, r[0], r[1]), b = ZIP(lo, 32, r[2], r[3]);
        const lanes c = ZIP(hi, 32, r[0], r[1]), d = ZIP(hi, 32, r[2], r[3]);
        const lanes fours[4] = {ZIP(lo, 64, a, b), ZIP(hi, 64, a, b), ZIP(lo, 64, c, d),
                                ZIP(hi, 64, c, d)};
        UNROLLED for (int four = 0; four < 4; four++) {
            const unsigned_halves bytes = (unsigned_halves)fours[four] ^ flip;
            *(halves *)&panel[8 * piece + 2 * four][column] = (halves)(bytes & 0xFF) + offset;
            *(halves *)&panel[8 * piece + 2 * four + 1][column] = (halves)(bytes >> 8) + offset;
        }
    }
}

/* Any part of a panel, in any layout. Terms past `depth` meet zeros, so any value will do. */
APART void pack_any(const plane *w, int32_t (*panel)[COLUMNS], int term, int depth, int column,
                    int end) {
    const int flip = w->flip, offset = w->offset, count = end - column;
    const int64_t across = w->across;
    for (int pair = term / 2; count > 0 && pair < rounded_up(depth, 4) / 2; pair++) {
        const int first = pair / 2 * 4 + pair % 2;
        const uint8_t *restrict a = w->first + least(first, depth - 1) * w->down + column * across;
        const uint8_t *restrict b =
            w->first + least(first + 2, depth - 1) * w->down + column * across;
        int16_t *restrict to = (int16_t *)&panel[pair][column];
#define INTERLEAVE(step) \
    EACH to[2 * i] = (int16_t)((a[i * step] ^ flip) + offset), \
         to[2 * i + 1] = (int16_t)((b[i * step] ^ flip) + offset)
        if (across == 1) INTERLEAVE(1);
        else if (across == 2) INTERLEAVE(2);
        else INTERLEAVE(across);
    }
}

APART void pack_right(plane w, int32_t (*panel)[COLUMNS], int depth, int columns) {
    const int square_columns = w.down == 1 ? columns / LANES * LANES : 0;
    const int square_depth = depth / (4 * LANES) * (4 * LANES);
    for (int column = 0; column < square_columns; column += LANES)
        for (int term = 0; term < square_depth; term += 4 * LANES) {
            UNROLLED for (int line = 0; line < LANES * LANES / 16; line++, w.ahead += 64)
                __builtin_prefetch((const void *)w.ahead, 0, 2);
            pack_square(&w, w.first + column * w.across + term, panel + term / 2, column);
        }
    pack_any(&w, panel, square_depth, depth, 0, square_columns);
    pack_any(&w, panel, 0, depth, square_columns, columns);
}

static void multiply_blocks(const context *c, const instruction *op, int term, int depth,
                            int column, int count) {
    const operand *multipliers = operands_of(c, op) + MULTIPLIERS;
    int32_t twice[COLUMNS] __attribute__((aligned(64))) = {0};
    for (int done = 0; done < depth;) {
        const int block = (term + done) / op->block,
                  end = least(depth, (block + 1) * op->block - term);
        const uint8_t *row = start_of(c, multipliers) + block * multipliers->strides[2] + column;
        EACH twice[i] = row[i] * 0x10001;
        for (; done < end; done += 2)
            for (int lane = 0; lane < COLUMNS; lane += LANES)
                *(unsigned_halves *)&c->space->panel[done / 2][lane] *=
                    *(unsigned_halves *)&twice[lane];
    }
}

/* How a tile's sums go into the float64 ones. */
typedef struct {
    double factor;
    bool is_first;
} adding;

APART void add_sums(double (*restrict sums)[COLUMNS],
                    int32_t (*restrict tile)[TILE_VECTORS * LANES], int rows, int column,
                    adding how) {
    const int count = TILE_VECTORS * LANES;
    for (int row = 0; row < rows; row++) {
        if (how.is_first) EACH sums[row][column + i] = tile[row][i] * how.factor;
        else EACH sums[row][column + i] += tile[row][i] * how.factor;
    }
}

INLINE void multiply_tile(const context *c, const int16_t *left, int row, int column, int pairs,
                          adding how, const int rows) {
    lanes sums[6][TILE_VECTORS], right[TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = (lanes){0};
    for (int64_t pair = 0; pair < pairs; pair++) {
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            right[v] = ARRANGED(*(lanes *)&c->space->panel[pair][column + v * LANES]);
        UNROLLED for (int r = 0; r < rows; r++) {
            const int32_t x = ((const pair_of_terms *)(left + (row + r) * c->stride))[pair];
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                sums[r][v] = add_products(sums[r][v], right[v], x);
        }
    }
    int32_t tile[6][TILE_VECTORS * LANES] __attribute__((aligned(64)));
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) *(lanes *)&tile[r][v * LANES] = sums[r][v];
    add_sums(c->space->sums + row, tile, rows, column, how);
}

APART void multiply_panel(const context *c, const int16_t *left, int rows, int depth, int columns,
                          adding how) {
    const int pairs = rounded_up(depth, 4) / 2;
    for (int row = 0; row < rows; row += 6) {
        for (int column = 0; column < columns; column += TILE_VECTORS * LANES) {
            if (rows - row > 4) multiply_tile(c, left, row, column, pairs, how, 6);
            else if (rows - row > 2) multiply_tile(c, left, row, column, pairs, how, 4);
            else multiply_tile(c, left, row, column, pairs, how, 2);
        }
    }
}

typedef struct {
    int first, count;
} span;

/* Adds to the workspace's sums, or starts them: `rows` packed rows and the row of ones, times these
 * terms of these columns of the right side. A 16-bit right side goes a byte at a time. */
APART void accumulate(const context *c, const instruction *op, const int16_t *left, int rows,
                      span terms, span columns, bool is_first) {
    const operand *right = operands_of(c, op) + RIGHT;
    const int top = bytes_of(right) - 1, offset = (int)right->shift;
    const int high_offset = top ? (int)ceil(offset / 256.0) : offset;
    for (int done = 0; done < terms.count; done += DEPTH) {
        const int term = terms.first + done, depth = least(DEPTH, terms.count - done);
        for (int byte = top; byte >= 0; byte--, is_first = false) {
            plane w = {.down = right->strides[2], .across = right->strides[3]};
            w.first = start_of(c, right) + term * w.down + columns.first * w.across + byte;
            w.ahead = (uintptr_t)w.first - term + COLUMNS * (w.across + done);
            w.flip = byte == top && is_signed(right) ? 128 : 0;
            w.offset = byte == top ? high_offset - w.flip : offset - 256 * high_offset;
            pack_right(w, c->space->panel, depth, columns.count);
            if (op->block) multiply_blocks(c, op, term, depth, columns.first, columns.count);
            multiply_panel(c, left + done, rows + 1, depth, columns.count,
                           (adding){byte ? 256 : 1, is_first});
        }
    }
}

INLINE int64_t total_of(lanes sums) {
    int32_t each[LANES];
    int64_t total = 0;
    memcpy(each, &sums, sizeof each);
    for (int lane = 0; lane < LANES; lane++) total += each[lane];
    return total;
}

static bool can_stream(const context *c, const instruction *op) {
    const operand *right = operands_of(c, op) + RIGHT;
    return right->type == S8 && right->shift == 0 && right->strides[2] == 1 && !op->block &&
           op->depth % (4 * LANES) == 0;
}

/* What `accumulate` gives for one row. Decoding waits for memory, so this reads it in order. */
APART void stream(const context *c, const instruction *op, span columns) {
    enum { AT_ONCE = 64, AHEAD = 4096 }; /* vectors whose sums fit 32 bits; bytes to fetch early */
    const operand *right = operands_of(c, op) + RIGHT;
    const int vectors = op->depth / (4 * LANES), count = op->depth / 4;
    lanes *evens = (lanes *)c->reals, *odds = evens + vectors;
    EACH {
        ((pair_of_terms *)evens)[i] = ((const pair_of_terms *)c->left)[2 * i];
        ((pair_of_terms *)odds)[i] = ((const pair_of_terms *)c->left)[2 * i + 1];
    }
    for (int column = 0; column < columns.count; column++) {
        const uint8_t *from = start_of(c, right) + (columns.first + column) * right->strides[3];
        int64_t total = 0, own = 0;
        for (int first = 0; first < vectors; first += AT_ONCE) {
            lanes a = {0}, b = {0}, ones = {0};
            for (int v = first; v < least(vectors, first + AT_ONCE); v++, from += sizeof(lanes)) {
                unsigned_halves bytes;
                memcpy(&bytes, from, sizeof bytes);
                __builtin_prefetch((const void *)((uintptr_t)from + AHEAD));
                const halves even = (halves)(bytes << 8) >> 8, odd = (halves)bytes >> 8;
                a = add_dot(a, (lanes)even, evens[v]);
                b = add_dot(b, (lanes)odd, odds[v]);
                ones = add_dot(ones, (lanes)(even + odd), (lanes){0} + 0x10001);
            }
            total += total_of(a + b), own += total_of(ones);
        }
        c->space->sums[0][column] = (double)total, c->space->sums[1][column] = (double)own;
    }
}

/* What `SumScaler` and its caller apply to each column. */
typedef struct {
    double before[COLUMNS], after[COLUMNS], gain[COLUMNS];
} scaling;

INLINE double shortened(double value) { return floor(value * (1.0 / 256)) * 256; }

/* `ones` are the sums of the row of ones. */
APART void find_scaling(const context *c, const instruction *op, const double *ones, span columns,
                        scaling *s) {
    const operand *at = operands_of(c, op);
    const int offset = (int)at[LEFT].shift, stray = op->flags & DROPS_A_BYTE ? offset & 255 : 0;
    const int count = columns.count;
#define OF_COLUMN(which) \
    (*(const double *)(start_of(c, at + which) + (columns.first + i) * at[which].strides[3]))
    EACH {
        s->before[i] = ones[i] * (centre_of(at + LEFT) + offset - stray);
        s->after[i] = ones[i] * stray + OF_COLUMN(BIAS);
        s->gain[i] = OF_COLUMN(GAIN);
    }
    if (op->flags & IS_COARSE) EACH {
        s->after[i] += OF_COLUMN(ZERO);
        if (op->flags & DROPS_A_BYTE) s->after[i] = shortened(s->after[i]);
    }
}

APART void finish(const context *c, const instruction *op, const scaling *restrict s,
                  const double *restrict sums, void *to, int count) {
    const operand *y = operands_of(c, op);
    const double zero = op->real, shift = y->shift, low = lowest_of(y), high = highest_of(y);
    const double unit = op->flags & DROPS_A_BYTE ? 256 : 1, inverse = 1 / unit;
    int32_t codes[COLUMNS];
    EACH {
        const double kept = floor((sums[i] + s->before[i]) * inverse) * unit;
        double steps = floor((kept + s->after[i]) * s->gain[i] - zero + shift);
        steps = steps > low ? steps : low;
        codes[i] = (int32_t)(steps < high ? steps : high);
    }
    if (bytes_of(y) == 2) EACH((uint16_t *)to)[i] = (uint16_t)codes[i];
    else EACH((uint8_t *)to)[i] = (uint8_t)codes[i];
}

/* A step's spare rows are all alike, so a row that repeats the one before is only copied. */
static void pack_distinct_rows(const context *c, const instruction *op, int first, int rows) {
    const operand *x = operands_of(c, op) + LEFT;
    workspace *space = c->space;
    const uint8_t *last = NULL;
    space->distinct = 0;
    for (int row = 0; row < rows; row++) {
        const uint8_t *from = row_of(c, op, x, first + row);
        space->is_repeat[row] = last && memcmp(from, last, (size_t)op->depth * bytes_of(x)) == 0;
        if (!space->is_repeat[row])
            pack_left(x, from, c->left + space->distinct++ * c->stride, op->depth);
        last = from;
    }
    pack_ones(c->left + space->distinct * c->stride, c->stride, op->depth);
}

static void run_product(const context *c, const instruction *op, int part) {
    const operand *y = operands_of(c, op);
    workspace *space = c->space;
    const int panels = (op->dims[3] + COLUMNS - 1) / COLUMNS;
    const int all = panels * ((rows_of(op) + ROWS - 1) / ROWS);
    for (int index = share(op, part, all); index < share(op, part + 1, all); index++) {
        const int block = index / panels, first = block * ROWS,
                  rows = least(ROWS, rows_of(op) - first);
        const int column = index % panels * COLUMNS;
        const span columns = {column, least(COLUMNS, op->dims[3] - column)};
        if (space->packed != op || space->packed_block != block ||
            space->packed_call != c->plan->calls)
            pack_distinct_rows(c, op, first, rows);
        space->packed = op, space->packed_block = block, space->packed_call = c->plan->calls;
        if (space->distinct == 1 && can_stream(c, op)) stream(c, op, columns);
        else accumulate(c, op, c->left, space->distinct, (span){0, op->depth}, columns, true);
        scaling s;
        find_scaling(c, op, space->sums[space->distinct], columns, &s);
        uint8_t *last = NULL;
        for (int row = 0, distinct = 0; row < rows; row++) {
            uint8_t *to = row_of(c, op, y, first + row) + column * bytes_of(y);
            if (space->is_repeat[row]) memcpy(to, last, (size_t)columns.count * bytes_of(y));
            else finish(c, op, &s, space->sums[distinct++], to, columns.count);
            last = to;
        }
    }
}
