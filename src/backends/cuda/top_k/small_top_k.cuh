// top_k for a small k, in one launch. A cluster reads the row once and sends the best key of each span of 64 columns to
// its first CTA. That CTA picks the k best spans, reads them again and picks the k best columns.
#pragma once

#include <cstdint>

#include "backends/cuda/primitives/cluster.cuh"
#include "backends/cuda/primitives/rank.cuh"
#include "backends/cuda/ptx/shared_memory.cuh"
#include "backends/cuda/top_k/entries.cuh"
#include "backends/cuda/top_k/plan.h"
#include "backends/cuda/top_k/top_k_rows.cuh"

namespace sparsemla::gpu::top_k {

using Entry = EntryOf<uint32_t>;

// The few best of many entries, sorted, by one CTA. The entries are split into 128 interleaved subsets. The k-th best
// of the subsets' maxima is a threshold that at least k entries reach, and usually few more. Those are ranked by
// counting. It lives in shared memory.
class CtaTopK {
 public:
  // Of `entry_of(0)` to `entry_of(count - 1)`, writes the `wanted` largest that reach `lowest` to `best` and returns
  // how many there are. `entry_of` must give 0 from `count` on. Each thread keeps kHeld entries in registers.
  // `lowest_is_tight` says that few are likely to reach `lowest`, which is then tried as the first threshold.
  template <int kHeld, class EntryAt>
  __device__ int32_t pick(int32_t count, int32_t wanted, Entry lowest, bool lowest_is_tight, const EntryAt& entry_of,
                          Entry* best) {
    // Neighbours go to different subsets, so that a sorted or clustered row gives a high threshold too.
    const auto first = static_cast<int32_t>(threadIdx.x % kRankLanes * kSubsets + threadIdx.x / kRankLanes);
    Entry held[kHeld];
#pragma unroll
    for (int step = 0; step < kHeld; ++step) held[step] = entry_of(first + step * kThreads);
    const auto for_each_entry = [&](const auto& visit) {
#pragma unroll
      for (const Entry entry : held) visit(entry);
#pragma unroll 4
      for (int32_t item = first + kHeld * kThreads; item < count; item += kThreads) {
        visit(entry_of(item));
      }
    };

    if (lowest_is_tight) start(lowest);
    // If too many reach a threshold, the k-th best of those that fitted in the list is a higher one.
    for (int attempt = lowest_is_tight ? 0 : 1;; ++attempt) {
      if (attempt == 1) {
        Entry maximum = 0;
        for_each_entry([&](Entry entry) { maximum = max(maximum, entry); });
        list_maximum(maximum);
        start(lowest);
      }
      if (attempt > 0) raise_threshold(attempt == 1 ? kSubsets : kMaxRanked, wanted);
      const Entry threshold = threshold_;
      for_each_entry([&](Entry entry) {
        if (entry < threshold) return;
        const uint32_t position = atomicAdd(&reached_, 1);
        if (position < kMaxRanked) list_[position] = entry;
      });
      __syncthreads();
      if (reached_ <= kMaxRanked) break;
      __syncthreads();
    }
    const uint32_t reached = reached_;
    rank_entries<kThreads>(list_, reached, [&](int32_t rank, Entry entry) {
      if (rank < wanted) best[rank] = entry;
    });
    __syncthreads();
    return min(static_cast<int32_t>(reached), wanted);
  }

 private:
  static constexpr uint32_t kSubsets = kEntriesAtOnce;
  static_assert(kMaxSmallK < kSubsets);

  __device__ void list_maximum(Entry maximum) {
    maximum = max(maximum, __shfl_xor_sync(kAllLanes, maximum, 1));
    maximum = max(maximum, __shfl_xor_sync(kAllLanes, maximum, 2));
    if (threadIdx.x % kRankLanes == 0) list_[threadIdx.x / kRankLanes] = maximum;
  }

  __device__ void start(Entry threshold) {
    if (threadIdx.x == 0) {
      threshold_ = threshold;
      reached_ = 0;
    }
    __syncthreads();
  }

  __device__ void raise_threshold(uint32_t listed, int32_t wanted) {
    if (threadIdx.x == 0) reached_ = 0;
    rank_entries<kThreads>(list_, listed, [&](int32_t rank, Entry entry) {
      if (rank == wanted - 1 && entry != 0 && entry > threshold_) threshold_ = entry;
    });
    __syncthreads();
  }

  Entry list_[kMaxRanked];
  Entry threshold_;
  uint32_t reached_;
};

// The row's two ends may cover only parts of spans. Those are always searched.
inline constexpr int kEdgeSpans = 2;
inline constexpr int32_t kNoSpan = 2 * kMaxSpans;

// The spans' keys follow it.
struct SmallTopKStorage {
  CtaTopK cta_top_k;
  Entry spans[kEdgeSpans + kMaxSmallK];
  Entry results[kMaxSmallK];

  __device__ uint32_t* span_keys() { return reinterpret_cast<uint32_t*>(this + 1); }
};

// Among each kLanes neighbouring lanes, lane i gets the largest of their `values[i % kCount]`. Each step halves the
// values that a lane carries.
template <int kLanes, int kCount>
__device__ __forceinline__ uint32_t max_of_own_column(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
    const bool upper = (threadIdx.x & half) != 0;
#pragma unroll
    for (int index = 0; index < half; ++index) {
      const uint32_t given = upper ? values[index] : values[index + half];
      const uint32_t kept = upper ? values[index + half] : values[index];
      values[index] = max(kept, __shfl_xor_sync(kAllLanes, given, half));
    }
  }
#pragma unroll
  for (int distance = kCount; distance < kLanes; distance *= 2) {
    values[0] = max(values[0], __shfl_xor_sync(kAllLanes, values[0], distance));
  }
  return values[0];
}

// Writes the best key of each span. The cluster's warps read 4 KiB of the row each, round-robin.
template <class T>
__device__ void reduce_spans(const T* data, uint32_t spans, Order<T> order, const Cluster& cluster, uint32_t* keys) {
  constexpr int kLoads = 8;
  constexpr uint32_t kSpanLanes = kSpanColumns / kLoadColumns<T>;
  constexpr uint32_t kLoadSpans = kWarpSize / kSpanLanes;
  constexpr uint32_t kTurnSpans = kLoads * kLoadSpans;
  const uint32_t span_lane = threadIdx.x % kSpanLanes;
  const auto* vectors = reinterpret_cast<const Vector<T, kLoadColumns<T>>*>(data) + span_lane;
  const uint32_t stride = cluster.size * (kThreads / kWarpSize) * kTurnSpans;
#pragma unroll 1
  for (uint32_t turn = (warp_index() * cluster.size + cluster.rank) * kTurnSpans; turn < spans; turn += stride) {
    const uint32_t first = turn + lane_index() / kSpanLanes;
    Vector<T, kLoadColumns<T>> loaded[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load)
      loaded[load] = vectors[min(first + load * kLoadSpans, spans - 1) * kSpanLanes];
    uint32_t best[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) best[load] = order.key(order.best_of(loaded[load].values));
    const uint32_t key = max_of_own_column<kSpanLanes>(best);
    const uint32_t span = first + span_lane * kLoadSpans;
    if (span_lane < kLoads && span < spans) keys[span] = key;
  }
}

// Returns how many spans, edges included, it left in `shared.spans`.
template <class T>
__device__ int32_t pick_spans(const Row<T>& row, Range whole, int32_t wanted, SmallTopKStorage& shared) {
  if (threadIdx.x < kEdgeSpans) {
    const int32_t edge = threadIdx.x == 0 ? row.columns.begin : row.columns.end;
    shared.spans[threadIdx.x] = make_entry(0U, edge % kSpanColumns != 0 ? edge / kSpanColumns : kNoSpan);
  }
  const auto entry_of = [&](int32_t span) {
    const uint32_t key = shared.span_keys()[min(span, whole.size() - 1)];
    return span < whole.size() ? make_entry(key, whole.begin + span) : 0;
  };
  return kEdgeSpans + shared.cta_top_k.pick<4>(whole.size(), wanted, kLowestEntry<Order<T>>, false, entry_of,
                                               shared.spans + kEdgeSpans);
}

// Searches the listed spans, or the whole row if there are none.
template <class T>
__device__ int32_t pick_columns(const Row<T>& row, Order<T> order, int32_t spans, int32_t wanted,
                                SmallTopKStorage& shared) {
  const int32_t count = spans > 0 ? spans * kSpanColumns : row.columns.size();
  const auto entry_of = [&](uint32_t item) {
    const int32_t span = index_of(shared.spans[min(item / kSpanColumns, static_cast<uint32_t>(max(spans - 1, 0)))]);
    const auto column =
        static_cast<int32_t>(spans > 0 ? span * kSpanColumns + item % kSpanColumns : row.columns.begin + item);
    const bool present = item < count && row.columns.contains(column);
    const uint32_t key = order.key(row.data[present ? column : row.columns.begin]);
    return make_entry(key, column) & (present ? ~Entry{0} : 0);
  };
  // Each of the k listed spans has a column at least as good as the worst span's key would be at that span's last
  // column, which gives a tight threshold.
  Entry lowest = kLowestEntry<Order<T>>;
  if (spans == kEdgeSpans + wanted) {
    const Entry last = shared.spans[spans - 1];
    lowest = make_entry(static_cast<uint32_t>(last >> 31), (index_of(last) + 1) * kSpanColumns - 1);
  }
  return shared.cta_top_k.pick<8>(count, wanted, lowest, spans > 0, entry_of, shared.results);
}

template <class T>
__device__ void write_small_top_k(const TopKProblem& problem, int32_t row, const ShiftedRow<T>& input, int32_t count,
                                  Entry* results) {
  const TopKOutput<T> output(problem, row);
  const auto write = [&](int32_t position, Entry entry) {
    output.store(position, {input.row.data[index_of(entry)], index_of(entry) - input.shift});
  };
  output.pad(count, problem.k);
  if (problem.order == TopKOrder::kValue) {
    if (threadIdx.x < count) write(threadIdx.x, results[threadIdx.x]);
    return;
  }
  if (threadIdx.x < count) results[threadIdx.x] = make_entry(0U, index_of(results[threadIdx.x]));
  __syncthreads();
  rank_entries<kThreads>(results, count, write);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) small_top_k_kernel(const __grid_constant__ TopKProblem problem) {
  auto& shared = pinned_shared_storage<SmallTopKStorage>();
  const Cluster cluster = Cluster::current();
  const int32_t row = cluster.index();
  cluster.sync_shared();  // The first CTA has started, so the others may write to it.
  ptx::pdl_wait();

  const Order<T> order(problem.largest);
  const ShiftedRow<T> input(problem, row);
  const Range columns = input.row.columns;
  const int32_t wanted = columns.empty() ? 0 : problem.wanted(row);
  const Range whole{(columns.begin + kSpanColumns - 1) / kSpanColumns, columns.end / kSpanColumns};
  const bool by_spans = wanted > 0 && columns.size() > max(kMaxColumnsWithoutSpans, 2 * wanted * kSpanColumns);
  if (by_spans) {
    const T* data = input.row.data + whole.begin * kSpanColumns;
    reduce_spans(data, whole.size(), order, cluster, cluster.shared_of(0, shared.span_keys()));
    cluster.sync();
  }
  ptx::pdl_launch_dependents();  // Not sooner: its CTAs would crowd into the few SMs that have room.
  if (cluster.rank != 0) return;

  const int32_t spans = by_spans ? pick_spans(input.row, whole, wanted, shared) : 0;
  const int32_t count = wanted > 0 ? pick_columns(input.row, order, spans, wanted, shared) : 0;
  write_small_top_k(problem, row, input, count, shared.results);
}

template <class T>
Status run_small_top_k(const TopKProblem& problem, int cluster_size, const Launch& launch) {
  const int spans = problem.columns / kSpanColumns + 1;
  const Grid grid{dim3(problem.rows * cluster_size), kThreads,
                  static_cast<int>(sizeof(SmallTopKStorage) + spans * sizeof(uint32_t)), cluster_size};
  return launch_row_clusters<small_top_k_kernel<T>>(launch, grid, problem);
}

}  // namespace sparsemla::gpu::top_k
