#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <string>
#include <vector>

namespace distinit::detail {

/// A library that distinit opens at run time instead of linking it, such as a GPU driver. The
/// library may be absent, in which case each of its functions is simply missing. It is never
/// unloaded, because drivers leave threads running.
class SharedLibrary {
 public:
  [[nodiscard]] static SharedLibrary load(const char* name) {
    return SharedLibrary(dlopen(name, RTLD_LAZY | RTLD_LOCAL));
  }

  /// Opens the library only if the process has loaded it already.
  [[nodiscard]] static SharedLibrary if_loaded(const char* name);

  /// The program's global symbols, including those of the libraries that it links.
  [[nodiscard]] static SharedLibrary program() { return load(nullptr); }

  [[nodiscard]] static SharedLibrary none() { return SharedLibrary(nullptr); }

  explicit operator bool() const { return handle_ != nullptr; }

  /// Null if the function or the library is missing.
  template <class Signature>
  [[nodiscard]] Signature* find(const char* name) const {
    return handle_ == nullptr ? nullptr : reinterpret_cast<Signature*>(dlsym(handle_, name));
  }

  /// Calls a C function that returns an int. Returns `missing` if there is no such function.
  template <class... Args>
  int call(const char* name, Args... args) const {
    auto* const function = find<int(Args...)>(name);
    return function == nullptr ? missing : function(args...);
  }

  static constexpr int missing = -1;

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}

  void* handle_;
};

/// The paths of the libraries in this process, also those that Python loaded privately.
[[nodiscard]] std::vector<std::string> loaded_library_paths();

/// The folder of libdistinit, where its plug-ins are.
[[nodiscard]] std::filesystem::path own_folder();

}  // namespace distinit::detail
