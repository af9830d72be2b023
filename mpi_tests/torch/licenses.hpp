#pragma once

#include <filesystem>
#include <string>

#include "support/launch.hpp"

namespace distinit::test {

/// Real text that every Debian system has, such as "GPL-3".
inline std::string license(const std::string& name) {
  std::string path = "/usr/share/common-licenses/" + name;
  if (!std::filesystem::exists(path)) skip("there is no " + path + " to train on");
  return path;
}

}  // namespace distinit::test
