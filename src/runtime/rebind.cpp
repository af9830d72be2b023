// Redirects the calls of loaded libraries to portable mode's replacement functions. A library calls
// an imported function through a slot of its global offset table (GOT), and this file overwrites
// those slots. LD_PRELOAD would do the same, but it is too late for that once `dist_init()` runs.

#include "runtime/rebind.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <span>
#include <vector>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace distinit::detail {
namespace {

/// Reads the ELF tables of a loaded library. It knows only the relocations of x86-64.
class MappedLibrary {
 public:
  explicit MappedLibrary(const dl_phdr_info& info)
      : base_(info.dlpi_addr), segments_(info.dlpi_phdr, info.dlpi_phnum) {}

  [[nodiscard]] bool contains(const void* address) const {
    return std::ranges::any_of(segments_, [&](const ElfW(Phdr) & segment) {
      const auto offset = reinterpret_cast<ElfW(Addr)>(address) - base_ - segment.p_vaddr;
      return segment.p_type == PT_LOAD && offset < segment.p_memsz;
    });
  }

  /// Calls `visit(name, slot)` for each symbol that the library imports through its GOT.
  template <class Visit>
  void for_each_import(Visit visit) const {
    const auto* const symbols = table<ElfW(Sym)>(DT_SYMTAB);
    const auto* const names = table<char>(DT_STRTAB);
    for (const auto& [start, bytes] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
      for (const auto& entry :
           std::span(table<ElfW(Rela)>(start), tag(bytes) / sizeof(ElfW(Rela)))) {
        const auto type = ELF64_R_TYPE(entry.r_info);
        if (type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT)
          visit(names + symbols[ELF64_R_SYM(entry.r_info)].st_name, base_ + entry.r_offset);
      }
    }
  }

  void write(ElfW(Addr) slot, void* function) const {
    const auto page_size = static_cast<ElfW(Addr)>(getpagesize());
    const ElfW(Addr) page = slot / page_size * page_size;
    // The loader has made the whole pages of the RELRO segment read-only.
    const auto locked = std::ranges::find(segments_, PT_GNU_RELRO, &ElfW(Phdr)::p_type);
    const bool is_locked = locked != segments_.end() && slot >= base_ + locked->p_vaddr &&
                           page + page_size <= base_ + locked->p_vaddr + locked->p_memsz;
    if (is_locked && mprotect(at<char>(page), page_size, PROT_READ | PROT_WRITE) != 0)
      fail(ErrorKind::system, "cannot redirect a library's calls: {}", system_message(errno));
    *at<void*>(slot) = function;
    if (is_locked) mprotect(at<char>(page), page_size, PROT_READ);
  }

 private:
  template <class Value>
  static Value* at(ElfW(Addr) address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers.
    return reinterpret_cast<Value*>(address);
  }

  /// Returns the value of an entry in the dynamic section, or 0 if there is none.
  [[nodiscard]] ElfW(Xword) tag(ElfW(Sxword) wanted) const {
    const auto dynamic = std::ranges::find(segments_, PT_DYNAMIC, &ElfW(Phdr)::p_type);
    if (dynamic == segments_.end()) return 0;
    const auto* entry = at<ElfW(Dyn)>(base_ + dynamic->p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != wanted) ++entry;
    return entry->d_tag == wanted ? entry->d_un.d_val : 0;
  }

  /// The loader has added the base to these addresses, unless the dynamic section is read-only.
  template <class Entry>
  [[nodiscard]] const Entry* table(ElfW(Sxword) name) const {
    const ElfW(Addr) address = tag(name);
    return at<Entry>(address < base_ ? base_ + address : address);
  }

  ElfW(Addr) base_;
  std::span<const ElfW(Phdr)> segments_;
};

std::vector<dl_phdr_info> mapped_objects() {
  std::vector<dl_phdr_info> objects;
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t /*size*/, void* found) {
        static_cast<std::vector<dl_phdr_info>*>(found)->push_back(*object);
        return 0;
      },
      &objects);
  return objects;
}

}  // namespace

RedirectedCalls interpose_library(const std::string& path) {
  void* const handle = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  link_map* map = nullptr;
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0)
    fail(ErrorKind::system, "cannot load {}: {}", in_quotes(path), dlerror());

  const std::vector<dl_phdr_info> libraries = mapped_objects();
  const MappedLibrary replacements(
      *std::ranges::find(libraries, map->l_addr, &dl_phdr_info::dlpi_addr));
  RedirectedCalls redirected;
  for (const dl_phdr_info& info : libraries) {
    if (info.dlpi_addr == map->l_addr) continue;
    const MappedLibrary library(info);
    library.for_each_import([&](const char* name, ElfW(Addr) slot) {
      // dlsym also searches the library's dependencies, libc and libm, whose functions must stay.
      void* const function = dlsym(handle, name);
      if (function == nullptr || !replacements.contains(function)) return;
      library.write(slot, function);
      redirected.emplace(std::filesystem::path(info.dlpi_name).filename(), name);
    });
  }
  return redirected;
}

}  // namespace distinit::detail
