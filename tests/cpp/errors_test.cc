// Each check spoils one valid call in one way.
#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <utility>

#include "core/limits.h"
#include "support/layer.h"

// The message of `operation`, after the given statement has changed `args`, a copy of `valid`.
#define MESSAGE(operation, valid, ...)     \
  ([&] {                                   \
    auto args = valid;                     \
    __VA_ARGS__;                           \
    return run(operation, args).message(); \
  }())

namespace sparsemla::test {
namespace {

struct Errors : testing::Test {
  const Layer layer;
  const AttentionArgs attending = layer.sparse_attention();
};

TEST_F(Errors, Shapes) {
  EXPECT_EQ(MESSAGE(attention, attending, args.q.shape[2] = 512),
            "attention: q has width 512, but a deepseek_v32 cache has width 576");
  EXPECT_EQ(MESSAGE(attention, attending, args.lse.shape[0] = 1), "attention: lse has 1 row, but q has 9 rows");
  EXPECT_EQ(MESSAGE(attention, attending, args.q.rank = 2),
            "attention: q has shape [9, 3], but must have shape [rows, heads, width]");
  EXPECT_EQ(MESSAGE(attention, attending, args.out = {}), "attention: out is required");
  EXPECT_EQ(MESSAGE(attention, attending, args.q.shape[0] = -1),
            "attention: q has shape [-1, 3, 576], but no size may be negative");
  EXPECT_EQ(MESSAGE(select, layer.select(), args.expand = args.always_select_tail = false),
            "select: out.indices has 15 columns, but the result has 3 columns");
  EXPECT_EQ(MESSAGE(top_k, layer.top_k(), args.k = 4),
            "top_k: out_values has shape [9, 3], but the result has shape [9, 4]");
  EXPECT_EQ(MESSAGE(top_k, layer.top_k(), args.ends = layer.cache_lengths),
            "top_k: ends has shape [3], but needs one entry a row, and x has 9 rows");
  EXPECT_EQ(MESSAGE(append, layer.append(), args.batch.row_offsets = layer.cache_lengths),
            "append: batch.row_offsets has 3 offsets, but batch.cache_lengths has 3 requests and so needs 4");
}

TEST_F(Errors, TypesAndDevices) {
  AttentionArgs wrong_type = attending;
  wrong_type.q.dtype = DType::kFloat32;
  const Status status = run(attention, wrong_type);
  EXPECT_EQ(status.code(), StatusCode::kInvalidType);
  EXPECT_EQ(status.message(), "attention: q has type float32, but must be bfloat16 or float16");
  EXPECT_EQ(MESSAGE(gather, layer.gather(), args.slots.device = {DeviceKind::kCuda, 1}),
            "gather: slots is on cuda:1, but cache.data is on cpu");
}

TEST_F(Errors, Memory) {
  EXPECT_EQ(MESSAGE(attention, attending, args.q.data = nullptr), "attention: q has a null data pointer");
  EXPECT_EQ(MESSAGE(attention, attending, args.q.data = &layer.q.as<char>()[2]),
            "attention: q must be aligned to 16 bytes, but its address is 2 past that");
  EXPECT_EQ(MESSAGE(attention, attending, args.q.strides[1] = 580),
            "attention: q has a stride of 580 elements on axis 1, but its rows must be aligned to 16 bytes");
  EXPECT_EQ(MESSAGE(attention, attending, args.sinks.strides[0] = 2),
            "attention: sinks has stride 2 on its last axis, which must be contiguous");
  EXPECT_EQ(MESSAGE(attention, attending, args.lse.strides[0] = 0),
            "attention: lse has stride 0 on axis 0, but the elements of an output must not share memory");
}

TEST_F(Errors, Caches) {
  const AppendArgs latents = layer.append();
  const AppendArgs keys = layer.append_to_slots();
  EXPECT_EQ(MESSAGE(append, latents, args.cache.format = Format::kFp8),
            "append: cache.data has rows of 656 elements, but an fp8 cache has rows of 576 or 512");
  EXPECT_EQ(MESSAGE(append, latents, args.cache.page_table = {}),
            "append: cache.page_table is required to find a request's entries");
  EXPECT_EQ(MESSAGE(append, latents, args.cache.page_table.shape[0] = 2),
            "append: cache.page_table has 2 requests, but the batch has 3 requests");
  EXPECT_EQ(MESSAGE(append, latents, args.cache.scale = 2),
            "append: cache.scale is 2, but a deepseek_v32 cache takes no scale for the whole cache");
  EXPECT_EQ(MESSAGE(append, latents, args.hadamard = true),
            "append: hadamard is for an index_fp8 or index_fp4 cache only, but cache is a deepseek_v32 cache");
  EXPECT_EQ(MESSAGE(append, keys, args.cache.data.strides[1] = 136),
            "append: cache.data has rows 136 bytes apart, but the pages of an index_fp8 cache must be contiguous");
  EXPECT_EQ(MESSAGE(append, keys, args.slots = {}), "append: batch or slots is required");
  EXPECT_EQ(MESSAGE(attention, attending, args.extra.cache = layer.index_cache()),
            "attention: extra.cache is an index_fp8 cache, but must have a format for attention, such as deepseek_v32");
  Format format{};
  EXPECT_TRUE(parse_format("fp4", format).message().starts_with("format is 'fp4', but must be bf16, fp16, "));
}

TEST_F(Errors, OptionsThatDoNotGoTogether) {
  EXPECT_EQ(MESSAGE(attention, attending, args.batch = {}),
            "attention: batch is required unless the indices of keys are physical");
  EXPECT_EQ(MESSAGE(attention, attending, args.extra = {layer.latent_cache()}),
            "attention: extra is dense, so it needs lengths");
  EXPECT_EQ(MESSAGE(attention, attending, args.keys.physical = true, args.mask = masks::causal()),
            "attention: mask is given, but the keys are physical slots, which have no position");
  EXPECT_EQ(MESSAGE(attention, attending, args.mask = (masks::bias(layer.bias) | masks::causal()) & masks::full()),
            "attention: mask joins a bias with |, but only & takes biases");
  EXPECT_EQ(MESSAGE(attention, attending, args.mask = masks::chunked(0)),
            "attention: the mask's Chunked size is 0, but must be at least 1");
  EXPECT_EQ(MESSAGE(select, layer.select(), args.query.causal = false),
            "select: always_select_tail needs causal and expand, but causal is false");
  EXPECT_EQ(MESSAGE(append_pooled, layer.append_pooled(), args.max_drafts = 3),
            "append_pooled: tail has ring 6, but pools of 4 tokens with max_drafts 3 need a ring of at least 7");
  EXPECT_EQ(MESSAGE(append_pooled, layer.append_pooled(), args.gates.dtype = DType::kFloat16),
            "append_pooled: gates has type float16, but keys has type bfloat16, and tail stores both in one type");
  EXPECT_EQ(MESSAGE(sample, layer.sample(), args.temperature = {NAN}),
            "sample: temperature is NaN, but must be a number");
}

TEST_F(Errors, WhatHasNoSafeDefaultCannotBeLeftOut) {
  EXPECT_EQ(MESSAGE(attention, attending, args.scale = AttentionArgs().scale),
            "attention: scale is nan, but must be given and finite");
  EXPECT_EQ(MESSAGE(sample, layer.sample(), args.seed = SampleArgs().seed), "sample: seed is required");
  EXPECT_EQ(MESSAGE(append_pooled, layer.append_pooled(), args.max_drafts = AppendPooledArgs().max_drafts),
            "append_pooled: max_drafts is required; it is 0 if no token is ever taken back");
  EXPECT_EQ(MESSAGE(append, layer.append(), args.cache.format = Format::kFp8, args.cache.data.shape[2] = 576),
            "append: cache.scale is required to write to an fp8 cache, whose values saturate at 448 times it");

  // The defaults of these disagree with the tensors.
  EXPECT_EQ(MESSAGE(append, layer.append(), args.cache.format = PagedCache().format),
            "append: cache.data has type uint8, but must be bfloat16");
  EXPECT_EQ(MESSAGE(top_k, layer.top_k(), args.k = TopKArgs().k),
            "top_k: out_values has shape [9, 3], but the result has shape [9, 0]");
  EXPECT_EQ(MESSAGE(select, layer.select(), args.k = SelectArgs().k),
            "select: out.indices has 15 columns, but the result has 3 columns");
  EXPECT_EQ(MESSAGE(merge_top_k, layer.merge_top_k(), args.k = MergeTopKArgs().k),
            "merge_top_k: out.indices has 3 columns, but the result has 0 columns");
  EXPECT_EQ(MESSAGE(expand_pools, layer.expand_pools(), args.kpool = ExpandPoolsArgs().kpool),
            "expand_pools: out has 15 columns, but the result has 3 columns");
}

TEST_F(Errors, LimitsAreNamed) {
  EXPECT_EQ(MESSAGE(attention, attending, args.q.shape[1] = 129), "attention: q has 129 heads, but the limit is 128");
  EXPECT_EQ(MESSAGE(attention, attending, args.q.shape[0] = kMaxRows + 1),
            "attention: q has 16000001 rows, but the limit is 16000000");
  EXPECT_EQ(MESSAGE(attention, attending, args.splits = 1025), "attention: splits is 1025, but the limit is 1024");
  EXPECT_EQ(MESSAGE(attention, attending, for (int part = 0; part < 8; ++part) args.mask = args.mask & masks::full()),
            "attention: mask has more parts than the limit of 8");
  EXPECT_EQ(MESSAGE(append, layer.append(), args.cache.page_table.shape[1] = 1 << 22),
            "append: cache.page_table spans a context of 33554432 entries, but the limit is 16777216");
  EXPECT_EQ(MESSAGE(append, layer.append(), args.cache.data.shape[0] = 1 << 28),
            "append: cache has 2147483648 slots, but the limit is 2147483647");
  EXPECT_EQ(MESSAGE(select, layer.select(), args.k = INT32_MAX), "select: k is 2147483647, but the limit is 16777216");
  EXPECT_EQ(MESSAGE(sample, layer.sample(), args.logits.shape[1] = kMaxColumns + 1),
            "sample: logits has vocabulary 16777217, but the limit is 16777216");
  EXPECT_EQ(
      MESSAGE(top_k, layer.top_k(), args.x = Tensor::contiguous(&layer, DType::kInt32, {1, 1, 1, 1, 1, 1, 1, 1, 1})),
      "top_k: x has 9 axes, but the limit is 8");
}

TEST_F(Errors, BackEndsAndWorkspaces) {
  const Status forced = run(top_k, layer.top_k(), Backend::kSm90);
  EXPECT_EQ(forced.code(), StatusCode::kUnsupported);
  EXPECT_EQ(forced.message(), "top_k: the sm90 back end takes tensors on a CUDA device, but these are on the cpu");
  EXPECT_EQ(check_backend(Backend::kReference, {DeviceKind::kCuda, 0}).message(),
            "the reference back end takes tensors on the cpu, but these are on cuda:0");

  const Array workspace(DType::kUInt8, {4096});
  char* memory = workspace.as<char>().data();
  EXPECT_EQ(top_k(layer.top_k(), {Backend::kReference, nullptr, memory, 16}).message(),
            "top_k: workspace has 16 bytes, but this call needs 2408");
  EXPECT_EQ(top_k(layer.top_k(), {Backend::kReference, nullptr, memory + 8, 4000}).message(),
            "top_k: workspace must be aligned to 16 bytes");
  EXPECT_EQ(layer.best_values.bytes(), Array(DType::kFloat32, {Layer::kRows, Layer::kChosen}).bytes());
}

TEST_F(Errors, ValidateNamesTheFirstWrongValue) {
  const auto message_with = [&](const Array& array, int index, int32_t value, int kpool = 1) {
    const int32_t before = std::exchange(array.as<int32_t>()[index], value);
    const Status status = validate(layer.batch(), layer.latent_cache(), kpool);
    array.as<int32_t>()[index] = before;
    return status.message();
  };
  EXPECT_EQ(message_with(layer.row_offsets, 2, 0),
            "validate: batch.row_offsets[2] is 0, but offsets must ascend and the one before is 1");
  EXPECT_EQ(message_with(layer.cache_lengths, 0, 32),
            "validate: batch.cache_lengths[0] is 32, so the request needs 33 entries, but the capacity of "
            "cache.page_table is 32");
  EXPECT_EQ(message_with(layer.page_table, 6, 12),
            "validate: cache.page_table[1, 2] is 12, but the cache has 12 pages and only -1 marks a hole");
  EXPECT_EQ(message_with(layer.cache_lengths, 0, 130, /*kpool=*/4), "");
  EXPECT_EQ(message_with(layer.cache_lengths, 0, -1), "");  // Padding.
  EXPECT_EQ(message_with(layer.page_table, 6, -1), "");     // A hole.
  EXPECT_EQ(message_with(layer.page_table, 7, 99), "");     // Past the request's end.
}

}  // namespace
}  // namespace sparsemla::test
