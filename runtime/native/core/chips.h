/* An app's folder may hold a bundle for each of several SoCs, and one for any CPU. Its chips.json
 * lists them. */
#ifndef NPUC_CHIPS_H
#define NPUC_CHIPS_H

#include "core/device.h"
#include "npuc.h"
#include "system/json.h"

#define CPU_ONLY "cpu"

typedef struct {
    const char *folder;
    const Json *entries;  /* NULL if there is no list, and the folder is itself the bundle */
    const char *fallback; /* the folder of the CPU's bundle, or NULL */
    uint64_t npu_memory;  /* the app's budget, or 0 */
} Chips;

Chips chips_read(const char *folder);

/* The folder of the NPU's bundle to load. If there is a list, this opens the NPU, and fails unless
 * its chip and its libraries can run the bundle. */
const char *choose_bundle(Chips chips, const npuc_options *options, const Device **device);

#endif
