#include "assistant/parts.h"

#include <string.h>

#include "assistant/calls.h"
#include "assistant/validation.h"
#include "system/system.h"

enum { MOST_CHECKING_BYTES = 512 << 20 };

static Bytes view_of(const char *text) { return (Bytes){(char *)text, strlen(text)}; }

static int leading_space(Bytes text) {
    int count = 0;
    while (count < text.count && is_space(text.items[count])) count++;
    return count;
}

static int before_space(const char *text, int end) {
    while (end && is_space(text[end - 1])) end--;
    return end;
}

static bool may_reason(const Brief *brief) {
    return brief->format.reasoning.opening && !brief_binds_all(brief);
}

Tags parts_tags(const Brief *brief) {
    Tags all = {0}, each[] = {brief->format.call_tags, brief->format.reasoning_tags};
    bool is_used[] = {brief->offers_tools, may_reason(brief)};
    for (int kind = 0; kind < 2; kind++)
        for (int at = 0; is_used[kind] && at < each[kind].count; at++)
            *APPEND(all.items, all.count) = each[kind].items[at];
    return all;
}

static void show(Parts *parts) {
    parts->reply.text = parts->text.items, parts->reply.length = parts->text.count;
    parts->reply.reasoning = parts->reasoning.items;
    parts->reply.reasoning_length = parts->reasoning.count;
}

Parts parts_open(const Brief *brief, Bytes prompt_end) {
    Parts parts = {brief, may_reason(brief) ? OPENING : ANSWERING, bytes_of(""), bytes_of(""),
                   .text = bytes_of("")};
    if (may_reason(brief)) {
        Bytes opening = view_of(brief->format.reasoning.opening);
        int start = before_space(prompt_end.items, prompt_end.count) - opening.count;
        if (start >= 0 && memcmp(prompt_end.items + start, opening.items, opening.count) == 0)
            parts.section = REASONING;
    }
    show(&parts);
    return parts;
}

/* Moves the start of what is held to a part, or drops it. */
static void release_to(Parts *parts, Bytes *part, int count) {
    if (part) bytes_add(part, parts->held.items, count);
    memmove(parts->held.items, parts->held.items + count, (parts->held.count -= count) + 1);
}

/* Releases the text before a mark, but for the white space that ends it. True if the mark came. */
static bool release_before(Parts *parts, Bytes *part, const char *mark) {
    Bytes sought = view_of(mark ?: "");
    bool has_come = false;
    int end = before_stop(parts->held, &sought, mark != NULL, &has_come);
    release_to(parts, part, before_space(parts->held.items, end));
    return has_come;
}

void parts_push(Parts *parts, Bytes text) {
    const Format *format = &parts->brief->format;
    Bytes *held = &parts->held;
    bytes_add(held, text.items, text.count);
    if (parts->section == OPENING) {
        int space = leading_space(*held), length = strlen(format->reasoning.opening);
        if (memcmp(held->items + space, format->reasoning.opening,
                   MIN(length, held->count - space)))
            parts->section = ANSWERING;
        else if (held->count - space >= length)
            parts->section = REASONING, release_to(parts, NULL, space + length);
    }
    if (parts->section == REASONING) {
        if (!parts->reasoning.count) release_to(parts, NULL, leading_space(*held));
        const char *closing = format->reasoning.closing;
        if (release_before(parts, &parts->reasoning, closing)) {
            release_to(parts, NULL, MIN(leading_space(*held) + (int)strlen(closing), held->count));
            parts->section = AFTER_REASONING;
        }
    }
    if (parts->section == AFTER_REASONING) {
        release_to(parts, NULL, leading_space(*held));
        if (held->count) parts->section = ANSWERING;
    }
    if (parts->section == ANSWERING) {
        /* Calls that no tag marks must be the whole answer. */
        bool may_be_calls = !format->marker && !parts->text.count;
        if (!parts->brief->offers_tools) release_to(parts, &parts->text, held->count);
        else if ((may_be_calls && held->items[leading_space(*held)] == *format->opening) ||
                 release_before(parts, &parts->text, format->marker))
            parts->section = CALLING;
    }
    show(parts);
}

static const char *calls_fault(const Brief *brief, Calls calls, Bytes unread) {
    Bytes mark = view_of(brief->format.marker ?: brief->format.opening);
    int space = leading_space(unread);
    bool is_begun =
        unread.count - space >= mark.count && !memcmp(unread.items + space, mark.items, mark.count);
    if (is_begun || (calls.count ? unread.count : brief->needs_call))
        return "a tool call is unfinished or malformed";
    Checker checker = {.library = brief->library};
    for (int at = 0; at < calls.count; at++) {
        checker.linked = &calls.items[at].tool->schema;
        const char *fault = checker_fault(&checker, &calls.items[at].arguments);
        if (fault) return formatted("in the call of '%s', %s", calls.items[at].tool->name, fault);
    }
    return NULL;
}

static const char *text_fault(const Brief *brief, Bytes text) {
    Json value;
    const char *end = text.items + text.count;
    if (json_read(text.items, end, (JsonDialect){0}, &value) !=
        text.items + before_space(text.items, text.count))
        return "it is not JSON";
    return checker_fault(&(Checker){brief->schema, .library = brief->library}, &value);
}

/* Mistral's templates take only nine letters and digits. */
static const char *new_id(uint64_t *state) {
    static const char LETTERS[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    char *id = NEW(char, sizeof CALL_ID);
    for (size_t at = 0; at < strlen(CALL_ID); at++) {
        *state = *state * 6364136223846793005u + 1442695040888963407u;
        id[at] = LETTERS[(*state >> 32) % strlen(LETTERS)];
    }
    return id;
}

static npuc_call call_for_caller(const struct Call *call, const char *id) {
    int count = call->arguments.count;
    const char **names = NEW(const char *, count), **values = NEW(const char *, count);
    for (int at = 0; at < count; at++) {
        const Json *given = &call->arguments.items[at];
        names[at] = given->key;
        values[at] = given->type == JSON_STRING ? given->string : json_written(given);
    }
    return (npuc_call){id, call->tool->name, json_written(&call->arguments), names, values, count};
}

static void hand_over(Parts *parts, Calls calls) {
    Json message = {.type = JSON_OBJECT}, listed = {.type = JSON_LIST};
    npuc_call *given = NEW(npuc_call, calls.count);
    uint64_t state = random_seed();
    for (int at = 0; at < calls.count; at++) {
        given[at] = call_for_caller(&calls.items[at], new_id(&state));
        Json call = {.type = JSON_OBJECT}, function = call;
        json_add(&function, "name", json_of(given[at].name));
        json_add(&function, "arguments", calls.items[at].arguments);
        json_add(&call, "id", json_of(given[at].id));
        json_add(&call, "type", json_of("function"));
        json_add(&call, "function", function);
        json_add(&listed, NULL, call);
    }
    parts->reply.calls = given, parts->reply.call_count = calls.count;
    parts->reply.message = (npuc_message){"assistant", parts->text.items, parts->text.count};
    if (!calls.count && !parts->reasoning.count) return;
    json_add(&message, "role", json_of("assistant"));
    json_add(&message, "content", json_of_bytes(parts->text.items, parts->text.count));
    if (parts->reasoning.count)
        json_add(&message, "reasoning_content",
                 json_of_bytes(parts->reasoning.items, parts->reasoning.count));
    if (calls.count) json_add(&message, "tool_calls", listed);
    const char *written = json_written(&message);
    parts->reply.message = (npuc_message){NPUC_JSON_ROLE, written, strlen(written)};
}

void parts_finish(Parts *parts) {
    const Brief *brief = parts->brief;
    Bytes unread = parts->held;
    Calls calls = {0};
    Heap *work = heap_within(), *outer = heap_use(work);
    work->limit = MOST_CHECKING_BYTES;
    work_begin();
    if (parts->section == CALLING) calls = calls_read(brief, &unread);
    if (parts->section == REASONING)
        bytes_add(&parts->reasoning, unread.items, before_space(unread.items, unread.count));
    else bytes_add(&parts->text, unread.items, unread.count);
    bool is_of_calls = brief->offers_tools && (calls.count || brief->needs_call || !brief->schema);
    if (parts->section != CALLING) unread.count = 0;
    if (brief->is_constrained)
        parts->reply.fault =
            is_of_calls ? calls_fault(brief, calls, unread) : text_fault(brief, parts->text);
    heap_use(outer);
    show(parts);
    hand_over(parts, calls);
}
