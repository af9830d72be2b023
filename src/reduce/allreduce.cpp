#include <algorithm>
#include <array>
#include <distinit/sum.hpp>

#include "collective/job.hpp"
#include "reduce/kernels.hpp"
#include "reduce/reducer.hpp"
#include "support/immortal.hpp"

namespace distinit {
namespace detail {
namespace {

/// A process has one job, and so one schedule for a leaf a rank.
struct AllreduceState {
  std::optional<Reducer> reducer;
  Buffer widened;
};

template <class W>
void add_payloads(const std::byte* lower, const std::byte* upper, std::byte* sum,
                  std::size_t bytes) {
  const std::array inputs{reinterpret_cast<const W*>(lower), reinterpret_cast<const W*>(upper)};
  add_partials<W>(inputs, std::array<std::uint8_t, 2>{0, 1}, reinterpret_cast<W*>(sum),
                  bytes / sizeof(W));
}

/// Has `sum` work on `values` in the type in which they are added.
template <Summable T>
void as_wide(std::span<T> values, Buffer& buffer, const auto& sum) {
  if constexpr (std::is_same_v<T, Wide<T>>) {
    sum(values);
  } else {
    constexpr std::size_t longest = std::size_t{1} << 20U;
    std::size_t done = 0;
    do {
      const std::size_t count = std::min(longest, values.size() - done);
      float* const wide = buffer.room_for<float>(count);
      widen(values.data() + done, wide, count);
      sum(std::span(wide, count));
      narrow(wide, values.data() + done, count);
      done += count;
    } while (done < values.size());
  }
}

template <Summable T>
void allreduce(const Context& dist, std::span<T> values, Label label) {
  using W = Wide<T>;
  Channel& channel = channel_of(dist);
  const Call call{.kind = "allreduce_sum",
                  .label = label,
                  .same_site = true,
                  .dtype = dtype_of<T>(),
                  .elements = values.size()};

  // A small sum rides along with the check of the call, which follows the same tree.
  if (values.size() * sizeof(W) <= Channel::max_payload && channel.size() > 1) {
    if constexpr (std::is_same_v<T, W>) {
      channel.agree(call, std::as_writable_bytes(values), add_payloads<W>);
    } else {
      std::array<W, Channel::max_payload / sizeof(W)> room;
      const std::span wide(room.data(), values.size());
      widen(values.data(), wide.data(), wide.size());
      channel.agree(call, std::as_writable_bytes(wide), add_payloads<W>);
      narrow(wide.data(), values.data(), wide.size());
    }
    return;
  }
  const auto collective = channel.enter(call);
  auto& state = immortal<AllreduceState>();
  if (!state.reducer) state.reducer.emplace(channel, channel.size());
  as_wide(values, state.widened, [&](std::span<W> wide) {
    state.reducer->run<W>(std::array<const W*, 1>{wide.data()}, wide.data(), wide.size());
  });
}

}  // namespace
}  // namespace detail

void allreduce_sum(const Context& dist, std::span<float> values, Label label) {
  detail::allreduce(dist, values, label);
}

void allreduce_sum(const Context& dist, std::span<double> values, Label label) {
  detail::allreduce(dist, values, label);
}

void allreduce_sum(const Context& dist, std::span<Float16> values, Label label) {
  detail::allreduce(dist, values, label);
}

void allreduce_sum(const Context& dist, std::span<BFloat16> values, Label label) {
  detail::allreduce(dist, values, label);
}

}  // namespace distinit
