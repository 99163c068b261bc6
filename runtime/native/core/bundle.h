/* A bundle's manifest as structures, checked so that no step can reach outside its buffers. */
#ifndef RUNNER_BUNDLE_H
#define RUNNER_BUNDLE_H

#include "core/buffer.h"
#include "system/system.h"
#include "system/turns.h"

struct Instruction;

/* A graph on the NPU, or a function on the CPU. Its ports are its inputs and then its outputs. */
typedef struct {
    const char *name;
    bool on_npu;
    const Json *entry;
    int inputs, ports;
    /* The executor fills in the rest. */
    size_t *port_bytes; /* NULL if the executor checks each call itself */
    int binary; /* the number of the context binary that holds it, on the NPU */
    void (*run)(const struct Instruction *call);
    void *state;
} Graph;

/* One layer's keys or values. Its memory is laid out for `laid_for` tokens at the moment.
 * If it `forgets`, it is a ring, with token i at i % capacity; or, with a `token_axis` and a
 * capacity of 0, it is a recurrent state, which each step replaces whole.
 * One that is `for_request` holds the `filled` tokens of the text that last wrote it. */
typedef struct {
    const char *name;
    int token_axis, capacity, laid_for, filled;
    bool forgets, for_request;
    bool holds_hidden; /* the final norm's rows, which a prediction head takes */
    Buffer buffer;
} Cache;

/* A tensor that graphs take as an input, and that an adapter fills. All steps share its memory. */
typedef struct {
    const char *name;
    Buffer buffer;
} Held;

typedef enum {
    OP_TOKENS, OP_POSITIONS, OP_PARENTS, OP_WANTED, OP_EXTENT, OP_MASK, OP_ROPE_TABLE,
    OP_WANTED_ROWS, OP_CACHE_READ, OP_CACHE_WRITE, OP_CALL, OP_LOGITS, OP_KEPT, OP_TOKEN_TYPES,
    OP_POOL, OP_EMBEDDING, OP_SCORE, OP_FEATURES, OP_PLACE, OP_ADDED, OP_HELD,
} Op;

/* Where a row stands in its view of an image, and how many of the view's rows follow it. */
typedef enum { PLACE_Y, PLACE_X, PLACE_AHEAD, PLACES } Place;
extern const char *const PLACE_NAMES[];

typedef enum { POOL_MEAN, POOL_MAX, POOL_FIRST, POOL_LAST } Pooling;

typedef struct Instruction {
    Op op;
    int inputs, count;
    Buffer **buffers; /* its inputs, and then its outputs */
    bool only_for_logits;
    Cache *cache;
    float *frequencies, *long_frequencies; /* the second are for texts past the bundle's `limit` */
    int *axes; /* for each frequency, the input that holds its positions */
    Place place;
    int part;   /* of added rows */
    int window; /* of a mask, or 0 */
    bool is_bidirectional;
    Pooling pooling;
    float *sums; /* room for two of a pool's rows */
    Graph *graph;
    int batch;      /* the rows that its graph takes at a time, or 0 for all */
    Buffer **ports; /* what its graph is called on: `buffers`, or room for a batch of each */
    void *binding;  /* the ports in the form that the graph's executor passes on */
} Instruction;

typedef enum { PREFILL, DECODE, VERIFY, ENCODE } ProgramKind;

typedef struct {
    const char *name;
    ProgramKind kind;
    int rows, past, context;
    bool on_npu;
    bool selects_rows; /* its logits are only the wanted rows' */
    double *costs;     /* for 1, 2, ... rows in use; the last stands for any more */
    int cost_count;
    Buffer *buffers;
    Buffer *output; /* NULL if its entry only writes state */
    Buffer **parts; /* what it gives, if that is rows for another entry */
    Instruction *instructions;
    int buffer_count, instruction_count;
} Program;

typedef enum { GIVES_NOTHING, GIVES_LOGITS, GIVES_EMBEDDING, GIVES_SCORE, GIVES_ROWS } Gives;

/* One thing that the model can be asked to do. The ports' other settings are read where needed. */
typedef struct {
    const char *name;
    Gives gives;
    const Json *tokens_port, *output_port; /* NULL in formats 1 and 2 */
    const Json *features_port;             /* in place of tokens, with so many numbers a row: */
    int width;
    int vocabulary, token_types;           /* how many there are, or 0 for no such port */
    int output_size;                       /* the numbers in one row of its output */
    int parts, part_width, rows_a_token;   /* of the added rows that it takes or gives */
    bool has_place[PLACES];
    Program *programs;
    int program_count;
} Entry;

typedef struct Bundle {
    const char *folder, *receipts;
    Json manifest;
    uint32_t identity; /* the checksum of the manifest, which holds those of the other files */
    struct Bundle *draft; /* that of a small model which guesses for this one, or NULL */
    bool is_draft;
    struct npuc_context *threads; /* of its CPU work, which its draft's shares */
    struct Npu *npu;   /* NULL unless it has graphs there */
    Graph *graphs;
    Entry *entries;
    Program *all_programs;
    Cache *caches; /* a sequence's come first, and then a request's */
    int graph_count, entry_count, all_program_count, all_cache_count;
    /* Of the first entry that gives logits. With none, the counts are 0. */
    Program *programs;
    int cache_count, program_count;
    int context, vocabulary;
    bool has_state;
    int limit; /* under LongRoPE, the most tokens in a short text; or else 0 */
    /* Its buffers serve one step at a time, and its caches one sequence: see core/seat.h. */
    Queue *queue;
    struct Seat *seated;
    int wanted; /* the rows of output that the step under way gives, or the last one */
    Held *held;
    int held_count;
    uint64_t held_for; /* the origin of the adapter that they have now */
} Bundle;

/* The steps of one entry, or those that a bundle generates with. */
#define EACH_PROGRAM(name, bundle)             \
    (const Program *name = (bundle)->programs; \
     name < (bundle)->programs + (bundle)->program_count; name++)
#define EVERY_PROGRAM(name, bundle)                \
    (const Program *name = (bundle)->all_programs; \
     name < (bundle)->all_programs + (bundle)->all_program_count; name++)
#define EACH_CACHE(name, bundle) \
    (Cache *name = (bundle)->caches; name < (bundle)->caches + (bundle)->cache_count; name++)
#define EACH_INSTRUCTION(name, program)           \
    (Instruction *name = (program)->instructions; \
     name < (program)->instructions + (program)->instruction_count; name++)

/* `receipts` is a folder in which to note the files that have been checked, or NULL. */
Bundle *bundle_open(const char *folder, const char *receipts);

/* The first entry with such an output, or NULL. */
const Entry *bundle_entry(const Bundle *bundle, Gives gives);

/* One of a port's settings that is a whole number. The manifest leaves out the `usual` one. */
int port_number(const Json *port, const char *setting, int usual);

/* Maps a file of the bundle, once its size and checksum are found to be right. */
Mapping bundle_map(const Bundle *bundle, const char *name);
uint32_t bundle_checksum(const Bundle *bundle, const char *name);

/* In program.c. */
void program_read(Program *program, const Json *step, const Entry *entry, Bundle *bundle);

#endif
