#ifndef RUNNER_CHECKSUM_H
#define RUNNER_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* zlib's CRC-32, going on from that of the bytes `before`, or from 0. */
uint32_t checksum(uint32_t before, const uint8_t *data, size_t size);

/* SipHash-1-3, keyed by the digest of what came `before`, or by 0. Unlike a checksum's, bytes that
 * have the digest of some others cannot be made up. */
uint64_t digest(uint64_t before, const void *data, size_t size);

#endif
