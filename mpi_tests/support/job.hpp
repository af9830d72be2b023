#pragma once

#include <distinit/context.hpp>

namespace distinit::test {

/// The context of a test program that runs under mpirun. Its master seed is 42.
inline const Context& job() { return dist_init(); }

}  // namespace distinit::test
