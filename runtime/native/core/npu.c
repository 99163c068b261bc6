#include "core/npu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system/report.h"

/* One handle serves a piece of shared memory at every shape, so it is made for the largest. */
typedef struct {
    const void *memory;
    const QnnTensor *largest;
    QnnHandle handle;
} Registration;

typedef struct {
    const char *name;
    Mapping file; /* until it is loaded */
    QnnHandle handle, reader; /* the graphs' tensors point into the reader of its metadata */
    Registration *registrations;
    int registration_count;
} Context;

typedef struct {
    const Npu *npu;
    QnnHandle handle;
    QnnTensor *tensors; /* in the binary's order */
    int *ports;         /* the manifest's number for each */
} NpuGraph;

struct Npu {
    const Device *device;
    const QnnBackend *qnn;
    const QnnSystem *system;
    SharedMemory *shared;
    Context *contexts;
    int context_count;
    uint64_t spill_fill_bytes; /* the most that any graph needs */
    bool takes_options, shares_memory;
};

SharedMemory *npu_shared_memory(const Npu *npu) { return npu->shared; }

/* The first goes last, since the others use its spill-fill buffer. */
static void close_contexts(void *memory) {
    const Npu *npu = *(Npu **)memory;
    for (int binary = npu->context_count - 1; binary >= 0; binary--) {
        Context *context = &npu->contexts[binary];
        for (int index = 0; index < context->registration_count; index++)
            if (context->registrations[index].handle)
                npu->qnn->memDeRegister(&context->registrations[index].handle, 1);
        if (context->handle) npu->qnn->contextFree(context->handle, NULL);
        if (context->reader) npu->system->systemContextFree(context->reader);
    }
}

Npu *npu_open(const Device *device) {
    Npu *npu = NEW(Npu, 1);
    *npu = (Npu){device, device->qnn, .takes_options = !device->emulated_soc};
    npu->shared = shared_open();
    npu->shares_memory = npu->shared;
    report("fact shared_buffers %s", npu->shares_memory ? "yes" : "no");
    return npu;
}

static void run_graph(const Instruction *call) {
    const Graph *graph = call->graph;
    const NpuGraph *own = graph->state;
    QnnTensor *tensors = call->binding;
    QnnResult result =
        own->npu->qnn->graphExecute(own->handle, tensors, graph->inputs, tensors + graph->inputs,
                                    graph->ports - graph->inputs, NULL, NULL);
    qnn_check(result, "run", graph->name);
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

static void describe_graph(Npu *npu, Graph *graph, const QnnGraphInfo *info, int binary) {
    require_sound((int)info->input_count == graph->inputs &&
                      (int)(info->input_count + info->output_count) == graph->ports,
                  "the manifest and the binary disagree about the graph %s", graph->name);
    NpuGraph *own = NEW(NpuGraph, 1);
    *own = (NpuGraph){npu, NULL, NEW(QnnTensor, graph->ports), NEW(int, graph->ports)};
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
        npu->spill_fill_bytes = MAX(npu->spill_fill_bytes, info->settings->spill_fill_bytes);
    graph->binary = binary;
    graph->state = own;
    graph->run = run_graph;
}

void npu_describe(Bundle *bundle) {
    Npu *npu = bundle->npu;
    npu->system = qnn_provider("QnnSystem", "QnnSystemInterface_getProviders");
    const Json *binaries = json_list(&bundle->manifest, "binaries");
    npu->contexts = NEW(Context, npu->context_count = binaries->count);
    *(Npu **)allocate_with(sizeof npu, close_contexts) = npu;
    for (int binary = 0; binary < npu->context_count; binary++) {
        Context *context = &npu->contexts[binary];
        const char *name = context->name = json_string(&binaries->items[binary]);
        Mapping file = context->file = bundle_map(bundle, name);
        const QnnBinaryInfo *info;
        qnn_check(npu->system->systemContextCreate(&context->reader), "read", name);
        qnn_check(npu->system->systemContextGetMetaData(context->reader, file.data, file.size, &info),
                  "read", name);
        const QnnBinaryGraphs *held =
            info->version < 3 ? &info->before_version_3.graphs : &info->since_version_3.graphs;
        for (Graph *graph = bundle->graphs; graph < bundle->graphs + bundle->graph_count; graph++)
            for (uint32_t index = 0; index < held->graph_count; index++)
                if (graph->on_npu && strcmp(graph->name, held->graphs[index].name) == 0)
                    describe_graph(npu, graph, &held->graphs[index], binary);
    }
}

/* The backend packs contexts into sessions of 3.75 GB, and leaves room for a context's buffers only
 * if asked. The emulator refuses, and Qualcomm's own runtime does not ask an NPU of many cores. */
static void create_context(Npu *npu, Context *context) {
    QnnContextOption room = {QNN_HTP_ESTIMATE_IO, .largest_member = {0}}, group = room;
    room.is_on = true;
    group.option = QNN_HTP_JOIN_GROUP;
    group.group.first =
        npu->contexts[0].handle; /* NULL as the first loads, which starts the group */
    group.group.spill_fill_bytes = npu->spill_fill_bytes;
    const QnnConfig asks_room = {.custom = &room}, joins = {.custom = &group}, *configs[3] = {0};
    int count = 0;
    if (npu->takes_options && !npu->device->chip.has_many_cores) configs[count++] = &asks_room;
    if (npu->takes_options && npu->context_count > 1 && npu->spill_fill_bytes)
        configs[count++] = &joins;
    QnnResult result = npu->qnn->contextCreateFromBinary(
        npu->device->backend, npu->device->device, count ? configs : NULL, context->file.data,
        context->file.size, &context->handle, NULL);
    if (count && qnn_code(result) == QNN_BAD_CONTEXT_OPTION) {
        if (npu->context_count > 1)
            report("warning QNN refused the options that save its memory, so shards may not fit");
        npu->takes_options = false;
        create_context(npu, context);
        return;
    }
    if (qnn_code(result)) context->handle = NULL;
    qnn_check(result, "load", context->name);
    unmap_file(context->file);
    progress_add(context->file.size);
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
static void register_memory(Npu *npu, const Context *context, Registration *entry) {
    SharedPlace place;
    if (!npu->shares_memory || !shared_locate(npu->shared, entry->memory, &place)) return;
    const QnnTensor *tensor = entry->largest;
    QnnSharedPiece piece = {QNN_HTP_SHARED_BUFFER, place.block_bytes, place.file, place.offset};
    QnnMemory described = {.rank = tensor->rank, .dims = tensor->dims, .dtype = tensor->dtype,
                           .kind = QNN_MEMORY_CUSTOM, .piece = &piece};
    int code = qnn_code(npu->qnn->memRegister(context->handle, &described, 1, &entry->handle));
    if (!code) return;
    report("fact shared_buffers no");
    report("warning QNN refused a shared buffer (error %d), so calls to the NPU will be slower",
           code);
    npu->shares_memory = false;
    entry->handle = NULL;
}

static void bind_call(Context *context, Instruction *call) {
    NpuGraph *own = call->graph->state;
    const char *name = call->graph->name;
    if (!own->handle)
        qnn_check(own->npu->qnn->graphRetrieve(context->handle, name, &own->handle), "find", name);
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
    for EVERY_PROGRAM(program, bundle)
        for EACH_INSTRUCTION(call, program)
            if (call->op == OP_CALL && call->graph->on_npu && call->graph->binary == binary)
                visit(&bundle->npu->contexts[binary], call);
}

/* A context's buffers are registered before the next context loads, which would take their room. */
void npu_load(Bundle *bundle) {
    Npu *npu = bundle->npu;
    for (int binary = 0; binary < npu->context_count; binary++) {
        Context *context = &npu->contexts[binary];
        create_context(npu, context);
        visit_calls(bundle, binary, note_shapes);
        for (int index = 0; index < context->registration_count; index++)
            register_memory(npu, context, &context->registrations[index]);
        visit_calls(bundle, binary, bind_call);
    }
}
