#include "cpu/table.h"
#include "npuc.h"

/* Has the routers of this thread's CPU steps report their choices, until it is given NULL. */
NPUC_PUBLIC void npuc_host_watch_routers(RouterWatcher *watcher);

void npuc_host_watch_routers(RouterWatcher *watcher) { router_watcher = watcher; }
