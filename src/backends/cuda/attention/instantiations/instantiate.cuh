// Which kernels a format gets on a generation. Each file in the folders beside this one compiles one such pair.
#pragma once

#include "backends/cuda/arch/attention_traits.cuh"
#include "backends/cuda/attention/general/kernel.cuh"
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/attention/low_latency/kernel.cuh"
#include "backends/cuda/attention/low_latency/streaming_kernel.cuh"
#include "backends/cuda/attention/narrow/kernel.cuh"
#include "backends/cuda/attention/wide/kernel.cuh"

namespace sparsemla::gpu::attention {

template <class Traits, class Row, int kQRows>
constexpr Variant variant_for() {
  constexpr bool kQuantized = Row::kQuantizedChunks > 0;
  if constexpr (kQRows <= Traits::most_q_rows(kQuantized)) {
    return general::describe<Config<Traits, Row, kQRows>>();
  } else if constexpr (Traits::kWgmma && !kQuantized && kQRows == 64) {
    return wide::describe<wide::Shape<Traits, Row>>();
  } else {
    return {};
  }
}

// Row sizes that differ only in their padding share a layout, and so its kernels.
constexpr bool has_new_layout(Format format, int index) {
  for (int earlier = 0; earlier < index; ++earlier) {
    if (variant_of(format, earlier).layout == variant_of(format, index).layout) return false;
  }
  return variant_of(format, index).row_bytes > 0;
}

template <AttentionTraits Traits, Format kFormat, int kVariant>
constexpr LayoutKernels layout_kernels() {
  LayoutKernels kernels;
  if constexpr (has_new_layout(kFormat, kVariant)) {
    using Row = RowShape<kFormat, kVariant>;
    kernels.layout = Row::kLayout;
    kernels.variants = {variant_for<Traits, Row, 16>(), variant_for<Traits, Row, 32>(), variant_for<Traits, Row, 64>()};
    if constexpr (Traits::kWgmma && Row::kQuantizedChunks == 0) {
      kernels.narrow_variants = {narrow::describe<narrow::Shape<Traits, Row, 16>>(),
                                 narrow::describe<narrow::Shape<Traits, Row, 32>>()};
    }
    if constexpr (Traits::kTma && (Row::kGroupScales || Row::kPlainType == DType::kBFloat16)) {
      kernels.low_latency_keys = low_latency::most_split_keys<Traits, Row>();
      kernels.launch_low_latency = low_latency::launch_low_latency<Traits, Row>;
      if constexpr (low_latency::most_split_keys<Traits, Row>() == low_latency::kMostSplitKeys &&
                    Row::kSeparateScaleBytes == 0)
        kernels.launch_streaming = low_latency::launch_streaming<Traits, Row>;
    }
  }
  return kernels;
}

template <class Traits, Format kFormat>
const FormatKernels& format_kernels() {
  static_assert(FormatSpec::kMaxVariants == 3);
  static constexpr FormatKernels kKernels{layout_kernels<Traits, kFormat, 0>(), layout_kernels<Traits, kFormat, 1>(),
                                          layout_kernels<Traits, kFormat, 2>()};
  return kKernels;
}

}  // namespace sparsemla::gpu::attention
