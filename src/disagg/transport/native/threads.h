/* The few threads that drive all of an agent's channels, however many it has. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#define MAX_DATA_THREADS 4

typedef struct task task_t;
typedef enum { TURN_BUSY, TURN_IDLE, TURN_LAST } turn_t;

typedef struct {
    pthread_t handle;
    pthread_mutex_t *lock; /* for the next three lines */
    task_t *newcomers;
    size_t count; /* of tasks, newcomers included */
    bool running, joinable;
    int wake_fd;
    atomic_bool has_newcomers, stirred, sleeping;
} data_thread_t;

/* A channel, as its thread sees it. It stays on one thread for life. */
struct task {
    turn_t (*take_turn)(task_t *task, double now); /* it must never wait */
    void (*retire)(task_t *task);                  /* after its last turn. The thread then forgets it */
    double wake_at; /* when it wants its next turn, */
    int wake_fd;    /* unless this is readable sooner. -1 for none */

    task_t *next;
    data_thread_t *thread;
    atomic_bool stirred;
};

typedef struct {
    pthread_mutex_t lock;
    data_thread_t threads[MAX_DATA_THREADS];
} data_threads_t;

void data_threads_init(data_threads_t *pool);
void data_threads_destroy(data_threads_t *pool); /* after every task has been retired */

/* Gives it to the thread with the fewest. False if there is none, and none can start. */
bool data_threads_add(data_threads_t *pool, task_t *task);

/* Has it take a turn soon. Any thread may call this until the task is retired. */
void task_stir(task_t *task);

double clock_seconds(void);
