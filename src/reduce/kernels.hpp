#pragma once

#include <cstddef>
#include <cstdint>
#include <distinit/dtype.hpp>
#include <span>

#include "reduce/arithmetic.hpp"

namespace distinit::detail {

inline constexpr std::size_t longest_chain = 4;

/// a + (b + (c + ...)) of floats or doubles, which is how a new leaf joins the partials before it.
/// The sum goes to `copy` too, unless that is null. Each may be one of the inputs. NaN comes out
/// canonical.
template <class W>
void add_chain(std::span<const std::byte* const> inputs, std::byte* sum, std::size_t count,
               std::byte* copy);

template <Summable T>
void widen(const T* values, Wide<T>* wide, std::size_t count);

/// `values` may be `wide` itself.
template <Summable T>
void narrow(const Wide<T>* wide, T* values, std::size_t count);

}  // namespace distinit::detail
