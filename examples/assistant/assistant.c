/* Hears a question, finds the note that bears on it, calls a tool, and answers.
 *
 *     assistant BUNDLES NOTES QUESTION.wav
 *
 * BUNDLES has the folders `whisper`, `embedder` and `chat`. NOTES has a note on each line. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "npuc.h"

static void require(bool holds, const char *subject, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "error: %s%s\n", subject, complaint);
    exit(2);
}

static void check(npuc_result result) { require(!result, npuc_error(), ""); }

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    require(memory, "out of memory", "");
    return memory;
}

static char *joined(const char *first, const char *between, const char *second) {
    char *text = allocate(strlen(first) + strlen(between) + strlen(second), 1);
    return strcat(strcat(strcpy(text, first), between), second);
}

/* With a NUL after it. */
static char *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    require(file && (getc(file), !ferror(file)), path, " cannot be read");
    require(fseek(file, 0, SEEK_END) == 0, path, " is not a file");
    char *bytes = allocate(*size = ftell(file), 1);
    rewind(file);
    require(fread(bytes, 1, *size, file) == *size, path, " cannot be read");
    fclose(file);
    return bytes;
}

static npuc_model *open_model(const char *bundles, const char *name) {
    char *folder = joined(bundles, "/", name);
    npuc_model *model;
    check(npuc_open(folder, NULL, &model));
    free(folder);
    return model;
}

/* ---- Hearing ---- */

static uint32_t little_endian(const char *bytes, int count) {
    return count ? (uint8_t)*bytes | little_endian(bytes + 1, count - 1) << 8 : 0;
}

/* An app would take its samples from the microphone. */
static float *read_wav(const char *path, size_t *count) {
    size_t size, length;
    char *wav = read_file(path, &size);
    bool is_usable = false;
    float *samples = NULL;
    require(size > 12 && memcmp(wav + 8, "WAVE", 4) == 0, path, " is not a WAV file");
    for (size_t at = 20; at <= size && !samples; at += length + length % 2 + 8) {
        const char *name = wav + at - 8, *chunk = wav + at;
        length = little_endian(name + 4, 4);
        if (length > size - at) length = size - at;
        if (memcmp(name, "fmt ", 4) == 0 && length >= 16)
            is_usable = little_endian(chunk + 2, 2) == 1 && little_endian(chunk + 14, 2) == 16 &&
                        little_endian(chunk + 4, 4) == NPUC_SAMPLE_RATE;
        if (memcmp(name, "data", 4) != 0 || !is_usable) continue;
        samples = allocate(*count = length / 2, sizeof *samples);
        for (size_t each = 0; each < *count; each++)
            samples[each] = (int16_t)little_endian(chunk + 2 * each, 2) / 32768.0f;
    }
    require(samples, path, " must have one channel of 16-bit samples, at 16 kHz");
    free(wav);
    return samples;
}

static char *hear(npuc_model *whisper, const char *path) {
    size_t count;
    float *samples = read_wav(path, &count);
    npuc_transcript transcript;
    require(count <= 30 * NPUC_SAMPLE_RATE, path, " is longer than 30 seconds");
    check(npuc_transcribe(whisper, samples, count, NULL, &transcript));
    free(samples);
    require(transcript.count, "nobody speaks in ", path);
    const char *text = transcript.segments[0].text;
    return joined(text + strspn(text, " "), "", "");
}

/* ---- Retrieving ---- */

static double similarity(const float *first, const float *second, int size) {
    double product = 0, one = 0, other = 0;
    for (int at = 0; at < size; at++) {
        product += first[at] * second[at];
        one += first[at] * first[at], other += second[at] * second[at];
    }
    return product / sqrt(one * other);
}

/* An app would embed its notes once, and keep their vectors. */
static char *retrieve(npuc_model *embedder, const char *path, const char *question) {
    size_t length;
    char *notes = read_file(path, &length);
    require(strlen(notes) == length, path, " is not UTF-8 text");
    npuc_text *texts = allocate(length / 2 + 2, sizeof *texts);
    int count = 0, size = npuc_embedding_size(embedder), best = 1;
    texts[count++].text = question;
    char *first = notes + (strncmp(notes, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0);
    for (char *line = strtok(first, "\r\n"); line; line = strtok(NULL, "\r\n"))
        texts[count++].text = line;
    require(count > 1, path, " has no notes");

    float *vectors = allocate((size_t)count * size, sizeof *vectors);
    check(npuc_embed(embedder, texts, count, NULL, vectors));
    for (int at = 2; at < count; at++)
        if (similarity(vectors, vectors + at * size, size) >
            similarity(vectors, vectors + best * size, size))
            best = at;
    char *note = joined(texts[best].text, "", "");
    free(vectors), free(texts), free(notes);
    return note;
}

/* ---- Tools ---- */

#define TOOL(name, description, parameter)                                                    \
    "{\"name\": \"" name "\", \"description\": \"" description "\", \"parameters\": "         \
    "{\"type\": \"object\", \"properties\": {\"" parameter "\": {\"type\": \"integer\", "     \
    "\"minimum\": -9999, \"maximum\": 9999}}, \"required\": [\"" parameter "\"], "            \
    "\"additionalProperties\": false}}"

static const char TOOLS[] =
    "[" TOOL("to_fahrenheit", "Converts a temperature.", "celsius") ", "
        TOOL("to_miles", "Converts a distance.", "kilometres") "]";

/* The library has kept the call to its schema, so it has just the one number. */
static void run_tool(npuc_call call, char *result, size_t size) {
    int given = atoi(call.values[0]);
    if (strcmp(call.name, "to_fahrenheit") == 0)
        snprintf(result, size, "%.0f degrees Fahrenheit", given * 1.8 + 32);
    else snprintf(result, size, "%.0f miles", given / 1.609344);
}

/* ---- Answering ---- */

static const npuc_reply *reply_to(npuc_model *chat, const npuc_message *messages, int count,
                                  const npuc_settings *settings) {
    check(npuc_chat(chat, messages, count, settings));
    for (npuc_piece piece = {0}; !piece.ending; fflush(stdout)) {
        check(npuc_next(chat, &piece));
        fputs(piece.text, stdout);
    }
    const npuc_reply *reply = npuc_reply_of(chat);
    require(!reply->fault, "the reply was cut short", "");
    return reply;
}

static void answer(npuc_model *chat, const char *note, const char *question) {
    char result[64], *asked = joined(note, " ", question);
    npuc_message messages[4] = {{"user", asked, 0}};
    npuc_settings settings = npuc_default_settings();
    /* A larger model can be left to choose whether to call a tool, with "auto". */
    settings.tools = TOOLS, settings.tool_choice = "required", settings.single_call = true;
    const npuc_reply *reply = reply_to(chat, messages, 1, &settings);
    run_tool(reply->calls[0], result, sizeof result);
    printf("call: %s %s\nresult: %s\n", reply->calls[0].name, reply->calls[0].arguments, result);

    messages[1] = reply->message;
    messages[2] = (npuc_message){"tool", result, 0};
    /* Left to itself, so small a model would only repeat the result. */
    messages[3] = (npuc_message){"user", "Now answer my question in one short sentence.", 0};
    settings.tool_choice = "none", settings.max_tokens = 40;
    fputs("answer: ", stdout);
    reply_to(chat, messages, 4, &settings);
    puts("");
    free(asked);
}

int main(int count, char **words) {
    require(count == 4, "usage: assistant BUNDLES NOTES QUESTION.wav", "");
    npuc_model *whisper = open_model(words[1], "whisper");
    npuc_model *embedder = open_model(words[1], "embedder"), *chat = open_model(words[1], "chat");

    char *question = hear(whisper, words[3]);
    printf("question: %s\n", question);
    char *note = retrieve(embedder, words[2], question);
    printf("note: %s\n", note);
    answer(chat, note, question);

    free(note), free(question);
    npuc_close(chat), npuc_close(embedder), npuc_close(whisper);
    return 0;
}
