#include "reduce/host_tree_sum.hpp"

#include <algorithm>

#include "reduce/add_on_host.hpp"
#include "reduce/scatter.hpp"

namespace distinit::detail {

HostTreeSum::HostTreeSum(const Group& group, DType dtype, int leaves,
                         std::span<const std::size_t> sizes, Label label)
    : AnyTreeSum(group, dtype, leaves, sizes, label, Packing(), /*suffix=*/""),
      reduction_(dtype, Op::sum),
      reducer_(channel_of(group), leaves) {}

std::byte* HostTreeSum::reserve_memory() {
  if (bottom_ != nullptr) return bottom_;
  // A rank without leaves has an empty stack, but may need a buffer for the total.
  bottom_ = memory_.room_for<std::byte>(std::max(stack_.bytes(), layout_.partial_bytes()));
  stack_.place(address_of(bottom_), /*totals=*/0);
  return bottom_;
}

void HostTreeSum::add_leaf(int leaf, void* /*stream*/) {
  reserve_memory();
  for (std::size_t i = 0; i < tensors().size(); ++i)
    add_on_host(stack_, reduction_, leaf, i, tensors()[i].data);
}

Work HostTreeSum::start_finish(const Call& call, Mode mode, void* /*stream*/) {
  return start(call, mode,
               [this](Channel& channel, const Call& kept) { return sum_totals(channel, kept); });
}

/// A large tensor is summed straight into the caller's buffer. Neighbouring small tensors, and all
/// 16-bit tensors, are summed together at the bottom of the stack and then copied out.
Task HostTreeSum::sum_totals(Channel& channel, const Call& call) {
  co_await channel.open(call);
  std::size_t first_element = 0;
  for (std::span<const Tensor> rest = tensors(); !rest.empty();) {
    const bool is_direct = is_summed_directly(rest.front());
    std::size_t tensor_count = 1;
    std::size_t elements = rest.front().elements;
    while (!is_direct && tensor_count < rest.size() && !is_summed_directly(rest[tensor_count]))
      elements += rest[tensor_count++].elements;

    std::byte* total = is_direct ? static_cast<std::byte*>(rest.front().data)
                                 : reserve_memory() + first_element * reduction_.wide_bytes();
    co_await reducer_.run(reduction_, stack_.host_partials(), first_element, total, elements);
    for (const Tensor& tensor : rest.first(is_direct ? 0 : tensor_count)) {
      reduction_.narrow(total, static_cast<std::byte*>(tensor.data), tensor.elements);
      total += tensor.elements * reduction_.wide_bytes();
    }
    first_element += elements;
    rest = rest.subspan(tensor_count);
  }
}

bool HostTreeSum::is_summed_directly(const Tensor& total) const {
  constexpr std::size_t large_bytes = std::size_t{4} << 20U;
  return !reduction_.widens() &&
         (tensors().size() == 1 || total.elements * reduction_.wide_bytes() >= large_bytes);
}

Work HostTreeSum::finish_scatter(Result shard, Mode mode) {
  return start(scatter_call(), mode, [&](Channel& channel, const Call& kept) {
    return reduce_scatter(channel, kept,
                          {.reduction = reduction_,
                           .leaves = leaves_,
                           .partials = stack_.host_partials(),
                           .are_wide = true,
                           .count = elements_,
                           .row = 1,
                           .shard = shard});
  });
}

}  // namespace distinit::detail
