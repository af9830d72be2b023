#pragma once

#include "reduce/leaf_stack.hpp"
#include "reduce/reduction.hpp"

namespace distinit::detail {

/// Adds one tensor of `leaf` to a stack in host memory, whose layout must widen its tensors. Null
/// `values` mean zeros. It makes one pass over memory, however many subtrees the leaf completes.
/// `reduction` is the sum for the tensor's type.
void add_on_host(LeafStack& stack, const Reduction& reduction, int leaf, std::size_t tensor,
                 const void* values);

}  // namespace distinit::detail
