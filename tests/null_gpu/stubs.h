// What the stubs' sources share.
#pragma once

#include <cstddef>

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

int this_thread_device();
int device_of(const void* pointer);  // -1 for host memory.
void take_memory(int device, long bytes);

// races.cpp
struct Range {
    const char* start;
    size_t bytes;
};
inline const void* const ALL_STREAMS = reinterpret_cast<const void*>(-1);

// Says so if an access would race with a collective in flight on another stream.
bool is_racing(const char* what, const void* stream, Range read, Range written);
void start_flight(const char* name, const void* stream, Range read, Range written);
void note_event(const void* event, const void* stream);
void forget_event(const void* event);
void await_event(const void* event, const void* waiting_stream);
void await_stream(const void* stream);
bool query_event(const void* event);
