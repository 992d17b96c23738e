#include "kernels.h"

#include <stdbool.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define GOLDEN 0x9E3779B97F4A7C15ull
#define LINE 64
#define AHEAD 2048 /* bytes to prefetch: the hardware stops at each page's end, and cannot guess the next piece */
#define STREAMING_FROM (4 << 20) /* a smaller handoff fits in the cache, where decode is about to read it */

static uint64_t term(const void *bytes, uint64_t index) {
    uint64_t word;
    memcpy(&word, bytes, 8);
    uint64_t mixed = word ^ (index + 1) * GOLDEN;
    return (mixed & 0xFFFFFFFF) * (mixed >> 32) + word;
}

#ifdef __x86_64__
#define VECTORS __builtin_cpu_supports("avx2")

typedef enum { DISCARD, STORE, STREAM } output_t;

/* One pass over whole cache lines. It is inlined with constant `output` and `summed`, so neither costs a branch. */
__attribute__((target("avx2"), always_inline)) static inline uint64_t
pass(char *to, const char *from, size_t length, const char *next, uint64_t index, output_t output, bool summed) {
    __m256i sums = _mm256_setzero_si256(), step = _mm256_set1_epi64x(4 * GOLDEN);
    __m256i keys =
        _mm256_set_epi64x((index + 4) * GOLDEN, (index + 3) * GOLDEN, (index + 2) * GOLDEN, (index + 1) * GOLDEN);
    size_t lead = length < AHEAD ? length : AHEAD;
    for (size_t line = 0; line < length; line += LINE) {
        __builtin_prefetch(line + lead < length ? from + line + lead : next + (line + lead - length));
        for (size_t i = line; i < line + LINE; i += 32) {
            __m256i words = _mm256_loadu_si256((const __m256i *)(from + i));
            if (output == STREAM) _mm256_stream_si256((__m256i *)(to + i), words);
            if (output == STORE) _mm256_storeu_si256((__m256i *)(to + i), words);
            if (!summed) continue;
            __m256i mixed = _mm256_xor_si256(words, keys);
            __m256i products = _mm256_mul_epu32(mixed, _mm256_srli_epi64(mixed, 32));
            sums = _mm256_add_epi64(sums, _mm256_add_epi64(products, words));
            keys = _mm256_add_epi64(keys, step);
        }
    }
    return sums[0] + (uint64_t)sums[1] + sums[2] + sums[3];
}

__attribute__((target("avx2"))) static void vector_pass(char *to, const char *from, size_t length, const char *next,
                                                        output_t output, checksum_t *checksum) {
    if (!checksum) {
        pass(to, from, length, next, 0, STREAM, false);
        return;
    }
    uint64_t index = checksum->position / 8;
    checksum->sum += output == STREAM  ? pass(to, from, length, next, index, STREAM, true)
                     : output == STORE ? pass(to, from, length, next, index, STORE, true)
                                       : pass(to, from, length, next, index, DISCARD, true);
    checksum->position += length;
}
#endif

static void checksum_update(checksum_t *checksum, const char *data, size_t length, const char *next) {
    size_t held = checksum->position % 8;
    if (held) {
        size_t taken = length < 8 - held ? length : 8 - held;
        memcpy(checksum->partial + held, data, taken);
        if (held + taken == 8) checksum->sum += term(checksum->partial, checksum->position / 8);
        checksum->position += taken;
        data += taken;
        length -= taken;
    }
    size_t done = 0;
#ifdef __x86_64__
    if (length >= LINE && VECTORS) vector_pass(NULL, data, done = length / LINE * LINE, next, DISCARD, checksum);
#else
    (void)next;
#endif
    for (; done + 8 <= length; done += 8, checksum->position += 8)
        checksum->sum += term(data + done, checksum->position / 8);
    memcpy(checksum->partial, data + done, length - done);
    checksum->position += length - done;
}

void checksum_pieces(checksum_t *checksum, const ucp_dt_iov_t *pieces, size_t count) {
    for (size_t i = 0; i < count; i++)
        checksum_update(checksum, pieces[i].buffer, pieces[i].length, pieces[i + (i + 1 < count)].buffer);
}

uint64_t checksum_finish(const checksum_t *checksum) {
    uint8_t padded[8] = {0};
    size_t held = checksum->position % 8;
    memcpy(padded, checksum->partial, held);
    return checksum->sum + (held ? term(padded, checksum->position / 8) : 0);
}

static void copy_plainly(char *to, const char *from, size_t length, checksum_t *checksum) {
    memcpy(to, from, length);
    if (checksum) checksum_update(checksum, to, length, to);
}

void copy_in(char *to, const char *from, size_t length, const char *next, uint64_t total, checksum_t *checksum) {
#ifdef __x86_64__
    bool streaming = total >= STREAMING_FROM;
    size_t head = streaming ? -(uintptr_t)to % LINE : 0;
    if (length >= 4 * LINE && VECTORS && (checksum ? (checksum->position + head) % 8 == 0 : streaming)) {
        size_t body = (length - head) / LINE * LINE;
        copy_plainly(to, from, head, checksum);
        vector_pass(to + head, from + head, body, next, streaming ? STREAM : STORE, checksum);
        to += head + body;
        from += head + body;
        length -= head + body;
    }
#else
    (void)next, (void)total;
#endif
    copy_plainly(to, from, length, checksum);
}

void copy_fence(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}
