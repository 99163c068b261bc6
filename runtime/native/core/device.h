/* The NPU, as QNN's backend and device. A process has one, which all of its models share. */
#ifndef NPUC_DEVICE_H
#define NPUC_DEVICE_H

#include <stdbool.h>

#include "system/qnn.h"

/* What QNN says of itself and of the chip. What it does not say is 0, or empty. */
typedef struct {
    const char *qnn;
    int soc_model, htp_version, vtcm_mb;
    bool has_many_cores;
} Chip;

typedef struct {
    const QnnBackend *qnn;
    QnnHandle logger, backend, device;
    int emulated_soc;
    Chip chip;
} Device;

/* Keeps it open until the current heap is cleared. It takes the device's turn, so that one model
 * loads at a time. `emulated_soc` is QNN's number for the chip to emulate, or 0 for a real one. */
const Device *device_open(int emulated_soc);

/* Counts so many bytes of the NPU's memory as held, until the current heap is cleared. It fails if
 * all that is held would then pass `budget`, unless that is 0. It needs the device's turn. */
void device_reserve(uint64_t bytes, uint64_t budget);

/* The NPU keeps its highest clocks until each call with true has had one with false. */
void device_hurry(bool is_busy);

const void *qnn_provider(const char *library, const char *symbol);
static inline int qnn_code(QnnResult result) { return result & QNN_ERROR_MASK; }

/* Fails unless the call went well, with the errors that QNN logged on this thread meanwhile. */
void qnn_check(QnnResult result, const char *action, const char *subject);

#endif
