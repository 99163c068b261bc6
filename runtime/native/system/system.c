#define _GNU_SOURCE
#include "system/system.h"

#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "system/archive.h"
#include "system/report.h"

typedef struct View {
    void *data;
    size_t size;
} View;

/* Views start at a multiple of this, which suits Windows and every size of page. */
enum { GRANULE = 64 << 10 };

#ifdef _WIN32
#define FOR_READING (O_RDONLY | O_BINARY | O_NOINHERIT)
#define DUPLICATE(file) dup(file)
#else
#define FOR_READING (O_RDONLY | O_NONBLOCK | O_CLOEXEC)
#define DUPLICATE(file) fcntl(file, F_DUPFD_CLOEXEC, 0)
#endif

static void close_file(void *file) {
    if (*(int *)file >= 0) close(*(int *)file);
}

int *open_file(const char *path) {
    int *file = allocate_with(sizeof *file, close_file);
    *file = open(path, FOR_READING);
    return file;
}

int *copy_descriptor(int given) {
    int *file = allocate_with(sizeof *file, close_file);
    *file = given < 0 ? -1 : DUPLICATE(given);
    return file;
}

bool map_file(const char *path, Mapping *mapping) {
    int *file = open_file(path);
    bool is_mapped = map_part(*file, 0, UINT64_MAX, mapping);
    release(file);
    return is_mapped || archive_map(path, mapping);
}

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
#include <io.h>
#include <windows.h>

static void read_stamp(HANDLE file, uint64_t offset, Mapping *mapping) {
    BY_HANDLE_FILE_INFORMATION identity;
    FILE_BASIC_INFO times;
    FILETIME now;
    if (!GetFileInformationByHandle(file, &identity) ||
        !GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times))
        return;
    GetSystemTimeAsFileTime(&now);
    mapping->stamp = (FileStamp){identity.dwVolumeSerialNumber,
                                 (uint64_t)identity.nFileIndexHigh << 32 | identity.nFileIndexLow,
                                 times.LastWriteTime.QuadPart, times.ChangeTime.QuadPart, offset};
    int64_t ticks = (int64_t)now.dwHighDateTime << 32 | now.dwLowDateTime;
    mapping->age_seconds =
        (ticks - MAX(times.ChangeTime.QuadPart, times.LastWriteTime.QuadPart)) * 1e-7;
}

static void close_view(void *memory) {
    View *view = memory;
    if (view->data) UnmapViewOfFile(view->data);
}

bool map_part(int descriptor, uint64_t offset, uint64_t most, Mapping *mapping) {
    *mapping = (Mapping){0};
    HANDLE file = descriptor < 0 ? INVALID_HANDLE_VALUE : (HANDLE)_get_osfhandle(descriptor);
    LARGE_INTEGER size;
    if (file == INVALID_HANDLE_VALUE || !GetFileSizeEx(file, &size) || offset > (uint64_t)size.QuadPart)
        return false;
    if (!(mapping->size = MIN(most, size.QuadPart - offset))) return true;
    mapping->view = allocate_with(sizeof(View), close_view);
    HANDLE section = CreateFileMappingA(file, NULL, PAGE_WRITECOPY, 0, 0, NULL);
    if (!section) return false;
    uint64_t before = offset % GRANULE, start = offset - before;
    uint8_t *data = MapViewOfFile(section, FILE_MAP_COPY, start >> 32, start, before + mapping->size);
    CloseHandle(section);
    if ((mapping->view->data = data)) mapping->data = data + before;
    read_stamp(file, offset, mapping);
    return data;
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
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>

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

bool map_part(int file, uint64_t offset, uint64_t most, Mapping *mapping) {
    *mapping = (Mapping){0};
    struct stat status;
    if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || offset > (uint64_t)status.st_size)
        return false;
    size_t size = MIN(most, status.st_size - offset), before = offset % GRANULE;
    if (!size) return true;
    View *view = allocate_with(sizeof(View), close_view);
    /* Writable, as QNN's interface does not promise to leave a binary alone. */
    uint8_t *data =
        mmap(NULL, before + size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, offset - before);
    if (data == MAP_FAILED && errno == EACCES) return false;
    require(data != MAP_FAILED, "memory", "cannot map a file of %.0f bytes", (double)size);
    *view = (View){data, before + size};
    FileStamp stamp = {status.st_dev, status.st_ino, nanoseconds(status.st_mtim),
                       nanoseconds(status.st_ctim), offset};
    *mapping = (Mapping){data + before, size, stamp, difftime(time(NULL), status.st_ctime), view};
    return true;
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
