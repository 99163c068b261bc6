#define _GNU_SOURCE
#include "system.h"

#include <stdio.h>

#include "report.h"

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

bool map_file(const char *path, Mapping *mapping) {
    *mapping = (Mapping){0};
    HANDLE file = CreateFileA(path, GENERIC_READ, FILE_SHARE_READ, NULL, OPEN_EXISTING, 0, NULL);
    if (file == INVALID_HANDLE_VALUE) return false;
    LARGE_INTEGER size;
    bool is_sized = GetFileSizeEx(file, &size);
    HANDLE section = CreateFileMappingA(file, NULL, PAGE_WRITECOPY, 0, 0, NULL);
    if (section) {
        mapping->data = MapViewOfFile(section, FILE_MAP_COPY, 0, 0, 0);
        CloseHandle(section);
    }
    read_stamp(file, mapping);
    CloseHandle(file);
    mapping->size = is_sized ? (size_t)size.QuadPart : 0;
    return is_sized && (mapping->data || !mapping->size);
}

void unmap_file(Mapping mapping) {
    if (mapping.data) UnmapViewOfFile(mapping.data);
}

static char last_error[160];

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
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

static uint64_t nanoseconds(struct timespec time) {
    return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

bool map_file(const char *path, Mapping *mapping) {
    *mapping = (Mapping){0};
    struct stat status;
    int file = open(path, O_RDONLY | O_NONBLOCK);
    if (file < 0) return false;
    bool is_regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
    if (is_regular && status.st_size) {
        /* Writable, as QNN's interface does not promise to leave a binary alone. */
        void *data = mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
        require(data != MAP_FAILED, "memory", "cannot map %s", path);
        FileStamp stamp = {status.st_dev, status.st_ino, nanoseconds(status.st_mtim),
                           nanoseconds(status.st_ctim)};
        *mapping = (Mapping){data, status.st_size, stamp, difftime(time(NULL), status.st_ctime)};
    }
    close(file);
    return is_regular;
}

void unmap_file(Mapping mapping) {
    if (mapping.data) munmap(mapping.data, mapping.size);
}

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
