#include "core/planning.h"

#include <math.h>
#include <stdlib.h>

#include "system/report.h"

/* A prompt stays on the target that has the prefill steps, unless none of those fits. */
static const double OFF_TARGET = 1e9;

bool program_fits(const Program *program, int cached, int rows) {
    return rows <= program->rows && cached <= program->past && cached + rows <= program->context;
}

double program_cost(const Program *program, int rows) {
    return program->costs[MIN(rows, program->cost_count) - 1];
}

/* Whether a program's target has steps for prompts, or for generation; or else no target has. */
static bool is_on_target(const Bundle *bundle, const Program *program, bool for_prompts) {
    bool is_elsewhere = false;
    for EACH_PROGRAM(other, bundle) {
        if ((other->kind == PREFILL) != for_prompts) continue;
        if (other->on_npu == program->on_npu) return true;
        is_elsewhere = true;
    }
    return !is_elsewhere;
}

static bool is_smaller(const Program *one, const Program *other) {
    return one->rows == other->rows ? one->context < other->context : one->rows < other->rows;
}

const Program *cheapest(const Bundle *bundle, int cached, int rows) {
    const Program *best = NULL;
    double least = INFINITY;
    for EACH_PROGRAM(program, bundle) {
        if (!program_fits(program, cached, rows) || !is_on_target(bundle, program, false)) continue;
        double cost = program_cost(program, rows);
        if (!best || cost < least || (cost == least && is_smaller(program, best)))
            best = program, least = cost;
    }
    return best;
}

static void consider(Move move, double penalty, double *cost_from, Move *best) {
    double cost = program_cost(move.program, move.rows) + penalty + cost_from[move.rows];
    if (cost < cost_from[0]) cost_from[0] = cost, *best = move;
}

Move *plan_prefill(const Bundle *bundle, int cached, int count) {
    return plan_around(bundle, cached, count, NULL);
}

Move *plan_around(const Bundle *bundle, int cached, int count, const int32_t *ahead) {
    Move *moves = NEW(Move, count);
    double *cost_from = NEW(double, count + 1);
    for (int done = count - 1; done >= 0; done--) {
        int start = cached + done;
        cost_from[done] = INFINITY;
        for EACH_PROGRAM(program, bundle) {
            int most = MIN(MIN(program->rows, count - done), program->context - start);
            while (ahead && most > 0 && ahead[start + most - 1]) most--;
            if (most <= 0 || start > program->past) continue;
            double penalty = is_on_target(bundle, program, true) ? 0 : OFF_TARGET;
            consider((Move){program, most}, penalty, &cost_from[done], &moves[done]);
            /* Stopping short can pay, if that is the last place where a wide step still fits. */
            for EACH_PROGRAM(next, bundle)
                if (start < next->past && next->past < start + most &&
                    !(ahead && ahead[next->past - 1]))
                    consider((Move){program, next->past - start}, penalty, &cost_from[done],
                             &moves[done]);
        }
    }
    require_sound(moves[0].program, "no sequence of its steps reaches token %d", cached + count);
    release(cost_from);
    return moves;
}

Batch *plan_texts(const Program *programs, int program_count, const int *lengths, int count) {
    Batch *batches = NEW(Batch, count);
    double *cost_from = NEW(double, count + 1);
    for (int first = count - 1; first >= 0; first--) {
        for (const Program *program = programs; program < programs + program_count; program++) {
            int most = MIN(count - first, program->output ? program->output->shape[0] : 1);
            for (int texts = 1, rows = 0; texts <= most; texts++) {
                if ((rows += lengths[first + texts - 1]) > program->rows) break;
                double cost = program_cost(program, rows) + cost_from[first + texts];
                if (batches[first].program && cost > cost_from[first]) continue;
                cost_from[first] = cost, batches[first] = (Batch){program, texts};
            }
        }
        require_sound(batches[first].program, "no step takes a text of %d tokens", lengths[first]);
    }
    release(cost_from);
    return batches;
}
