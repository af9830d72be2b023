#pragma once

#include "reduce/leaf_stack.hpp"

namespace distinit::detail {

/// Adds one tensor of `leaf` to a stack in host memory, whose layout must widen its tensors. Null
/// `values` mean zeros. It makes one pass over memory, however many subtrees the leaf completes.
void add_on_host(LeafStack& stack, int leaf, std::size_t tensor, const void* values);

}  // namespace distinit::detail
