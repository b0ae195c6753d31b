/* Works the thread pool as the kernels do, for ThreadSanitizer: each loop reads what other threads wrote in the last.
 */
#include <stdio.h>

#include "platform.h"
#include "pool.h"

#define TASKS 61
#define LOOPS 6
#define RUNS 1500

static int cells[2][TASKS];

static void work(void *context, const pi_worker *worker) {
    int run = *(const int *)context;
    for (int loop = 0; loop < LOOPS; loop++) {
        PI_FOR_EACH_TASK (task, worker, TASKS) cells[~loop & 1][task] = cells[loop & 1][(task + 7) % TASKS] + 1;
        PI_FOR_EACH_TASK (task, worker, 0) cells[0][task] = -1;
        if ((run + loop + worker->index) % 17 == 0) pi_nap(); /* as a thread that loses its core */
    }
}

int main(void) {
    pi_call call = {0};
    int expected = 0;
    for (int threads = 1; threads <= 8; threads *= 2) {
        pi_pool *pool = pi_pool_create(threads, &call);
        for (int run = 0; pool && run < RUNS && pi_pool_run(pool, work, &run, &call); run++)
            for (int naps = 0; run % 100 == 0 && naps < 60; naps++) pi_nap(); /* long enough for all to fall asleep */
        pi_pool_destroy(pool);
        expected += RUNS * LOOPS;
    }
    int wrong = 0;
    for (int task = 0; task < TASKS; task++) wrong += cells[0][task] != expected;
    printf("%d wrong cells %s\n", wrong, call.message);
    return wrong != 0;
}
