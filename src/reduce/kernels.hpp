#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/dtype.hpp>
#include <span>

#include "reduce/arithmetic.hpp"

namespace distinit::detail {

/// Runs the stack program `merges` (see `Addition`) over `inputs`, in one pass over memory. The
/// result goes to `sum`, and to `copy` unless that is null. Each may be one of the inputs. NaN
/// comes out canonical.
template <class W>
void add_partials(std::span<const W* const> inputs, std::span<const std::uint8_t> merges, W* sum,
                  std::size_t count, W* copy = nullptr);

template <Summable T>
void widen(const T* values, Wide<T>* wide, std::size_t count);

/// `values` may be `wide` itself.
template <Summable T>
void narrow(const Wide<T>* wide, T* values, std::size_t count);

}  // namespace distinit::detail
