#include "text/pattern.h"

#include "system/report.h"

enum { MOST_STEPS = 1001 };

typedef enum { ACCEPT, REPEAT, REPEAT_ALL, TRY, JUMP, IF_AHEAD, UNLESS_AHEAD } Action;

/* For the repeats, `target` is the place of a set, which starts with its length. For the rest it is
 * a distance forwards in the code. */
typedef struct {
    uint32_t action, target, least, most;
} Step;

Pattern pattern_open(const Tables *tables, const Json *entry) {
    Pattern pattern = {table_at(tables, entry, "code"), table_at(tables, entry, "sets")};
    const Step *steps = (const Step *)pattern.code.words;
    uint32_t count = pattern.code.count / 4;
    bool is_sound = count > 0 && count <= MOST_STEPS && steps[count - 1].action == ACCEPT;
    for (uint32_t at = 0; is_sound && at < count; at++) {
        uint32_t action = steps[at].action, target = steps[at].target;
        if (action == REPEAT || action == REPEAT_ALL)
            is_sound = table_holds(pattern.sets, target, 1) &&
                       table_holds(pattern.sets, target + 1, pattern.sets.words[target]);
        else is_sound = action == ACCEPT || (target > 0 && target < count - at);
    }
    require_sound(is_sound, "%s has a damaged pattern", TEXT_TABLES);
    return pattern;
}

/* The code only ever goes forwards, so its length bounds the depth of this recursion. */
static int run(const Pattern *pattern, const Step *step, Chars text, int at) {
    for (int end;;) switch ((Action)step->action) {
        case REPEAT:
        case REPEAT_ALL: {
            const uint32_t *set = pattern->sets.words + step->target;
            uint32_t taken = 0;
            while (taken < step->most && at + (int)taken < text.count &&
                   set_has((Table){set + 1, *set}, char_at(text, at + taken)))
                taken++;
            if (taken < step->least) return -1;
            for (; step->action == REPEAT && taken > step->least; taken--)
                if ((end = run(pattern, step + 1, text, at + taken)) >= 0) return end;
            at += taken, step++;
            break;
        }
        case TRY:
            if ((end = run(pattern, step + 1, text, at)) >= 0) return end;
            step += step->target;
            break;
        case IF_AHEAD:
        case UNLESS_AHEAD:
            if ((run(pattern, step + 1, text, at) >= 0) != (step->action == IF_AHEAD)) return -1;
            step += step->target;
            break;
        case JUMP: step += step->target; break;
        default: return at;
        }
}

int pattern_match(const Pattern *pattern, Chars text, int start) {
    return run(pattern, (const Step *)pattern->code.words, text, start);
}
