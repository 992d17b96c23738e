#include "hub.h"

#include <stdlib.h>
#include <time.h>
#include <unistd.h>

hub_t *hub_create(void) {
    hub_t *hub = calloc(1, sizeof *hub);
    if (!hub) return NULL;
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&hub->stirred, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&hub->lock, NULL);
    hub->pid = getpid();
    data_threads_init(&hub->threads);
    return hub;
}

void hub_destroy(hub_t *hub) {
    if (hub->pid != getpid()) return; /* a forked child has no threads to join */
    data_threads_destroy(&hub->threads);
    queue_clear(&hub->events);
    pthread_cond_destroy(&hub->stirred);
    pthread_mutex_destroy(&hub->lock);
    free(hub);
}

void hub_emit(hub_t *hub, parcel_t *event) {
    pthread_mutex_lock(&hub->lock);
    queue_push(&hub->events, event);
    pthread_mutex_unlock(&hub->lock);
    pthread_cond_signal(&hub->stirred);
}

void hub_wake(hub_t *hub) {
    pthread_mutex_lock(&hub->lock);
    hub->woken = true;
    pthread_mutex_unlock(&hub->lock);
    pthread_cond_signal(&hub->stirred);
}

bool hub_is_stirred(hub_t *hub) {
    pthread_mutex_lock(&hub->lock);
    bool stirred = hub->events.first || hub->woken;
    pthread_mutex_unlock(&hub->lock);
    return stirred;
}

void hub_wait(hub_t *hub, double seconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    long long nanoseconds = deadline.tv_nsec + (long long)(1e9 * seconds);
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;
    pthread_mutex_lock(&hub->lock);
    while (!hub->events.first && !hub->woken)
        if (pthread_cond_timedwait(&hub->stirred, &hub->lock, &deadline)) break;
    pthread_mutex_unlock(&hub->lock);
}

queue_t hub_take_events(hub_t *hub) {
    pthread_mutex_lock(&hub->lock);
    queue_t events = hub->events;
    hub->events.first = NULL;
    hub->woken = false;
    pthread_mutex_unlock(&hub->lock);
    return events;
}
