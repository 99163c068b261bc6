/* Our own declarations of the part of QNN's C API that the runner calls, for 64-bit systems. */
#ifndef RUNNER_QNN_H
#define RUNNER_QNN_H

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

typedef uint64_t QnnResult;
typedef void *QnnHandle;

enum {
    QNN_ERROR_MASK = 0xFFFF,
    QNN_BAD_CONTEXT_OPTION = 5010,
    QNN_API_MAJOR = 2,
    QNN_LOG_ERRORS = 1,
    QNN_LOG_WARNINGS = 2,
    QNN_TENSOR_VERSION = 2,
    QNN_CLIENT_MEMORY = 0,
    QNN_REGISTERED_MEMORY = 1,
};

/* Version 1 has the same fields, up to `size`. */
typedef struct {
    uint32_t version, alignment, id;
    const char *name;
    uint32_t role, layout, dtype;
    uint64_t quantization[5];
    uint32_t rank;
    uint32_t *dims;
    uint32_t memory_kind;
    void *data; /* or the handle of registered memory */
    uint32_t size;
    uint64_t dynamic_and_sparse[3];
} QnnTensor;

/* ---- A binary's metadata ---- */

typedef struct {
    uint32_t version;
    uint64_t spill_fill_bytes;
} QnnGraphSettings;

typedef struct {
    uint32_t version;
    const char *name;
    uint32_t input_count;
    QnnTensor *inputs;
    uint32_t output_count;
    QnnTensor *outputs;
    uint64_t updatable_tensors[2];
    uint32_t settings_size; /* from version 3 on */
    const QnnGraphSettings *settings;
    uint32_t first_op, last_op;
} QnnGraphInfo;

typedef struct {
    uint64_t context_size;
    uint32_t tensor_count;
    QnnTensor *tensors;
    uint32_t graph_count;
    QnnGraphInfo *graphs;
} QnnBinaryGraphs;

typedef struct {
    uint32_t version, alignment, backend;
    const char *build;
    uint32_t api_versions[6];
    const char *soc_version;
    union {
        struct { uint64_t blobs[5]; QnnBinaryGraphs graphs; } before_version_3;
        struct { uint64_t blobs[2]; QnnBinaryGraphs graphs; } since_version_3;
    };
} QnnBinaryInfo;

/* ---- The device ---- */

/* Option 0 of any configuration is a backend's own. */
typedef struct {
    uint32_t option;
    void *custom;
} QnnConfig;

/* HTP's device option 0. SDKs differ in where they read the model, so both places hold it. */
typedef struct {
    uint32_t option, early_model, model;
    uint64_t largest_member[16];
} QnnSocChoice;

typedef struct {
    uint32_t kind;
    size_t vtcm;
    uint32_t soc_model;
    uint8_t has_signed_domain, compresses_bandwidth;
    uint32_t arch;
} QnnChip;

typedef struct {
    uint32_t version, alignment, id, kind, core_count;
    void *cores;
    QnnChip *chip;
} QnnHardware;

typedef struct {
    uint32_t version, alignment, count;
    QnnHardware *devices;
} QnnPlatform;

enum { QNN_POWER_CLOCKS = 1, QNN_POWER_CONTROL_LATENCY = 2, QNN_POWER_POLLING_TIME = 3 };
enum { QNN_PERFORMANCE_MODE = 0x10, QNN_HIGHEST_VOLTAGE = 0xA0 };

typedef struct {
    uint32_t is_set, lowest, target, highest;
} QnnVoltages;

typedef struct {
    uint32_t option;
    union {
        struct {
            uint32_t voter, sets_scaling, scales_with_load, mode;
            uint32_t sets_sleep_latency, sleep_latency, sets_sleep, never_sleeps;
            QnnVoltages bus, core;
        } clocks;
        uint32_t microseconds;
    };
} QnnPowerConfig;

typedef struct {
    uint32_t kind;
    QnnResult (*create_voter)(uint32_t device, uint32_t core, uint32_t *voter);
    QnnResult (*destroy_voter)(uint32_t voter);
    QnnResult (*vote)(uint32_t voter, const QnnPowerConfig **configs);
} QnnPower;

/* ---- Loading a binary ---- */

enum { QNN_HTP_JOIN_GROUP = 2, QNN_HTP_ESTIMATE_IO = 6 };

/* HTP's context options. A group's contexts share one spill-fill buffer. */
typedef struct {
    uint32_t option;
    union {
        struct { QnnHandle first; uint64_t spill_fill_bytes; } group;
        uint8_t is_on;
        uint64_t largest_member[16];
    };
} QnnContextOption;

/* ---- Shared memory ---- */

enum { QNN_MEMORY_CUSTOM = 2, QNN_HTP_SHARED_BUFFER = 1 };

typedef struct {
    uint32_t kind;
    uint64_t block_bytes;
    int32_t file;
    uint64_t offset;
} QnnSharedPiece;

typedef struct {
    uint32_t rank;
    uint32_t *dims;
    const char *shape_config;
    uint32_t dtype, kind;
    QnnSharedPiece *piece;
    void *largest_member;
} QnnMemory;

/* ---- Function tables. An unused run is named for its slots. ---- */

typedef void QnnLogger(const char *format, uint32_t level, uint64_t time, va_list arguments);

typedef struct {
    uint32_t id;
    const char *name;
    uint32_t core_api[3], backend_api[3];
    void *slot_0;
    QnnResult (*backendCreate)(QnnHandle log, const QnnConfig **configs, QnnHandle *backend);
    void *slots_2_to_3[2];
    QnnResult (*backendGetBuildId)(const char **build);
    void *slots_5_to_7[3];
    QnnResult (*backendFree)(QnnHandle backend);
    void *slots_9_to_12[4];
    QnnResult (*contextCreateFromBinary)(QnnHandle backend, QnnHandle device,
                                         const QnnConfig **configs, const void *binary,
                                         uint64_t size, QnnHandle *context, QnnHandle profile);
    QnnResult (*contextFree)(QnnHandle context, QnnHandle profile);
    void *slots_15_to_19[5];
    QnnResult (*graphRetrieve)(QnnHandle context, const char *name, QnnHandle *graph);
    QnnResult (*graphExecute)(QnnHandle graph, const QnnTensor *inputs, uint32_t input_count,
                              QnnTensor *outputs, uint32_t output_count, QnnHandle profile,
                              QnnHandle signal);
    void *slots_22_to_24[3];
    QnnResult (*logCreate)(QnnLogger *logger, uint32_t level, QnnHandle *log);
    void *slot_26;
    QnnResult (*logFree)(QnnHandle log);
    void *slots_28_to_34[7];
    QnnResult (*memRegister)(QnnHandle context, const QnnMemory *memories, uint32_t count,
                             QnnHandle *handles);
    QnnResult (*memDeRegister)(const QnnHandle *handles, uint32_t count);
    QnnResult (*deviceGetPlatformInfo)(QnnHandle log, const QnnPlatform **platform);
    QnnResult (*deviceFreePlatformInfo)(QnnHandle log, const QnnPlatform *platform);
    QnnResult (*deviceGetInfrastructure)(const QnnPower **power);
    QnnResult (*deviceCreate)(QnnHandle log, const QnnConfig **configs, QnnHandle *device);
    void *slots_41_to_42[2];
    QnnResult (*deviceFree)(QnnHandle device);
} QnnBackend;

typedef struct {
    uint32_t id;
    const char *name;
    uint32_t api[3];
    QnnResult (*systemContextCreate)(QnnHandle *reader);
    void *slot_1;
    QnnResult (*systemContextGetMetaData)(QnnHandle reader, const void *binary, uint64_t size,
                                          const QnnBinaryInfo **info);
    QnnResult (*systemContextFree)(QnnHandle reader);
} QnnSystem;

typedef QnnResult QnnGetProviders(const void ***providers, uint32_t *count);

_Static_assert(sizeof(QnnTensor) == 144 && offsetof(QnnTensor, rank) == 80, "QnnTensor's layout");
_Static_assert(sizeof(QnnGraphInfo) == 88, "QnnGraphInfo's layout");
_Static_assert(offsetof(QnnBackend, deviceFree) == 40 + 43 * 8, "QnnBackend's layout");

#endif
