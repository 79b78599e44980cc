// The shortest way from a place in a row's lists to the key's address: one trip to memory for the request, the length
// and the index, and one for the page id. It serves problems that are plainly sparse.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/common/async_copy.cuh"
#include "backends/cuda/common/attention/first_loads.cuh"

namespace sparsemla::gpu::attention {

// The addresses are valid even if the key is not seen.
struct FoundKey {
  bool seen;
  const std::byte* values;
  const std::byte* scales;
};

class ListedKey {
 public:
  // Reads no memory. The places of the extra list follow all columns of the main one; a negative place has no key.
  __device__ __forceinline__ ListedKey(const Params& params, int32_t row, int32_t place)
      : problem_(params.problem),
        row_(row),
        guessed_request_(guess_request(params, {.first_row = row})),
        extra_(place >= problem_.keys.columns),
        keys_(extra_ ? problem_.extra : problem_.keys),
        column_(extra_ ? place - problem_.keys.columns : place),
        listed_((place >= 0) & (column_ < keys_.columns)),
        index_(keys_.indices.row(row) + column_) {}

  // ptxas would start the wait before it works out the addresses, so the wait is made to depend on them. They are
  // never odd.
  __device__ __forceinline__ void await_earlier_kernels() const {
    if ((reinterpret_cast<uintptr_t>(index_) ^
         reinterpret_cast<uintptr_t>(problem_.batch.row_offsets + guessed_request_)) != 1)
      wait_for_earlier_kernels();
  }

  // For a whole warp.
  __device__ __forceinline__ FoundKey find() const {
    const int32_t index = load_or(listed_, index_, -1);
    const int32_t length = load_or(keys_.lengths != nullptr, keys_.lengths + row_, INT32_MAX);
    const Token token = find_own_token();
    const CacheView& cache = keys_.cache;
    const int32_t slots = cache.slots();
    const int32_t logical_limit = keys_.index_limit(token.request);
    const bool masked = !extra_ & !problem_.mask.shows_all() & (index >= token.visible());
    const bool inside = !token.is_padding() & !masked & (column_ < length) & (index >= 0) &
                        (index < (keys_.physical ? slots : logical_limit));
    const int32_t safe_index = inside ? index : 0;
    const int32_t column = cache.page_size.quotient(safe_index);
    const int32_t page =
        load_or(inside & !keys_.physical, cache.page_table + token.request.index * cache.table_stride + column,
                inside ? column : -1);
    const bool seen = cache.has_page(page);
    const Entry entry{seen ? page : 0, cache.page_size.remainder(safe_index)};
    return {seen, cache.row(entry), cache.row_scales(entry)};
  }

 private:
  __device__ __forceinline__ Token find_own_token() const {
    const BatchView& batch = problem_.batch;
    const bool reads = batch.given() & (batch.requests > 0);
    const int32_t first_row = load_or(reads, batch.row_offsets + guessed_request_, -1);
    const int32_t end_row = load_or(reads, batch.row_offsets + guessed_request_ + 1, -1);
    const int32_t length = load_or(reads, batch.cache_lengths + guessed_request_, -1);
    Token token = BatchView::token_in(batch.request_from(guessed_request_, first_row, end_row, length), row_);
    if (__builtin_expect(reads & !token.request.valid(), 0)) token = find_token(batch, row_);
    return batch.given() ? token : problem_.token(row_);
  }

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
  const int32_t request = guess_request(params, {.first_row = row});
  if (helper < 2) prefetch_to_l2((helper == 0 ? batch.row_offsets : batch.cache_lengths) + request);
  const KeysView& keys = params.problem.keys;
  if (!keys.physical && helper * kSectorWords < keys.cache.table_width) {
    prefetch_to_l2(keys.cache.page_table + request * keys.cache.table_stride + helper * kSectorWords);
  }
}

}  // namespace sparsemla::gpu::attention
