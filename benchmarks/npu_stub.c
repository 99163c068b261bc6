/* Built as libQnnHtp.so, it loads binaries through REAL_BACKEND but runs no graph. In place of each
 * run it makes up logits, and pushes the outputs from the CPU's caches, as an NPU's would be.
 *
 * For each call it logs the graph's rows of logits, and the CPU time that the runner took between
 * that call's end and the next one's start. STUB_SPREAD is the standard deviation of the logits in
 * codes, and STUB_LEAD how far above their mean the few likely tokens stand. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <immintrin.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "system/qnn.h"

enum { NOISE = 1 << 20, MEAN = 20000, LIKELY = 6, COMMON_TOKENS = 300, LINE = 64 };

static uint16_t noise[NOISE];
static double left_at;
static int last_rows;

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void make_up(uint16_t *row, int vocabulary) {
    int lead = atoi(getenv("STUB_LEAD"));
    memcpy(row, noise + lrand48() % (NOISE - vocabulary), vocabulary * sizeof *row);
    for (int rank = 0; rank < LIKELY; rank++) {
        int token = (int)pow(COMMON_TOKENS, drand48()) * (vocabulary / COMMON_TOKENS - 1);
        row[token] = MEAN + lead - rank * lead / 20;
    }
}

static QnnResult execute(QnnHandle graph, const QnnTensor *inputs, uint32_t input_count,
                         QnnTensor *outputs, uint32_t output_count, QnnHandle profile,
                         QnnHandle signal) {
    if (left_at) fprintf(stderr, "stub %d %.9f\n", last_rows, cpu_seconds() - left_at);
    last_rows = 0;
    for (QnnTensor *output = outputs; output < outputs + output_count; output++) {
        if (strcmp(output->name, "logits") == 0) {
            int vocabulary = output->dims[output->rank - 1];
            for (; last_rows < output->size / 2 / vocabulary; last_rows++)
                make_up((uint16_t *)output->data + last_rows * vocabulary, vocabulary);
        }
        for (size_t at = 0; at < output->size; at += LINE) _mm_clflush((char *)output->data + at);
    }
    _mm_mfence();
    left_at = cpu_seconds();
    return 0;
}

QnnResult QnnInterface_getProviders(const void ***providers, uint32_t *count) {
    static QnnBackend stub;
    static const void *list[] = {&stub};
    QnnGetProviders *get = dlsym(dlopen(REAL_BACKEND, RTLD_NOW), "QnnInterface_getProviders");
    get(providers, count);
    stub = *(const QnnBackend *)(*providers)[0];
    stub.graphExecute = execute;
    *providers = list;
    double spread = atof(getenv("STUB_SPREAD"));
    for (int at = 0; at < NOISE; at++)
        noise[at] = MEAN + spread * sqrt(-2 * log(1 - drand48())) * cos(2 * M_PI * drand48());
    return 0;
}
