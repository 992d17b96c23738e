/* The two loops that touch every byte: the checksum and the copy into a pool. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <ucp/api/ucp.h>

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

void checksum_pieces(checksum_t *checksum, const ucp_dt_iov_t *pieces, size_t count);
uint64_t checksum_finish(const checksum_t *checksum);

/* Copies one piece of a stream of `total` bytes into a pool, and adds it to `checksum`, if given, in the same pass.
 * `next`, where the following piece is read from, is only a hint. With AVX2, a large stream is stored without reading
 * the destination into the cache first, and other cores see it after copy_fence(). Elsewhere this is memcpy. */
void copy_in(char *to, const char *from, size_t length, const char *next, uint64_t total, checksum_t *checksum);
void copy_fence(void);
