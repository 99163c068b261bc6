#define _GNU_SOURCE
#include "system/system.h"

#include <stdio.h>
#include <time.h>

#include "system/report.h"

typedef struct View {
    void *data;
    size_t size;
} View;

void unmap_file(Mapping mapping) { release(mapping.view); }

/* Nothing secret depends on it, and the sampler mixes it well. */
uint64_t random_seed(void) {
    static _Atomic uint64_t calls;
    return ((uint64_t)time(NULL) << 32) + (uint64_t)(seconds_now() * 1e9) + (calls++ << 48);
}

void system_log(LogPriority priority, const char *line) {
#ifdef __ANDROID__
    static int (*_Atomic write_log)(int priority, const char *tag, const char *text);
    void *library = write_log ? NULL : open_library("log");
    if (library) write_log = library_symbol(library, "__android_log_write");
    if (write_log) write_log(priority, "npuc", line);
#else
    (void)priority, (void)line;
#endif
}

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static void read_stamp(HANDLE file, Mapping *mapping) {
    BY_HANDLE_FILE_INFORMATION identity;
    FILE_BASIC_INFO times;
    FILETIME now;
    if (!GetFileInformationByHandle(file, &identity) ||
        !GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times))
        return;
    GetSystemTimeAsFileTime(&now);
    mapping->stamp = (FileStamp){identity.dwVolumeSerialNumber,
                                 (uint64_t)identity.nFileIndexHigh << 32 | identity.nFileIndexLow,
                                 times.LastWriteTime.QuadPart, times.ChangeTime.QuadPart};
    int64_t ticks = (int64_t)now.dwHighDateTime << 32 | now.dwLowDateTime;
    mapping->age_seconds =
        (ticks - MAX(times.ChangeTime.QuadPart, times.LastWriteTime.QuadPart)) * 1e-7;
}

static void close_view(void *memory) {
    View *view = memory;
    if (view->data) UnmapViewOfFile(view->data);
}

bool map_file(const char *path, Mapping *mapping) {
    *mapping = (Mapping){.view = allocate_with(sizeof(View), close_view)};
    HANDLE file = CreateFileA(path, GENERIC_READ, FILE_SHARE_READ, NULL, OPEN_EXISTING, 0, NULL);
    if (file == INVALID_HANDLE_VALUE) return false;
    LARGE_INTEGER size;
    bool is_sized = GetFileSizeEx(file, &size);
    HANDLE section = CreateFileMappingA(file, NULL, PAGE_WRITECOPY, 0, 0, NULL);
    if (section) {
        mapping->view->data = mapping->data = MapViewOfFile(section, FILE_MAP_COPY, 0, 0, 0);
        CloseHandle(section);
    }
    read_stamp(file, mapping);
    CloseHandle(file);
    mapping->size = is_sized ? (size_t)size.QuadPart : 0;
    return is_sized && (mapping->data || !mapping->size);
}

bool replace_file(const char *from, const char *to) {
    return MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING);
}

bool is_input_waiting(void) {
    DWORD waiting = 0;
    return !PeekNamedPipe(GetStdHandle(STD_INPUT_HANDLE), NULL, 0, NULL, &waiting, NULL) || waiting;
}

static _Thread_local char last_error[160];

void *open_library(const char *name) {
    char file[64];
    snprintf(file, sizeof file, "%s.dll", name);
    HMODULE library = LoadLibraryA(file);
    if (!library)
        snprintf(last_error, sizeof last_error, "%s: Windows error %lu", file, GetLastError());
    return library;
}

const char *library_error(void) { return last_error; }

void *library_symbol(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

double seconds_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / rate.QuadPart;
}

int count_fast_cores(void) {
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    return system.dwNumberOfProcessors;
}

#else
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

static uint64_t nanoseconds(struct timespec time) {
    return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

static void close_view(void *memory) {
    View *view = memory;
    if (view->data) munmap(view->data, view->size);
}

bool map_file(const char *path, Mapping *mapping) {
    *mapping = (Mapping){.view = allocate_with(sizeof(View), close_view)};
    struct stat status;
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) return false;
    bool is_regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
    if (is_regular && status.st_size) {
        /* Writable, as QNN's interface does not promise to leave a binary alone. */
        void *data = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
        if (data == MAP_FAILED) close(file), fail("memory", "cannot map %s", path);
        *mapping->view = (View){data, status.st_size};
        FileStamp stamp = {status.st_dev, status.st_ino, nanoseconds(status.st_mtim),
                           nanoseconds(status.st_ctim)};
        *mapping = (Mapping){data, status.st_size, stamp, difftime(time(NULL), status.st_ctime),
                             mapping->view};
    }
    close(file);
    return is_regular;
}

bool replace_file(const char *from, const char *to) { return rename(from, to) == 0; }

bool is_input_waiting(void) { return poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) > 0; }

void *open_library(const char *name) {
    char file[64];
    snprintf(file, sizeof file, "lib%s.so", name);
    return dlopen(file, RTLD_NOW | RTLD_LOCAL);
}

const char *library_error(void) {
    const char *error = dlerror();
    return error ? error : "no reason is given";
}

void *library_symbol(void *library, const char *name) { return dlsym(library, name); }

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

#ifdef __linux__
enum { MOST_CORES = 64 };
static const double FAST_SHARE = 0.75; /* of the highest clock rate */

/* 0 where the kernel doesn't say. */
static long highest_clock(int core) {
    char path[80];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/cpufreq/cpuinfo_max_freq", core);
    FILE *file = fopen(path, "r");
    long rate = 0;
    if (file && fscanf(file, "%ld", &rate) != 1) rate = 0;
    if (file) fclose(file);
    return rate;
}

int count_fast_cores(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    long rates[MOST_CORES], highest = 0;
    int cores = 0, fast = 0;
    for (int core = 0; core < CPU_SETSIZE && cores < MOST_CORES; core++)
        if (CPU_ISSET(core, &allowed)) rates[cores++] = highest_clock(core);
    for (int core = 0; core < cores; core++) highest = MAX(highest, rates[core]);
    for (int core = 0; core < cores; core++) fast += rates[core] >= FAST_SHARE * highest;
    return fast;
}
#else
int count_fast_cores(void) { return (int)sysconf(_SC_NPROCESSORS_ONLN); }
#endif
#endif
