// The shortest way from a place in a row's lists to the key's address: one trip to memory for the request, the length
// and the index, and one for the page id. It serves problems that are plainly sparse.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/producer/key_lookup.cuh"
#include "backends/cuda/ptx/memory.cuh"

namespace sparsemla::gpu::attention {

// The addresses are valid even if the key is not seen.
struct FoundKey {
  bool seen;
  bool overruns;  // Its row.
  const std::byte* values;
  const std::byte* scales;
};

class ListedKey {
 public:
  // Reads no memory. The places of the extra list follow all columns of the main one; a negative place has no key.
  __device__ __forceinline__ ListedKey(const Params& params, int32_t row, int32_t place)
      : problem_(params.problem),
        row_(row),
        guessed_request_(guess_request(params, row)),
        extra_(place >= problem_.keys.columns),
        keys_(extra_ ? problem_.extra : problem_.keys),
        column_(extra_ ? place - problem_.keys.columns : place),
        listed_((place >= 0) & (column_ < keys_.columns)),
        index_(keys_.indices.row(row) + column_) {}

  // ptxas would start the wait before it works out the addresses, so the wait is made to depend on them. They are
  // never odd.
  __device__ __forceinline__ void pdl_wait_after_addresses() const {
    if ((reinterpret_cast<uintptr_t>(index_) ^
         reinterpret_cast<uintptr_t>(problem_.batch.row_offsets + guessed_request_)) != 1)
      ptx::pdl_wait();
  }

  // For a whole warp.
  __device__ __forceinline__ FoundKey find() const {
    const int32_t index = ptx::load_or(listed_, index_, -1);
    const int32_t length = ptx::load_or(keys_.lengths != nullptr, keys_.lengths + row_, INT32_MAX);
    const Token token = token_of_row(problem_, row_, guessed_request_);
    const bool masked = !extra_ & !problem_.mask.shows_all() & (index >= token.visible());
    const bool wanted = !token.is_padding() & !masked & (column_ < length) & names_a_key(keys_, token.request, index);
    const Entry unchecked = read_entry(keys_, token.request, index, wanted);
    const bool seen = keys_.cache.has_page(unchecked.page);
    const Entry entry{seen ? unchecked.page : 0, unchecked.row};
    return {seen, problem_.keys.overruns(token), keys_.cache.row(entry), keys_.cache.row_scales(entry)};
  }

 private:
  const AttentionProblem& problem_;
  const int32_t row_;
  const int32_t guessed_request_;
  const bool extra_;
  const KeysView& keys_;
  const int32_t column_;
  const bool listed_;
  const int32_t* const index_;
};

// Brings what `find` is likely to read to L2, while earlier kernels still run. `helper` numbers the threads that do so
// for one row, and each takes a sector of its page table.
__device__ __forceinline__ void prefetch_request(const Params& params, int32_t row, int32_t helper) {
  constexpr int kSectorWords = 8;
  const BatchView& batch = params.problem.batch;
  if (!batch.given() || batch.requests == 0) return;
  const int32_t request = guess_request(params, row);
  if (helper < 2) ptx::prefetch_l2((helper == 0 ? batch.row_offsets : batch.cache_lengths) + request);
  const KeysView& keys = params.problem.keys;
  if (!keys.physical && helper * kSectorWords < keys.cache.table_width) {
    ptx::prefetch_l2(keys.cache.page_table + request * keys.cache.table_stride + helper * kSectorWords);
  }
}

}  // namespace sparsemla::gpu::attention
