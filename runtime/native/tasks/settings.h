/* The settings that are plain numbers, by name. Whatever passes them on need not know them. */
#ifndef NPUC_SETTINGS_H
#define NPUC_SETTINGS_H

#include "npuc.h"

typedef struct {
    const char *name;
    size_t offset;
    bool is_whole;
    double least, most;
    const char *range; /* the same, in words */
} Setting;

#define SETTING(name, ...)                                \
    {#name, offsetof(npuc_settings, name),                \
     _Generic((npuc_settings){0}.name, int: true, double: false), __VA_ARGS__}

/* In sampler.c. It ends with a NULL name. */
extern const Setting SAMPLING_SETTINGS[];

void setting_set(npuc_settings *settings, const char *name, double value);

/* A caller's settings, which may be NULL, once they are found to make sense. */
npuc_settings settings_read(const npuc_model *model, const npuc_settings *given);

#endif
