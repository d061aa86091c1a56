// The CUDA runtime, the driver and cuBLAS of a host with eight H100s. Kernels are counted and never run.
// A function that is not here reports success and does nothing.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <sstream>
#include <vector>

#include "stubs.h"

namespace {

constexpr int DEVICES = 8, CUDA_13 = 13000, CUBLAS_INVALID_VALUE = 7;
constexpr size_t MEMORY_BYTES = 85029158912;
constexpr size_t PAGE_BYTES = 4096;

struct Allocation {
    size_t bytes;
    int device;
};

struct Graph {
    std::vector<std::function<void()>> work;
    std::set<const void*> retained;
};

// Never destroyed, since torch's static destructors still call in.
struct State {
    std::mutex lock;
    std::map<const char*, Allocation> allocations;
    std::atomic<size_t> used_bytes[DEVICES] = {};
    std::atomic<bool> has_context[DEVICES] = {};
    std::atomic<long> last_handle{0x1000};
    std::set<const Graph*> instantiated;
    Graph* capture = nullptr;  // There is one at a time.
    std::set<const void*> captured;  // The streams that have joined it, and the events recorded on those.
    unsigned long long capture_id = 0;
};

State& state() {
    static State* only = new State;
    return *only;
}

thread_local int current_device = 0;

template <typename Handle>
Handle new_handle() {
    return reinterpret_cast<Handle>(state().last_handle += 16);
}

// The host's numbers of the devices that this process sees.
const std::vector<int>& visible_devices() {
    static const auto* devices = [] {
        const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
        std::istringstream text(listed ? listed : "0,1,2,3,4,5,6,7");
        auto* numbers = new std::vector<int>;
        for (int number; text >> number && 0 <= number && number < DEVICES; text.ignore()) numbers->push_back(number);
        return numbers;
    }();
    return *devices;
}

Range range(const void* start, size_t bytes) { return {static_cast<const char*>(start), bytes}; }

// Small copies carry what programs read back, such as tokens and pickles. Large ones would only fill the host's memory.
bool is_carried_out(size_t bytes) {
    static const bool interprets = !std::strcmp(std::getenv("NULL_GPU"), "interpret");
    return interprets || bytes <= (16 << 20);
}

bool is_captured(const void* stream_or_event) {
    std::lock_guard guard(state().lock);
    return state().captured.count(stream_or_event);
}

void set_captured(const void* stream_or_event, bool is_set) {
    std::lock_guard guard(state().lock);
    is_set ? void(state().captured.insert(stream_or_event)) : void(state().captured.erase(stream_or_event));
}

void enqueue(bool is_capturing, std::function<void()> work) {
    is_capturing ? state().capture->work.push_back(std::move(work)) : work();
}

cudaError_t synchronize(bool is_capturing) {
    count(SYNCS);
    return is_capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

int attribute(int name) {
    switch (name) {
        case cudaDevAttrComputeCapabilityMajor: return 9;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return 1024;
        case cudaDevAttrMaxBlockDimZ: return 64;
        case cudaDevAttrMaxGridDimX: return 2147483647;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
        case cudaDevAttrL2CacheSize: return 50 << 20;
        case cudaDevAttrClockRate: return 1980000;
        case cudaDevAttrMemoryClockRate: return 2619000;
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        case cudaDevAttrMemoryPoolsSupported: return 1;
        default: return 0;
    }
}

bool is_valid_grid(unsigned x, unsigned y, unsigned z) { return x && y && z && y <= 65535 && z <= 65535; }

int succeed() { return 0; }

}  // namespace

extern "C" {
long null_gpu_counters[COUNTERS];
}

void count(Counter counter) { __atomic_add_fetch(&null_gpu_counters[counter], 1, __ATOMIC_RELAXED); }

int this_thread_device() { return current_device; }
void take_memory(int device, long bytes) { state().used_bytes[device] += bytes; }

int device_of(const void* pointer) {
    std::lock_guard guard(state().lock);
    auto after = state().allocations.upper_bound(static_cast<const char*>(pointer));
    if (after == state().allocations.begin()) return -1;
    const auto& [start, allocation] = *std::prev(after);
    return pointer < start + allocation.bytes ? allocation.device : -1;
}

void retain_in_capture(const void* resource) {
    if (state().capture) state().capture->retained.insert(resource);
}

bool is_retained_by_a_graph(const void* resource) {
    std::lock_guard guard(state().lock);
    for (const Graph* graph : state().instantiated) {
        if (graph->retained.count(resource)) return true;
    }
    return false;
}

extern "C" {

// For stubs.py.

int null_gpu_is_capturing() { return state().capture != nullptr; }
void null_gpu_enqueue(void (*work)()) { enqueue(state().capture, work); }
int null_gpu_captured_so_far() { return state().capture ? state().capture->work.size() : 0; }
int null_gpu_has_context(int device) { return state().has_context[device]; }
int null_gpu_physical_device(int device) { return visible_devices()[device]; }
void null_gpu_count_product() { count(PRODUCTS); }

// Devices.

cudaError_t cudaGetDeviceCount(int* devices) { return *devices = visible_devices().size(), cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_13, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDA_13, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) { return *value = attribute(name), cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= int(visible_devices().size())) return cudaErrorInvalidDevice;
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    *properties = {};
    properties->uuid.bytes[15] = 1 + visible_devices()[device];
    std::strcpy(properties->name, "NVIDIA H100 80GB HBM3");
    properties->totalGlobalMem = MEMORY_BYTES;
    properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
    properties->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    properties->warpSize = attribute(cudaDevAttrWarpSize);
    properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    properties->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    properties->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    properties->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    properties->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    properties->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    properties->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    properties->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    properties->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    properties->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    for (int dim = 0; dim < 3; ++dim) {
        properties->maxThreadsDim[dim] = attribute(cudaDevAttrMaxBlockDimX + dim);
        properties->maxGridSize[dim] = attribute(cudaDevAttrMaxGridDimX + dim);
    }
    return cudaSuccess;
}

// Memory.

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
    if (state().used_bytes[current_device] + bytes > MEMORY_BYTES) return cudaErrorMemoryAllocation;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *pointer = mmap(nullptr, bytes + PAGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
    count(MALLOCS);
    std::lock_guard guard(state().lock);
    state().allocations[static_cast<char*>(*pointer)] = {bytes, current_device};
    state().used_bytes[current_device] += bytes;
    state().has_context[current_device] = true;
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
    await_stream(ALL_STREAMS);  // The real one waits for the device.
    std::lock_guard guard(state().lock);
    if (auto entry = state().allocations.extract(static_cast<char*>(pointer))) {
        munmap(pointer, entry.mapped().bytes + PAGE_BYTES);
        state().used_bytes[entry.mapped().device] -= entry.mapped().bytes;
    }
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
    return posix_memalign(pointer, PAGE_BYTES, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return std::free(pointer), cudaSuccess; }

// The current device addresses registered memory as its own, but it takes none of the device's.
cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
    std::lock_guard guard(state().lock);
    bool is_new = state().allocations.insert({static_cast<char*>(pointer), {bytes, current_device}}).second;
    return is_new ? cudaSuccess : cudaErrorHostMemoryAlreadyRegistered;
}

cudaError_t cudaHostUnregister(void* pointer) {
    std::lock_guard guard(state().lock);
    return state().allocations.erase(static_cast<char*>(pointer)) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
    *total_bytes = MEMORY_BYTES;
    *free_bytes = MEMORY_BYTES - state().used_bytes[current_device];
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    attributes->device = device_of(pointer);
    attributes->type = attributes->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
    attributes->devicePointer = const_cast<void*>(pointer);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    if (is_racing("a copy", stream, range(source, bytes), range(target, bytes))) return cudaErrorIllegalState;
    bool is_beside_computing = stream && kind != cudaMemcpyDeviceToDevice && !is_captured(stream);
    if (is_beside_computing) start_flight("copy", stream, range(source, bytes), range(target, bytes));
    if (kind == cudaMemcpyDeviceToHost) count(COPIES_TO_HOST);
    if (kind == cudaMemcpyHostToDevice) count(COPIES_TO_DEVICE);
    if (is_carried_out(bytes)) enqueue(is_captured(stream), [=] { std::memmove(target, source, bytes); });
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
    cudaMemcpyAsync(target, source, bytes, kind, nullptr);
    return synchronize(state().capture);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
    if (is_racing("a memset", stream, {}, range(target, bytes))) return cudaErrorIllegalState;
    if (is_carried_out(bytes)) enqueue(is_captured(stream), [=] { std::memset(target, value, bytes); });
    return cudaSuccess;
}

// Streams and events. All work is done when it is queued, but a collective, or a copy to or from the host on a
// stream of its own, counts as in flight until it is awaited.

cudaError_t cudaDeviceSynchronize() { return await_stream(ALL_STREAMS), synchronize(state().capture); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return await_stream(stream), synchronize(is_captured(stream)); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return query_event(event) ? cudaSuccess : cudaErrorNotReady; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return forget_event(event), cudaSuccess; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return await_event(event, ALL_STREAMS), synchronize(is_captured(event));
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = new_handle<cudaStream_t>(), cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new_handle<cudaEvent_t>(), cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return note_event(event, stream), set_captured(event, is_captured(stream)), cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    await_event(event, stream);
    if (is_captured(event)) set_captured(stream, true);
    return cudaSuccess;
}

// Long, so that autotuning is content with few runs. Each GPU has times of its own, and so picks other kernels.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
    static std::minstd_rand noise(7919 * (1 + visible_devices()[current_device]));
    return *milliseconds = 20 + noise() % 1000 / 100.0, cudaSuccess;
}

// CUDA graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    set_captured(stream, true);
    count(CAPTURES);
    state().capture = new Graph;
    ++state().capture_id;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
    if (id) *id = state().capture_id;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(state().capture);
    if (dependencies) *dependencies = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
    *graph = reinterpret_cast<cudaGraph_t>(state().capture);
    std::lock_guard guard(state().lock);
    state().capture = nullptr;
    state().captured.clear();
    return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* nodes) { return *nodes = 1, cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete reinterpret_cast<Graph*>(graph), cudaSuccess; }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    Graph* copy = new Graph(*reinterpret_cast<Graph*>(graph));
    std::lock_guard guard(state().lock);
    state().instantiated.insert(copy);
    *executable = reinterpret_cast<cudaGraphExec_t>(copy);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    std::lock_guard guard(state().lock);
    state().instantiated.erase(reinterpret_cast<Graph*>(executable));
    delete reinterpret_cast<Graph*>(executable);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
    count(GRAPH_LAUNCHES);
    for (const auto& work : reinterpret_cast<Graph*>(executable)->work) work();
    return cudaSuccess;
}

// ATen's kernels, which the runtime launches.

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
    return count(ATEN_LAUNCHES), cudaSuccess;
}

int __cudaLaunchKernel() { return count(ATEN_LAUNCHES), 0; }
int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->ptxVersion = attributes->binaryVersion = 90;
    attributes->numRegs = 32;
    attributes->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    attributes->maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    return *blocks = 2, cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
    void* stub = dlsym(RTLD_DEFAULT, name);
    *function = stub ? stub : reinterpret_cast<void*>(succeed);
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// The driver, through which Triton's kernels are loaded and launched.

CUresult cuDriverGetVersion(int* version) { return *version = CUDA_13, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* devices) { return *devices = visible_devices().size(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = current_device, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = reinterpret_cast<CUcontext>(16), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "the null GPU refused it", CUDA_SUCCESS; }
CUresult cuModuleLoad(CUmodule* module, const char*) { return *module = new_handle<CUmodule>(), CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return cuModuleLoad(module, nullptr); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
    return *value = attribute(name), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
    return *flags = 0, *is_active = state().has_context[device], CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
    return *function = new_handle<CUfunction>(), CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
    *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : name == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

// This is how Triton's launcher finds a CPU tensor among a kernel's arguments.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr pointer) {
    if (device_of(reinterpret_cast<void*>(pointer)) < 0) return CUDA_ERROR_INVALID_VALUE;
    if (name == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *static_cast<CUdeviceptr*>(value) = pointer;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                        CUstream, void**, void**) {
    count(TRITON_LAUNCHES);
    return is_valid_grid(x, y, z) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
    return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, 0, 0, 0, 0, 0, 0, 0);
}

// cuBLAS. Torch needs only handles that are not null, and to be offered an algorithm.

int cublasCreate_v2(void** handle) { return *handle = new_handle<void*>(), 0; }
int cublasLtMatmulDescCreate(void** handle) { return cublasCreate_v2(handle); }
int cublasLtMatrixLayoutCreate(void** handle) { return cublasCreate_v2(handle); }
int cublasLtMatmulPreferenceCreate(void** handle) { return cublasCreate_v2(handle); }

// Matrices are stored by columns, and a transposed one has the other dim as its leading one.
int cublasGemmEx(void*, int is_a_turned, int is_b_turned, int m, int n, int k, const void*, const void* a, int, int lda,
                 const void* b, int, int ldb, const void*, void* c, int, int ldc) {
    count(PRODUCTS);
    bool is_here = device_of(c) == current_device &&
                   (!k || (device_of(a) == current_device && device_of(b) == current_device));
    bool has_room = lda >= (is_a_turned ? k : m) && ldb >= (is_b_turned ? n : k) && ldc >= m;
    return is_here && has_room ? 0 : CUBLAS_INVALID_VALUE;
}

int cublasSgemm_v2(void* handle, int is_a_turned, int is_b_turned, int m, int n, int k, const void* alpha, const void* a,
                   int lda, const void* b, int ldb, const void* beta, void* c, int ldc) {
    return cublasGemmEx(handle, is_a_turned, is_b_turned, m, n, k, alpha, a, 0, lda, b, 0, ldb, beta, c, 0, ldc);
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* algorithms) {
    return *algorithms = 1, 0;
}

}  // extern "C"
