// Turns a captured stack into function names and source lines, with elfutils' libdw.

#include "watch/symbols.hpp"

#include <cxxabi.h>
#include <fmt/format.h>
#include <unistd.h>

#include <bit>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <memory>

#include "facts/shared_library.hpp"
#include "support/helper_thread.hpp"
#include "watch/unwind.hpp"

namespace distinit::detail {
namespace {

/// The process's symbol tables and line numbers. libdw is loaded with dlopen on first use, so the
/// build does not need it and a healthy job never loads it.
class DebugTables {
 public:
  DebugTables() {
    auto* const begin = library_.find<void*(const Callbacks*)>("dwfl_begin");
    session_ = begin != nullptr ? begin(&callbacks_) : nullptr;
    if (session_ == nullptr) return;
    library_.call("dwfl_linux_proc_report", session_, getpid());
    library_.call("dwfl_report_end", session_, nullptr, nullptr);
  }
  DebugTables(const DebugTables&) = delete;
  DebugTables& operator=(const DebugTables&) = delete;
  ~DebugTables() {
    if (session_ != nullptr) library_.find<void(void*)>("dwfl_end")(session_);
  }

  [[nodiscard]] std::vector<std::uint64_t> addresses_in(const Capture& capture) const {
    return unwind(capture, library_, session_);
  }

  [[nodiscard]] const char* function_at(std::uint64_t address) const {
    return look_up<const char*>("dwfl_module_addrname", module_at(address), address);
  }

  [[nodiscard]] std::string source_at(std::uint64_t address) const {
    void* const row = look_up<void*>("dwfl_module_getsrc", module_at(address), address);
    int line = 0;
    const auto* const path =
        look_up<const char*>("dwfl_lineinfo", row, nullptr, &line, nullptr, nullptr, nullptr);
    if (path == nullptr) return "";
    return fmt::format("{}:{}", std::filesystem::path(path).filename().string(), line);
  }

 private:
  /// Mirrors libdw's Dwfl_Callbacks. The search for debug files is off, since it may contact a
  /// server.
  struct Callbacks {
    void (*find_elf)();
    int (*find_debug_file)() = [] { return -1; };
    void (*section_address)() = nullptr;
    char** debug_path = nullptr;
  };

  template <class Result, class... Arguments>
  [[nodiscard]] Result look_up(const char* name, void* owner, Arguments... arguments) const {
    if (owner == nullptr) return nullptr;
    return library_.find<Result(void*, Arguments...)>(name)(owner, arguments...);
  }

  [[nodiscard]] void* module_at(std::uint64_t address) const {
    return look_up<void*>("dwfl_addrmodule", session_, address);
  }

  SharedLibrary library_ = SharedLibrary::load("libdw.so.1");
  Callbacks callbacks_{library_.find<void()>("dwfl_linux_proc_find_elf")};
  void* session_ = nullptr;
};

/// Demangles a symbol, and drops a version such as that of "sleep@GLIBC_2.2.5".
std::string demangled(std::string symbol) {
  symbol.erase(std::min(symbol.find('@'), symbol.size()));
  if (!symbol.starts_with("_Z")) return symbol;
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : symbol;
}

std::vector<Frame> name_frames(const Capture& capture) {
  const DebugTables tables;
  std::vector<Frame> frames;
  for (const std::uint64_t address : tables.addresses_in(capture)) {
    Dl_info exported{};
    dladdr(std::bit_cast<const void*>(address), &exported);
    const char* symbol = tables.function_at(address);
    if (symbol == nullptr) symbol = exported.dli_sname;
    const std::filesystem::path module(exported.dli_fname != nullptr ? exported.dli_fname : "");
    frames.push_back(
        {demangled(symbol != nullptr ? symbol : ""), module.filename(), tables.source_at(address)});
  }
  return frames;
}

}  // namespace

std::vector<Frame> frames_of(const Capture& capture, Clock::time_point deadline) {
  std::future frames = start_detached([capture] { return name_frames(capture); });
  if (frames.wait_until(deadline) == std::future_status::ready) return frames.get();
  return {{"C++ frames that could not be named in time", "it may be loading a library"}};
}

}  // namespace distinit::detail
