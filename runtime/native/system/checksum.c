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
