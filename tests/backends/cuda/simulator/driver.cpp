// A libcuda whose device is the host. Work runs as late as the rules allow, so that a missing wait
// gives a wrong answer. Fresh memory holds NaNs, and freed memory cannot be touched.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "device.h"

using Work = std::function<void()>;

struct CUgraph_st { std::vector<Work> nodes; };
struct CUgraphExec_st { std::vector<Work> nodes; };
struct CUevent_st { CUstream stream = nullptr; size_t position = 0; };
struct CUstream_st {
    std::deque<Work> queue;
    size_t done = 0;
    CUgraph capture = nullptr;
    bool is_blocking = true;  // it takes turns with the default stream

    size_t end() { return done + queue.size(); }
    void run_to(size_t position) {
        for (; done < position; done++, queue.pop_front()) queue.front()();
    }
};
struct CUfunc_st {  // as kernels.h defines it
    size_t parameters;
    void (*run)(const unsigned *grid, const unsigned *block, const long long *arguments);
};

struct Allocation { size_t size; bool is_pinned; };
static std::map<CUdeviceptr, Allocation> allocations;
static std::map<std::string, long> counts;
static size_t allocated;
static int captures;
static CUstream_st default_stream;
static thread_local int contexts;
static const CUcontext PRIMARY = (CUcontext)&default_stream;
static const size_t MEMORY = 1 << 30, PAGE = 4096;

void require(bool holds, const char *rule) {
    if (!holds) fprintf(stderr, "a rule of CUDA is broken: %s\n", rule), abort();
}

static bool lies_in(CUdeviceptr start, size_t size, bool is_pinned) {
    auto after = allocations.upper_bound(start);
    if (after == allocations.begin()) return false;
    auto &[first, found] = *--after;
    return found.is_pinned == is_pinned && start + size <= first + found.size;
}

void require_allocated(CUdeviceptr start, size_t size) {
    require(lies_in(start, size, false), "device memory must lie in one live allocation");
}

static void require_context() { require(contexts, "a context must be current"); }
static void require_no_capture() { require(!captures, "a capture allows no allocation or wait"); }
static CUstream resolved(CUstream stream) { return (size_t)stream > 2 ? stream : &default_stream; }

void enqueue(CUstream stream, Work work) {
    require_context();
    stream = resolved(stream);
    if (stream->capture) return stream->capture->nodes.push_back(work);
    require(!captures, "work in another stream would be missing from the graph");
    count("direct");
    stream->queue.push_back(work);
}

static int setting(const char *name, int usual) {
    return getenv(name) ? atoi(getenv(name)) : usual;
}

static CUresult allocate(CUdeviceptr *start, size_t size, bool is_pinned) {
    require_context(), require_no_capture(), count("allocate");
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    if (allocated + size > MEMORY) return CUDA_ERROR_OUT_OF_MEMORY;
    const size_t padded = (size + 255) / 256 * 256, length = (size + PAGE - 1) / PAGE * PAGE;
    char *pages = (char *)mmap(0, length + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages, length, PROT_READ | PROT_WRITE);
    memset(pages, 0xff, std::min<size_t>(length, 1 << 22));
    *start = (CUdeviceptr)pages + length - padded;  // so that it ends at the guard page
    allocations[*start] = {size, is_pinned};
    allocated += size;
    return CUDA_SUCCESS;
}

static CUresult release(CUdeviceptr start) {
    require_context(), require_no_capture();
    require(allocations.count(start), "only a live allocation can be freed");
    const size_t size = allocations[start].size;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    mmap((void *)(start / PAGE * PAGE), size + start % PAGE, PROT_NONE, flags, -1, 0);
    allocations.erase(start);
    allocated -= size;
    return CUDA_SUCCESS;
}

static CUresult run_to(CUstream stream, size_t position) {
    require_no_capture();
    if (stream) stream->run_to(position);
    return CUDA_SUCCESS;
}

// Each query lets the device take one step.
static CUresult query(CUstream stream, size_t position) {
    if (!stream || stream->done >= position) return run_to(stream, position);
    run_to(stream, stream->done + 1);
    return CUDA_ERROR_NOT_READY;
}

#define OK(...) { __VA_ARGS__; return CUDA_SUCCESS; }

extern "C" {

// For the tests
void count(const char *event) { counts[event]++; }
long counted(const char *event) { return counts[event]; }
size_t pending(CUstream stream) { return resolved(stream)->queue.size(); }
void enqueue_function(CUstream stream, void (*function)()) { enqueue(stream, function); }

CUresult cuInit(unsigned) {
    return setting("SIMULATED_DEVICES", 1) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}
CUresult cuDriverGetVersion(int *version) OK(*version = setting("SIMULATED_VERSION", 13000))
CUresult cuGetErrorString(CUresult, const char **text) OK(*text = "as simulated")
CUresult cuDeviceGetCount(int *count) OK(*count = 1)
CUresult cuDeviceGet(CUdevice *device, int ordinal) OK(*device = ordinal)
CUresult cuDeviceGetName(char *name, int length, CUdevice) OK(strncpy(name, "Simulated", length))
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice)  // each process has a GPU of its own
    OK(*uuid = {}, *(int *)uuid->bytes = setting("SIMULATED_GPU", getpid()))
CUresult cuDeviceTotalMem(size_t *size, CUdevice) OK(*size = MEMORY)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: OK(*value = setting("SIMULATED_MAJOR", 9))
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: OK(*value = 0)
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: OK(*value = 132)
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: OK(*value = 48 << 10)
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) OK(*context = PRIMARY)
CUresult cuCtxPushCurrent(CUcontext context) OK(contexts += context == PRIMARY)
CUresult cuCtxPopCurrent(CUcontext *context) OK(require_context(), contexts--, *context = PRIMARY)

CUresult cuMemAlloc(CUdeviceptr *start, size_t size) { return allocate(start, size, false); }
CUresult cuMemFree(CUdeviceptr start) { return release(start); }
CUresult cuMemFreeHost(void *start) { return release((CUdeviceptr)start); }
CUresult cuMemHostAlloc(void **start, size_t size, unsigned) {
    return allocate((CUdeviceptr *)start, size, true);
}
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values,
                                CUdeviceptr start) {
    require_allocated(start, 0);
    for (unsigned n = 0; n < count; n++)
        *(int *)values[n] = names[n] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    require(lies_in((CUdeviceptr)from, size, true), "only a copy from pinned memory does not wait");
    OK(enqueue(stream, [=] { require_allocated(to, size), memcpy((void *)to, from, size); }))
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    require_no_capture();
    OK(enqueue(stream, [=] { require_allocated(from, size), memcpy(to, (void *)from, size); }))
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    require(to + size <= from || from + size <= to, "a copy's two sides must not overlap");
    count("copy");
    OK(enqueue(stream, [=] {
        require_allocated(to, size), require_allocated(from, size);
        memcpy((void *)to, (void *)from, size);
    }))
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
    OK(require_context(), *stream = new CUstream_st{.is_blocking = !flags})
CUresult cuStreamQuery(CUstream stream) { return require_context(), query(stream, stream->end()); }
CUresult cuStreamSynchronize(CUstream stream) {
    return run_to(resolved(stream), resolved(stream)->end());
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned)
    OK(require_no_capture(),
        enqueue(stream, [seen = *event] { run_to(seen.stream, seen.position); }))

CUresult cuEventCreate(CUevent *event, unsigned) OK(require_context(), *event = new CUevent_st)
CUresult cuEventDestroy(CUevent event) OK(delete event)
CUresult cuEventRecord(CUevent event, CUstream stream)
    OK(require_context(), require_no_capture(),
        *event = {resolved(stream), resolved(stream)->end()})
CUresult cuEventQuery(CUevent event) { return query(event->stream, event->position); }
CUresult cuEventSynchronize(CUevent event) { return run_to(event->stream, event->position); }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    require(!stream->is_blocking, "capturing this would bar all threads from the default stream");
    OK(require_no_capture(), captures++, stream->capture = new CUgraph_st)
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
    OK(captures--, *graph = stream->capture, stream->capture = nullptr)
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    if (const int error = setting("SIMULATED_GRAPH_ERROR", 0)) return (CUresult)error;
    OK(count("capture"), *executable = new CUgraphExec_st{graph->nodes})
}
CUresult cuGraphDestroy(CUgraph graph) OK(delete graph)
CUresult cuGraphExecDestroy(CUgraphExec executable) OK(count("destroy"); delete executable)
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    require_context(), require_no_capture(), count("replay");
    OK(stream->queue.insert(stream->queue.end(), executable->nodes.begin(),
        executable->nodes.end()))
}

// A "cubin" is the path of a shared library.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    require_context(), require_no_capture();
    *module = (CUmodule)dlopen((const char *)image, RTLD_NOW);
    return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)dlsym(module, (std::string("entry_") + name).c_str());
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream stream,
                        void **parameters, void **extra) {
    require(x && y && z && x < 1u << 31 && y < 65536 && z < 65536, "a grid has limits");
    require(block_x * block_y * block_z <= 1024 && block_z == 1, "a block has limits");
    require(function->parameters * 8 <= 4096 && !extra, "parameters have limits");
    std::vector<long long> arguments;
    for (size_t n = 0; n < function->parameters; n++)
        arguments.push_back(*(long long *)parameters[n]);
    const std::array<unsigned, 3> grid{x, y, z}, block{block_x, block_y, block_z};
    OK(enqueue(stream, [=] { function->run(grid.data(), block.data(), arguments.data()); }))
}

// The bindings ask for each function by its plain name, which cuda.h maps to the current version.
CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult *) {
    static void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(library, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(library, name);
    return CUDA_SUCCESS;
}
}
