// One thread's part of a row, for each kind of layout. The constructor does what needs no destination, and all 32 lanes
// must call it. With kAligned, the rows that are read and written start at multiples of 16 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/cache/addressing.cuh"
#include "backends/cuda/cache/quantize.cuh"
#include "formats/layout.h"

namespace sparsemla::gpu::cache {

struct WriteRules {
  const CacheView& cache;
  ScaleRule scale_rule;
  bool hadamard;
  float hadamard_factor;
};

struct SourceRow {
  const std::byte* values;
  const std::byte* rope;  // Read only if the layout has a rotary part.
};

// The position in a row of a chunk that is made of kRuns runs of kRun consecutive channels, `step` apart. Neighbouring
// lanes take neighbouring runs, so that their accesses coalesce.
template <int kRun, int kRuns, bool kAligned>
struct Runs {
  static constexpr int kCount = kRuns;
  static constexpr int kChannels = kRun * kRuns;

  uint32_t first;
  uint32_t step;

  template <DType kType>
  __device__ __forceinline__ StoredChunk<kType, kChannels> load(const void* row) const {
    StoredChunk<kType, kChannels> stored;
#pragma unroll
    for (int number = 0; number < kRuns; ++number) {
      const auto run = StoredChunk<kType, kRun>::template load<kAligned>(row, first + number * step);
      memcpy(stored.words + number * run.kWords, run.words, sizeof(run.words));
    }
    return stored;
  }

  template <DType kType>
  __device__ __forceinline__ void store(void* row, const StoredChunk<kType, kChannels>& stored) const {
#pragma unroll
    for (int number = 0; number < kRuns; ++number) {
      stored.template run<kRun>(number).template store<kAligned>(row, first + number * step);
    }
  }
};

// Two runs a thread halve the cost of its set-up for each byte, but two runs of f32 would take too many registers.
template <DType kType, bool kAligned>
using WideRuns = Runs<kWideChunk, kAligned && size_of(kType) == 2 ? 2 : 1, kAligned>;

// A thread's kRun channels of the rotary part, which follows the value. A thread past the row's end has none.
template <DType kType, int kRun, bool kAligned>
class RopeRun {
 public:
  RopeRun() = default;

  __device__ __forceinline__ RopeRun(const Layout& layout, const SourceRow& source, uint32_t thread_in_row)
      : run_{kMlaHead.value_width + thread_in_row * kRun}, exists_(run_.first < layout.width()), values_{} {
    if (exists_) values_ = StoredChunk<kType, kRun>::template load<kAligned>(source.rope, thread_in_row * kRun);
  }

  template <class Convert>
  __device__ __forceinline__ void store(std::byte* row, const Convert& convert) const {
    if (exists_) run_.store(row, convert(values_));
  }

 private:
  Runs<kRun, 1, kAligned> run_;
  bool exists_;
  StoredChunk<kType, kRun> values_;
};

template <DType kTo, bool kNanIfInfinite = false>
struct ConvertTo {
  template <DType kFrom, int kChannels>
  __device__ __forceinline__ StoredChunk<kTo, kChannels> operator()(const StoredChunk<kFrom, kChannels>& stored) const {
    Chunk<kChannels> chunk = stored.unpack();
    if constexpr (kNanIfInfinite) {
#pragma unroll
      for (float& value : chunk.values) value = nan_if_infinite(value);
    }
    return StoredChunk<kTo, kChannels>::pack(chunk);
  }
};

// For the group that starts at `channel`.
__device__ __forceinline__ void store_group_scale(const Scales& scales, Destination to, uint32_t channel, float scale) {
  const uint32_t group = channel >> (31 - __clz(scales.group_channels));
  if (scales.type == ScaleType::kE8m0) {
    in_global(to.scales)[group] = std::byte{float_to_e8m0(scale)};
  } else {
    reinterpret_cast<float*>(in_global(to.scales))[group] = scale;
  }
}

// For layouts that treat all channels alike.
template <DType kType, bool kAligned>
class UniformWriter {
 public:
  static int workers(const Layout& /*layout*/) { return kWarpSize; }

  UniformWriter() = default;

  __device__ __forceinline__ UniformWriter(const WriteRules& rules, const SourceRow& source, uint32_t thread_in_row)
      : runs_{thread_in_row * kRun, kMlaHead.value_width / 2},
        values_(runs_.template load<kType>(source.values)),
        rope_(rules.cache.layout, source, thread_in_row) {}

  __device__ __forceinline__ void store(const WriteRules& rules, Destination to) const {
    const CacheView& cache = rules.cache;
    if (cache.layout.quantized.channels > 0) {
      store_as(to, [&](const auto& values) { return quantized_by(values, cache.whole_cache_scale); });
    } else if (cache.layout.plain.dtype == DType::kBFloat16) {
      store_as(to, ConvertTo<DType::kBFloat16>());
    } else {
      store_as(to, ConvertTo<DType::kFloat16>());
    }
  }

 private:
  static constexpr int kRun = kMlaHead.value_width / kWarpSize / 2;

  template <class Convert>
  __device__ __forceinline__ void store_as(Destination to, const Convert& convert) const {
    runs_.store(in_global(to.row), convert(values_));
    rope_.store(in_global(to.row), convert);
  }

  Runs<kRun, 2, kAligned> runs_;
  StoredChunk<kType, 2 * kRun> values_;
  RopeRun<kType, kRun, kAligned> rope_;
};

// For latent rows with a scale for each group. A thread's runs lie in one group.
template <DType kType, bool kAligned>
class GroupWriter {
 public:
  static int workers(const Layout& /*layout*/) { return kMlaHead.value_width / kChannels; }

  GroupWriter() = default;

  __device__ __forceinline__ GroupWriter(const WriteRules& rules, const SourceRow& source, uint32_t thread_in_row)
      : source_(source.values) {
    const uint32_t group_channels = rules.cache.layout.scales.group_channels;
    const uint32_t in_group = thread_in_row * kChannels & (group_channels - 1);
    runs_ = {thread_in_row * kChannels - in_group + in_group / kRuns, group_channels / kRuns};
    const auto values = runs_.template load<kType>(source.values);
    rope_ = {rules.cache.layout, source, thread_in_row};
    group_ = quantized(values, group_channels, rules.scale_rule);
  }

  __device__ __forceinline__ void store(const WriteRules& rules, Destination to) const {
    constexpr DType kPlain = DType::kBFloat16;
    const auto& [quantized, plain, scales, value_width] = rules.cache.layout;
    std::byte* as_if_all_plain = in_global(to.row) + (plain.offset - quantized.channels * size_of(kPlain));
    const ConvertTo<kPlain, /*kNanIfInfinite=*/true> to_plain{};
    rope_.store(as_if_all_plain, to_plain);
    if (runs_.first >= quantized.channels) {
      // Loading them again costs these few lanes less than keeping them would cost all.
      runs_.store(as_if_all_plain, to_plain(runs_.template load<kType>(source_)));
      return;
    }
    runs_.store(in_global(to.row), group_.bytes);
    if ((runs_.first & (scales.group_channels - 1)) == 0) store_group_scale(scales, to, runs_.first, group_.scale);
  }

 private:
  static constexpr int kChannels = WideRuns<kType, kAligned>::kChannels;
  static constexpr int kRuns = kChannels / kWideChunk;

  const std::byte* source_;
  WideRuns<kType, kAligned> runs_;
  RopeRun<kType, 4, kAligned> rope_;
  Quantized<kChannels> group_;
};

// For an index key, which is one scale group. With a run from each half of the key, the last stage of the Hadamard
// transform stays within a thread and needs no shuffle.
template <DType kType, class KeyRuns>
class KeyWriter {
 public:
  static int workers(const Layout& layout) { return layout.width() / kChannels; }

  KeyWriter() = default;

  __device__ __forceinline__ KeyWriter(const WriteRules& rules, const SourceRow& source, uint32_t thread_in_row)
      : KeyWriter(rules, runs_of(rules, thread_in_row).template load<kType>(source.values), thread_in_row) {}

  __device__ __forceinline__ KeyWriter(const WriteRules& rules, StoredChunk<kType, KeyRuns::kChannels> values,
                                       uint32_t thread_in_row)
      : runs_(runs_of(rules, thread_in_row)) {
    const int32_t width = rules.cache.layout.quantized.channels;
    float headroom = 1.0F;
    if (rules.hadamard) values = rotated<KeyRuns::kCount>(values, width, rules.hadamard_factor, headroom);
    key_ = quantized(values, width, rules.scale_rule);
    if constexpr (kType == DType::kFloat16) key_.scale *= headroom;
  }

  __device__ __forceinline__ void store(const WriteRules& /*rules*/, Destination to) const {
    runs_.store(in_global(to.row), key_.bytes);
    if (runs_.first == 0) *reinterpret_cast<float*>(in_global(to.scales)) = key_.scale;
  }

 private:
  static constexpr int kChannels = KeyRuns::kChannels;

  __device__ __forceinline__ static KeyRuns runs_of(const WriteRules& rules, uint32_t thread_in_row) {
    const uint32_t width = rules.cache.layout.quantized.channels;
    return {thread_in_row * (kChannels / KeyRuns::kCount), width / KeyRuns::kCount};
  }

  KeyRuns runs_;
  Quantized<kChannels> key_;
};

}  // namespace sparsemla::gpu::cache
