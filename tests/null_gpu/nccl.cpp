// NCCL's entry points. Each hands its call to nccl.py.
// Its header would bring in those of half precision, which only nvcc comes with.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "stubs.h"

struct ncclComm {
    long id;  // The same on all of its ranks.
    int size, rank, splits, device;
    long taken_bytes;
};

namespace {

// `argument` is a reduction, a root or a peer. It returns whether the call succeeded.
using Hook = bool (*)(const char* name, const ncclComm*, const void* sent, void* received, size_t count, int dtype,
                      int argument);
Hook hook;

// Together, the 4.34 GB that NCCL was seen to hold on each of 8 H100s after an all-to-all (NVIDIA/nccl#1685).
constexpr long RING_BYTES = 490'000'000, PEER_BYTES = 550'000'000, MOST_PEERS = 7;

void hold(ncclComm* comm, long bytes) {
    take_memory(comm->device, bytes - comm->taken_bytes);
    comm->taken_bytes = bytes;
}

ncclResult_t hand_over(const char* name, ncclComm* comm, const void* sent, void* received, size_t elements, int dtype,
                       int argument, cudaStream_t stream, int sent_blocks = 1, int received_blocks = 1) {
    static const size_t itemsizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    size_t bytes = elements * itemsizes[dtype];
    Range read{static_cast<const char*>(sent), sent ? sent_blocks * bytes : 0};
    Range written{static_cast<char*>(received), received ? received_blocks * bytes : 0};
    for (Range buffer : {read, written}) {
        if (buffer.bytes && device_of(buffer.start) != comm->device) {
            std::fprintf(stderr, "null GPU: a buffer of NCCL's %s is not on its communicator's GPU.\n", name);
            return ncclInvalidArgument;
        }
    }
    if (is_racing(name, stream, read, written)) return ncclInvalidUsage;
    start_flight(name, stream, read, written);
    bool is_direct = !std::strcmp(name, "all_to_all") || !sent || !received;
    long peers = is_direct ? std::min<long>(comm->size - 1, MOST_PEERS) : 0;
    hold(comm, std::max(comm->taken_bytes, RING_BYTES + peers * PEER_BYTES));
    count(NCCL_CALLS);
    retain_in_capture(comm);
    return hook(name, comm, sent, received, elements, dtype, argument) ? ncclSuccess : ncclInvalidUsage;
}

// The real one waits until every CUDA graph that has captured the communicator is destroyed.
ncclResult_t end(ncclComm* comm) {
    if (is_retained_by_a_graph(comm)) {
        std::fputs("null GPU: NCCL would hang here, since a live CUDA graph uses the communicator.\n", stderr);
        _exit(70);
    }
    return hold(comm, 0), await_stream(ALL_STREAMS), ncclSuccess;
}

// Unlike an abort, it waits for the communicator's work. Torch calls it ahead of `ncclCommDestroy`.
ncclResult_t finish(ncclComm* comm) {
    await_stream(ALL_STREAMS);
    return hook("finish", comm, nullptr, nullptr, 0, 0, 0) ? ncclSuccess : ncclInternalError;
}

}  // namespace

extern "C" {

void null_gpu_set_nccl_hook(Hook function) { hook = function; }

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
ncclResult_t ncclCommCount(ncclComm* const comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm* const comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm*, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm* comm) { return finish(comm); }
ncclResult_t ncclCommDestroy(ncclComm* comm) { return end(comm); }
ncclResult_t ncclCommAbort(ncclComm* comm) { return end(comm); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::random_device random;
    for (char& byte : id->internal) byte = static_cast<char>(random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm** comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
    *comm = new ncclComm{*reinterpret_cast<long*>(id.internal), size, rank, 0, this_thread_device(), 0};
    return hook("init", *comm, nullptr, nullptr, 0, 0, 0) ? ncclSuccess : ncclInvalidUsage;
}

// nccl.py fills the new communicator in, since that takes all ranks' colours.
ncclResult_t ncclCommSplit(ncclComm* parent, int colour, int key, ncclComm** comm, ncclConfig_t*) {
    ++parent->splits;
    *comm = colour == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{0, 0, 0, 0, parent->device, 0};
    return hook("split", parent, nullptr, *comm, 0, colour, key) ? ncclSuccess : ncclInternalError;
}

ncclResult_t ncclAllReduce(const void* sent, void* received, size_t elements, ncclDataType_t dtype, ncclRedOp_t op,
                           ncclComm* comm, cudaStream_t stream) {
    return hand_over("all_reduce", comm, sent, received, elements, dtype, op, stream);
}

ncclResult_t ncclReduceScatter(const void* sent, void* received, size_t elements, ncclDataType_t dtype, ncclRedOp_t op,
                               ncclComm* comm, cudaStream_t stream) {
    return hand_over("reduce_scatter", comm, sent, received, elements, dtype, op, stream, comm->size);
}

ncclResult_t ncclAllGather(const void* sent, void* received, size_t elements, ncclDataType_t dtype, ncclComm* comm,
                           cudaStream_t stream) {
    return hand_over("all_gather", comm, sent, received, elements, dtype, 0, stream, 1, comm->size);
}

ncclResult_t ncclAlltoAll(const void* sent, void* received, size_t elements, ncclDataType_t dtype, ncclComm* comm,
                          cudaStream_t stream) {
    return hand_over("all_to_all", comm, sent, received, elements, dtype, 0, stream, comm->size, comm->size);
}

ncclResult_t ncclBroadcast(const void* sent, void* received, size_t elements, ncclDataType_t dtype, int root,
                           ncclComm* comm, cudaStream_t stream) {
    return hand_over("broadcast", comm, sent, received, elements, dtype, root, stream, root == comm->rank);
}

ncclResult_t ncclBcast(void* buffer, size_t elements, ncclDataType_t dtype, int root, ncclComm* comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, elements, dtype, root, comm, stream);
}

ncclResult_t ncclGather(const void* sent, void* received, size_t elements, ncclDataType_t dtype, int root,
                        ncclComm* comm, cudaStream_t stream) {
    int blocks = root == comm->rank ? comm->size : 0;
    return hand_over("gather", comm, sent, received, elements, dtype, root, stream, 1, blocks);
}

ncclResult_t ncclSend(const void* sent, size_t elements, ncclDataType_t dtype, int peer, ncclComm* comm,
                      cudaStream_t stream) {
    return hand_over("send", comm, sent, nullptr, elements, dtype, peer, stream);
}

ncclResult_t ncclRecv(void* received, size_t elements, ncclDataType_t dtype, int peer, ncclComm* comm,
                      cudaStream_t stream) {
    return hand_over("recv", comm, nullptr, received, elements, dtype, peer, stream);
}

ncclResult_t ncclGroupEnd() {
    return hook("group_end", nullptr, nullptr, nullptr, 0, 0, 0) ? ncclSuccess : ncclInternalError;
}

}  // extern "C"
