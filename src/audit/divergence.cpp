#include "audit/divergence.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <map>

#include "audit/elements.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

using Ranks = std::vector<int>;

constexpr std::size_t compared_piece_bytes = std::size_t{1} << 20U;
constexpr std::size_t sides_shown = 8;

template <class T>
T shared_from(Channel& channel, int root, T value) {
  channel.broadcast(std::as_writable_bytes(std::span(&value, 1)), root);
  return value;
}

std::string shared_text_from(Channel& channel, int root, std::string text) {
  channel.broadcast(text, root);
  return text;
}

/// The lowest index at which any rank's record differs from rank 0's.
std::size_t first_differing_index(Channel& channel, std::span<const Record> records) {
  std::string mine;
  for (const Record& record : records) mine += identity_of(record) + '\n';
  const std::string theirs = shared_text_from(channel, /*root=*/0, mine);
  const auto alike = std::count(mine.begin(), std::ranges::mismatch(mine, theirs).in1, '\n');

  std::size_t first = std::numeric_limits<std::size_t>::max();
  for (const std::string& place : channel.gather(mine == theirs ? "" : std::to_string(alike))) {
    first = std::min(first, parse_number<std::size_t>(place).value_or(first));
  }
  return shared_from(channel, /*root=*/0, first);
}

/// A side is a set of ranks that agree. The largest comes first, and ties go by lowest rank.
std::vector<Ranks> sides_of(std::span<const std::string> identities) {
  std::vector<Ranks> sides;
  std::map<std::string_view, std::size_t> side_with;
  for (int rank = 0; rank < std::ssize(identities); ++rank) {
    const auto [entry, is_new] = side_with.emplace(identities[rank], sides.size());
    if (is_new) sides.emplace_back();
    sides[entry->second].push_back(rank);
  }
  std::ranges::sort(sides, {},
                    [](const Ranks& side) { return std::pair(-std::ssize(side), side.front()); });
  return sides;
}

/// A float is shown with its bits, since two NaNs or two zeros can differ in nothing else.
std::string describe_element(DType dtype, const std::byte* element) {
  return with_element_type(dtype, [&]<class T>(T /*type*/) {
    if constexpr (Summable<T>) {
      using Wider = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
      using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, Wider>;
      return fmt::format("{} (0x{:0{}x})", element_at<T>(element, 0), element_at<Bits>(element, 0),
                         2 * sizeof(T));
    } else {
      return fmt::format("{}", +element_at<T>(element, 0));
    }
  });
}

/// Such as " at [3,1]". Empty for a tensor with fewer than two dimensions.
std::string describe_position(std::uint64_t element, std::span<const std::int64_t> shape) {
  if (shape.size() < 2) return {};
  std::vector<std::uint64_t> indices(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; element /= shape[axis]) {
    indices[axis] = element % shape[axis];
  }
  return fmt::format(" at [{}]", fmt::join(indices, ","));
}

struct ElementComparison {
  std::uint64_t differing = 0;
  std::uint64_t first = 0;
  std::string own_value;
  std::string other_value;

  void add(DType dtype, std::size_t offset, std::span<const std::byte> own,
           const std::byte* other) {
    const std::size_t size = size_of(dtype);
    if (std::memcmp(own.data(), other, own.size()) == 0) return;
    for (std::size_t at = 0; at < own.size(); at += size) {
      if (std::memcmp(&own[at], other + at, size) == 0 || differing++ > 0) continue;
      first = (offset + at) / size;
      own_value = describe_element(dtype, &own[at]);
      other_value = describe_element(dtype, other + at);
    }
  }
};

/// Compares each rank's `tensor` with the one that `root` broadcasts in pieces. A rank whose tensor
/// has another name, type or shape passes nullptr.
ElementComparison compare_with(Channel& channel, int root, const TensorView* tensor) {
  const std::size_t bytes = shared_from(channel, root, tensor != nullptr ? tensor->data.size() : 0);
  std::vector<std::byte> buffer(std::min(bytes, compared_piece_bytes));
  ElementComparison comparison;
  for (std::size_t at = 0; at < bytes; at += compared_piece_bytes) {
    const auto piece = std::span(buffer).first(std::min(compared_piece_bytes, bytes - at));
    const auto own = tensor != nullptr ? tensor->data.subspan(at, piece.size()) : piece.first(0);
    if (channel.rank() == root) std::ranges::copy(own, piece.begin());
    channel.broadcast(piece, root);
    if (tensor != nullptr) comparison.add(tensor->dtype, at, own, piece.data());
  }
  return comparison;
}

/// How this rank differs from `root`. The first differing element, if any, comes before a '|'.
std::string describe_own_difference(Channel& channel, int root, std::span<const Record> records,
                                    std::span<const TensorView> tensors, std::size_t index) {
  const bool present = index < records.size();
  const std::string form =
      present ? fmt::format("{} as {}", in_quotes(records[index].name),
                            describe_form(records[index].dtype, records[index].shape))
              : fmt::format("a list that ends after {}", counted(records.size(), "tensor"));
  const std::string their_form = shared_text_from(channel, root, form);
  const bool comparable = present && form == their_form;
  const ElementComparison found =
      compare_with(channel, root, comparable ? &tensors[index] : nullptr);

  const int root_in_job = channel.host_map().job_rank(root);
  if (!comparable) return fmt::format("|{}, where rank {} has {}", form, root_in_job, their_form);
  if (found.differing == 0) return "|the name differs past the part shown";
  const TensorView& tensor = tensors[index];
  return fmt::format("{0}|element {0}{1} is {2}, where rank {3} has {4}; {5} of {6} {7}",
                     found.first, describe_position(found.first, tensor.shape), found.own_value,
                     root_in_job, found.other_value, found.differing,
                     counted(tensor.data.size() / size_of(tensor.dtype), "element"),
                     found.differing == 1 ? "differs" : "differ");
}

void explain(Divergence& divergence, const HostMap& host_map, std::span<const Ranks> sides,
             std::span<const std::string> differences) {
  Ranks others;
  for (const Ranks& side : sides.subspan(1)) others.insert(others.end(), side.begin(), side.end());
  std::ranges::sort(others);
  const bool tied = sides[0].size() == sides[1].size();
  divergence.message =
      fmt::format("ranks disagree at step {} on {}: {} {} from {}{}", divergence.step,
                  in_quotes(divergence.tensor), host_map.describe(others),
                  others.size() == 1 ? "differs" : "differ", host_map.describe(sides[0]),
                  tied ? ", and no side has a majority" : "");

  divergence.ranks = others;
  if (tied) divergence.ranks.insert(divergence.ranks.end(), sides[0].begin(), sides[0].end());
  std::ranges::sort(divergence.ranks);

  for (std::size_t side = 1; side < sides.size(); ++side) {
    const std::string_view difference = differences[sides[side].front()];
    const std::size_t bar = difference.find('|');
    if (const auto element = parse_number<std::uint64_t>(difference.substr(0, bar))) {
      divergence.element = std::min(*element, divergence.element.value_or(*element));
    }
    if (side > sides_shown) continue;
    divergence.message +=
        fmt::format("\n  {}: {}", host_map.describe(sides[side]), difference.substr(bar + 1));
  }
  if (sides.size() - 1 > sides_shown) {
    divergence.message +=
        fmt::format("\n  and {}", counted(sides.size() - 1 - sides_shown, "other version"));
  }
}

}  // namespace

std::string Divergence::json() const {
  return fmt::format(
      R"({{"type":"divergence","step":{},"name":{},"ranks":[{}],"element":{},"message":{}}})", step,
      json_string(tensor), fmt::join(ranks, ","), element ? std::to_string(*element) : "null",
      json_string(message));
}

std::string identity_of(const Record& record) {
  return fmt::format("{} {} {}", fingerprint(record.name).hex(),
                     describe_form(record.dtype, record.shape), record.fingerprint.hex());
}

Divergence locate_divergence(Channel& channel, std::int64_t step, std::span<const Record> records,
                             std::span<const TensorView> tensors) {
  const std::size_t index = first_differing_index(channel, records);
  const bool present = index < records.size();
  const std::vector<std::string> identities =
      channel.gather(present ? identity_of(records[index]) : "");
  const std::vector<Ranks> sides = sides_of(identities);

  // The others are compared with a rank of the largest side. If that side lacks the tensor, a rank
  // of the second side supplies its name.
  std::array<int, 2> root_and_namer{};
  if (channel.rank() == 0) {
    root_and_namer = {sides[0].front(),
                      sides[identities[sides[0].front()].empty() ? 1 : 0].front()};
  }
  const auto [root, namer] = shared_from(channel, /*root=*/0, root_and_namer);

  Divergence divergence{
      .step = step, .tensor = shared_text_from(channel, namer, present ? records[index].name : "")};
  const std::vector<std::string> differences =
      channel.gather(describe_own_difference(channel, root, records, tensors, index));
  if (channel.rank() == 0) explain(divergence, channel.host_map(), sides, differences);
  return divergence;
}

}  // namespace distinit::detail
