// The trees of speculative decoding. Each new token's path to its root is traced once, into the workspace, so that no
// kernel walks it for every key. Tokens are named by their logical indices, which a tree parts from their positions.
#pragma once

#include <cstdint>

#include "core/batch_view.h"
#include "core/portable.h"

namespace sparsemla::masks {

// What is known of the new token in one row. A word is 32 consecutive logical indices.
struct alignas(16) TreeNode {
  static constexpr int32_t kWordBits = 32;

  int32_t first_draft = INT32_MAX;  // The request's first new token, whose position every root has.
  int32_t position = 0;
  uint32_t lineage = 0;           // A bit for the token and for each ancestor in its own word.
  int32_t earlier_ancestor = -1;  // The nearest one in another word.
};

SPARSEMLA_PORTABLE TreeNode trace_tree_node(const Token& token, const int32_t* parents) {
  if (token.is_padding()) return {};
  const Request& request = token.request;
  const int32_t first_draft = max_of(request.cached, 0);
  TreeNode node{.first_draft = first_draft, .position = first_draft};
  for (int32_t step = token.index;; ++node.position) {
    const int32_t index = request.cached + step;
    if (index / TreeNode::kWordBits == token.position() / TreeNode::kWordBits) {
      node.lineage |= 1U << index % TreeNode::kWordBits;
    } else {
      node.earlier_ancestor = max_of(node.earlier_ancestor, index);
    }
    const int32_t parent = parents[request.first_row + step];
    if (parent < first_draft - request.cached || parent >= step) return node;
    step = parent;
  }
}

// Queries are given by their row and their logical index. Nodes may hold anything, as the batch that they come from.
struct TreeView {
  const TreeNode* nodes = nullptr;
  int32_t rows = 0;  // 0 without a tree.

  SPARSEMLA_PORTABLE bool given() const { return rows > 0; }

  // The query sees all keys below this one, and each has its logical index for its position.
  SPARSEMLA_PORTABLE int32_t first_branch(int32_t row, int32_t query) const {
    return nodes[row].position == query ? query + 1 : nodes[row].first_draft;
  }

  // Of any key of the query's request.
  SPARSEMLA_PORTABLE int32_t position(int32_t row, int32_t query, int32_t key) const {
    if (!given() || key < nodes[row].first_draft) return key;
    const uint32_t key_row = static_cast<uint32_t>(row) + static_cast<uint32_t>(key - query);
    return key_row < static_cast<uint32_t>(rows) ? nodes[key_row].position : key;
  }

  // Whether the key is cached, an ancestor of the query or the query itself.
  SPARSEMLA_PORTABLE bool shows(int32_t row, int32_t query, int32_t key) const {
    if (key < first_branch(row, query)) return true;
    SPARSEMLA_KEEP_LOOP
    while (key <= query) {
      if ((query ^ key) < TreeNode::kWordBits) return ((nodes[row].lineage >> key % TreeNode::kWordBits) & 1) != 0;
      const int32_t ancestor = nodes[row].earlier_ancestor;
      if (ancestor < key || ancestor >= query || query - ancestor > row) break;
      row -= query - ancestor;
      query = ancestor;
    }
    return false;
  }
};

}  // namespace sparsemla::masks
