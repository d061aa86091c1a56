// What a CPU spends a decoding step on: products of a few rows with a weight, and attention over a paged cache.
// Both are bound by memory, so each reads its large operand once, where it lies, and ahead of its use.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

#ifdef __AVX512F__
constexpr int kVectorBytes = 64, kMostRows = 6;  // With `kColumns`, a tile's sums fill the registers.
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kMostRows = 3;
#else
constexpr int kVectorBytes = 16, kMostRows = 3;
#endif
constexpr int kLanes = kVectorBytes / 4, kColumns = 4, kLineBytes = 64, kEntriesAhead = 8;

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
enum class BFloat16 : uint16_t {};

template <typename To>
To read(const void* address) {
  To value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

float widened(float value) { return value; }
float widened(BFloat16 value) {
  const uint32_t bits = uint32_t(value) << 16;
  return read<float>(&bits);
}

Floats widened(const float* values) { return read<Floats>(values); }
Floats widened(const BFloat16* values) { return Floats(__builtin_convertvector(read<Halves>(values), Words) << 16); }

void store(float* target, float value) { *target = value; }
void store(BFloat16* target, float value) {
  const uint32_t bits = read<uint32_t>(&value);
  *target = BFloat16(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Adds the products of a vector's worth of elements, which the last argument only names the type of.
Floats multiply_add(Floats sum, Words left, Words right, float) { return sum + Floats(left) * Floats(right); }
Floats multiply_add(Floats sum, Words left, Words right, BFloat16) {
#ifdef __AVX512BF16__
  return Floats(_mm512_dpbf16_ps(__m512(sum), __m512bh(left), __m512bh(right)));
#else
  return sum + Floats(left << 16) * Floats(right << 16) + Floats(left & 0xffff0000) * Floats(right & 0xffff0000);
#endif
}

float total(Floats vector) {
  typedef float Four __attribute__((vector_size(16)));
  Four sum = read<Four>(&vector);
#pragma GCC unroll 4
  for (int part = 1; part < kLanes / 4; part++) sum += read<Four>(reinterpret_cast<Four*>(&vector) + part);
  sum += Four{sum[2], sum[3], sum[0], sum[1]};
  return sum[0] + sum[1];
}

template <typename T>
struct Product {  // result[rows, columns] = left[rows, depth] @ weight[columns, depth].T + bias[columns]
  const T *left, *weight, *bias;
  T* result;
  int64_t rows, columns, depth;

  // Meanwhile it fetches `step` bytes from `ahead` on, for each vector of the depth.
  template <int kRows>
  void tile(int64_t count, int64_t row, int64_t column, const char*& ahead, int64_t step) const {
    if constexpr (kRows > 1) {
      if (count < kRows) return tile<kRows - 1>(count, row, column, ahead, step);
    }
    constexpr int kElements = kVectorBytes / sizeof(T);
    const T *first = left + row * depth, *weights[kColumns];
    for (int c = 0; c < kColumns; c++) weights[c] = weight + std::min(column + c, columns - 1) * depth;
    Floats sums[kRows][kColumns] = {};
    const char* fetched = ahead;
    int64_t k = 0;
    for (; k + kElements <= depth; k += kElements, fetched += step) {
      for (int64_t offset = 0; offset < step; offset += kLineBytes) __builtin_prefetch(fetched + offset);
      Words of_weight[kColumns];
#pragma GCC unroll 8
      for (int c = 0; c < kColumns; c++) of_weight[c] = read<Words>(weights[c] + k);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; r++) {
        const Words of_left = read<Words>(first + r * depth + k);
#pragma GCC unroll 8
        for (int c = 0; c < kColumns; c++) sums[r][c] = multiply_add(sums[r][c], of_left, of_weight[c], T());
      }
    }
    ahead = fetched;
    float totals[kRows][kColumns];
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kColumns; i++) {
      totals[i / kColumns][i % kColumns] = total(sums[i / kColumns][i % kColumns]);
    }
    for (int r = 0; r < kRows; r++) {
      for (int c = 0; c < kColumns && column + c < columns; c++) {
        float sum = totals[r][c];
        for (int64_t rest = k; rest < depth; rest++) sum += widened(first[r * depth + rest]) * widened(weights[c][rest]);
        store(result + (row + r) * columns + column + c, bias ? sum + widened(bias[column + c]) : sum);
      }
    }
  }

  void run() const {
    const int64_t passes = (rows + kMostRows - 1) / kMostRows, step = (kColumns * kVectorBytes + passes - 1) / passes;
    for (int64_t column = 0; column < columns; column += kColumns) {
      const char* ahead = reinterpret_cast<const char*>(weight + (column + kColumns) * depth);
      for (int64_t pass = 0; pass < passes; pass++) {
        const int64_t row = pass * rows / passes;
        tile<kMostRows>((pass + 1) * rows / passes - row, row, column, ahead, step);
      }
    }
  }
};

// For arguments of at most 0. The polynomial is Taylor's, on what is left after a power of two.
Floats exponential(Floats x) {
  typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
  const auto underflows = x < -87.0f;
  const Ints power = __builtin_convertvector((underflows ? Floats{} : x) * 1.44269504f - 0.5f, Ints);
  const Floats whole = __builtin_convertvector(power, Floats), rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats sum = Floats{} + 1.0f / 5040;
  for (const float factor : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) sum = sum * rest + factor;
  return underflows ? Floats{} : sum * Floats((power + 127) << 23);
}

// `kernels/paged_attention.py` explains the arguments. All are contiguous, and the widths are whole vectors.
template <typename T>
struct Attention {
  const T *query, *key, *value, *keys, *values;
  const int32_t *rows, *spans;
  T* result;
  int64_t tokens, heads, key_heads, key_width, value_width, slots, entries;
  float scale;

  const T* named(const T* fresh, const T* cached, int64_t width, int32_t row) const {
    return row < 0 ? fresh + ~row * key_heads * width : cached + row * key_heads * width;
  }

  static void fetch(const T* start, int64_t count) {
    for (int64_t i = 0; i < count; i += kLineBytes / sizeof(T)) __builtin_prefetch(start + i);
  }

  bool is_in_bounds(int64_t first, int64_t stop) const {
    auto is_known = [&](int32_t row) { return row >= -tokens && row < slots; };
    return 0 <= first && first < stop && stop <= entries && std::all_of(rows + first, rows + stop, is_known);
  }

  void attend(int64_t token, const int32_t* own, int64_t count) const {
    const int64_t group = heads / key_heads, padded = (count + kLanes - 1) / kLanes * kLanes;
    static thread_local std::vector<float> scores;
    scores.assign(heads * padded, -INFINITY);
    float* const weights = scores.data();
    for (int64_t entry = 0; entry < count; entry++) {
      fetch(named(key, keys, key_width, own[std::min(entry + kEntriesAhead, count - 1)]), key_heads * key_width);
      fetch(named(value, values, value_width, own[entry]), key_heads * value_width);
      const T *of_key = named(key, keys, key_width, own[entry]), *of_query = query + token * heads * key_width;
      for (int64_t head = 0; head < heads; of_key += key_width) {
        for (int64_t member = 0; member < group; member++, head++, of_query += key_width) {
          Floats sum = {};
          for (int64_t i = 0; i < key_width; i += kLanes) sum += widened(of_query + i) * widened(of_key + i);
          weights[head * padded + entry] = total(sum) * scale;
        }
      }
    }
    for (int64_t head = 0; head < heads; head++) {
      float* const of_head = weights + head * padded;
      Floats peaks = widened(of_head), masses = {};
      for (int64_t i = kLanes; i < padded; i += kLanes) peaks = widened(of_head + i) > peaks ? widened(of_head + i) : peaks;
      float peak = peaks[0];
      for (int lane = 1; lane < kLanes; lane++) peak = std::max(peak, peaks[lane]);
      for (int64_t i = 0; i < padded; i += kLanes) {
        const Floats raised = exponential(widened(of_head + i) - peak);
        std::memcpy(of_head + i, &raised, sizeof raised);
        masses += raised;
      }
      T* const target = result + (token * heads + head) * value_width;
      weigh<4>(target, of_head, 1 / total(masses), own, count, head / group * value_width, value_width);
    }
  }

  // Writes `width` elements of the weighted sum of the values, `kVectors` at a time while there are that many.
  template <int kVectors>
  void weigh(T* target, const float* weights, float norm, const int32_t* own, int64_t count, int64_t at, int64_t width) const {
    for (; width >= kVectors * kLanes; width -= kVectors * kLanes, at += kVectors * kLanes) {
      Floats sums[kVectors] = {};
      for (int64_t entry = 0; entry < count; entry++) {
        const T* of_value = named(value, values, value_width, own[entry]) + at;
        for (int v = 0; v < kVectors; v++) sums[v] += weights[entry] * widened(of_value + v * kLanes);
      }
      for (int i = 0; i < kVectors * kLanes; i++) store(target++, sums[i / kLanes][i % kLanes] * norm);
    }
    if constexpr (kVectors > 1) weigh<1>(target, weights, norm, own, count, at, width);
  }

  int run(int64_t longest) const {
    int skipped = 0;
    for (int64_t token = 0; token < tokens; token++) {
      const int32_t first = spans[3 * token], stop = spans[3 * token + 1], left = spans[3 * token + 2];
      if (left > longest) {
        skipped++, token += left - 1;
        continue;
      }
      if (!is_in_bounds(first, stop)) return -1;
      attend(token, rows + first, stop - first);
    }
    return skipped;
  }
};

template <typename T>
int attention(const int64_t* n, float scale, int64_t longest) {
  auto tensor = [&](int i) { return reinterpret_cast<T*>(n[i]); };
  auto indices = [&](int i) { return reinterpret_cast<const int32_t*>(n[i]); };
  return Attention<T>{tensor(0), tensor(1), tensor(2), tensor(3), tensor(4), indices(5), indices(6), tensor(7),
                      n[8],      n[9],      n[10],     n[11],     n[12],     n[13],      n[14],      scale}.run(longest);
}

}  // namespace

extern "C" {

int lanes() { return kLanes; }

void product(void* left, void* weight, void* bias, void* result, int64_t rows, int64_t columns, int64_t depth, int bytes) {
  auto run = [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    Product<T>{(T*)left, (T*)weight, (T*)bias, (T*)result, rows, columns, depth}.run();
  };
  bytes == 4 ? run((float*)nullptr) : run((BFloat16*)nullptr);
}

// `numbers` are the addresses and sizes of an `Attention`. Returns how many requests it has left out for having more
// than `longest` tokens, or -1 for an index that is out of bounds.
int attention(const int64_t* numbers, float scale, int64_t longest, int bytes) {
  return bytes == 4 ? attention<float>(numbers, scale, longest) : attention<BFloat16>(numbers, scale, longest);
}
}
