/* The two loops that touch every byte: the checksum and the copy into a pool. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* The sum, mod 2^64, over a stream's little-endian 8-byte words w_i (the last one zero-padded) of
 *
 *     lo32(x) * hi32(x) + w_i        where x = w_i ^ (i + 1) * 0x9E3779B97F4A7C15.
 *
 * Each term depends on its position, so shifted or swapped blocks change the sum. The terms can be added in any
 * order, so messages are summed apart and the result does not depend on how either side cuts its memory into runs. */
typedef struct {
    uint64_t sum;
    uint64_t position;  /* bytes from the start of the stream; a multiple of 8 when summing begins */
    uint8_t partial[8]; /* the first position % 8 bytes of an unfinished word */
} checksum_t;

void checksum_update(checksum_t *checksum, const char *data, size_t length);
uint64_t checksum_finish(const checksum_t *checksum);

/* memcpy that does not read the destination into the cache first. Other cores see it after copy_fence(). */
void copy_streaming(char *to, const char *from, size_t length);
void copy_fence(void);
