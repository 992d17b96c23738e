/* A thread gives turns to those of its tasks that want one, and sleeps when none does. It ends with its last task. */
#include "threads.h"

#include <math.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

double clock_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void stir_thread(data_thread_t *thread) {
    thread->stirred = true;
    if (thread->sleeping) eventfd_write(thread->wake_fd, 1);
}

void task_stir(task_t *task) {
    task->stirred = true;
    stir_thread(task->thread);
}

/* Moves newcomers to `tasks`. False if the thread has nothing left to do, and is no longer counted as running. */
static bool admit(data_thread_t *thread, task_t **tasks) {
    if (*tasks && !thread->has_newcomers) return true;
    pthread_mutex_lock(thread->lock);
    for (task_t *task; (task = thread->newcomers); *tasks = task) {
        thread->newcomers = task->next;
        task->next = *tasks;
    }
    thread->has_newcomers = false;
    thread->running = *tasks != NULL;
    if (!thread->running) close(thread->wake_fd);
    pthread_mutex_unlock(thread->lock);
    return *tasks != NULL;
}

/* Says whether any task was busy. */
static bool give_turns(data_thread_t *thread, task_t **tasks) {
    bool busy = false;
    double now = clock_seconds();
    for (task_t **place = tasks, *task; (task = *place);) {
        turn_t turn = TURN_IDLE;
        if (task->stirred || task->wake_at <= now) {
            task->stirred = false;
            turn = task->take_turn(task, now);
            now = clock_seconds();
        }
        busy |= turn == TURN_BUSY;
        if (turn == TURN_LAST) {
            *place = task->next;
            pthread_mutex_lock(thread->lock);
            thread->count--;
            pthread_mutex_unlock(thread->lock);
            task->retire(task);
        } else {
            place = &task->next;
        }
    }
    return busy;
}

/* Sleeps until a task wants a turn. If one does already, it only looks whether others do too. */
static void rest(data_thread_t *thread, task_t *tasks, bool busy) {
    size_t count = 0;
    double wake_at = INFINITY;
    for (task_t *task = tasks; task; task = task->next) {
        count += task->wake_fd >= 0;
        wake_at = fmin(wake_at, task->wake_at);
    }
    double seconds = fmax(wake_at - clock_seconds(), 0);
    if (!seconds && !busy) sched_yield();
    if (!seconds && !count) return;

    struct pollfd fds[count + 1], *fd = fds;
    for (task_t *task = tasks; task; task = task->next)
        if (task->wake_fd >= 0) *fd++ = (struct pollfd){task->wake_fd, POLLIN, 0};
    *fd = (struct pollfd){thread->wake_fd, POLLIN, 0};
    thread->sleeping = seconds > 0;
    if (thread->stirred) seconds = 0;
    struct timespec timeout = {(time_t)seconds, (long)(1e9 * (seconds - (time_t)seconds))};
    int ready = ppoll(fds, count + 1, &timeout, NULL);
    thread->sleeping = false;
    if (ready <= 0) return;

    fd = fds;
    for (task_t *task = tasks; task; task = task->next)
        if (task->wake_fd >= 0 && fd++->revents) task->wake_at = 0;
    eventfd_t ignored;
    if (fd->revents) eventfd_read(thread->wake_fd, &ignored);
}

static void *run(void *argument) {
    data_thread_t *thread = argument;
    task_t *tasks = NULL;
    while (true) {
        thread->stirred = false;
        if (!admit(thread, &tasks)) return NULL;
        bool busy = give_turns(thread, &tasks);
        if (tasks) rest(thread, tasks, busy);
    }
}

static bool start(data_thread_t *thread) {
    if (thread->joinable) pthread_join(thread->handle, NULL);
    thread->joinable = false;
    thread->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (thread->wake_fd < 0) return false;

    sigset_t all, previous; /* signals are for Python's main thread */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    thread->running = thread->joinable = pthread_create(&thread->handle, NULL, run, thread) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (thread->running)
        pthread_setname_np(thread->handle, "disagg-data");
    else
        close(thread->wake_fd);
    return thread->running;
}

static data_thread_t *least_loaded(data_threads_t *pool, bool must_be_running) {
    data_thread_t *best = NULL;
    for (data_thread_t *thread = pool->threads; thread < pool->threads + MAX_DATA_THREADS; thread++)
        if ((thread->running || !must_be_running) && (!best || thread->count < best->count)) best = thread;
    return best;
}

bool data_threads_add(data_threads_t *pool, task_t *task) {
    pthread_mutex_lock(&pool->lock);
    data_thread_t *thread = least_loaded(pool, false);
    if (!thread->running && !start(thread)) thread = least_loaded(pool, true);
    if (thread) {
        task->thread = thread;
        task->next = thread->newcomers;
        thread->newcomers = task;
        thread->count++;
        thread->has_newcomers = true;
        stir_thread(thread);
    }
    pthread_mutex_unlock(&pool->lock);
    return thread != NULL;
}

void data_threads_init(data_threads_t *pool) {
    pthread_mutex_init(&pool->lock, NULL);
    for (size_t i = 0; i < MAX_DATA_THREADS; i++) pool->threads[i].lock = &pool->lock;
}

void data_threads_destroy(data_threads_t *pool) {
    for (size_t i = 0; i < MAX_DATA_THREADS; i++)
        if (pool->threads[i].joinable) pthread_join(pool->threads[i].handle, NULL);
    pthread_mutex_destroy(&pool->lock);
}
