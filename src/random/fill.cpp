#include <distinit/random.hpp>

namespace distinit::detail::draw {

template <class Map>
typename Map::Value value_at(Source source, std::uint64_t position, const Map& map) noexcept {
  return map(bits_at<typename Map::Bits>(source, position));
}

template <class Map>
void fill(Source source, std::uint64_t position, const Map& map,
          std::span<typename Map::Value> values) noexcept {
  for (auto& value : values) value = value_at(source, position++, map);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define DISTINIT_COMPILE_DRAWS(Map)                                         \
  template Map::Value value_at(Source, std::uint64_t, const Map&) noexcept; \
  template void fill(Source, std::uint64_t, const Map&, std::span<Map::Value>) noexcept
// NOLINTEND(bugprone-macro-parentheses)

DISTINIT_COMPILE_DRAWS(UniformMap<float>);
DISTINIT_COMPILE_DRAWS(UniformMap<double>);
DISTINIT_COMPILE_DRAWS(UniformIntMap);
DISTINIT_COMPILE_DRAWS(NormalMap<float>);
DISTINIT_COMPILE_DRAWS(NormalMap<double>);
DISTINIT_COMPILE_DRAWS(TruncatedNormalMap<float>);
DISTINIT_COMPILE_DRAWS(TruncatedNormalMap<double>);
DISTINIT_COMPILE_DRAWS(BernoulliMap);

}  // namespace distinit::detail::draw
