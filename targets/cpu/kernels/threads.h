/* The little that the library needs of the system's threads, on POSIX and on Windows. */
#ifndef NPUC_THREADS_H
#define NPUC_THREADS_H

#include <stdbool.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef HANDLE thread_handle;
typedef DWORD thread_result;
#define THREAD_CALL WINAPI
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE changed;
} monitor;
#define IDLE_MONITOR {SRWLOCK_INIT, CONDITION_VARIABLE_INIT}

static inline bool thread_start(thread_handle *thread, LPTHREAD_START_ROUTINE run, void *argument) {
    return (*thread = CreateThread(NULL, 0, run, argument, 0, NULL)) != NULL;
}
static inline void thread_join(thread_handle thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}
static inline void thread_yield(void) { SwitchToThread(); }
static inline void monitor_create(monitor *m) {
    InitializeSRWLock(&m->lock);
    InitializeConditionVariable(&m->changed);
}
static inline void monitor_destroy(monitor *m) { (void)m; }
static inline void monitor_enter(monitor *m) { AcquireSRWLockExclusive(&m->lock); }
static inline void monitor_leave(monitor *m) { ReleaseSRWLockExclusive(&m->lock); }
static inline void monitor_wait(monitor *m) {
    SleepConditionVariableSRW(&m->changed, &m->lock, INFINITE, 0);
}
static inline void monitor_wake_all(monitor *m) { WakeAllConditionVariable(&m->changed); }

#else
#include <pthread.h>
#include <sched.h>

typedef pthread_t thread_handle;
typedef void *thread_result;
#define THREAD_CALL
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
} monitor;
#define IDLE_MONITOR {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static inline bool thread_start(thread_handle *thread, void *(*run)(void *), void *argument) {
    return pthread_create(thread, NULL, run, argument) == 0;
}
static inline void thread_join(thread_handle thread) { pthread_join(thread, NULL); }
static inline void thread_yield(void) { sched_yield(); }
static inline void monitor_create(monitor *m) {
    pthread_mutex_init(&m->lock, NULL);
    pthread_cond_init(&m->changed, NULL);
}
static inline void monitor_destroy(monitor *m) {
    pthread_cond_destroy(&m->changed);
    pthread_mutex_destroy(&m->lock);
}
static inline void monitor_enter(monitor *m) { pthread_mutex_lock(&m->lock); }
static inline void monitor_leave(monitor *m) { pthread_mutex_unlock(&m->lock); }
static inline void monitor_wait(monitor *m) { pthread_cond_wait(&m->changed, &m->lock); }
static inline void monitor_wake_all(monitor *m) { pthread_cond_broadcast(&m->changed); }
#endif

/* Tells the core that this is a waiting loop. */
static inline void thread_pause(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` does nothing on most Arm cores */
#endif
}

#endif
