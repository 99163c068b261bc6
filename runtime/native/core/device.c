#include "core/device.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "system/report.h"
#include "system/system.h"

enum { SLEEP_LATENCY_US = 40, CONTROL_LATENCY_US = 100, POLLING_US = 9999, LONGEST_CAUSE = 600 };

static Device device;
static Queue opening;
static int users;
static bool is_open;
static _Atomic uint64_t held_bytes;

static Queue voting;
static const QnnPower *power;
static int busy_users;
static uint32_t voter;
static bool has_voter;

static _Thread_local char causes[LONGEST_CAUSE];

/* QNN may call this on a thread of its own, which has no listener. */
static void log_line(const char *format, uint32_t level, uint64_t time, va_list arguments) {
    (void)time;
    char line[LONGEST_CAUSE];
    vsnprintf(line, sizeof line, format, arguments);
    for (char *end = line + strlen(line); end > line && (unsigned char)end[-1] <= ' ';) *--end = 0;
    const char *text = line + strspn(line, " ");
    bool is_error = level == QNN_LOG_ERRORS;
    report("qnn %s %s", is_error ? "error" : "warning", text);
    /* The first are the cause, and the rest only pass it on. So the last are those that are cut. */
    size_t used = strlen(causes);
    if (is_error && !strstr(causes, text))
        snprintf(causes + used, sizeof causes - used, "%s%s", used ? "; " : ": ", text);
}

void qnn_check(QnnResult result, const char *action, const char *subject) {
    char said[sizeof causes];
    strcpy(said, causes);
    *causes = '\0';
    require(!qnn_code(result), "qnn", "QNN cannot %s %s (error %d)%s", action, subject,
            qnn_code(result), said);
}

const void *qnn_provider(const char *name, const char *symbol) {
    void *library = open_library(name);
    require(library, "library", "cannot load %s: %s", name, library_error());
    QnnGetProviders *get_providers = library_symbol(library, symbol);
    const void **providers = NULL;
    uint32_t count = 0;
    require(get_providers && !qnn_code(get_providers(&providers, &count)) && count, "library",
            "the library %s is not Qualcomm's: it has no %s", name, symbol);
    return providers[0];
}

static bool vote(void) {
    const QnnVoltages highest = {1, QNN_HIGHEST_VOLTAGE, QNN_HIGHEST_VOLTAGE, QNN_HIGHEST_VOLTAGE};
    if (!has_voter && (!power || qnn_code(power->create_voter(0, 0, &voter)))) return false;
    has_voter = true;
    QnnPowerConfig clocks = {
        QNN_POWER_CLOCKS,
        .clocks = {.voter = voter, .sets_scaling = 1, .mode = QNN_PERFORMANCE_MODE,
                   .sets_sleep_latency = 1, .sleep_latency = SLEEP_LATENCY_US,
                   .bus = highest, .core = highest},
    };
    QnnPowerConfig latency = {QNN_POWER_CONTROL_LATENCY, .microseconds = CONTROL_LATENCY_US};
    QnnPowerConfig polling = {QNN_POWER_POLLING_TIME, .microseconds = POLLING_US};
    /* One at a time, since the oldest chips have no polling. */
    power->vote(voter, (const QnnPowerConfig *[]){&latency, NULL});
    power->vote(voter, (const QnnPowerConfig *[]){&polling, NULL});
    return !qnn_code(power->vote(voter, (const QnnPowerConfig *[]){&clocks, NULL}));
}

/* Whether the NPU took the latest vote. */
static bool count_busy(int change) {
    static bool is_fast;
    queue_enter(&voting);
    if (!busy_users) is_fast = vote();
    if (!(busy_users += change) && has_voter) {
        power->destroy_voter(voter); /* its votes go with it */
        has_voter = false;
    }
    bool has_taken = is_fast;
    queue_leave(&voting);
    *causes = '\0';
    return has_taken;
}

void device_hurry(bool is_busy) { count_busy(is_busy ? 1 : -1); }

static void close_backend(void) {
    if (device.device) device.qnn->deviceFree(device.device);
    if (device.backend) device.qnn->backendFree(device.backend);
    if (device.logger) device.qnn->logFree(device.logger);
    device = (Device){0}, is_open = false;
}

static void stop_using(void *memory) {
    (void)memory;
    bool has_turn = turn_is_held(&opening);
    if (!has_turn) queue_enter(&opening);
    if (!--users) close_backend();
    if (!has_turn) queue_leave(&opening);
}

static void ask_chip(void) {
    const QnnPlatform *platform = NULL;
    if (!device.qnn->deviceGetPlatformInfo ||
        qnn_code(device.qnn->deviceGetPlatformInfo(device.logger, &platform)))
        return;
    const QnnChip *chip = platform && platform->count ? platform->devices[0].chip : NULL;
    if (chip)
        device.chip = (Chip){device.chip.qnn, chip->soc_model, chip->arch,
                             chip->vtcm >> 20 ? chip->vtcm >> 20 : chip->vtcm,
                             platform->devices[0].core_count > 1};
    device.qnn->deviceFreePlatformInfo(device.logger, platform);
}

static void open_backend(int emulated_soc) {
    close_backend(); /* what an attempt that failed has left */
    const QnnBackend *qnn = device.qnn = qnn_provider("QnnHtp", "QnnInterface_getProviders");
    require(qnn->core_api[0] == QNN_API_MAJOR, "library",
            "QnnHtp has version %u of the API, not %d", qnn->core_api[0], QNN_API_MAJOR);
    if (qnn_code(qnn->backendGetBuildId(&device.chip.qnn)) || !device.chip.qnn) device.chip.qnn = "";
    qnn_check(qnn->logCreate(log_line, QNN_LOG_WARNINGS, &device.logger), "create", "its log");
    qnn_check(qnn->backendCreate(device.logger, NULL, &device.backend), "create", "its backend");
    if (!(device.emulated_soc = emulated_soc)) ask_chip();
}

static void create_device(void) {
    int soc = device.emulated_soc;
    QnnSocChoice choice = {.early_model = soc, .model = soc};
    const QnnConfig *configs[] = {&(QnnConfig){.custom = &choice}, NULL};
    qnn_check(device.qnn->deviceCreate(device.logger, soc ? configs : NULL, &device.device), "open",
              "the NPU");
    if (!device.qnn->deviceGetInfrastructure ||
        qnn_code(device.qnn->deviceGetInfrastructure(&power)))
        power = NULL;
    is_open = true;
}

/* The host knows which chips can run which binaries, and judges these. */
static void report_chip(Chip chip) {
    if (*chip.qnn) report("fact qnn %s", chip.qnn);
    if (!chip.htp_version) return;
    report("fact htp_version %d", chip.htp_version);
    report("fact vtcm_mb %d", chip.vtcm_mb);
    report("fact soc_model %u", chip.soc_model);
}

const Device *device_open(int emulated_soc) {
    require(emulated_soc >= 0, "request", "only an app's bundle says which SoC to emulate");
    turn_take(&opening);
    allocate_with(1, stop_using), users++;
    *causes = '\0';
    if (!is_open) open_backend(emulated_soc);
    require(device.emulated_soc == emulated_soc, "chip",
            "an open model has QNN emulate another SoC, and a process can have only one");
    report_chip(device.chip);
    if (!is_open) create_device();
    bool is_fast = count_busy(0);
    report("fact performance_mode %s", is_fast ? "yes" : "no");
    if (!is_fast && !emulated_soc) report("warning the NPU refused its performance mode");
    return &device;
}

static void give_back(void *bytes) { held_bytes -= *(uint64_t *)bytes; }

void device_reserve(uint64_t bytes, uint64_t budget) {
    uint64_t held = held_bytes;
    require(!budget || held + bytes <= budget, "memory",
            "the model needs %.0f kB of the NPU's memory, and the open ones hold %.0f kB of the "
            "budget of %.0f kB: close one first, or raise npu_memory",
            bytes / 1e3, held / 1e3, budget / 1e3);
    held_bytes += *(uint64_t *)allocate_with(sizeof bytes, give_back) = bytes;
}
