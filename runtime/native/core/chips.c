#include "core/chips.h"

#include <stdio.h>
#include <string.h>

#include "system/json.h"
#include "system/report.h"
#include "system/system.h"

static const JsonSource CHIPS = {"damaged", "chips.json"};

static int number_at(const Json *entry, const char *key) {
    return json_integer(json_member(entry, key), 0, INT32_MAX);
}

static const char *text_at(const Json *entry, const char *key) {
    return json_string(json_member(entry, key));
}

static _Noreturn void refuse(const Json *entries, const char *cause) {
    const char *names = "";
    for (int at = 0; at < entries->count; at++)
        names = formatted("%s%s%s", names, at ? ", " : "", text_at(&entries->items[at], "soc"));
    fail("chip", "the app has bundles for %s, and %s", names, cause);
}

static const Json *entry_named(const Json *entries, const char *soc) {
    for (int at = 0; at < entries->count; at++)
        if (strcmp(text_at(&entries->items[at], "soc"), soc) == 0) return &entries->items[at];
    refuse(entries, formatted("none for %s", soc));
}

static bool can_run(Chip chip, const Json *entry) {
    return !chip.htp_version || (chip.htp_version == number_at(entry, "htp_version") &&
                                 (!chip.vtcm_mb || chip.vtcm_mb >= number_at(entry, "vtcm_mb")));
}

/* The chip's own, or else one for another SoC whose NPU is of the same version. */
static const Json *entry_for(const Json *entries, Chip chip) {
    const Json *alike = NULL;
    for (const Json *entry = entries->items; entry < entries->items + entries->count; entry++) {
        if (!can_run(chip, entry)) continue;
        if (number_at(entry, "soc_model") == chip.soc_model) return entry;
        if (!alike) alike = entry;
    }
    if (!chip.htp_version && entries->count > 1) refuse(entries, "no NPU says which: name the SoC");
    return alike;
}

/* 0 if the text has none. */
static long long version_in(const char *text) {
    int parts[3];
    if (sscanf(text + strcspn(text, "0123456789"), "%5d.%5d.%5d", parts, parts + 1, parts + 2) != 3)
        return 0;
    return (parts[0] * 100000LL + parts[1]) * 100000 + parts[2];
}

Chips chips_read(const char *folder) {
    Mapping file;
    Chips chips = {formatted("%s", folder), NULL, NULL, 0};
    if (!map_file(formatted("%s/%s", folder, CHIPS.name), &file)) return chips;
    Json document = json_parse((const char *)file.data, file.size, &CHIPS);
    const Json *budget = json_find(&document, "npu_memory");
    chips.entries = json_list(&document, "bundles");
    chips.npu_memory = budget ? json_integer(budget, 1, (int64_t)1 << 53) : 0;
    if (json_find(&document, "fallback"))
        chips.fallback = formatted("%s/%s", folder, text_at(&document, "fallback"));
    return chips;
}

const char *choose_bundle(Chips chips, const npuc_options *options, const Device **device) {
    const Json *entries = chips.entries;
    if (!entries) return chips.folder;
    const Json *entry = options->soc ? entry_named(entries, options->soc) : NULL;
    int emulated = options->emulated_soc;
    if (emulated == NPUC_EMULATE_OWN_SOC) {
        if (!entry) entry = entry_for(entries, (Chip){0});
        require_sound(entry, "%s lists no bundle", CHIPS.name);
        emulated = number_at(entry, "soc_model");
    }
    Chip chip = (*device = device_open(emulated))->chip;
    if (!entry) entry = entry_for(entries, chip);
    if (!entry || !can_run(chip, entry))
        refuse(entries, formatted("this NPU is HTP v%d with %d MB of VTCM", chip.htp_version,
                                  chip.vtcm_mb));
    const char *needed = text_at(entry, "sdk");
    require(!version_in(chip.qnn) || version_in(chip.qnn) >= version_in(needed), "version",
            "the bundle needs QNN %s or later, and the app has %s", needed, chip.qnn);
    return formatted("%s/%s", chips.folder, text_at(entry, "folder"));
}
