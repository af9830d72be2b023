#pragma once

#include <cstddef>
#include <distinit/context.hpp>
#include <distinit/dtype.hpp>
#include <distinit/label.hpp>
#include <functional>
#include <span>
#include <string>
#include <type_traits>

// Every call here is collective: all ranks make it, in the same order, one thread at a time. Ranks
// whose calls differ all throw, and so do ranks that wait past `collective_timeout`.

namespace distinit {

namespace detail {
void broadcast(const Context& dist, std::span<std::byte> bytes, DType dtype, int root, Label label);
}

/// Returns once every rank has called it.
void barrier(const Context& dist, Label label = {});

/// Copies `root`'s values over every other rank's, which must be as many.
template <class T, std::size_t Extent>
  requires std::is_trivially_copyable_v<T>
void broadcast(const Context& dist, std::span<T, Extent> values, int root = 0, Label label = {}) {
  if constexpr (Element<T>) {
    detail::broadcast(dist, std::as_writable_bytes(values), dtype_of<T>(), root, label);
  } else {
    detail::broadcast(dist, std::as_writable_bytes(values), DType::uint8, root, label);
  }
}

/// Replaces `text` with `root`'s, whatever their lengths.
void broadcast(const Context& dist, std::string& text, int root = 0, Label label = {});

/// Runs `work` on rank 0 while the others wait. If it throws, every rank throws an `Error`.
void on_rank_zero(const Context& dist, const std::function<void()>& work, Label label = {});

/// Runs `work` on every rank. If it throws anywhere, every rank throws the same `Error`.
/// `work` must make no collective call.
void on_every_rank(const Context& dist, const std::function<void()>& work, Label label = {});

}  // namespace distinit
