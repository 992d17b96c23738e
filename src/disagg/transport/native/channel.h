/* A UCX worker and endpoint for one peer, and the thread that drives them. channel.c explains the protocol. */
#pragma once
#include "stream.h"

#define MAX_NOTE (64 << 20)

typedef enum {
    /* Frames, between the two ends. */
    FRAME_PING,
    FRAME_OPEN,   /* value: the first credit, which is 0 if it waits for READY; note */
    FRAME_CREDIT, /* value: receives posted so far */
    FRAME_PULL,   /* in place of OPEN; note */
    FRAME_READY,  /* value: bytes ready. To a PULL, the first has the sender's region as its note */
    FRAME_COPIED,
    FRAME_CANCEL,
    FRAME_END, /* value: messages sent; note */
    FRAME_BYE,
    /* Commands, from Python. */
    COMMAND_RECEIVE, /* stream; note */
    COMMAND_SEND,    /* stream; value: bytes ready */
    COMMAND_ADVANCE, /* value: bytes ready */
    COMMAND_POST,    /* value: the address of a staged stream's next message */
    COMMAND_END,     /* note */
    COMMAND_CANCEL,
    COMMAND_CLOSE, /* value: whether to say goodbye first */
    /* Events, to Python. */
    EVENT_CONNECTED, /* note: the transports of the endpoint's lanes */
    EVENT_OPENED,    /* value: whether it is pulled; note */
    EVENT_PROGRESS,  /* of a staged stream. value: bytes that may be posted; checksum: bytes moved */
    EVENT_READ,      /* value: bytes; checksum */
    EVENT_FINISHED,  /* value: bytes; checksum; the note of the END received */
    EVENT_CLOSED,    /* note: why. Every stream has finished with it */
} kind_t;

/* A frame, a command or an event. A frame travels from `header` on, little-endian. */
typedef struct parcel {
    struct parcel *next;
    stream_t *stream;
    void *request;
    uint64_t checksum;
    size_t note_length;
    struct {
        uint64_t link, kind, id, value;
    } header;
    char note[];
} parcel_t;

typedef struct channel channel_t;

parcel_t *parcel_new(kind_t kind, uint64_t id, uint64_t value, const void *note, size_t note_length);
void parcel_free(parcel_t *parcel);

/* `device` is the GPU that has the pool, or -1. */
ucs_status_t channel_create(ucp_context_h context, int device, channel_t **channel);
const void *channel_address(const channel_t *channel, size_t *length);

/* Starts the thread. `link` is a number that both ends stamp on their frames; times are in seconds. */
ucs_status_t channel_connect(channel_t *channel, const void *address, uint64_t link, double ping, double stall);

/* These three may be called from any thread. */
void channel_submit(channel_t *channel, parcel_t *command);
parcel_t *channel_next_event(channel_t *channel); /* blocks; NULL once EVENT_CLOSED has been taken */
uint64_t channel_stale_frames(const channel_t *channel);

void channel_destroy(channel_t *channel);
