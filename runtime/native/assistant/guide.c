#include "assistant/guide.h"

#include <string.h>

#include "assistant/calls.h"
#include "assistant/grammar.h"

enum { MOST_GRAMMAR_BYTES = 512 << 20 };

/* If the model may choose whether to call a tool, it is free until it begins a call. */
struct Guide {
    const Engine *engine;
    Matcher *matcher;
    enum { WATCHING, BINDING, GIVEN_UP } state;
    Parts parts;
    Tags tags;
};

Guide *guide_open(const Brief *brief, const Engine *engine, Bytes prompt_end) {
    work_begin();
    Heap *work = heap_within(), *outer = heap_use(work);
    work->limit = MOST_GRAMMAR_BYTES;
    const char *lark = grammar_of(brief);
    heap_use(outer);
    Guide guide = {engine, matcher_open(engine, lark), brief_binds_all(brief) ? BINDING : WATCHING,
                   parts_open(brief, prompt_end), parts_tags(brief)};
    release(work);
    matcher_allow(guide.matcher, NULL); /* some faults show only in a mask */
    return copy_of(&guide, 1, sizeof guide);
}

static Tokens encoded(const Guide *guide, Bytes text) {
    Tokens tokens = {0};
    int done = 0;
    for (int at = 0; at < text.count; at++)
        for (int each = 0; at >= done && each < guide->tags.count; each++) {
            struct Tag tag = guide->tags.items[each];
            if (strncmp(text.items + at, tag.text, strlen(tag.text))) continue;
            engine_encode(guide->engine, (Bytes){text.items + done, at - done}, &tokens);
            *APPEND(tokens.items, tokens.count) = tag.token;
            done = at + strlen(tag.text);
        }
    engine_encode(guide->engine, (Bytes){text.items + done, text.count - done}, &tokens);
    return tokens;
}

/* A call that has already gone astray is left to the check at the reply's end. */
static void watch(Guide *guide, int token) {
    parts_push(&guide->parts,
               tag_spelling(guide->tags, token, engine_spelling(guide->engine, token)));
    const Format *format = &guide->parts.brief->format;
    const char *mark = format->marker ?: format->opening;
    Bytes begun = guide->parts.held;
    while (is_space(*begun.items)) begun.items++, begun.count--;
    if (guide->parts.section != CALLING || strncmp(begun.items, mark, strlen(mark))) return;
    Tokens tokens = encoded(guide, begun);
    guide->state = matcher_admits(guide->matcher, tokens) ? BINDING : GIVEN_UP;
    if (guide->state == BINDING) matcher_take(guide->matcher, tokens);
}

bool guide_allow(Guide *guide, Tokens added, uint32_t *allowed) {
    work_begin();
    for (int at = 0; at < added.count; at++)
        if (guide->state == WATCHING) watch(guide, added.items[at]);
        else if (guide->state == BINDING)
            matcher_take(guide->matcher, (Tokens){&added.items[at], 1});
    if (guide->state == BINDING) matcher_allow(guide->matcher, allowed);
    work_check();
    return guide->state == BINDING;
}
