// `exact_sum`: each rank adds its values without rounding, and the ranks merge their accumulators
// in the exchange that opens the collective.

#include <cstring>
#include <distinit/sum.hpp>
#include <type_traits>

#include "collective/channel.hpp"
#include "reduce/exact_accumulator.hpp"

namespace distinit {
namespace {

using detail::ExactAccumulator;

static_assert(std::is_trivially_copyable_v<ExactAccumulator>);
static_assert(sizeof(ExactAccumulator) <= detail::Channel::max_payload);

void merge_accumulators(const std::byte* lower, const std::byte* upper, std::byte* result,
                        std::size_t /*bytes*/) {
  ExactAccumulator sum;
  ExactAccumulator other;
  std::memcpy(&sum, lower, sizeof sum);
  std::memcpy(&other, upper, sizeof other);
  sum.merge(other);
  std::memcpy(result, &sum, sizeof sum);
}

template <class T>
double exact_sum_of(const Group& group, std::span<const T> values, const Label& label) {
  ExactAccumulator sum;
  sum.add(values);
  // The call has no type and no count, since ranks may differ in both.
  detail::channel_of(group).agree({.kind = "exact_sum", .label = label, .same_site = true},
                                  std::as_writable_bytes(std::span(&sum, 1)), merge_accumulators);
  return sum.rounded();
}

}  // namespace

double exact_sum(const Group& group, std::span<const double> values, Label label) {
  return exact_sum_of(group, values, label);
}

double exact_sum(const Group& group, std::span<const float> values, Label label) {
  return exact_sum_of(group, values, label);
}

}  // namespace distinit
