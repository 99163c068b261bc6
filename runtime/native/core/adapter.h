/* An adapter is new values for some of a bundle's held tensors, which its graphs take as inputs.
 * docs/reference/bundles.md describes the file. */
#ifndef NPUC_ADAPTER_H
#define NPUC_ADAPTER_H

#include "core/bundle.h"
#include "system/heap.h"

typedef struct Adapter Adapter;

/* Reads the manifest's list of held tensors. */
void held_read(Bundle *bundle);

/* NULL if the bundle has none of that name. */
Held *held_named(const Bundle *bundle, const char *name);

/* Puts another in place of `*current`, in memory from `heap`. `name` is that of one that the bundle
 * carries, or else a file's path. NULL is no adapter. If it fails, nothing has changed. */
void adapter_choose(Adapter **current, const Bundle *bundle, const char *name, double strength,
                    Heap *heap);

/* It differs with the file and with the strength, and is 0 for no adapter. */
uint64_t adapter_origin(const Adapter *adapter);

/* Fills the held tensors, unless they have this adapter already. It needs the bundle's turn. */
void adapter_apply(const Adapter *adapter, Bundle *bundle);

#endif
