// NCCL's entry points. Each hands its call to nccl.py.
// Its header would bring in those of half precision, which only nvcc comes with.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>

#include "stubs.h"

struct ncclComm {
    long id;  // The same on all of its ranks.
    int size, rank, splits;
};

namespace {

// `argument` is a reduction, a root or a peer. It returns whether the call succeeded.
using Hook = bool (*)(const char* name, const ncclComm*, const void* sent, void* received, size_t count, int dtype,
                      int argument);
Hook hook;

ncclResult_t hand_over(const char* name, ncclComm* comm, const void* sent, void* received, size_t elements, int dtype,
                       int argument) {
    count(NCCL_CALLS);
    retain_in_capture(comm);
    return hook(name, comm, sent, received, elements, dtype, argument) ? ncclSuccess : ncclInternalError;
}

// The real one waits until every CUDA graph that has captured the communicator is destroyed.
ncclResult_t destroy(ncclComm* comm) {
    if (is_retained_by_a_graph(comm)) {
        std::fputs("null GPU: NCCL would hang here, since a live CUDA graph uses the communicator.\n", stderr);
        _exit(70);
    }
    return ncclSuccess;
}

}  // namespace

extern "C" {

void null_gpu_set_nccl_hook(Hook function) { hook = function; }

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm* const comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm* const comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm*, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm* comm) { return destroy(comm); }
ncclResult_t ncclCommAbort(ncclComm* comm) { return destroy(comm); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::random_device random;
    for (char& byte : id->internal) byte = static_cast<char>(random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm** comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
    *comm = new ncclComm{*reinterpret_cast<long*>(id.internal), size, rank, 0};
    return hook("init", *comm, nullptr, nullptr, 0, 0, 0) ? ncclSuccess : ncclInternalError;
}

// nccl.py fills the new communicator in, since that takes all ranks' colours.
ncclResult_t ncclCommSplit(ncclComm* parent, int colour, int key, ncclComm** comm, ncclConfig_t*) {
    ++parent->splits;
    *comm = colour == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{};
    return hook("split", parent, nullptr, *comm, 0, colour, key) ? ncclSuccess : ncclInternalError;
}

ncclResult_t ncclAllReduce(const void* sent, void* received, size_t elements, ncclDataType_t dtype, ncclRedOp_t op,
                           ncclComm* comm, cudaStream_t) {
    return hand_over("all_reduce", comm, sent, received, elements, dtype, op);
}

ncclResult_t ncclReduceScatter(const void* sent, void* received, size_t elements, ncclDataType_t dtype, ncclRedOp_t op,
                               ncclComm* comm, cudaStream_t) {
    return hand_over("reduce_scatter", comm, sent, received, elements, dtype, op);
}

ncclResult_t ncclAllGather(const void* sent, void* received, size_t elements, ncclDataType_t dtype, ncclComm* comm,
                           cudaStream_t) {
    return hand_over("all_gather", comm, sent, received, elements, dtype, 0);
}

ncclResult_t ncclAlltoAll(const void* sent, void* received, size_t elements, ncclDataType_t dtype, ncclComm* comm,
                          cudaStream_t) {
    return hand_over("all_to_all", comm, sent, received, elements, dtype, 0);
}

ncclResult_t ncclBroadcast(const void* sent, void* received, size_t elements, ncclDataType_t dtype, int root,
                           ncclComm* comm, cudaStream_t) {
    return hand_over("broadcast", comm, sent, received, elements, dtype, root);
}

ncclResult_t ncclBcast(void* buffer, size_t elements, ncclDataType_t dtype, int root, ncclComm* comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, elements, dtype, root, comm, stream);
}

ncclResult_t ncclGather(const void* sent, void* received, size_t elements, ncclDataType_t dtype, int root,
                        ncclComm* comm, cudaStream_t) {
    return hand_over("gather", comm, sent, received, elements, dtype, root);
}

ncclResult_t ncclSend(const void* sent, size_t elements, ncclDataType_t dtype, int peer, ncclComm* comm, cudaStream_t) {
    return hand_over("send", comm, sent, nullptr, elements, dtype, peer);
}

ncclResult_t ncclRecv(void* received, size_t elements, ncclDataType_t dtype, int peer, ncclComm* comm, cudaStream_t) {
    return hand_over("recv", comm, nullptr, received, elements, dtype, peer);
}

ncclResult_t ncclGroupEnd() {
    return hook("group_end", nullptr, nullptr, nullptr, 0, 0, 0) ? ncclSuccess : ncclInternalError;
}

}  // extern "C"
