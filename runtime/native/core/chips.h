/* An app's folder may hold a bundle for each of several SoCs, which its chips.json lists. */
#ifndef NPUC_CHIPS_H
#define NPUC_CHIPS_H

#include "core/device.h"
#include "npuc.h"

/* The folder of the bundle to load, which is `folder` if it has no such list. Otherwise this opens
 * the NPU, and fails unless its chip and its libraries can run the bundle. */
const char *choose_bundle(const char *folder, const npuc_options *options, const Device **device);

#endif
