#pragma once

#include <rapidcheck.h>

#include <utility>

#include "support/catch.hpp"

namespace distinit::test {

/// Checks a RapidCheck property. The seed is fixed unless RC_PARAMS is set.
template <class Property>
void check_property(Property&& property) {
  const bool holds = rc::check(std::forward<Property>(property));
  CHECK(holds);
}

/// From `low` up to but not including `high`, over the whole range from the first try on.
template <class Integer>
Integer pick(Integer low, Integer high) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high));
}

}  // namespace distinit::test
