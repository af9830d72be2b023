#include <distinit/context.hpp>

namespace distinit {

const char* version() noexcept { return DISTINIT_VERSION; }

}  // namespace distinit
