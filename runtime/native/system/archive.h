/* Files within a zip, such as an APK, which are mapped where they lie. */
#ifndef NPUC_ARCHIVE_H
#define NPUC_ARCHIVE_H

#include "system/system.h"

/* As `map_file`, for a path such as "base.apk!/assets/bundle/manifest.json". That is how Android's
 * linker names them too. It fails if the file is there, but cannot be mapped. */
bool archive_map(const char *path, Mapping *mapping);

/* Such a path for `name`, in a zip that is part of an open file. It holds until the current heap is
 * cleared, even if `file` is closed. A negative `length` is all the rest. */
const char *archive_path(int file, int64_t offset, int64_t length, const char *name);

#endif
