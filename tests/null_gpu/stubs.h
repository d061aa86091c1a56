// What cuda.cpp and nccl.cpp share.
#pragma once

// stubs.py names these in the same order.
enum Counter {
    ATEN_LAUNCHES,
    TRITON_LAUNCHES,
    PRODUCTS,
    NCCL_CALLS,
    GRAPH_LAUNCHES,
    CAPTURES,
    SYNCS,  // The host waits for the device.
    COPIES_TO_HOST,
    COPIES_TO_DEVICE,
    MALLOCS,
    COUNTERS,
};

void count(Counter counter);

// Notes that the CUDA graph being captured, if any, keeps `resource` in use for as long as it lives.
void retain_in_capture(const void* resource);
bool is_retained_by_a_graph(const void* resource);
