#include "collective/same_value.hpp"

#include <algorithm>
#include <array>

#include "collective/job.hpp"
#include "support/mix.hpp"

namespace distinit::detail {
namespace {

void either_bit(const std::byte* lower, const std::byte* upper, std::byte* result,
                std::size_t bytes) {
  std::transform(lower, lower + bytes, upper, result, std::bit_or());
}

}  // namespace

void require_same_value(const Context& dist, std::string_view value, std::string_view name,
                        std::string_view problem) {
  if (is_child_process() || dist.size() == 1) return;
  Channel& channel = channel_of(dist);
  // A bit that is set in both words is one in which two ranks' hashes differ.
  std::array bits{hash_of(value), ~hash_of(value)};
  const auto collective =
      channel.enter({.kind = "a check that ranks agree", .label = name, .is_optional = true},
                    std::as_writable_bytes(std::span(bits)), either_bit);
  if ((bits[0] & bits[1]) != 0) channel.fail_with_sides(ErrorKind::divergence, problem, value);
}

}  // namespace distinit::detail
