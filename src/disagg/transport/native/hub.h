/* What an agent's channels share: their threads, and one queue of events, on which its control loop sleeps. */
#pragma once
#include "parcel.h"
#include "threads.h"

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t stirred;
    queue_t events;
    bool woken;
    pid_t pid; /* of the process that has its threads */
    data_threads_t threads;
} hub_t;

hub_t *hub_create(void); /* NULL when out of memory */
void hub_destroy(hub_t *hub); /* after its channels */

/* These may be called from any thread. */
void hub_emit(hub_t *hub, parcel_t *event);
void hub_wake(hub_t *hub);

/* An event or a wake stirs it, until the events are taken. */
bool hub_is_stirred(hub_t *hub);
void hub_wait(hub_t *hub, double seconds); /* until it is stirred */
queue_t hub_take_events(hub_t *hub);
