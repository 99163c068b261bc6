/* Running an entry that reads whole texts, such as an embedder's or a reranker's. */
#ifndef NPUC_ENTRIES_H
#define NPUC_ENTRIES_H

#include "tasks/model.h"

typedef npuc_sample Sample;

/* Each fails if the bundle has no such entry. */
const Entry *entry_named(const npuc_model *model, const char *name);
const Entry *entry_giving(const npuc_model *model, Gives gives);

/* The most tokens in one sample. */
int entry_longest(const Entry *entry);

/* Gives `entry->output_size` results for each sample, by the cheapest steps, or by `only`. */
void entry_run(npuc_model *model, const Entry *entry, const Sample *samples, int count,
               const Program *only, float *results);

#endif
