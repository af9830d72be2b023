// The mock driver's memory, streams and kernels. It can run only distinit's own kernels.

#include <cuda.h>

#include <cstring>
#include <deque>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "../support/host_kernels.hpp"
#include "gpu.hpp"
#include "machine.hpp"
#include "support/immortal.hpp"

namespace distinit::mock {
/// From cuda_driver.cpp, whose header declares the driver's calls without cuda.h.
int gpu_of(int ordinal);
}  // namespace distinit::mock

using namespace distinit::mock;

struct CUevent_st {
  Mark mark;
};

struct CUfunc_st {
  std::string name;
};

struct CUmemPoolHandle_st {
  std::size_t limit = 0;
  std::size_t used = 0;
  cuuint64_t release_threshold = 0;
};

namespace {

using distinit::detail::immortal;
using distinit::detail::pointer_to;
using distinit::detail::device::CopyTable;
using distinit::detail::device::HashTable;
using distinit::detail::device::ReduceTable;
using distinit::detail::device::UpdateTable;
using distinit::detail::device::UpdateTerm;

int current_ordinal() {
  CUdevice device = 0;
  cuCtxGetDevice(&device);
  return device;
}

/// Runs a call that needs a context.
template <class Work>
CUresult in_context(const Work& work) {
  if (has_unloaded()) return CUDA_ERROR_DEINITIALIZED;
  CUdevice device = 0;
  if (cuCtxGetDevice(&device) != CUDA_SUCCESS) misuse("a call on a thread that has no context");
  if constexpr (std::is_void_v<decltype(work())>) {
    work();
    return CUDA_SUCCESS;
  } else {
    return work();
  }
}

CUmemoryPool& pool_of(int device) {
  const auto lock = lock_gpu();
  CUmemoryPool& pool = immortal<std::map<int, CUmemoryPool>>()[device];
  if (pool == nullptr) pool = new CUmemPoolHandle_st();
  return pool;
}

/// `work` runs with all of `uses` open to the host.
void enqueue_work(CUstream stream, const char* what, const std::vector<Use>& uses,
                  std::function<void()> work) {
  for (const Use& use : uses) {
    const std::optional<Allocation> memory = allocation_at(use.start);
    if (memory && memory->device.value_or(current_ordinal()) != current_ordinal())
      misuse(fmt::format("{} uses another device's memory", what));
  }
  enqueue(stream_of(stream), what, uses, [uses, work = std::move(work)] {
    if (is_dry()) return true;
    std::set<const void*> starts;
    for (const Use& use : uses) starts.insert(allocation_at(use.start).value().start);
    const std::deque<Window> windows(starts.begin(), starts.end());
    work();
    return true;
  });
}

std::vector<Use> uses_of(const ReduceTable& table) {
  return distinit::detail::with_reduced_type(table.dtype, [&]<class T>(T /*value*/) {
    std::vector<Use> uses;
    for (const ReduceTable::Row& row : std::span(table.rows, table.row_count)) {
      const auto bytes = [&](bool is_narrow) {
        return row.elements * (is_narrow ? sizeof(T) : sizeof(distinit::detail::Wide<T>));
      };
      for (int i = row.first_input; i < row.first_input + row.input_count; ++i) {
        if (table.inputs[i] != 0)
          uses.push_back(
              {pointer_to<void>(table.inputs[i]), bytes(table.steps[i].is_narrow), false});
      }
      uses.push_back({pointer_to<void>(row.result), bytes(row.is_result_narrow), true});
    }
    return uses;
  });
}

std::vector<Use> uses_of(const HashTable& table) {
  std::vector<Use> uses;
  for (const HashTable::Row& row : std::span(table.rows, table.row_count)) {
    uses.push_back({pointer_to<void>(row.values), row.bytes, false});
    uses.push_back({pointer_to<void>(row.sum), sizeof(std::uint64_t), true});
  }
  if (table.has_non_finite != 0)
    uses.push_back({pointer_to<void>(table.has_non_finite), sizeof(std::uint64_t), true});
  return uses;
}

/// Counts the bytes of a copy from the device to the host.
void note_copy(const void* to, const void* from, std::size_t bytes) {
  const auto is_on_device = [](const void* pointer) {
    const std::optional<Allocation> memory = allocation_at(pointer);
    return memory && memory->device;
  };
  const auto lock = lock_gpu();
  if (is_on_device(from) && !is_on_device(to))
    counter("bytes to the host") += static_cast<long>(bytes);
}

std::vector<Use> uses_of(const CopyTable& table) {
  std::vector<Use> uses;
  for (const CopyTable::Row& row : std::span(table.rows, table.row_count)) {
    uses.push_back({pointer_to<void>(row.from), row.bytes, false});
    uses.push_back({pointer_to<void>(row.to), row.bytes, true});
    for (const auto hash : {row.condition.hash, row.condition.earlier}) {
      if (hash != 0) uses.push_back({pointer_to<void>(hash), sizeof(std::uint64_t), false});
    }
    if (row.condition.hash == 0)
      note_copy(pointer_to<void>(row.to), pointer_to<void>(row.from), row.bytes);
  }
  return uses;
}

/// The places of the later records lie in device memory, so only the first one's is known here.
std::vector<Use> uses_of(const UpdateTable& table) {
  const std::size_t element_bytes = distinit::detail::with_reduced_type(
      table.dtype, []<class T>(T /*value*/) { return sizeof(T); });
  std::vector<Use> uses;
  for (const auto& [update, first_block] : std::span(table.rows, table.row_count)) {
    uses.push_back({pointer_to<void>(update.terms), update.term_count * sizeof(UpdateTerm), false});
    uses.push_back({pointer_to<void>(update.recorded), update.elements * element_bytes, false});
    uses.push_back({pointer_to<void>(update.values), update.elements * element_bytes, true});
  }
  return uses;
}

template <class Table>
void launch(const void* argument, unsigned blocks, CUstream stream) {
  const auto table = std::make_shared<Table>(*static_cast<const Table*>(argument));
  enqueue_work(stream, "a kernel", uses_of(*table),
               [table, blocks] { run_on_host(*table, blocks); });
}

}  // namespace

extern "C" {

CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = code == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : nullptr;
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) {
    *value = number("MOCK_SM_COUNTS", gpu_of(device), 108);
  } else if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) {
    *value = 1;
  } else {
    misuse("an unknown device attribute");
  }
  return CUDA_SUCCESS;
}

// ---- Memory

CUresult cuMemGetInfo(std::size_t* unused, std::size_t* total) {
  return in_context([&] {
    const auto lock = lock_gpu();
    *total = memory_mib << 20U;
    *unused = *total - allocated_bytes(current_ordinal()) - (counter("MiB of NCCL") << 20U);
  });
}

CUresult cuMemAlloc(CUdeviceptr* memory, std::size_t bytes) {
  return in_context([&] {
    const int ordinal = current_ordinal();
    const std::size_t free_mib = number("MOCK_FREE_MIB", gpu_of(ordinal), memory_mib);
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    if (allocated_bytes(ordinal) + bytes > free_mib << 20U) return CUDA_ERROR_OUT_OF_MEMORY;
    *memory = reinterpret_cast<CUdeviceptr>(allocate(bytes, ordinal));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr memory) {
  return in_context([&] {
    wait_for_all();
    release(pointer_to<void>(memory));
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* memory, std::size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
  const auto lock = lock_gpu();
  if (pool->limit > 0 && pool->used + bytes > pool->limit) return CUDA_ERROR_OUT_OF_MEMORY;
  if (const CUresult code = cuMemAlloc(memory, bytes); code != CUDA_SUCCESS) return code;
  pool->used += bytes;
  enqueue(stream_of(stream), "an allocation", {{pointer_to<void>(*memory), bytes, true}},
          [] { return true; });
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr memory, CUstream stream) {
  return in_context([&] {
    const Allocation whole = allocation_at(pointer_to<void>(memory)).value();
    enqueue(stream_of(stream), "a release", {{whole.start, whole.bytes, true}}, [whole] {
      release(whole.start);
      return true;
    });
  });
}

CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return in_context([&] { *memory = allocate(bytes, std::nullopt); });
}

CUresult cuMemFreeHost(void* memory) { return cuMemFree(reinterpret_cast<CUdeviceptr>(memory)); }

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr pointer) {
  return in_context([&] {
    const std::optional<Allocation> memory = allocation_at(pointer_to<void>(pointer));
    for (unsigned i = 0; i < count && memory; ++i) {
      int& value = *static_cast<int*>(values[i]);
      if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) value = memory->device.value_or(0);
      if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        value = memory->device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    }
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return in_context([&] {
    if (bytes == 0) return;
    void* const target = pointer_to<void>(to);
    const char* const source = pointer_to<const char>(from);
    note_copy(target, source, bytes);
    std::vector<Use> uses;
    // Pageable memory is read before the call returns, but may be written after.
    const auto staged = std::make_shared<std::string>();
    if (allocation_at(source)) {
      uses.push_back({source, bytes, false});
    } else {
      staged->assign(source, bytes);
    }
    if (allocation_at(target)) uses.push_back({target, bytes, true});
    enqueue_work(stream, "a copy", uses,
                 [=] { std::memcpy(target, staged->empty() ? source : staged->data(), bytes); });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr memory, unsigned char value, std::size_t bytes,
                         CUstream stream) {
  return in_context([&] {
    void* const start = pointer_to<void>(memory);
    enqueue_work(stream, "a fill", {{start, bytes, true}},
                 [=] { std::memset(start, value, bytes); });
  });
}

// ---- Pools

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *pool = new CUmemPoolHandle_st{.limit = properties->maxSize};
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  *pool = pool_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
  pool_of(device) = pool;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  if (attribute == CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES) return CUDA_SUCCESS;
  if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) misuse("an unknown pool attribute");
  pool->release_threshold = *static_cast<cuuint64_t*>(value);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) misuse("an unknown pool attribute");
  *static_cast<cuuint64_t*>(value) = pool->release_threshold;
  return CUDA_SUCCESS;
}

// ---- Streams and events

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  return in_context([&] { std::tie(*lowest, *highest) = std::pair(0, -5); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  if (flags != CU_STREAM_NON_BLOCKING) misuse("a stream that keeps order with the default one");
  return in_context([&] { *stream = static_cast<CUstream>(make_stream()); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&] { wait_for(end_of(stream_of(stream))); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  const auto lock = lock_gpu();
  return in_context([&] { make_wait(stream_of(stream), event->mark); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return in_context([&] { *event = new CUevent_st(); });
}

CUresult cuEventDestroy(CUevent event) {
  return in_context([&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const auto lock = lock_gpu();
  return in_context([&] { event->mark = end_of(stream_of(stream)); });
}

CUresult cuEventQuery(CUevent event) {
  return in_context([&] { return query(event->mark) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; });
}

CUresult cuEventSynchronize(CUevent event) {
  return in_context([&] { wait_for(event->mark); });
}

// ---- Kernels

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  constexpr std::uint32_t fatbin_magic = 0xBA55ED50;
  if (std::memcmp(image, &fatbin_magic, sizeof fatbin_magic) != 0) return CUDA_ERROR_INVALID_IMAGE;
  return in_context([&] { *module = static_cast<CUmodule>(const_cast<void*>(image)); });
}

/// The image must name the kernel. Its header gives its own size, and then that of the rest.
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  const auto* const header = reinterpret_cast<const std::uint64_t*>(module);
  const std::string_view image(reinterpret_cast<const char*>(header + 2), header[1]);
  if (image.find(fmt::format(".text.{}{}", name, '\0')) == std::string_view::npos)
    return CUDA_ERROR_NOT_FOUND;
  *kernel = &immortal<std::deque<CUfunc_st>>().emplace_back(name);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks, unsigned /*grid_y*/,
                        unsigned /*grid_z*/, unsigned threads, unsigned /*block_y*/,
                        unsigned /*block_z*/, unsigned /*shared_bytes*/, CUstream stream,
                        void** arguments, void** /*extra*/) {
  if (blocks == 0 || threads != distinit::detail::device::block_threads)
    return CUDA_ERROR_INVALID_VALUE;
  const auto lock = lock_gpu();
  ++counter("launches");
  return in_context([&] {
    const std::map<std::string, decltype(&launch<HashTable>)> by_kind{
        {"reduce", launch<ReduceTable>},
        {"hash", launch<HashTable>},
        {"copy", launch<CopyTable>},
        {"update", launch<UpdateTable>}};
    by_kind.at(kernel->name.substr(0, kernel->name.find('_')))(arguments[0], blocks, stream);
  });
}

}  // extern "C"
