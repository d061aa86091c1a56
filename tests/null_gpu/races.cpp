// Follows which collectives are in flight: started on one stream, and not yet awaited by another or by the host.
#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <vector>

#include "stubs.h"

namespace {

struct Point {
    const void* stream;
    long collectives;  // How many had been started by then, on any stream.
};

struct Flight {
    Point start;
    const char* name;
    Range read, written;
};

struct State {
    std::mutex lock;
    std::vector<Flight> flights;
    std::map<const void*, Point> events;
    long collectives = 0;
};

State& state() {
    static State* only = new State;  // Never destroyed, since torch's static destructors still call in.
    return *only;
}

thread_local bool has_started_collectives = false;

bool overlap(Range a, Range b) { return a.bytes && b.bytes && a.start < b.start + b.bytes && b.start < a.start + a.bytes; }

bool precedes(const Flight& flight, Point point) {
    return flight.start.stream == point.stream && flight.start.collectives <= point.collectives;
}

template <typename Test>
void land(Test has_landed) {
    auto& flights = state().flights;
    flights.erase(std::remove_if(flights.begin(), flights.end(), has_landed), flights.end());
}

}  // namespace

const char* race_with(const void* stream, Range range, bool is_write) {
    static thread_local char text[80];
    std::lock_guard guard(state().lock);
    for (const Flight& flight : state().flights) {
        bool is_written = overlap(range, flight.written);
        if (flight.start.stream != stream && (is_written || (is_write && overlap(range, flight.read)))) {
            std::snprintf(text, sizeof text, "%s in flight %s", flight.name, is_written ? "writes" : "reads");
            return text;
        }
    }
    return nullptr;
}

bool is_racing(const char* what, const void* stream, Range read, Range written) {
    const char* other = race_with(stream, written, true);
    if (!other) other = race_with(stream, read, false);
    if (other) std::fprintf(stderr, "null GPU: race: %s touches memory that a(n) %s.\n", what, other);
    return other;
}

void start_flight(const char* name, const void* stream, Range read, Range written) {
    std::lock_guard guard(state().lock);
    has_started_collectives = true;
    state().flights.push_back({{stream, ++state().collectives}, name, read, written});
}

void note_event(const void* event, const void* stream) {
    std::lock_guard guard(state().lock);
    state().events[event] = {stream, state().collectives};
}

void forget_event(const void* event) {
    std::lock_guard guard(state().lock);
    state().events.erase(event);
}

void await_event(const void* event, const void* waiting_stream) {
    std::lock_guard guard(state().lock);
    auto found = state().events.find(event);
    if (found != state().events.end() && found->second.stream != waiting_stream) {
        land([&](const Flight& flight) { return precedes(flight, found->second); });
    }
}

void await_stream(const void* stream) {
    std::lock_guard guard(state().lock);
    land([&](const Flight& flight) { return stream == ALL_STREAMS || flight.start.stream == stream; });
}

// ProcessGroupNCCL's own thread is told that a collective takes as long as it may, and so keeps its tensors alive.
bool query_event(const void* event) {
    if (has_started_collectives) return await_event(event, ALL_STREAMS), true;
    std::lock_guard guard(state().lock);
    auto found = state().events.find(event);
    if (found == state().events.end() || !found->second.stream) return true;
    auto& flights = state().flights;
    return std::none_of(flights.begin(), flights.end(), [&](const Flight& f) { return precedes(f, found->second); });
}

extern "C" {

int null_gpu_flights() { return state().flights.size(); }

const char* null_gpu_race_with(const void* stream, const char* start, size_t bytes, bool is_write) {
    return race_with(stream, {start, bytes}, is_write);
}
}
