/* Sends are IOV messages read straight from the pool. Receives scatter over the same kind of list, but through a
 * generic datatype: UCX then never shows the pool to the peer, so this thread is its only writer, and the copy can
 * use streaming stores and sum each fragment while it is in the cache. */
#include "stream.h"

#include <stdlib.h>

static void *begin_unpack(void *context, void *message, size_t count) {
    (void)context, (void)count;
    return message;
}

static size_t unpacked_size(void *message) { return ((message_t *)message)->length; }

static void finish_unpack(void *message) { (void)message; }

static ucs_status_t unpack(void *state, size_t offset, const void *fragment, size_t length) {
    message_t *message = state;
    stream_t *stream = message->stream;
    const char *from = fragment;
    if (offset > message->length || length > message->length - offset) return UCS_ERR_MESSAGE_TRUNCATED;
    stream->stirred = true;

    message->disordered |= stream->summed && message->offset + offset != message->checksum.position;
    checksum_t *checksum = stream->summed && !message->disordered ? &message->checksum : NULL;

    if (offset < message->piece_offset) message->piece = message->piece_offset = 0;
    while (length) {
        const ucp_dt_iov_t *piece = &message->pieces.items[message->piece];
        size_t within = offset - message->piece_offset;
        if (within >= piece->length) {
            message->piece++;
            message->piece_offset += piece->length;
            continue;
        }
        size_t taken = piece->length - within < length ? piece->length - within : length;
        copy_in((char *)piece->buffer + within, from, taken, from + taken, stream->region.size, checksum);
        from += taken;
        offset += taken;
        length -= taken;
    }
    return UCS_OK;
}

ucs_status_t stream_create_datatype(ucp_datatype_t *datatype) {
    static const ucp_generic_dt_ops_t operations = {
        .start_unpack = begin_unpack, .packed_size = unpacked_size, .unpack = unpack, .finish = finish_unpack};
    return ucp_dt_create_generic(&operations, NULL, datatype);
}

uint64_t stream_message_count(const stream_t *stream) {
    return stream->region.size ? (stream->region.size - 1) / stream->message_size + 1 : 0;
}

static void sum_pieces(message_t *message) {
    message->checksum = (checksum_t){.position = message->offset};
    checksum_pieces(&message->checksum, message->pieces.items, message->pieces.count);
}

/* The next message, if it has a free place and lies within the first `limit` bytes. */
static message_t *prepare(stream_t *stream, uint64_t limit) {
    if (stream->failed || stream->posted == stream_message_count(stream)) return NULL;
    if (stream->posted - stream->retired == stream->in_flight) return NULL;
    uint64_t offset = stream->posted * stream->message_size, left = stream->region.size - offset;
    uint64_t length = left < stream->message_size ? left : stream->message_size;
    if (offset + length > limit) return NULL;

    message_t *message = &stream->messages[stream->posted % stream->in_flight];
    *message = (message_t){
        .stream = stream, .pieces = message->pieces, .offset = offset, .length = length, .checksum.position = offset};
    stream->failed = !stream->staging && !region_take(&stream->region, length, &message->pieces);
    return stream->failed ? NULL : message;
}

static void track(stream_t *stream, message_t *message, ucs_status_ptr_t request) {
    if (UCS_PTR_IS_PTR(request)) {
        message->request = request;
        stream->posted++;
    } else {
        stream->failed = true;
    }
}

static ucp_request_param_t parameters(ucp_datatype_t datatype) {
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .datatype = datatype,
        .memory_type = UCS_MEMORY_TYPE_HOST};
}

static ucp_tag_t next_tag(const stream_t *stream) { return stream->id << SEQUENCE_BITS | stream->posted; }

bool stream_post_sends(stream_t *stream, ucp_ep_h endpoint) {
    ucp_request_param_t iov = parameters(ucp_dt_make_iov());
    uint64_t before = stream->posted;
    message_t *message;
    while (stream->posted < stream->credit && (message = prepare(stream, stream->ready))) {
        if (stream->summed) sum_pieces(message);
        track(stream, message,
              ucp_tag_send_nbx(endpoint, message->pieces.items, message->pieces.count, next_tag(stream), &iov));
    }
    return stream->posted > before;
}

bool stream_post_receives(stream_t *stream, ucp_worker_h worker, ucp_datatype_t datatype) {
    ucp_request_param_t scatter = parameters(datatype);
    uint64_t before = stream->posted;
    message_t *message;
    while ((message = prepare(stream, UINT64_MAX)))
        track(stream, message, ucp_tag_recv_nbx(worker, message, 1, next_tag(stream), UINT64_MAX, &scatter));
    return stream->posted > before;
}

static uint64_t least(uint64_t one, uint64_t other) { return one < other ? one : other; }

uint64_t stream_allowed(const stream_t *stream) {
    uint64_t granted = least(stream->credit, stream_message_count(stream)) * stream->message_size;
    return stream->receiving ? stream->ready : least(stream->ready, granted);
}

void stream_post_staged(stream_t *stream, ucp_worker_h worker, ucp_ep_h endpoint, void *buffer) {
    ucp_request_param_t whole = parameters(ucp_dt_make_contig(1));
    if (stream->staging == STAGED_ON_DEVICE) whole.memory_type = UCS_MEMORY_TYPE_CUDA;
    message_t *message = prepare(stream, stream_allowed(stream));
    if (!message)
        stream->failed = true;
    else if (stream->receiving)
        track(stream, message, ucp_tag_recv_nbx(worker, buffer, message->length, next_tag(stream), UINT64_MAX, &whole));
    else
        track(stream, message, ucp_tag_send_nbx(endpoint, buffer, message->length, next_tag(stream), &whole));
}

bool stream_pull(stream_t *stream) {
    pull_t *pull = &stream->pull;
    uint64_t limit = least(stream->ready, stream->receiving ? least(pull->source.size, stream->region.size)
                                                            : stream->region.size);
    if (stream->failed || stream->moved >= limit) return false;
    uint64_t length = limit - stream->moved;
    if (stream->receiving || stream->summed) {
        length = least(length, stream->message_size);
        stream->failed = stream->receiving ? !pull_copy(pull, &stream->region, length, stream->summed)
                                           : !pull_sum(pull, &stream->region, length);
    }
    if (!stream->failed) stream->moved += length;
    stream->checksum = checksum_finish(&pull->checksum);
    return true;
}

bool stream_retire(stream_t *stream) {
    uint64_t before = stream->retired;
    for (; stream->retired < stream->posted; stream->retired++) {
        message_t *message = &stream->messages[stream->retired % stream->in_flight];
        ucp_tag_recv_info_t received = {.length = message->length};
        ucs_status_t status = stream->receiving ? ucp_tag_recv_request_test(message->request, &received)
                                                : ucp_request_check_status(message->request);
        if (status == UCS_INPROGRESS) break;
        ucp_request_free(message->request);
        copy_fence();
        if (status != UCS_OK || received.length != message->length) { /* to UCX a short message is no error */
            stream->failed = true;
            continue;
        }
        if (message->disordered) sum_pieces(message);
        if (stream->summed) stream->checksum += checksum_finish(&message->checksum);
        stream->moved += message->length;
    }
    return stream->retired > before;
}

void stream_withdraw(stream_t *stream, ucp_worker_h worker, uint64_t first) {
    for (uint64_t i = first > stream->retired ? first : stream->retired; i < stream->posted; i++)
        ucp_request_cancel(worker, stream->messages[i % stream->in_flight].request);
}

void stream_abandon(stream_t *stream) {
    for (; stream->retired < stream->posted; stream->retired++)
        ucp_request_free(stream->messages[stream->retired % stream->in_flight].request);
}

void stream_free(stream_t *stream) {
    for (size_t i = 0; i < MAX_IN_FLIGHT; i++) free(stream->messages[i].pieces.items);
    region_free(&stream->region);
    pull_free(&stream->pull);
    free(stream->end);
    free(stream);
}
