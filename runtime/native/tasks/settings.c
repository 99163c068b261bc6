#include "tasks/settings.h"

#include <string.h>

#include "tasks/assisting.h"

enum { MOST_STOPS = 64, LONGEST_STOP = 4096, MOST_BIASES = 4096 };

static const Setting OTHERS[] = {
    SETTING(max_tokens, 0, INT32_MAX, "0 or more"),
    SETTING(reuse_block, 0, INT32_MAX, "0 or more"),
    SETTING(max_tiles, 0, INT32_MAX, "0 or more"),
    SETTING(ngram, 0, 1024, "from 0 to 1024"),
    SETTING(window, 0, 1024, "from 0 to 1024"),
    SETTING(gcap, 0, 1024, "from 0 to 1024"),
    SETTING(adapter_strength, -2, 2, "from -2 to 2"),
};

static const Setting *setting_at(int index) {
    for (const Setting *setting = SAMPLING_SETTINGS; setting->name; setting++)
        if (index-- == 0) return setting;
    return (size_t)index < sizeof OTHERS / sizeof *OTHERS ? &OTHERS[index] : NULL;
}

const char *npuc_setting_name(int index) {
    return setting_at(index) ? setting_at(index)->name : NULL;
}

static void check(const Setting *setting, double value) {
    require(value >= setting->least && value <= setting->most, "request", "%s must be %s, not %g",
            setting->name, setting->range, value);
    require(!setting->is_whole || value == (int)value, "request", "%s must be a whole number",
            setting->name);
}

void setting_set(npuc_settings *settings, const char *name, double value) {
    require(settings && name, "request", "the settings or the name is NULL");
    const Setting *setting;
    for (int index = 0; (setting = setting_at(index)) && strcmp(setting->name, name);) index++;
    require(setting && setting->offset < settings->size, "request",
            "there is no setting '%s'", name);
    check(setting, value);
    void *field = (char *)settings + setting->offset;
    if (setting->is_whole) *(int *)field = value;
    else *(double *)field = value;
}

npuc_result npuc_set(npuc_settings *settings, const char *name, double value) {
    RETURN_RESULT_ALONE(setting_set(settings, name, value));
}

npuc_settings settings_read(const npuc_model *model, const npuc_settings *given) {
    npuc_settings s = npuc_default_settings();
    read_sized(&s, given, "settings");
    settle_brief(model, &s);
    const Setting *setting;
    for (int index = 0; (setting = setting_at(index)); index++) {
        const void *field = (char *)&s + setting->offset;
        check(setting, setting->is_whole ? *(const int *)field : *(const double *)field);
    }
#define CHECK(holds, rule) require(holds, "request", "%s", rule)
    CHECK(s.stop_count >= 0 && s.stop_count <= (s.stop ? MOST_STOPS : 0),
          "stop_count must count the stop strings, of which there may be 64");
    for (int at = 0; at < s.stop_count; at++)
        CHECK(s.stop[at] && *s.stop[at] && strlen(s.stop[at]) <= LONGEST_STOP,
              "a stop string must have from 1 to 4096 bytes");
    CHECK(s.stop_token_count >= 0 && (s.stop_tokens || !s.stop_token_count),
          "stop_token_count must count the stop tokens");
    CHECK(s.logit_bias_count >= 0 && s.logit_bias_count <= (s.logit_bias ? MOST_BIASES : 0),
          "logit_bias_count must count the biases, of which there may be 4096");
    for (int at = 0; at < s.logit_bias_count; at++)
        CHECK(s.logit_bias[at].value >= -100 && s.logit_bias[at].value <= 100,
              "a logit's bias must be from -100 to 100");
    CHECK(s.image_count >= 0 && (s.images || !s.image_count), "image_count must count the images");
    CHECK((unsigned)s.top_logprobs <= MOST_TOP_LOGPROBS, "top_logprobs must be from 0 to 20");
    s.prompt_logprobs &= s.scored != NULL;
    CHECK((unsigned)s.drafter <= NPUC_DRAFTER_MODEL, "the drafter is unknown");
    return s;
}
