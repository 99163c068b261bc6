/* Embedding and reranking: from texts to an entry's samples, as tools/running/reading.py does it. */
#include <math.h>
#include <string.h>

#include "tasks/entries.h"

typedef struct {
    npuc_model *model;
    const Entry *entry;
    npuc_reading reading;
    Chars prompt;
    Heap *work; /* for one text at a time, since a call may have any number */
} Reader;

static const char *prompt_for(const Entry *entry, const npuc_reading *reading) {
    require(!reading->prompt || !reading->prompt_name, "request",
            "give a prompt or a prompt's name, but not both");
    if (reading->prompt) return reading->prompt;
    const Json *usual = json_find(entry->tokens_port, "default_prompt");
    const char *name = reading->prompt_name;
    if (!name && !usual) return "";
    if (!name) name = json_string(usual);
    const Json *prompts = json_find(entry->tokens_port, "prompts");
    const Json *saved = prompts ? json_find(prompts, name) : NULL;
    require(saved || strcmp(name, "query") == 0 || strcmp(name, "document") == 0, "request",
            "the model has no prompt named '%s'", name);
    return saved ? json_string(saved) : "";
}

static Reader reader_open(npuc_model *model, Gives gives, const npuc_reading *given) {
    Reader reader = {model, entry_giving(model, gives), npuc_default_reading(), {0}, heap_within()};
    read_sized(&reader.reading, given, "reading");
    reader.prompt = chars_given(prompt_for(reader.entry, &reader.reading), 0, 0, "the prompt");
    reply_displace(model);
    return reader;
}

static Tokens tokens_of(const Reader *reader, Chars prompt, npuc_text text, const char *name) {
    Chars whole = chars_join(prompt, chars_given(text.text, text.length, 0, name));
    return tokenizer_encode(tokenizer_of(reader->model), whole, false);
}

/* Each text alone, or after the query. */
static void read_all(const Reader *reader, const Tokens *query, const npuc_text *texts, int count,
                     float *results) {
    require(count == 0 || (count > 0 && texts && results), "request",
            "the texts or the place for their results is NULL");
    int longest = entry_longest(reader->entry);
    Sample *samples = NEW(Sample, count);
    for (int at = 0; at < count; at++) {
        require(!atomic_load(&reader->model->is_cancelled), "request", "the call was cancelled");
        Heap *outer = heap_use(reader->work);
        const char *name = formatted("%s %d of %d", query ? "document" : "text", at + 1, count);
        Tokens own = tokens_of(reader, query ? (Chars){0} : reader->prompt, texts[at], name);
        Tokens both[] = {query ? *query : own, own};
        Framed made = tokenizer_frame(tokenizer_of(reader->model), both, query ? 2 : 1, longest);
        require(made.uncut <= longest || reader->reading.truncate, "context",
                "%s%s has %d tokens, but the model takes %d: split it, or set truncate", name,
                query ? ", with the query," : "", made.uncut, longest);
        heap_use(outer);
        int kept = made.tokens.count;
        samples[at] = (Sample){copy_of(made.tokens.items, kept, sizeof(int32_t)),
                               copy_of(made.types.items, kept, sizeof(int32_t)), kept, NULL};
        heap_clear(reader->work);
    }
    entry_run(reader->model, reader->entry, samples, count, NULL, results);
}

static void embed(npuc_model *model, const npuc_text *texts, int count, const npuc_reading *given,
                  float *vectors) {
    Reader reader = reader_open(model, GIVES_EMBEDDING, given);
    int size = reader.entry->output_size, kept = reader.reading.dimensions;
    require(kept >= 0 && kept <= size, "request", "the dimensions must be from 1 to %d, not %d",
            size, kept);
    bool is_cut = kept && kept < size && vectors && count > 0;
    float *whole = is_cut ? NEW(float, (size_t)count * size) : vectors;
    read_all(&reader, NULL, texts, count, whole);
    const Json *normalize = json_find(reader.entry->output_port, "normalize");
    for (size_t text = 0; is_cut && text < (size_t)count; text++) {
        const float *row = whole + text * size;
        double squares = 0;
        for (int at = 0; at < kept; at++) squares += (double)row[at] * row[at];
        double length = normalize && normalize->number ? MAX(sqrt(squares), 1e-12) : 1;
        for (int at = 0; at < kept; at++) vectors[text * kept + at] = row[at] / length;
    }
}

static void rerank(npuc_model *model, npuc_text query, const npuc_text *documents, int count,
                   const npuc_reading *given, float *scores) {
    Reader reader = reader_open(model, GIVES_SCORE, given);
    require(!reader.reading.dimensions, "request", "dimensions are for embeddings, not for scores");
    Tokens first = tokens_of(&reader, reader.prompt, query, "the query");
    read_all(&reader, &first, documents, count, scores);
}

npuc_result npuc_embed(npuc_model *model, const npuc_text *texts, int count,
                       const npuc_reading *reading, float *vectors) {
    RETURN_RESULT_OF(model, embed(model, texts, count, reading, vectors));
}

npuc_result npuc_rerank(npuc_model *model, npuc_text query, const npuc_text *documents, int count,
                        const npuc_reading *reading, float *scores) {
    RETURN_RESULT_OF(model, rerank(model, query, documents, count, reading, scores));
}

static int output_size(const npuc_model *model, Gives gives) {
    const Entry *entry = model ? bundle_entry(model->bundle, gives) : NULL;
    return entry ? entry->output_size : 0;
}

int npuc_embedding_size(const npuc_model *model) { return output_size(model, GIVES_EMBEDDING); }

int npuc_score_size(const npuc_model *model) { return output_size(model, GIVES_SCORE); }
