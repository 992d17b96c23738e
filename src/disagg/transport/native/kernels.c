#include "kernels.h"

#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define GOLDEN 0x9E3779B97F4A7C15ull
#define CACHE_LINE 64

static uint64_t term(const void *bytes, uint64_t index) {
    uint64_t word;
    memcpy(&word, bytes, 8);
    uint64_t mixed = word ^ (index + 1) * GOLDEN;
    return (mixed & 0xFFFFFFFF) * (mixed >> 32) + word;
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static uint64_t sum_quads(const char *data, size_t quads, uint64_t index) {
    __m256i sums = _mm256_setzero_si256(), step = _mm256_set1_epi64x(4 * GOLDEN);
    __m256i keys =
        _mm256_set_epi64x((index + 4) * GOLDEN, (index + 3) * GOLDEN, (index + 2) * GOLDEN, (index + 1) * GOLDEN);
    for (size_t i = 0; i < quads; i++) {
        __m256i words = _mm256_loadu_si256((const __m256i *)data + i);
        __m256i mixed = _mm256_xor_si256(words, keys);
        __m256i products = _mm256_mul_epu32(mixed, _mm256_srli_epi64(mixed, 32));
        sums = _mm256_add_epi64(sums, _mm256_add_epi64(products, words));
        keys = _mm256_add_epi64(keys, step);
    }
    uint64_t lanes[4];
    _mm256_storeu_si256((__m256i *)lanes, sums);
    return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}

__attribute__((target("avx2"))) static void stream_lines(char *to, const char *from, size_t lines) {
    for (size_t i = 0; i < 2 * lines; i++)
        _mm256_stream_si256((__m256i *)to + i, _mm256_loadu_si256((const __m256i *)from + i));
}
#endif

static uint64_t sum_words(const char *data, size_t words, uint64_t index) {
    uint64_t sum = 0;
    size_t done = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        sum = sum_quads(data, words / 4, index);
        done = words / 4 * 4;
    }
#endif
    for (; done < words; done++) sum += term(data + 8 * done, index + done);
    return sum;
}

void checksum_update(checksum_t *checksum, const char *data, size_t length) {
    size_t held = checksum->position % 8;
    if (held) {
        size_t taken = length < 8 - held ? length : 8 - held;
        memcpy(checksum->partial + held, data, taken);
        if (held + taken == 8) checksum->sum += term(checksum->partial, checksum->position / 8);
        checksum->position += taken;
        data += taken;
        length -= taken;
    }
    checksum->sum += sum_words(data, length / 8, checksum->position / 8);
    memcpy(checksum->partial, data + length / 8 * 8, length % 8);
    checksum->position += length;
}

uint64_t checksum_finish(const checksum_t *checksum) {
    uint8_t padded[8] = {0};
    size_t held = checksum->position % 8;
    memcpy(padded, checksum->partial, held);
    return checksum->sum + (held ? term(padded, checksum->position / 8) : 0);
}

void copy_streaming(char *to, const char *from, size_t length) {
#ifdef __x86_64__
    if (length >= 4 * CACHE_LINE && __builtin_cpu_supports("avx2")) {
        size_t head = -(uintptr_t)to % CACHE_LINE, lines = (length - head) / CACHE_LINE;
        memcpy(to, from, head);
        stream_lines(to + head, from + head, lines);
        size_t done = head + lines * CACHE_LINE;
        to += done;
        from += done;
        length -= done;
    }
#endif
    memcpy(to, from, length);
}

void copy_fence(void) {
#ifdef __x86_64__
    _mm_sfence();
#endif
}
