/* Remembers which files have matched their checksums, so that gigabytes are not read again at every
 * start. A receipt holds only while the file system says that its file is untouched. */
#ifndef RUNNER_RECEIPTS_H
#define RUNNER_RECEIPTS_H

#include "system/system.h"

/* Whether the file has this checksum. With no `folder` for receipts, it is always read. */
bool has_checksum(Mapping file, uint32_t expected, const char *folder);

#endif
