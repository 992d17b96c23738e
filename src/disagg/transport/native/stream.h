/* One handoff's bytes between one pair of ranks: a region cut into equal messages, a few in flight at a time.
 * Only the channel's thread touches a stream once it has been submitted. */
#pragma once
#include "pull.h"

#define MAX_IN_FLIGHT 64
#define SEQUENCE_BITS 24 /* a data tag is (stream id << SEQUENCE_BITS | message number), and is never used twice */

typedef struct stream stream_t;
typedef enum { UNSTAGED, STAGED_ON_HOST, STAGED_ON_DEVICE } staging_t;

typedef struct {
    stream_t *stream;
    void *request; /* UCX's, while the message is in flight */
    pieces_t pieces;
    uint64_t offset, length; /* within the stream */
    checksum_t checksum;
    bool disordered;            /* fragments came out of order, so `checksum` is of no use */
    size_t piece, piece_offset; /* the piece that the last fragment ended in, and where it starts in the message */
} message_t;

struct stream {
    stream_t *next;
    uint64_t id;
    bool receiving, summed;
    region_t region;
    uint64_t message_size, in_flight;

    uint64_t posted, retired; /* messages handed to UCX, and how many of them it has given back */
    uint64_t moved, checksum; /* of the messages that went whole */
    bool failed;              /* a message did not */
    bool stirred;             /* a fragment has landed since the channel last looked */

    /* The protocol's state, which channel.c keeps. */
    double stirred_at;      /* when it last moved, or was last free to wait */
    uint64_t credit, ready; /* messages granted to the sender, and the region's size once the sender is ready */
    bool started, reported; /* the sender's region is known; EVENT_READ has gone out */
    bool cancelled;         /* CANCEL was sent or received */
    bool ended;             /* END was sent or received */
    struct parcel *end;     /* receiver: that END */

    staging_t staging;               /* if staged, Python supplies each message as one buffer */
    uint64_t told_allowed, told_moved; /* in the last EVENT_PROGRESS */
    bool announced;                  /* sender: the receiver waits for READY */

    bool pulled; /* it has no messages: the receiver copies from the mapped pool */
    bool copied; /* COPIED was sent or received */
    pull_t pull;

    message_t messages[MAX_IN_FLIGHT];
};

/* The datatype with which receives are posted. */
ucs_status_t stream_create_datatype(ucp_datatype_t *datatype);

uint64_t stream_message_count(const stream_t *stream);

/* Each posts as many messages as may go now, and says whether there were any. */
bool stream_post_sends(stream_t *stream, ucp_ep_h endpoint);
bool stream_post_receives(stream_t *stream, ucp_worker_h worker, ucp_datatype_t datatype);

/* For a staged stream: how many bytes' worth of messages may be posted, and posting the next at `buffer`. */
uint64_t stream_allowed(const stream_t *stream);
void stream_post_staged(stream_t *stream, ucp_worker_h worker, ucp_ep_h endpoint, void *buffer);

/* For a pulled stream: copies, or on the sender sums, up to a message's worth of what is ready. Says whether it did. */
bool stream_pull(stream_t *stream);

/* Takes back, in order, the messages that UCX has finished with. Says whether there were any. */
bool stream_retire(stream_t *stream);

/* Withdraws the receives from message `first` on. Safe only for messages that were never sent. */
void stream_withdraw(stream_t *stream, ucp_worker_h worker, uint64_t first);

/* Gives up the requests still in flight. The stream must then outlive the UCX worker. */
void stream_abandon(stream_t *stream);
void stream_free(stream_t *stream);
