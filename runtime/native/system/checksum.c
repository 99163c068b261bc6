/* Every weight passes through here, so it goes many bytes at a time. */
#include "system/checksum.h"

#include <string.h>

enum { SLICES = 16 };
static const uint32_t POLYNOMIAL = 0xEDB88320;

/* tables[n][byte] is what a byte adds to the sum when n more bytes follow it. */
static uint32_t tables[SLICES][256];

/* As the library loads, before any thread can ask for a sum. */
__attribute__((constructor)) static void fill_tables(void) {
    for (int byte = 0; byte < 256; byte++) {
        uint32_t sum = byte;
        for (int slice = 0; slice < SLICES; slice++) {
            for (int bit = 0; bit < 8; bit++) sum = sum >> 1 ^ (sum & 1 ? POLYNOMIAL : 0);
            tables[slice][byte] = sum;
        }
    }
}

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

enum { CAPABILITY_CRC32 = 1 << 7 };

/* Sums whole words with Arm's own instruction, if it has one. Returns the bytes that it took. */
static size_t sum_words(uint32_t *total, const uint8_t *data, size_t size) {
    if (!(getauxval(AT_HWCAP) & CAPABILITY_CRC32)) return 0;
    uint32_t sum = *total;
    for (size_t at = 0; at + 8 <= size; at += 8) {
        uint64_t word;
        memcpy(&word, data + at, sizeof word);
        __asm__(".arch_extension crc\ncrc32x %w0, %w0, %x1" : "+r"(sum) : "r"(word));
    }
    *total = sum;
    return size / 8 * 8;
}
#else
#define sum_words(total, data, size) 0
#endif

uint32_t checksum(uint32_t before, const uint8_t *data, size_t size) {
    uint32_t sum = ~before;
    size_t at = sum_words(&sum, data, size);
    for (; at + SLICES <= size; at += SLICES) {
        uint32_t next = 0;
#pragma GCC unroll 16
        for (int byte = SLICES - 1; byte >= 0; byte--) {
            uint8_t carried = byte < 4 ? sum >> 8 * byte : 0;
            next ^= tables[SLICES - 1 - byte][data[at + byte] ^ carried];
        }
        sum = next;
    }
    for (; at < size; at++) sum = sum >> 8 ^ tables[0][(sum ^ data[at]) & 0xFF];
    return ~sum;
}

static inline uint64_t rotated(uint64_t word, int bits) {
    return word << bits | word >> (64 - bits);
}

static inline void stir(uint64_t v[4]) {
    v[0] += v[1], v[1] = rotated(v[1], 13) ^ v[0], v[0] = rotated(v[0], 32);
    v[2] += v[3], v[3] = rotated(v[3], 16) ^ v[2];
    v[0] += v[3], v[3] = rotated(v[3], 21) ^ v[0];
    v[2] += v[1], v[1] = rotated(v[1], 17) ^ v[2], v[2] = rotated(v[2], 32);
}

static inline void take_in(uint64_t v[4], uint64_t word) { v[3] ^= word, stir(v), v[0] ^= word; }

uint64_t digest(uint64_t before, const void *data, size_t size) {
    uint64_t v[4] = {before ^ 0x736F6D6570736575, 0x646F72616E646F6D, before ^ 0x6C7967656E657261,
                     0x7465646279746573};
    const uint8_t *bytes = data;
    uint64_t word, last = (uint64_t)size << 56;
    for (; size >= sizeof word; bytes += sizeof word, size -= sizeof word)
        memcpy(&word, bytes, sizeof word), take_in(v, word);
    for (size_t at = 0; at < size; at++) last |= (uint64_t)bytes[at] << 8 * at;
    take_in(v, last);
    v[2] ^= 0xFF, stir(v), stir(v), stir(v);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}
