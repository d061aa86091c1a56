// Collectives between the processes of one host, through a segment of memory that they all map.
//
// A collective goes in rounds. In each, a rank copies a chunk into its own slot, raises its counter, waits for the
// others' counters, and then copies or adds straight from their slots. Each rank has two slots, which take turns: by
// the time that it fills one again, all have begun the round between, and so have finished reading it.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

using namespace std::chrono_literals;

constexpr int kMostRanks = 256;
constexpr int64_t kSlotBytes = 256 << 10;  // A chunk stays in cache between its copy and its sum.
constexpr int64_t kOneShotBytes = 32 << 10;  // Up to here, a second round costs more than adding everything oneself.
constexpr std::chrono::microseconds kSpinning = 50us, kYielding = 2ms;
constexpr timespec kSleep = {0, 100'000'000};

// Any higher status means that the call has paused, and waits for the rank `status - kLate`.
enum Status { kDone, kMismatch, kAbandoned, kLate };
enum Kind { kAllReduce, kReduceScatter, kAllGather, kAllToAll, kKinds };

struct Header {
  int32_t kind, has_more;
  int64_t bytes[kMostRanks];  // For each receiver, in the whole collective.
};

struct Slot {
  alignas(128) Header header;
  alignas(128) char data[kSlotBytes];
};

struct Mailbox {
  alignas(128) std::atomic<uint32_t> round;
  alignas(128) std::atomic<uint32_t> sleepers;
  Slot slots[2];
};

struct Segment {
  alignas(128) std::atomic<int> fault;  // A status. No collective starts once there is one.
  Mailbox mailboxes[];
};

// Adds in the order of the ranks, so that all get the same bits. `out` may be one of the terms.
template <typename Stored, typename Wide>
void add(char* out, const char* const* terms, int ranks, int64_t bytes) {
  constexpr int64_t kBlock = 512;
  auto term = [&](int rank) { return reinterpret_cast<const Stored*>(terms[rank]); };
  const int64_t count = bytes / sizeof(Stored);
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t size = std::min(kBlock, count - first);
    const Stored *head = term(0) + first, *last = term(ranks - 1) + first;
    Stored* result = reinterpret_cast<Stored*>(out) + first;
    if (ranks == 2) {
#pragma omp simd
      for (int64_t i = 0; i < size; i++) result[i] = Stored(Wide(head[i]) + Wide(last[i]));
      continue;
    }
    Wide sums[kBlock];
    for (int64_t i = 0; i < size; i++) sums[i] = Wide(head[i]);
    for (int rank = 1; rank < ranks - 1; rank++) {
      const Stored* middle = term(rank) + first;
      for (int64_t i = 0; i < size; i++) sums[i] += Wide(middle[i]);
    }
    for (int64_t i = 0; i < size; i++) result[i] = Stored(sums[i] + Wide(last[i]));
  }
}

// In the order of WIRE_DTYPES. Integers are unsigned here, so that their sums wrap around.
constexpr decltype(&add<float, float>) kAdders[] = {
    add<c10::Half, float>,  add<c10::BFloat16, float>, add<float, float>,        add<double, double>,
    add<uint8_t, uint32_t>, add<uint8_t, uint32_t>,    add<uint32_t, uint32_t>, add<uint64_t, uint64_t>,
};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct Piece {
  int64_t offset, bytes;
};

class Group {
 public:
  Group(Segment* segment, int me, int ranks)
      : segment_(segment), me_(me), ranks_(ranks), sent_(ranks), received_(ranks), terms_(ranks) {}

  int all_reduce(const char* in, char* out, int64_t bytes, int dtype) {
    if (ranks_ == 2 || bytes <= kOneShotBytes) {
      for (int peer = 0; peer < ranks_; peer++) sent_[peer] = received_[peer] = {0, bytes};
      return begin(kAllReduce, in, out, dtype);
    }
    // Each rank adds up one part, and then all gather those.
    const int64_t part = (bytes / ranks_ + 64) / 64 * 64;
    for (int peer = 0; peer < ranks_; peer++) {
      const int64_t offset = std::min(bytes, peer * part);
      sent_[peer] = {offset, std::min(part, bytes - offset)};
    }
    std::fill(received_.begin(), received_.end(), sent_[me_]);
    return begin(kReduceScatter, in, out, dtype, /*then_gathers=*/true);
  }

  int reduce_scatter(const char* in, char* out, int64_t part, int dtype) {
    for (int peer = 0; peer < ranks_; peer++) sent_[peer] = {peer * part, part}, received_[peer] = {0, part};
    return begin(kReduceScatter, in, out, dtype);
  }

  int all_gather(const char* in, char* out, int64_t part, int dtype) {
    for (int peer = 0; peer < ranks_; peer++) sent_[peer] = {0, part}, received_[peer] = {peer * part, part};
    return begin(kAllGather, in, out, dtype);
  }

  // `bytes` has the sizes to send, and then those to receive.
  int all_to_all(const char* in, char* out, const int64_t* bytes, int dtype) {
    for (auto* pieces : {&sent_, &received_}) {
      int64_t offset = 0;
      for (Piece& piece : *pieces) piece = {offset, *bytes}, offset += *bytes++;
    }
    return begin(kAllToAll, in, out, dtype);
  }

  int resume() {
    for (bool has_more = true; has_more; is_posted_ = false, moved_ += chunk_bytes()) {
      if (!is_posted_) post();
      has_more = false;
      for (int peer = 0; peer < ranks_; peer++) {
        if (!await(segment_->mailboxes[peer])) return segment_->fault ? segment_->fault.load() : kLate + peer;
        const Header& header = slot(peer).header;
        if (header.kind != kind_ + kKinds * dtype_ || header.bytes[me_] != received_[peer].bytes) {
          return fail(kMismatch);
        }
        has_more |= header.has_more;
      }
      collect();
    }
    if (!then_gathers_) return kDone;
    received_ = sent_;
    std::fill(sent_.begin(), sent_.end(), received_[me_]);
    return begin(kAllGather, out_, out_, dtype_);
  }

  int fail(Status fault) {
    int earlier = kDone;
    segment_->fault.compare_exchange_strong(earlier, fault);
    return segment_->fault;
  }

  int64_t sent_bytes = 0;

 private:
  int begin(Kind kind, const char* in, char* out, int dtype, bool then_gathers = false) {
    if (is_posted_ || segment_->fault) return fail(kAbandoned);  // An earlier collective was left unfinished.
    kind_ = kind, in_ = in, out_ = out, dtype_ = dtype, then_gathers_ = then_gathers, moved_ = 0;
    for (int peer = 0; peer < ranks_; peer++) sent_bytes += peer == me_ ? 0 : sent_[peer].bytes;
    return resume();
  }

  // If all peers get the same, it fills the slot. Otherwise each has a lane of it.
  bool is_same_for_all() const { return kind_ == kAllReduce || kind_ == kAllGather; }
  int64_t chunk_bytes() const { return is_same_for_all() ? kSlotBytes : kSlotBytes / (ranks_ - 1) / 64 * 64; }
  int64_t due(const Piece& piece) const { return std::clamp<int64_t>(piece.bytes - moved_, 0, chunk_bytes()); }
  Slot& slot(int rank) const { return segment_->mailboxes[rank].slots[round_ % 2]; }

  char* lane(int sender, int receiver) const {
    return slot(sender).data + (is_same_for_all() ? 0 : (receiver - (receiver > sender)) * chunk_bytes());
  }

  void post() {
    round_++, is_posted_ = true;
    Header& header = slot(me_).header;
    header.kind = kind_ + kKinds * dtype_, header.has_more = false;
    for (int peer = 0; peer < ranks_; peer++) {
      const Piece& piece = sent_[peer];
      header.bytes[peer] = piece.bytes;
      header.has_more |= piece.bytes > moved_ + chunk_bytes();
      if ((is_same_for_all() ? peer == 0 : peer != me_) && due(piece)) {
        std::memcpy(lane(me_, peer), in_ + piece.offset + moved_, due(piece));
      }
    }
    Mailbox& mailbox = segment_->mailboxes[me_];
    mailbox.round = round_;
    if (mailbox.sleepers) syscall(SYS_futex, &mailbox.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Spins, then offers its core to others, and then sleeps. False if the peer has not come by the end of that.
  bool await(Mailbox& mailbox) const {
    auto has_come = [&] { return mailbox.round != round_ - 1; };
    if (has_come()) return true;
    using Clock = std::chrono::steady_clock;
    const auto started = Clock::now();
    for (auto waited = Clock::duration(0); waited < kYielding; waited = Clock::now() - started) {
      for (int spin = 0; spin < 16; spin++, relax()) {
        if (has_come()) return true;
      }
      if (waited > kSpinning) sched_yield();
    }
    mailbox.sleepers++;
    syscall(SYS_futex, &mailbox.round, FUTEX_WAIT, round_ - 1, &kSleep, nullptr, 0);
    mailbox.sleepers--;
    return has_come();
  }

  void collect() {
    for (int peer = 0; peer < ranks_; peer++) {
      terms_[peer] = peer == me_ ? in_ + sent_[me_].offset + moved_ : lane(peer, me_);
    }
    if (kind_ == kAllReduce || kind_ == kReduceScatter) {
      return kAdders[dtype_](out_ + received_[me_].offset + moved_, terms_.data(), ranks_, due(received_[me_]));
    }
    for (int peer = 0; peer < ranks_; peer++) {
      char* target = out_ + received_[peer].offset + moved_;
      if (due(received_[peer]) && target != terms_[peer]) std::memcpy(target, terms_[peer], due(received_[peer]));
    }
  }

  Segment* const segment_;
  const int me_, ranks_;
  uint32_t round_ = 0;

  // The collective under way.
  std::vector<Piece> sent_, received_;
  std::vector<const char*> terms_;
  Kind kind_ = kAllReduce;
  const char* in_ = nullptr;
  char* out_ = nullptr;
  int dtype_ = 0;
  int64_t moved_ = 0;  // Of each piece.
  bool is_posted_ = false, then_gathers_ = false;
};

}  // namespace

extern "C" {

// Zero if there are too many ranks.
int64_t segment_bytes(int ranks) { return ranks > kMostRanks ? 0 : sizeof(Segment) + ranks * sizeof(Mailbox); }

void* join(void* segment, int me, int ranks) { return new Group(static_cast<Segment*>(segment), me, ranks); }
void leave(void* group) { delete static_cast<Group*>(group); }
void abandon(void* group) { static_cast<Group*>(group)->fail(kAbandoned); }
int resume(void* group) { return static_cast<Group*>(group)->resume(); }
int64_t sent_bytes(void* group) { return static_cast<Group*>(group)->sent_bytes; }

int all_reduce(void* group, const char* in, char* out, int64_t bytes, int dtype) {
  return static_cast<Group*>(group)->all_reduce(in, out, bytes, dtype);
}
int reduce_scatter(void* group, const char* in, char* out, int64_t part, int dtype) {
  return static_cast<Group*>(group)->reduce_scatter(in, out, part, dtype);
}
int all_gather(void* group, const char* in, char* out, int64_t part, int dtype) {
  return static_cast<Group*>(group)->all_gather(in, out, part, dtype);
}
int all_to_all(void* group, const char* in, char* out, const int64_t* bytes, int dtype) {
  return static_cast<Group*>(group)->all_to_all(in, out, bytes, dtype);
}
}
