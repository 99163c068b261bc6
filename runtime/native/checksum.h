#ifndef RUNNER_CHECKSUM_H
#define RUNNER_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* zlib's CRC-32. */
uint32_t checksum(const uint8_t *data, size_t size);

#endif
