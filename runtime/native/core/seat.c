#include "core/seat.h"

#include "core/cache.h"
#include "system/report.h"

struct Seat {
    Bundle *bundle;
    const int *tokens;
    Cache *own;
    int *layouts; /* that each of the NPU's caches was left in */
    int stored;   /* the tokens whose entries `own` has, so that leaving copies only the rest */
    Heap stores;  /* which whoever comes next allocates from */
};

static bool is_on_npu(const Cache *cache) { return cache->buffer.piece; }

static void give_up(void *memory) {
    Seat *seat = memory;
    if (seat->bundle && seat->bundle->seated == seat) seat->bundle->seated = NULL;
    heap_clear(&seat->stores);
}

Seat *seat_open(Bundle *bundle) {
    Seat *seat = allocate_with(sizeof *seat, give_up);
    turn_take(bundle->queue);
    seat->own = copy_of(bundle->caches, bundle->all_cache_count, sizeof(Cache));
    seat->layouts = NEW(int, bundle->all_cache_count);
    for (int at = 0; at < bundle->all_cache_count; at++) {
        Cache *own = &seat->own[at];
        own->filled = 0, seat->layouts[at] = own->laid_for = own->capacity;
        own->buffer.data = is_on_npu(own) ? NULL : allocate(own->buffer.bytes, 1);
    }
    seat->bundle = bundle;
    return seat;
}

static int filled(const Seat *seat, const Cache *cache) {
    return cache->for_request ? cache->filled : *seat->tokens;
}

/* If this fails for lack of memory, the sequence still has its seat. */
static void leave(Seat *seat) {
    Heap *outer = heap_use(&seat->stores);
    for (int at = 0; at < seat->bundle->all_cache_count; at++) {
        Cache *cache = &seat->bundle->caches[at], *own = &seat->own[at];
        own->filled = cache->filled, seat->layouts[at] = cache->laid_for;
        if (!is_on_npu(cache) || !filled(seat, cache)) continue;
        if (!own->buffer.data) own->buffer.data = allocate(own->buffer.bytes, 1);
        int first = cache->forgets || cache->for_request ? 0 : seat->stored;
        cache_copy(own, cache, first, filled(seat, cache));
    }
    seat->stored = *seat->tokens;
    heap_use(outer);
}

bool seat_take(Seat *seat, const int *tokens) {
    Bundle *bundle = seat->bundle;
    if (bundle->seated == seat) return false;
    if (bundle->seated) leave(bundle->seated);
    bundle->seated = seat, seat->tokens = tokens;
    for (int at = 0; at < bundle->all_cache_count; at++) {
        Cache *cache = &bundle->caches[at], *own = &seat->own[at];
        cache->filled = own->filled, cache->laid_for = seat->layouts[at];
        if (!is_on_npu(cache)) cache->buffer.data = own->buffer.data;
        if (!filled(seat, cache)) cache_clear(cache);
        else if (is_on_npu(cache)) cache_copy(cache, own, 0, filled(seat, cache));
    }
    return true;
}

void seat_rewind(Seat *seat, int tokens) { seat->stored = MIN(seat->stored, tokens); }
