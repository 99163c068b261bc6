/* npuc.h for Native.kt. Text crosses as UTF-8 bytes, since JNI's own strings spell emoji otherwise.
 * A call's texts come in one array, each followed by a NUL, with an array of where each starts. */
#define _GNU_SOURCE
#include <jni.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "npuc.h"

#define NATIVE(type, name, ...) \
    JNIEXPORT type JNICALL Java_npuc_runtime_Native_##name(JNIEnv *env, jclass owner, ##__VA_ARGS__)
#define MODEL ((npuc_model *)(intptr_t)handle)

/* The Kotlin has these in the same order. */
enum { CHAT, COMPLETE, CONTINUE, PREPARE, COUNT };
enum { THREADS, EMULATES, NPU_MEMORY, IS_IN_FILE, DESCRIPTOR, OFFSET, LENGTH, OPENING_NUMBERS };
enum { HAS_SEED, DROP_TURNS, DRAFTER, SINGLE_CALL, STOP_COUNT, CHOICES };
enum { VARIABLES, SCHEMA, TOOLS, TOOL_CHOICE, ADAPTER, SETTING_TEXTS };
enum { NEXT_TEXT = 0xFF, NEXT_CALL = 0xFE }; /* which UTF-8 never has */
enum { HAS_PROMPT_NAME, HAS_PROMPT, RERANKS, TRUNCATES, READING_FLAGS };

enum { MOST_MARKS = 8 }; /* that a tokenizer puts around a text */

/* A copy of an array's items, or NULL. */
#define COPY(Kind, type, array) ({                                       \
    jsize count = (*env)->GetArrayLength(env, array);                    \
    type *items = calloc(count + 1, sizeof(type));                       \
    if (items) (*env)->Get##Kind##ArrayRegion(env, array, 0, count, items); \
    items; })

static jbyteArray to_java(JNIEnv *env, const char *bytes, size_t length) {
    jbyteArray array = (*env)->NewByteArray(env, length);
    if (array) (*env)->SetByteArrayRegion(env, array, 0, length, (const jbyte *)bytes);
    return array;
}

static const char *text_or_null(const jbyte *texts, const jint *starts, int index) {
    return texts[starts[index]] ? (const char *)texts + starts[index] : NULL;
}

NATIVE(jbyteArray, error) { return to_java(env, npuc_error(), strlen(npuc_error())); }

/* The DoubleConsumer of the open that this thread is in, if any. */
static _Thread_local struct {
    JNIEnv *env;
    jobject listener;
} loading;

static void show_progress(void *user, int done, int total) {
    JNIEnv *env = loading.env;
    if (!env || (*env)->ExceptionCheck(env)) return;
    jclass kind = (*env)->GetObjectClass(env, loading.listener);
    jmethodID accept = (*env)->GetMethodID(env, kind, "accept", "(D)V");
    (*env)->DeleteLocalRef(env, kind);
    if (accept) (*env)->CallVoidMethod(env, loading.listener, accept, (double)done / total);
}

/* The texts are the folder, the SoC, the receipts' folder and the NPU's search path. */
NATIVE(jint, open, jbyteArray packed, jintArray places, jlongArray chosen, jobject progress,
       jlongArray opened) {
    jlong numbers[OPENING_NUMBERS];
    (*env)->GetLongArrayRegion(env, chosen, 0, OPENING_NUMBERS, numbers);
    jbyte *texts = COPY(Byte, jbyte, packed);
    jint *starts = COPY(Int, jint, places), result = NPUC_ERROR_MEMORY;
    if (texts && starts) {
        npuc_options options = npuc_default_options();
        options.threads = numbers[THREADS], options.npu_memory = numbers[NPU_MEMORY];
        options.soc = text_or_null(texts, starts, 1);
        options.receipts = text_or_null(texts, starts, 2);
        options.emulated_soc = numbers[EMULATES] ? NPUC_EMULATE_OWN_SOC : 0;
        options.progress = show_progress;
        const char *search_path = text_or_null(texts, starts, 3), *folder = (char *)texts;
        if (search_path) setenv("ADSP_LIBRARY_PATH", search_path, 1);
        npuc_model *model;
        loading.env = env, loading.listener = progress;
        result = numbers[IS_IN_FILE] ? npuc_open_in(numbers[DESCRIPTOR], numbers[OFFSET],
                                                    numbers[LENGTH], folder, &options, &model)
                                     : npuc_open(text_or_null(texts, starts, 0), &options, &model);
        loading.env = NULL;
        jlong facts[] = {(intptr_t)model, npuc_context_size(model), npuc_chosen(model).cause};
        if ((*env)->ExceptionCheck(env)) npuc_close(model);
        else (*env)->SetLongArrayRegion(env, opened, 0, 3, facts);
    }
    free(texts), free(starts);
    return result;
}

NATIVE(jbyteArray, chosen, jlong handle, jboolean why) {
    const char *text = why ? npuc_chosen(MODEL).reason : npuc_chosen(MODEL).soc;
    return to_java(env, text, strlen(text));
}

NATIVE(jint, converse, jlong handle, jlongArray opened) {
    npuc_model *model;
    jint result = npuc_open_conversation(MODEL, NULL, &model);
    (*env)->SetLongArrayRegion(env, opened, 0, 1, (jlong[]){(intptr_t)model});
    return result;
}

NATIVE(void, close, jlong handle) { npuc_close(MODEL); }

NATIVE(void, cancel, jlong handle) { npuc_cancel(MODEL); }

NATIVE(jboolean, takesImages, jlong handle) { return npuc_takes_images(MODEL); }

/* `shapes` has each one's width, height and message. False if memory ran out. */
static bool copy_images(JNIEnv *env, jobjectArray given, jintArray shapes, npuc_image *images) {
    for (int at = 0; at < (*env)->GetArrayLength(env, given); at++) {
        jint shape[3];
        (*env)->GetIntArrayRegion(env, shapes, 3 * at, 3, shape);
        jbyteArray rgb = (*env)->GetObjectArrayElement(env, given, at);
        images[at] = (npuc_image){(uint8_t *)COPY(Byte, jbyte, rgb), shape[0], shape[1], 0, shape[2], 0};
        (*env)->DeleteLocalRef(env, rgb);
        if (!images[at].pixels) return false;
    }
    return true;
}

static jint start(npuc_model *model, int kind, const char **texts, const jint *starts, int count,
                  npuc_message *messages, const jint *tokens, int token_count,
                  const npuc_settings *settings) {
    if (kind == CONTINUE) return npuc_continue(model, tokens, token_count, settings);
    if (kind == COMPLETE)
        return npuc_complete(model, texts[0], starts[1] - starts[0] - 1, settings);
    for (int role = 0; role + 1 < count; role += 2)
        messages[role / 2] =
            (npuc_message){texts[role], texts[role + 1], starts[role + 2] - starts[role + 1] - 1};
    if (kind != COUNT)
        return (kind == CHAT ? npuc_chat : npuc_prepare)(model, messages, count / 2, settings);
    int counted;
    jint result = count == 1 ? npuc_tokenize(model, texts[0], starts[1] - starts[0] - 1, NULL, 0, &counted)
                             : npuc_count_tokens(model, messages, count / 2, settings, &counted);
    return result ? result : -counted;
}

/* The texts are the name of each of the `numbers`, the SETTING_TEXTS, the stop strings, and
 * then each message's role and content, or the one text. A count comes back negated. */
NATIVE(jint, start, jlong handle, jint kind, jbyteArray packed, jintArray places, jintArray ids,
       jdoubleArray numbers, jintArray chosen, jlong seed, jobjectArray shown, jintArray shapes) {
    jint choices[CHOICES];
    (*env)->GetIntArrayRegion(env, chosen, 0, CHOICES, choices);
    int text_count = (*env)->GetArrayLength(env, places) - 1;
    int named = (*env)->GetArrayLength(env, numbers), first = named + SETTING_TEXTS + choices[STOP_COUNT];
    jbyte *texts = COPY(Byte, jbyte, packed);
    jint *starts = COPY(Int, jint, places), *tokens = COPY(Int, jint, ids),
         result = NPUC_ERROR_MEMORY;
    jdouble *values = COPY(Double, jdouble, numbers);
    const char **each = calloc(text_count, sizeof *each);
    npuc_message *messages = calloc(text_count, sizeof *messages);
    int image_count = (*env)->GetArrayLength(env, shown);
    npuc_image *images = calloc(image_count + 1, sizeof *images);
    if (texts && starts && tokens && values && each && messages && images &&
        copy_images(env, shown, shapes, images)) {
        for (int at = 0; at < text_count; at++) each[at] = (const char *)texts + starts[at];
        npuc_settings settings = npuc_default_settings();
        settings.images = images, settings.image_count = image_count;
        settings.has_seed = choices[HAS_SEED], settings.seed = seed;
        settings.drop_turns = choices[DROP_TURNS], settings.drafter = choices[DRAFTER];
        settings.template_variables = each[named + VARIABLES];
        settings.json_schema = text_or_null(texts, starts, named + SCHEMA);
        settings.tools = each[named + TOOLS], settings.tool_choice = each[named + TOOL_CHOICE];
        settings.adapter = text_or_null(texts, starts, named + ADAPTER);
        settings.single_call = choices[SINGLE_CALL];
        settings.stop = each + named + SETTING_TEXTS, settings.stop_count = choices[STOP_COUNT];
        result = NPUC_SUCCESS;
        for (int at = 0; at < named && !result; at++)
            result = npuc_set(&settings, each[at], values[at]);
        if (!result)
            result = start(MODEL, kind, each + first, starts + first, text_count - first, messages,
                           tokens, (*env)->GetArrayLength(env, ids), &settings);
    }
    free(texts), free(starts), free(tokens), free(values), free(each), free(messages);
    for (int at = 0; images && at < image_count; at++) free((void *)images[at].pixels);
    free(images);
    return result;
}

static void put(FILE *texts, const char *text, size_t length) {
    fwrite(text, 1, length ? length : strlen(text), texts);
    fputc(NEXT_TEXT, texts);
}

static void put_ending(FILE *texts, const npuc_reply *reply) {
    put(texts, reply->text, reply->length), put(texts, reply->reasoning, reply->reasoning_length);
    put(texts, reply->fault ? reply->fault : "", 0);
    put(texts, reply->message.role, 0), put(texts, reply->message.content, reply->message.length);
    for (int at = 0; at < reply->call_count; at++) {
        npuc_call call = reply->calls[at];
        fputc(NEXT_CALL, texts);
        put(texts, call.id, 0), put(texts, call.name, 0), put(texts, call.arguments, 0);
        for (int each = 0; each < call.count; each++)
            put(texts, call.keys[each], 0), put(texts, call.values[each], 0);
    }
}

/* Returns the texts that `Native.pieceOf` reads, and fills `facts` as `Native.next` says. */
NATIVE(jbyteArray, next, jlong handle, jintArray facts) {
    npuc_piece piece = {.text = ""};
    char *bytes = NULL;
    size_t size = 0, reasoned = npuc_reply_of(MODEL)->reasoning_length;
    FILE *texts = open_memstream(&bytes, &size);
    npuc_result result = texts ? npuc_next(MODEL, &piece) : NPUC_ERROR_MEMORY;
    if (!result) {
        const npuc_reply *reply = npuc_reply_of(MODEL);
        put(texts, piece.text, piece.length);
        put(texts, reply->reasoning + reasoned, reply->reasoning_length - reasoned);
        if (piece.ending) put_ending(texts, reply);
    }
    if (texts && fclose(texts)) result = NPUC_ERROR_MEMORY;
    npuc_counts counts = npuc_count(MODEL);
    (*env)->SetIntArrayRegion(env, facts, 0, 6,
                              (jint[]){result, piece.token, piece.ending, counts.prompt_tokens,
                                       counts.reused_tokens, counts.dropped_messages});
    jbyteArray array = to_java(env, result ? "" : bytes, result ? 0 : size);
    free(bytes);
    return array;
}

NATIVE(jint, transfer, jlong handle, jbyteArray file, jboolean saves) {
    jbyte *path = COPY(Byte, jbyte, file);
    jint result =
        path ? (saves ? npuc_save : npuc_restore)(MODEL, (char *)path) : NPUC_ERROR_MEMORY;
    free(path);
    return result;
}

NATIVE(jint, size, jlong handle, jboolean reranks) {
    return (reranks ? npuc_score_size : npuc_embedding_size)(MODEL);
}

/* The texts are the prompt's name, the prompt, the query, and then those to embed or rerank. */
NATIVE(jint, read, jlong handle, jbyteArray packed, jintArray places, jbooleanArray chosen,
       jint dimensions, jfloatArray results) {
    jboolean flags[READING_FLAGS];
    (*env)->GetBooleanArrayRegion(env, chosen, 0, READING_FLAGS, flags);
    int count = (*env)->GetArrayLength(env, places) - 1;
    jbyte *texts = COPY(Byte, jbyte, packed);
    jint *starts = COPY(Int, jint, places), result = NPUC_ERROR_MEMORY;
    jfloat *numbers = COPY(Float, jfloat, results);
    npuc_text *each = calloc(count, sizeof *each);
    if (texts && starts && numbers && each) {
        for (int at = 0; at < count; at++)
            each[at] = (npuc_text){(char *)texts + starts[at], starts[at + 1] - starts[at] - 1};
        npuc_reading reading = {sizeof reading, flags[HAS_PROMPT_NAME] ? each[0].text : NULL,
                                flags[HAS_PROMPT] ? each[1].text : NULL, flags[TRUNCATES],
                                dimensions};
        result = flags[RERANKS] ? npuc_rerank(MODEL, each[2], each + 3, count - 3, &reading, numbers)
                                : npuc_embed(MODEL, each + 3, count - 3, &reading, numbers);
        (*env)->SetFloatArrayRegion(env, results, 0, (*env)->GetArrayLength(env, results), numbers);
    }
    free(texts), free(starts), free(numbers), free(each);
    return result;
}

/* The texts are the language and the prompt. Returns the language that was heard, and fills `facts`
 * with the result, and with the segments' address and count, which last until the next call. */
NATIVE(jbyteArray, transcribe, jlong handle, jfloatArray sound, jbyteArray packed, jintArray places,
       jboolean translate, jboolean timestamps, jlongArray facts) {
    jbyte *texts = COPY(Byte, jbyte, packed);
    jint *starts = COPY(Int, jint, places), result = NPUC_ERROR_MEMORY;
    jfloat *samples = COPY(Float, jfloat, sound);
    int room = (*env)->GetArrayLength(env, packed) + MOST_MARKS;
    int32_t *words = calloc(room, sizeof *words);
    npuc_transcript transcript = {0};
    if (texts && starts && samples && words) {
        npuc_hearing hearing = npuc_default_hearing();
        hearing.language = text_or_null(texts, starts, 0), hearing.prompt = words;
        hearing.translate = translate, hearing.timestamps = timestamps;
        const char *prompt = text_or_null(texts, starts, 1);
        result = prompt ? npuc_tokenize(MODEL, prompt, 0, words, room, &hearing.prompt_count) : 0;
        if (hearing.prompt_count > room) hearing.prompt_count = room;
        if (!result)
            result = npuc_transcribe(MODEL, samples, (*env)->GetArrayLength(env, sound), &hearing,
                                     &transcript);
    }
    free(texts), free(starts), free(samples), free(words);
    (*env)->SetLongArrayRegion(env, facts, 0, 3,
                               (jlong[]){result, (intptr_t)transcript.segments, transcript.count});
    const char *language = transcript.language ? transcript.language : "";
    return to_java(env, language, strlen(language));
}

/* Returns its text, and fills `times` with its start and its end. */
NATIVE(jbyteArray, segment, jlong segments, jint index, jdoubleArray times) {
    npuc_segment segment = ((const npuc_segment *)(intptr_t)segments)[index];
    (*env)->SetDoubleArrayRegion(env, times, 0, 2, (jdouble[]){segment.start, segment.end});
    return to_java(env, segment.text, strlen(segment.text));
}
