#include "tasks/drafters.h"

#include "system/report.h"

enum { MOST_LOOKAHEAD = 1024 };
/* In a longer step the NPU takes recurrent state a block at a time, which rounds differently. */
enum { MOST_ROWS_IN_TURN = 16 };

static int lookahead_size(const Json *compiled, const char *name, int given, int least, int usual) {
    if (!given && compiled) return json_integer(json_member(compiled, name), least, MOST_LOOKAHEAD);
    require(!given || (given >= least && given <= MOST_LOOKAHEAD), "request",
            "%s must be from %d to %d", name, least, MOST_LOOKAHEAD);
    return given ? given : usual;
}

static Drafter *lookahead_for(const Bundle *bundle, const Program *verifier,
                              const npuc_settings *settings) {
    require(!bundle->has_state, "request",
            "lookahead checks a tree of guesses, and recurrent state can follow only one "
            "line: use retrieval");
    const Json *compiled = json_find(&bundle->manifest, "lookahead");
    /* The CPU pays for each row, and the window's rows cost more there than they win. */
    int window = lookahead_size(compiled, "window", settings->window, 1, 2);
    return lookahead_create(lookahead_size(compiled, "ngram", settings->ngram, 2, 3),
                            verifier->on_npu ? window : 0,
                            lookahead_size(compiled, "gcap", settings->gcap, 1, 2));
}

static npuc_drafter best_drafter(const Bundle *bundle, const Program *verifier) {
    if (!verifier || (bundle->has_state && verifier->on_npu && verifier->rows > MOST_ROWS_IN_TURN))
        return NPUC_DRAFTER_NONE;
    if (bundle->draft) return NPUC_DRAFTER_MODEL;
    return json_find(&bundle->manifest, "lookahead") ? NPUC_DRAFTER_LOOKAHEAD
                                                     : NPUC_DRAFTER_RETRIEVAL;
}

Drafter *drafter_for(const Bundle *bundle, DraftModel *draft_model, const npuc_settings *settings) {
    const Program *verifier = NULL;
    for EACH_PROGRAM(program, bundle)
        if (program->kind == VERIFY) verifier = program;
    npuc_drafter choice = settings->drafter ? settings->drafter : best_drafter(bundle, verifier);
    require(choice != NPUC_DRAFTER_MODEL || draft_model, "request",
            "the bundle has no draft model: compile it with --draft MODEL");
    if (choice == NPUC_DRAFTER_NONE) return NULL;
    if (!verifier) {
        report("warning nothing is drafted: compile the bundle with --verify-rows 16");
        return NULL;
    }
    if (choice == NPUC_DRAFTER_MODEL)
        return draft_model_drafter(draft_model, settings->temperature);
    if (choice == NPUC_DRAFTER_RETRIEVAL) return retrieval_create();
    return lookahead_for(bundle, verifier, settings);
}
