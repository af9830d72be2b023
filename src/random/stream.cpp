// Derives a random stream's key from the master seed and the stream's purpose, such as "dropout".
// The purpose is mixed in eight bytes at a time. The result may never change.

#include <distinit/random.hpp>

namespace distinit {

RandomStream::RandomStream(std::uint64_t master_seed, std::string_view purpose) noexcept {
  using detail::draw::derive;
  source_ = derive(derive({}, Tag::master_seed, master_seed), Tag::length, purpose.size());
  for (std::size_t start = 0; start < purpose.size(); start += 8) {
    std::uint64_t word = 0;
    int shift = 0;
    for (const char byte : purpose.substr(start, 8)) {
      word |= std::uint64_t{static_cast<unsigned char>(byte)} << shift;
      shift += 8;
    }
    source_ = derive(source_, Tag::text, word);
  }
}

}  // namespace distinit
