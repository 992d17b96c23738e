#include "pull.h"

#include <stdlib.h>

/* The peer chose these addresses, so each is checked. Pieces go round the segments in order, and so does the search. */
static bool translate(pull_t *pull, ucp_dt_iov_t *piece) {
    for (size_t tried = 0; tried < pull->segment_count; tried++) {
        const segment_t *segment = &pull->segments[pull->segment];
        uint64_t offset = (uint64_t)piece->buffer - segment->theirs;
        if (offset <= segment->size && piece->length <= segment->size - offset) {
            piece->buffer = (char *)(segment->ours + offset);
            return true;
        }
        pull->segment = (pull->segment + 1) % pull->segment_count;
    }
    return false;
}

bool pull_copy(pull_t *pull, region_t *region, uint64_t length, bool summed) {
    if (!region_take(&pull->source, length, &pull->from) || !region_take(region, length, &pull->to)) return false;
    ucp_dt_iov_t *from = pull->from.items, *to = pull->to.items, *end = from + pull->from.count;
    for (ucp_dt_iov_t *piece = from; piece < end; piece++)
        if (!translate(pull, piece)) return false;
    while (from < end) {
        size_t taken = from->length < to->length ? from->length : to->length;
        const char *next = taken < from->length || from + 1 == end ? (char *)from->buffer + taken : from[1].buffer;
        copy_in(to->buffer, from->buffer, taken, next, region->size, summed ? &pull->checksum : NULL);
        *from = (ucp_dt_iov_t){(char *)from->buffer + taken, from->length - taken};
        *to = (ucp_dt_iov_t){(char *)to->buffer + taken, to->length - taken};
        from += !from->length;
        to += !to->length;
    }
    copy_fence();
    return true;
}

bool pull_sum(pull_t *pull, region_t *region, uint64_t length) {
    if (!region_take(region, length, &pull->from)) return false;
    checksum_pieces(&pull->checksum, pull->from.items, pull->from.count);
    return true;
}

void pull_free(pull_t *pull) {
    region_free(&pull->source);
    free(pull->segments);
    free(pull->from.items);
    free(pull->to.items);
}
