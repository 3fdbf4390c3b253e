// NCCL's entry points, with the parameters that nccl.h gives them. simulated_nccl.py does the work.
#include <cstddef>

#define OK(...) { __VA_ARGS__; return 0; }

extern "C" {

void (*on_get_unique_id)(void *);
void (*on_init_rank)(void **, int, int, void *);
void (*on_all_reduce)(void *, void *, size_t, int, int, void *, void *);
void (*on_all_gather)(void *, void *, size_t, int, void *, void *);
void (*on_broadcast)(void *, void *, size_t, int, int, void *, void *);

int ncclGetVersion(int *version) OK(*version = 22700)
int ncclGetUniqueId(void *id) OK(on_get_unique_id(id))
int ncclCommInitRankScalable(void **comm, int size, int rank, int, void *ids, void *)
    OK(on_init_rank(comm, size, rank, ids))
int ncclGroupStart() OK()
int ncclGroupEnd() OK()
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, void *comm, void *stream)
    OK(on_all_reduce(from, to, count, type, op, comm, stream))
int ncclAllGather(void *from, void *to, size_t count, int type, void *comm, void *stream)
    OK(on_all_gather(from, to, count, type, comm, stream))
int ncclBroadcast(void *from, void *to, size_t count, int type, int root, void *comm, void *stream)
    OK(on_broadcast(from, to, count, type, root, comm, stream))
}
