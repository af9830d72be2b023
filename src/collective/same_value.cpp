#include "collective/same_value.hpp"

#include <array>

#include "collective/channel.hpp"
#include "support/fork.hpp"
#include "support/mix.hpp"

namespace distinit::detail {

void require_same_value(const Group& group, std::string_view value, std::string_view name,
                        std::string_view problem) {
  if (is_child_process() || group.size() == 1) return;
  Channel& channel = channel_of(group);
  // After the bitwise or, a bit is set in both words exactly if two ranks' hashes differ in it.
  std::array bits{hash_of(value), ~hash_of(value)};
  channel.agree({.kind = "a check that ranks agree", .label = name, .is_optional = true},
                std::as_writable_bytes(std::span(bits)), combine_or);
  if ((bits[0] & bits[1]) != 0) channel.fail_with_list(ErrorKind::divergence, problem, value);
}

}  // namespace distinit::detail
