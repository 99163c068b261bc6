#include "npu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "qnn.h"
#include "report.h"
#include "shared_memory.h"

enum { SLEEP_LATENCY_US = 40, CONTROL_LATENCY_US = 100, POLLING_US = 9999 };

/* One handle serves a piece of shared memory at every shape, so it is made for the largest. */
typedef struct {
    const void *memory;
    const QnnTensor *largest;
    QnnHandle handle;
} Registration;

typedef struct {
    const char *name;
    Mapping file; /* until it is loaded */
    QnnHandle handle;
    Registration *registrations;
    int registration_count;
} Context;

typedef struct {
    QnnHandle handle;
    QnnTensor *tensors; /* in the binary's order */
    int *ports;         /* the manifest's number for each */
} NpuGraph;

/* QNN's own state is global to the process too. */
static const QnnBackend *qnn;
static QnnHandle logger, backend, device;
static Context *contexts;
static int context_count;
static uint64_t spill_fill_bytes; /* the most that any graph needs */
static bool takes_options, has_many_cores, shares_memory, has_voter;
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
        has_many_cores = platform->devices[0].core_count > 1;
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
    takes_options = !emulated_soc;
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

static void run_graph(const Instruction *call) {
    const Graph *graph = call->graph;
    QnnTensor *tensors = call->binding;
    check(qnn->graphExecute(((NpuGraph *)graph->state)->handle, tensors, graph->inputs,
                            tensors + graph->inputs, graph->ports - graph->inputs, NULL, NULL),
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

static void describe_graph(Graph *graph, const QnnGraphInfo *info, int binary) {
    require_sound((int)info->input_count == graph->inputs &&
                      (int)(info->input_count + info->output_count) == graph->ports,
                  "the manifest and the binary disagree about the graph %s", graph->name);
    NpuGraph *own = NEW(NpuGraph, 1);
    *own = (NpuGraph){NULL, NEW(QnnTensor, graph->ports), NEW(int, graph->ports)};
    for (int index = 0; index < graph->ports; index++) {
        bool is_input = index < graph->inputs;
        QnnTensor *tensor = &own->tensors[index];
        *tensor = is_input ? info->inputs[index] : info->outputs[index - graph->inputs];
        int port = is_input ? port_named(graph, "inputs", tensor->name)
                            : graph->inputs + port_named(graph, "outputs", tensor->name);
        own->ports[index] = port;
        graph->port_bytes[port] = size_of(tensor);
    }
    if (info->version >= 3 && info->settings)
        spill_fill_bytes = MAX(spill_fill_bytes, info->settings->spill_fill_bytes);
    graph->binary = binary;
    graph->state = own;
    graph->run = run_graph;
}

/* The metadata's readers are never freed, since the graphs' tensors point into them. */
void npu_describe(Bundle *bundle) {
    const QnnSystem *system = provider_of("QnnSystem", "QnnSystemInterface_getProviders");
    const Json *binaries = json_list(&bundle->manifest, "binaries");
    contexts = NEW(Context, context_count = binaries->count);
    for (int binary = 0; binary < context_count; binary++) {
        report("progress %d %d", binary, 2 * context_count);
        const char *name = contexts[binary].name = json_string(&binaries->items[binary]);
        Mapping file = contexts[binary].file = bundle_map(bundle, name);
        QnnHandle reader;
        const QnnBinaryInfo *info;
        check(system->systemContextCreate(&reader), "read", name);
        check(system->systemContextGetMetaData(reader, file.data, file.size, &info), "read", name);
        const QnnBinaryGraphs *held =
            info->version < 3 ? &info->before_version_3.graphs : &info->since_version_3.graphs;
        for (Graph *graph = bundle->graphs; graph < bundle->graphs + bundle->graph_count; graph++)
            for (uint32_t index = 0; index < held->graph_count; index++)
                if (graph->on_npu && strcmp(graph->name, held->graphs[index].name) == 0)
                    describe_graph(graph, &held->graphs[index], binary);
    }
}

/* The backend packs contexts into sessions of 3.75 GB, and leaves room for a context's buffers only
 * if asked. The emulator refuses, and Qualcomm's own runtime does not ask an NPU of many cores. */
static void create_context(Context *context) {
    QnnContextOption room = {QNN_HTP_ESTIMATE_IO, .largest_member = {0}}, group = room;
    room.is_on = true;
    group.option = QNN_HTP_JOIN_GROUP;
    group.group.first = contexts[0].handle; /* NULL as the first loads, which starts the group */
    group.group.spill_fill_bytes = spill_fill_bytes;
    const QnnConfig asks_room = {.custom = &room}, joins = {.custom = &group}, *configs[3] = {0};
    int count = 0;
    if (takes_options && !has_many_cores) configs[count++] = &asks_room;
    if (takes_options && context_count > 1 && spill_fill_bytes) configs[count++] = &joins;
    QnnResult result =
        qnn->contextCreateFromBinary(backend, device, count ? configs : NULL, context->file.data,
                                     context->file.size, &context->handle, NULL);
    if (count && code_of(result) == QNN_BAD_CONTEXT_OPTION) {
        if (context_count > 1)
            report("warning QNN refused the options that save its memory, so shards may not fit");
        takes_options = false;
        create_context(context);
        return;
    }
    check(result, "load", context->name);
    unmap_file(context->file);
}

static Registration *registration_of(Context *context, const void *memory) {
    for (int index = 0; index < context->registration_count; index++)
        if (context->registrations[index].memory == memory) return &context->registrations[index];
    Registration *added = APPEND(context->registrations, context->registration_count);
    *added = (Registration){.memory = memory};
    return added;
}

static void note_shapes(Context *context, Instruction *call) {
    const NpuGraph *own = call->graph->state;
    for (int index = 0; index < call->count; index++) {
        Registration *entry = registration_of(context, call->ports[own->ports[index]]->data);
        if (!entry->largest || size_of(&own->tensors[index]) > size_of(entry->largest))
            entry->largest = &own->tensors[index];
    }
}

/* Leaves no handle if QNN must be given the memory itself, which it then copies at each call. */
static void register_memory(const Context *context, Registration *entry) {
    SharedPlace place;
    if (!shares_memory || !shared_locate(entry->memory, &place)) return;
    const QnnTensor *tensor = entry->largest;
    QnnSharedPiece piece = {QNN_HTP_SHARED_BUFFER, place.block_bytes, place.file, place.offset};
    QnnMemory described = {.rank = tensor->rank, .dims = tensor->dims, .dtype = tensor->dtype,
                           .kind = QNN_MEMORY_CUSTOM, .piece = &piece};
    int code = code_of(qnn->memRegister(context->handle, &described, 1, &entry->handle));
    if (!code) return;
    report("fact shared_buffers no");
    report("warning QNN refused a shared buffer (error %d), so calls to the NPU will be slower",
           code);
    shares_memory = false;
    entry->handle = NULL;
}

static void bind_call(Context *context, Instruction *call) {
    NpuGraph *own = call->graph->state;
    const char *name = call->graph->name;
    if (!own->handle) check(qnn->graphRetrieve(context->handle, name, &own->handle), "find", name);
    QnnTensor *tensors = call->binding = NEW(QnnTensor, call->count);
    for (int index = 0; index < call->count; index++) {
        const Buffer *port = call->ports[own->ports[index]];
        QnnHandle handle = registration_of(context, port->data)->handle;
        tensors[index] = own->tensors[index];
        tensors[index].memory_kind = handle ? QNN_REGISTERED_MEMORY : QNN_CLIENT_MEMORY;
        tensors[index].data = handle ? handle : port->data;
        tensors[index].size = handle ? 0 : port->bytes;
    }
}

static void visit_calls(Bundle *bundle, int binary, void visit(Context *, Instruction *)) {
    for EACH_PROGRAM(program, bundle)
        for EACH_INSTRUCTION(call, program)
            if (call->op == OP_CALL && call->graph->on_npu && call->graph->binary == binary)
                visit(&contexts[binary], call);
}

/* A context's buffers are registered before the next context loads, which would take their room. */
void npu_load(Bundle *bundle) {
    for (int binary = 0; binary < context_count; binary++) {
        report("progress %d %d", context_count + binary, 2 * context_count);
        Context *context = &contexts[binary];
        create_context(context);
        visit_calls(bundle, binary, note_shapes);
        for (int index = 0; index < context->registration_count; index++)
            register_memory(context, &context->registrations[index]);
        visit_calls(bundle, binary, bind_call);
    }
}

void npu_close(void) {
    if (!qnn) return;
    vote(false);
    /* The first goes last, since the others use its spill-fill buffer. */
    for (int binary = context_count - 1; binary >= 0; binary--) {
        Context *context = &contexts[binary];
        for (int index = 0; index < context->registration_count; index++)
            if (context->registrations[index].handle)
                qnn->memDeRegister(&context->registrations[index].handle, 1);
        qnn->contextFree(context->handle, NULL);
    }
    qnn->deviceFree(device);
    qnn->backendFree(backend);
}
