/* A stream whose bytes never enter UCX: the receiver has the sender's pool mapped, and copies from it. */
#pragma once
#include "kernels.h"
#include "region.h"

/* One of the sender's allocations: where it lies in that process, and where in this one. */
typedef struct {
    uint64_t theirs, ours, size;
} segment_t;

typedef struct {
    region_t source;     /* receiver: the sender's region, in the sender's addresses, once it has come */
    segment_t *segments; /* receiver */
    size_t segment_count, segment;
    pieces_t from, to;
    checksum_t checksum; /* its position is the number of bytes done */
} pull_t;

/* Receiver: copies the next `length` bytes into `region`. False if they are not all within the segments. */
bool pull_copy(pull_t *pull, region_t *region, uint64_t length, bool summed);

/* Sender: sums the next `length` bytes of its own `region`, for the receiver to compare. False when out of memory. */
bool pull_sum(pull_t *pull, region_t *region, uint64_t length);

void pull_free(pull_t *pull);
