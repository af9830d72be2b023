#include "gradients/path.hpp"

#include <fmt/format.h>

#include <array>
#include <list>
#include <mutex>

#include "collective/job.hpp"
#include "support/mix.hpp"
#include "support/text.hpp"

namespace distinit::detail {

GradientSumShape::GradientSumShape(const Group& whole, int leaf_count, bool overlaps, Label name)
    : group(whole), leaves(leaf_count), own(leaves_of(whole, leaf_count)), overlap(overlaps) {
  label.assign(name);
}

Call GradientSumShape::call(std::string_view arguments) const {
  return {.kind = "GradientSum",
          .label = label.get(),
          .same_site = true,
          .elements = std::nullopt,
          .arguments = arguments};
}

std::string GradientSumShape::describe(const GradientLayout& layout) const {
  return fmt::format("{} leaves of {} (layout #{:016x})", leaves,
                     counted(layout.size(), "gradient"), layout.hash());
}

Task compare_layouts(Channel& channel, const Call& call, int leaves, GradientLayout& layout,
                     bool& are_equal) {
  // An "or" of these changes them if any two ranks' hashes differ.
  const std::uint64_t hash = mixed(layout.hash() + leaves);
  const std::array own{hash, ~hash};
  std::array all = own;
  co_await channel.open(call, std::as_writable_bytes(std::span(all)), combine_or);
  are_equal = all == own;
  if (!are_equal) layout.forget_order();
}

Group private_copy_of(const Group& parent) {
  const bool used_groups = parent.job().uses_groups;
  Group copy = parent.split(0, parent.rank(), "GradientSum");
  parent.job().uses_groups = used_groups;
  return copy;
}

void leave_to_job(Job& job, Work work, std::vector<std::shared_ptr<void>> memory) {
  struct Left {
    std::vector<std::shared_ptr<void>> memory;
    Work work;
  };
  struct LeftWork {
    std::mutex mutex;
    std::list<Left> all;
  };
  const auto is_done = [](const Work& left) {
    return left.operation() == nullptr || left.operation()->is_done;
  };
  if (is_done(work)) return;
  auto& left = job.attachments.get<LeftWork>();
  // A framework's memory is released after the lock, since that may wait for its interpreter.
  std::list<Left> finished;
  const std::scoped_lock lock(left.mutex);
  for (auto next = left.all.begin(); next != left.all.end();) {
    const auto one = next++;
    if (is_done(one->work)) finished.splice(finished.end(), left.all, one);
  }
  left.all.push_back({std::move(memory), std::move(work)});
}

}  // namespace distinit::detail
