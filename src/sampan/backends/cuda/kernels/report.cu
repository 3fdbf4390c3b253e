// Copies the status to pinned memory. The host watches the first word, so that is written last.
KERNEL(1, 1) report(const i64 *status, volatile i64 *host) {
    host[1] = status[1];
    __threadfence_system();
    host[0] = status[0];
}
