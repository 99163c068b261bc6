#include "text/pattern.h"

typedef enum { ACCEPT, REPEAT, REPEAT_ALL, TRY, JUMP, IF_AHEAD, UNLESS_AHEAD } Action;

/* `target` is a set's place for the repeats, and for the rest a distance forwards in the code. */
typedef struct {
    uint32_t action, target, least, most;
} Step;

/* A set is a count, and that many characters at which it alternately begins and ends. */
static bool is_member(const uint32_t *set, uint32_t character) {
    uint32_t low = 0, high = *set++;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (set[middle] <= character) low = middle + 1;
        else high = middle;
    }
    return low & 1;
}

/* The code only ever goes forwards, so its length bounds the depth of this recursion. */
static int run(const Pattern *pattern, const Step *step, Chars text, int at) {
    for (int end;;) switch ((Action)step->action) {
        case REPEAT:
        case REPEAT_ALL: {
            const uint32_t *set = pattern->sets.words + step->target;
            uint32_t taken = 0;
            while (taken < step->most && at + (int)taken < text.count &&
                   is_member(set, char_at(text, at + taken)))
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
