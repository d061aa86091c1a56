// Counts the bytes of live CPU tensors, which torch does for CUDA only. The process's own size would mostly
// show the compiler.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>

namespace {

std::atomic<long long> live{0}, peak{0};
constexpr size_t kHeader = 64;  // Holds the size, and keeps torch's alignment.

void release(void* data) {
  if (data == nullptr) return;
  char* block = static_cast<char*>(data) - kHeader;
  live -= *reinterpret_cast<long long*>(block);
  c10::free_cpu(block);
}

struct Counting final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    char* block = static_cast<char*>(c10::alloc_cpu(bytes + kHeader));
    *reinterpret_cast<long long*>(block) = bytes;
    long long now = live += bytes, highest = peak;
    while (now > highest && !peak.compare_exchange_weak(highest, now)) {
    }
    return {block + kHeader, block + kHeader, &release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} counting;

}  // namespace

extern "C" void install() { c10::SetCPUAllocator(&counting, 1); }

// Returns the peak since the last call.
extern "C" long long take_peak() { return peak.exchange(live); }
