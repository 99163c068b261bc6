/* npuc-chat: a turn for each line of standard input, and the replies on standard output. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "npuc.h"

static const char USAGE[] =
    "usage: npuc-chat BUNDLE [--system TEXT] [--cache FILE] [--drop-turns] [--stop TEXT]...\n"
    "  [--template-vars JSON] [--speculate none|model|retrieval|lookahead]\n"
    "  [--threads N] [--soc NAME]\n"
    "  [--image FILE.ppm]... [--json-schema FILE|JSON] [--tools FILE|JSON] [--tool-choice NAME]\n"
    "  [--no-parallel-tool-calls] [--adapter NAME|FILE] [--seed N] [--SETTING NUMBER]...";

enum { LONGEST_FILE = 1 << 20 };

typedef struct {
    char *bytes;
    size_t length;
} Text;

static npuc_options options;
static npuc_settings settings;
static const char *bundle, *system_text, *cache, **stops, **files;
static int file_count;
static FILE *replies;
static npuc_model *model;
static npuc_message *messages;
static int message_count;
static bool awaits_result; /* of a tool, which the next line is */
static npuc_image *images;
static Text text; /* the line or the reply in hand */

/* Those of the messages that are dropped go, and the later ones are numbered again. */
static void drop_images(int first, int count) {
    int kept = 0;
    for (int at = 0; at < settings.image_count; at++) {
        npuc_image image = images[at];
        bool goes = image.message >= first && image.message < first + count;
        if (image.message >= first) image.message -= count;
        if (goes) free((void *)image.pixels);
        else images[kept++] = image;
    }
    settings.image_count = kept;
}

static void drop_messages(int first, int count) {
    for (int at = first; at < first + count; at++) free((void *)messages[at].content);
    drop_images(first, count);
    message_count -= count;
    if (count)
        memmove(messages + first, messages + first + count,
                (message_count - first) * sizeof *messages);
}

static void finish(int status) {
    drop_messages(0, message_count);
    drop_images(0, 1); /* those that wait for a message */
    free(messages), free(images);
    free(text.bytes), free((void *)settings.json_schema), free((void *)settings.tools);
    free(stops), free(files);
    npuc_close(model);
    exit(status);
}

static void require(bool holds, const char *message, const char *more) {
    if (holds) return;
    fprintf(stderr, "error: %s%s\n", message, more);
    finish(2);
}

static void check(npuc_result result) {
    if (result == NPUC_ERROR_SCHEMA) fprintf(stderr, "error: %s\n", npuc_error()), finish(1);
    require(!result, npuc_error(), result == NPUC_ERROR_CONTEXT ? "; try --drop-turns" : "");
}

static void *resized(void *memory, size_t size) {
    require((memory = realloc(memory, size)), "out of memory", "");
    return memory;
}

static void append(const char *bytes, size_t length) {
    text.bytes = resized(text.bytes, text.length + length + 1);
    memcpy(text.bytes + text.length, bytes, length);
    text.bytes[text.length += length] = '\0';
}

static void add_message(const char *role) {
    append("", 0);
    messages = resized(messages, (message_count + 1) * sizeof *messages);
    messages[message_count++] = (npuc_message){role, text.bytes, text.length};
    text = (Text){0};
}

/* A number in a PPM file's header, or 0. */
static int read_size(FILE *file) {
    int number = 0;
    while (fscanf(file, " %1[#]", (char[2]){0}) == 1 && fscanf(file, "%*[^\r\n]") != EOF) continue;
    return fscanf(file, "%6d", &number) == 1 && number > 0 ? number : 0;
}

/* It waits for the next message. An app has its own system's decoders for the usual formats. */
static void add_image(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file, "cannot open ", path);
    bool is_ppm = fgetc(file) == 'P' && fgetc(file) == '6';
    int width = read_size(file), height = read_size(file);
    is_ppm = is_ppm && width && height && read_size(file) == 255 && fgetc(file) != EOF;
    size_t size = is_ppm && width <= (1 << 26) / height ? (size_t)3 * width * height : 0;
    uint8_t *pixels = resized(NULL, size + 1);
    images = resized(images, (settings.image_count + 1) * sizeof *images);
    images[settings.image_count++] = (npuc_image){pixels, width, height, 0, message_count, 0};
    settings.images = images;
    bool is_whole = size && fread(pixels, 1, size, file) == size;
    fclose(file);
    require(is_whole, path, " is not a whole binary PPM file, of 8 bits and up to 67 million pixels");
}

/* The length of the white space character that the bytes begin with, or 0. */
static size_t space_at(const char *bytes) {
    static const char *const WIDE[] = {"\xC2\x85",     "\xC2\xA0",     "\xE1\x9A\x80",
                                       "\xE2\x80\xA8", "\xE2\x80\xA9", "\xE2\x80\xAF",
                                       "\xE2\x81\x9F", "\xE3\x80\x80"};
    for (size_t at = 0; at < sizeof WIDE / sizeof *WIDE; at++)
        if (strncmp(bytes, WIDE[at], strlen(WIDE[at])) == 0) return strlen(WIDE[at]);
    if (strncmp(bytes, "\xE2\x80", 2) == 0 && (bytes[2] & 0xF0) == 0x80 && (bytes[2] & 15) <= 10)
        return 3;
    return *bytes && strchr(" \t\v\f\x1C\x1D\x1E\x1F", *bytes);
}

/* Without a byte order mark, or the white space around it. False at the end of the input. */
static bool read_line(void) {
    int character;
    text.length = 0;
    append("", 0);
    while ((character = getchar()) != EOF && character != '\n' && character != '\r') {
        require(character, "standard input is not UTF-8 text: it holds NUL bytes, as UTF-16 does",
                "");
        append(&(char){character}, 1);
    }
    size_t start = strncmp(text.bytes, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0, end, space;
    while ((space = space_at(text.bytes + start))) start += space;
    for (size_t at = end = start; at < text.length; at += space ? space : 1)
        if (!(space = space_at(text.bytes + at))) end = at + 1;
    memmove(text.bytes, text.bytes + start, text.length = end - start);
    text.bytes[text.length] = '\0';
    return character != EOF || text.length;
}

/* The reasoning goes to standard error, so that standard output holds only the answer. */
static npuc_piece show_reply(void) {
    npuc_piece piece = {0};
    const npuc_reply *reply = npuc_reply_of(model);
    for (size_t reasoned = 0; !piece.ending; reasoned = reply->reasoning_length) {
        check(npuc_next(model, &piece));
        reply = npuc_reply_of(model);
        fwrite(reply->reasoning + reasoned, 1, reply->reasoning_length - reasoned, stderr);
        if (reply->reasoning_length && reply->length == piece.length && (piece.length || piece.ending))
            fputc('\n', stderr);
        fwrite(piece.text, 1, piece.length, replies);
        fflush(replies);
    }
    if (reply->length || !reply->call_count) fputc('\n', replies);
    for (int at = 0; at < reply->call_count; at++)
        fprintf(replies, "{\"id\": \"%s\", \"name\": \"%s\", \"arguments\": %s}\n",
                reply->calls[at].id, reply->calls[at].name, reply->calls[at].arguments);
    fflush(replies);
    return piece;
}

static void take_turn(void) {
    add_message(awaits_result ? "tool" : "user");
    check(npuc_chat(model, messages, message_count, &settings));
    drop_messages(system_text != NULL, npuc_count(model).dropped_messages);
    npuc_piece piece = show_reply();
    const npuc_reply *reply = npuc_reply_of(model);
    if (reply->fault) {
        fprintf(stderr, "error: the reply was cut short %s, so it does not fit its schema\n",
                piece.ending == NPUC_MAX_TOKENS ? "at its limit of tokens" : "by a full context");
        finish(1);
    }
    append(reply->message.content, reply->message.length);
    add_message(reply->message.role);
    awaits_result = reply->call_count;
    if (piece.ending != NPUC_CONTEXT_FULL) return;
    const char *cut = "the context is full, so that reply was cut short";
    require(settings.drop_turns, cut, "; try --drop-turns");
    fprintf(stderr, "warning: %s\n", cut);
}

/* With --cache, the system prompt is read once, and not at every start. */
static void read_system_prompt(void) {
    append(system_text, strlen(system_text));
    add_message("system");
    if (!cache) return;
    FILE *saved = fopen(cache, "rb");
    if (saved) fclose(saved), check(npuc_restore(model, cache));
    check(npuc_prepare(model, messages, 1, &settings));
    npuc_counts counts = npuc_count(model);
    if (counts.reused_tokens + 1 < counts.prompt_tokens) check(npuc_save(model, cache));
}

static double number(const char *flag, const char *word) {
    char *end;
    double value = strtod(word, &end);
    require(*word && !*end, flag, " needs a number");
    return value;
}

static uint64_t whole(const char *flag, const char *word, uint64_t most) {
    require(*word && !word[strspn(word, "0123456789")], flag, " needs a whole number, 0 or more");
    errno = 0;
    uint64_t value = strtoull(word, NULL, 10);
    require(!errno && value <= most, flag, " is too large");
    return value;
}

/* As "--top-k" for "top_k". It lasts until the next call. */
static const char *flag_of(const char *setting) {
    static char flag[64];
    snprintf(flag, sizeof flag, "--%s", setting);
    for (char *mark; (mark = strchr(flag, '_'));) *mark = '-';
    return flag;
}

static void show_help(void) {
    printf("%s\nThe settings are:\n", USAGE);
    for (int at = 0; npuc_setting_name(at); at++) printf("  %s\n", flag_of(npuc_setting_name(at)));
    finish(0);
}

static void read_setting(const char *flag, const char *word) {
    const char *name;
    for (int at = 0; (name = npuc_setting_name(at)) && strcmp(flag, flag_of(name));) at++;
    require(name, "unknown flag ", flag);
    check(npuc_set(&settings, name, number(flag, word)));
}

/* The word itself if it is JSON, or else the file that it names. The library refuses a long one. */
static void read_json(const char *word, const char **setting) {
    bool is_inline = strchr("{[", word[strspn(word, " \t\r\n")]);
    FILE *file = is_inline ? NULL : fopen(word, "rb");
    require(file || is_inline, "cannot open ", word);
    char *bytes = resized(NULL, LONGEST_FILE);
    size_t size = file ? fread(bytes, 1, LONGEST_FILE, file) : 0;
    bool is_read = !file || !ferror(file);
    append(file ? bytes : word, file ? size : strlen(word));
    if (file) fclose(file);
    free(bytes), free((void *)*setting), *setting = NULL;
    require(is_read, "cannot read ", word);
    require(strlen(text.bytes) == text.length, word,
            " is not UTF-8 text: it holds NUL bytes, as UTF-16 does");
    *setting = text.bytes, text = (Text){0};
}

static void read_flag(const char *flag, const char *word) {
#define IS(name) (strcmp(flag, name) == 0)
    if (IS("--system")) system_text = word;
    else if (IS("--cache")) cache = word;
    else if (IS("--image")) files[file_count++] = word;
    else if (IS("--adapter")) settings.adapter = word;
    else if (IS("--soc")) options.soc = word;
    else if (IS("--threads")) options.threads = whole(flag, word, INT32_MAX);
    else if (IS("--seed")) settings.has_seed = true, settings.seed = whole(flag, word, UINT64_MAX);
    else if (IS("--stop")) stops[settings.stop_count++] = word;
    else if (IS("--json-schema")) read_json(word, &settings.json_schema);
    else if (IS("--tools")) read_json(word, &settings.tools);
    else if (IS("--tool-choice")) settings.tool_choice = word;
    else if (IS("--template-vars")) settings.template_variables = word;
    else if (!IS("--speculate")) read_setting(flag, word);
    else if (strcmp(word, "none") == 0) settings.drafter = NPUC_DRAFTER_NONE;
    else if (strcmp(word, "lookahead") == 0) settings.drafter = NPUC_DRAFTER_LOOKAHEAD;
    else if (strcmp(word, "model") == 0) settings.drafter = NPUC_DRAFTER_MODEL;
    else if (strcmp(word, "retrieval") == 0) settings.drafter = NPUC_DRAFTER_RETRIEVAL;
    else require(false, "unknown drafter ", word);
}

int main(int count, char **words) {
    options = npuc_default_options();
    settings = npuc_default_settings();
    settings.stop = stops = resized(NULL, count * sizeof *stops);
    files = resized(NULL, count * sizeof *files);
#ifdef __x86_64__
    options.emulated_soc = NPUC_EMULATE_OWN_SOC; /* no NPU has such a host */
#endif
    for (int at = 1; at < count; at++) {
        const char *word = words[at];
        if (strcmp(word, "--help") == 0) show_help();
        require(*word == '-' || !bundle, "unexpected argument ", word);
        if (*word != '-') bundle = word;
        else if (strcmp(word, "--drop-turns") == 0) settings.drop_turns = true;
        else if (strcmp(word, "--no-parallel-tool-calls") == 0) settings.single_call = true;
        else
            require(++at < count, word, " is unknown, or lacks its value"),
                read_flag(word, words[at]);
    }
    require(bundle, "no bundle is named\n", USAGE);
    require(system_text || !cache, "--cache keeps the system prompt, so it needs --system", "");

    /* Qualcomm's libraries print on standard output, which is kept for the replies. */
    replies = fdopen(dup(STDOUT_FILENO), "w");
    require(replies && dup2(STDERR_FILENO, STDOUT_FILENO) >= 0, "standard output is closed", "");
    check(npuc_open(bundle, &options, &model));
    if (system_text) read_system_prompt();
    require(!file_count || npuc_takes_images(model), "this model takes no images", "");
    for (int at = 0; at < file_count; at++) add_image(files[at]);
    for (int opening = message_count; read_line();) {
        if (strcmp(text.bytes, "/clear") == 0)
            drop_images(message_count, 1), drop_messages(opening, message_count - opening),
                awaits_result = false;
        else if (npuc_takes_images(model) && strncmp(text.bytes, "/image ", 7) == 0)
            add_image(text.bytes + 7);
        else if (text.length) take_turn();
    }
    finish(0);
}
