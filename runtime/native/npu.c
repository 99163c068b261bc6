#include "npu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "qnn.h"
#include "report.h"
#include "shared_memory.h"

enum { SLEEP_LATENCY_US = 40, CONTROL_LATENCY_US = 100, POLLING_US = 9999 };

/* A context knows a piece of shared memory under one shape at a time. */
typedef struct {
    const void *memory;
    size_t bytes;
    QnnHandle handle;
} Registration;

typedef struct {
    QnnHandle handle;
    Registration *registrations;
    int registration_count;
} Context;

typedef struct {
    Context *context;
    QnnHandle handle;
    QnnTensor *tensors; /* in the binary's order */
    int *ports;         /* the manifest's number for each */
} LoadedGraph;

/* QNN's own state is global to the process too. */
static const QnnBackend *qnn;
static QnnHandle logger, backend, device;
static Context *contexts;
static int context_count;
static bool shares_memory, has_voter;
static const QnnPower *power;
static uint32_t voter;

static int code_of(QnnResult result) { return result & QNN_ERROR_MASK; }

static void check(QnnResult result, const char *action, const char *subject) {
    require(!code_of(result), "qnn", "QNN cannot %s %s (error %d)", action, subject,
            code_of(result));
}

static void log_line(const char *format, uint32_t level, uint64_t time, va_list arguments) {
    (void)level, (void)time;
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
}

static const void *provider_of(const char *name, const char *symbol) {
    void *library = open_library(name);
    require(library, "library", "cannot load %s: %s", name, library_error());
    QnnGetProviders *get_providers = library_symbol(library, symbol);
    const void **providers = NULL;
    uint32_t count = 0;
    require(get_providers && !code_of(get_providers(&providers, &count)) && count, "library",
            "the library %s is not Qualcomm's: it has no %s", name, symbol);
    return providers[0];
}

/* The host knows which chips can run which binaries, and judges these. */
static void report_chip(void) {
    const QnnPlatform *platform = NULL;
    if (!qnn->deviceGetPlatformInfo || code_of(qnn->deviceGetPlatformInfo(logger, &platform)))
        return;
    const QnnChip *chip = platform && platform->count ? platform->devices[0].chip : NULL;
    if (chip) {
        report("fact htp_version %u", chip->arch);
        report("fact vtcm_mb %u", (unsigned)(chip->vtcm >> 20 ? chip->vtcm >> 20 : chip->vtcm));
        report("fact soc_model %u", chip->soc_model);
    }
    qnn->deviceFreePlatformInfo(logger, platform);
}

static bool vote(bool is_busy) {
    const QnnVoltages highest = {1, QNN_HIGHEST_VOLTAGE, QNN_HIGHEST_VOLTAGE, QNN_HIGHEST_VOLTAGE};
    if (!is_busy) {
        if (has_voter) power->destroy_voter(voter); /* its votes go with it */
        return has_voter = false;
    }
    if (!has_voter && (!power || code_of(power->create_voter(0, 0, &voter)))) return false;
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
    return !code_of(power->vote(voter, (const QnnPowerConfig *[]){&clocks, NULL}));
}

void npu_hurry(bool is_busy) { vote(is_busy); }

void npu_open(int emulated_soc) {
    qnn = provider_of("QnnHtp", "QnnInterface_getProviders");
    require(qnn->core_api[0] == QNN_API_MAJOR, "library",
            "QnnHtp has version %u of the API, not %d", qnn->core_api[0], QNN_API_MAJOR);
    const char *build = NULL;
    if (!code_of(qnn->backendGetBuildId(&build)) && build) report("fact qnn %s", build);
    check(qnn->logCreate(log_line, QNN_LOG_WARNINGS, &logger), "create", "its log");
    check(qnn->backendCreate(logger, NULL, &backend), "create", "its backend");
    if (!emulated_soc) report_chip();

    QnnSocChoice choice = {.early_model = emulated_soc, .model = emulated_soc};
    const QnnConfig *configs[] = {&(QnnConfig){.custom = &choice}, NULL};
    check(qnn->deviceCreate(logger, emulated_soc ? configs : NULL, &device), "open", "the NPU");

    if (!qnn->deviceGetInfrastructure || code_of(qnn->deviceGetInfrastructure(&power)))
        power = NULL;
    bool is_fast = vote(true);
    report("fact performance_mode %s", is_fast ? "yes" : "no");
    if (!is_fast && !emulated_soc) report("warning the NPU refused its performance mode");
    shares_memory = shared_open();
    report("fact shared_buffers %s", shares_memory ? "yes" : "no");
}

/* NULL if QNN must be given the memory itself, which it then copies. */
static QnnHandle registered(Context *context, const QnnTensor *tensor, void *memory, size_t bytes) {
    SharedPlace place;
    if (!shares_memory || !shared_locate(memory, &place)) return NULL;
    Registration *known = NULL;
    for (int index = 0; index < context->registration_count && !known; index++)
        if (context->registrations[index].memory == memory) known = &context->registrations[index];
    if (known && known->bytes == bytes) return known->handle;
    if (known)
        check(qnn->memDeRegister(&known->handle, 1), "release the memory of", tensor->name);
    else
        known = APPEND(context->registrations, context->registration_count);
    *known = (Registration){memory, bytes, NULL};

    QnnSharedPiece piece = {QNN_HTP_SHARED_BUFFER, place.block_bytes, place.file, place.offset};
    QnnMemory described = {.rank = tensor->rank, .dims = tensor->dims, .dtype = tensor->dtype,
                           .kind = QNN_MEMORY_CUSTOM, .piece = &piece};
    int code = code_of(qnn->memRegister(context->handle, &described, 1, &known->handle));
    if (!code) return known->handle;
    report("fact shared_buffers no");
    report("warning QNN refused a shared buffer (error %d), so calls to the NPU will be slower",
           code);
    shares_memory = false;
    return known->handle = NULL;
}

static void run_graph(Graph *graph, void *const *ports) {
    LoadedGraph *loaded = graph->state;
    QnnTensor *tensors = loaded->tensors;
    for (int index = 0; index < graph->ports; index++) {
        int port = loaded->ports[index];
        QnnTensor *tensor = &tensors[index];
        QnnHandle handle =
            registered(loaded->context, tensor, ports[port], graph->port_bytes[port]);
        tensor->memory_kind = handle ? QNN_REGISTERED_MEMORY : QNN_CLIENT_MEMORY;
        tensor->data = handle ? handle : ports[port];
        tensor->size = handle ? 0 : graph->port_bytes[port];
    }
    check(qnn->graphExecute(loaded->handle, tensors, graph->inputs, tensors + graph->inputs,
                            graph->ports - graph->inputs, NULL, NULL),
          "run", graph->name);
}

static size_t size_of(const QnnTensor *tensor) {
    /* A type's low byte is its bits, written in hexadecimal as if that were decimal. */
    size_t bytes = ((tensor->dtype >> 4 & 0xF) * 10 + (tensor->dtype & 0xF)) / 8;
    for (uint32_t axis = 0; axis < tensor->rank; axis++) bytes *= tensor->dims[axis];
    return bytes;
}

static int port_named(const Graph *graph, const char *role, const char *name) {
    const Json *names = json_list(graph->entry, role);
    for (int index = 0; index < names->count; index++)
        if (strcmp(json_string(&names->items[index]), name) == 0) return index;
    fail("damaged", "the manifest does not list %s among the %s of %s", name, role, graph->name);
}

static void load_graph(Graph *graph, const QnnGraphInfo *info, Context *context) {
    require_sound((int)info->input_count == graph->inputs &&
                      (int)(info->input_count + info->output_count) == graph->ports,
                  "the manifest and the binary disagree about the graph %s", graph->name);
    LoadedGraph *loaded = NEW(LoadedGraph, 1);
    *loaded = (LoadedGraph){context, NULL, NEW(QnnTensor, graph->ports), NEW(int, graph->ports)};
    check(qnn->graphRetrieve(context->handle, graph->name, &loaded->handle), "find", graph->name);
    for (int index = 0; index < graph->ports; index++) {
        bool is_input = index < graph->inputs;
        QnnTensor *tensor = &loaded->tensors[index];
        *tensor = is_input ? info->inputs[index] : info->outputs[index - graph->inputs];
        int port = is_input ? port_named(graph, "inputs", tensor->name)
                            : graph->inputs + port_named(graph, "outputs", tensor->name);
        loaded->ports[index] = port;
        graph->port_bytes[port] = size_of(tensor);
    }
    graph->state = loaded;
    graph->run = run_graph;
}

/* The metadata's reader is never freed, since the graphs' tensors point into it. */
static void load_binary(Bundle *bundle, const char *name, const QnnSystem *system,
                        Context *context) {
    Mapping file = bundle_map(bundle, name);
    QnnHandle reader;
    const QnnBinaryInfo *info;
    check(system->systemContextCreate(&reader), "read", name);
    check(system->systemContextGetMetaData(reader, file.data, file.size, &info), "read", name);
    check(qnn->contextCreateFromBinary(backend, device, NULL, file.data, file.size,
                                       &context->handle, NULL),
          "load", name);
    unmap_file(file);
    const QnnBinaryGraphs *held =
        info->version < 3 ? &info->before_version_3.graphs : &info->since_version_3.graphs;
    for (Graph *graph = bundle->graphs; graph < bundle->graphs + bundle->graph_count; graph++)
        for (uint32_t index = 0; index < held->graph_count; index++)
            if (graph->on_npu && strcmp(graph->name, held->graphs[index].name) == 0)
                load_graph(graph, &held->graphs[index], context);
}

void npu_load(Bundle *bundle) {
    const QnnSystem *system = provider_of("QnnSystem", "QnnSystemInterface_getProviders");
    const Json *binaries = json_list(&bundle->manifest, "binaries");
    contexts = NEW(Context, binaries->count);
    for (; context_count < binaries->count; context_count++) {
        report("progress %d %d", context_count, binaries->count);
        load_binary(bundle, json_string(&binaries->items[context_count]), system,
                    &contexts[context_count]);
    }
}

void npu_close(void) {
    if (!qnn) return;
    vote(false);
    for (Context *context = contexts; context < contexts + context_count; context++) {
        for (int index = 0; index < context->registration_count; index++)
            if (context->registrations[index].handle)
                qnn->memDeRegister(&context->registrations[index].handle, 1);
        qnn->contextFree(context->handle, NULL);
    }
    qnn->deviceFree(device);
    qnn->backendFree(backend);
}
