#include <distinit/sum.hpp>
#include <mutex>

#include "device/tree_sum.hpp"
#include "python/work.hpp"
#include "reduce/kernels.hpp"
#include "reduce/summable.hpp"
#include "reduce/tree_sum_state.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace distinit::python {
namespace {

using detail::fail_input;
using detail::Mode;
using detail::with_summable;
using detail::device::Input;
using detail::device::Output;

/// A sum of any type, in host memory or on GPUs.
class ErasedSum {
 public:
  virtual ~ErasedSum() = default;

  virtual void add(int leaf, std::span<const Input> tensors, Stream stream) = 0;
  virtual Work finish(std::span<const Output> totals, Stream stream, Mode mode) = 0;
  virtual Work finish_scatter(PendingWork& work, detail::Result shard, Mode mode) = 0;
  virtual void reset() noexcept = 0;
};

class GpuSum final : public ErasedSum {
 public:
  GpuSum(const Group& group, DType dtype, int leaves, std::span<const std::size_t> sizes,
         Label label)
      : sum_(std::make_shared<detail::device::TreeSum>(group, dtype, leaves, sizes, label)) {}

  /// Without a stream, the work goes to the default one and is waited for.
  void add(int leaf, std::span<const Input> tensors, Stream stream) override {
    sum_->add(leaf, tensors, handle_of(stream));
    if (!stream) sum_->wait_for_leaves();
  }

  Work finish(std::span<const Output> totals, Stream stream, Mode mode) override {
    return sum_->finish(totals, handle_of(stream), mode);
  }

  Work finish_scatter(PendingWork& work, detail::Result /*shard*/, Mode mode) override {
    return sum_->finish_scatter(work.device_result(), /*stream=*/nullptr, mode);
  }

  void reset() noexcept override { sum_->reset(); }

 private:
  std::shared_ptr<detail::device::TreeSum> sum_;
};

template <Summable T>
class HostSum final : public ErasedSum {
 public:
  HostSum(const Group& group, int leaves, std::span<const std::size_t> sizes, Label label)
      : sum_(std::make_shared<detail::TreeSumState<T>>(group, leaves, sizes, label)) {}

  void add(int leaf, std::span<const Input> tensors, Stream /*stream*/) override {
    sum_->add(leaf, typed<const T>(tensors), /*may_be_empty=*/true);
  }

  Work finish(std::span<const Output> totals, Stream /*stream*/, Mode mode) override {
    return sum_->finish(typed<T>(totals), mode);
  }

  Work finish_scatter(PendingWork& /*work*/, detail::Result shard, Mode mode) override {
    return sum_->finish_scatter(shard, mode);
  }

  void reset() noexcept override { sum_->reset(); }

 private:
  template <class Value>
  static std::vector<std::span<Value>> typed(const auto& tensors) {
    std::vector<std::span<Value>> spans;
    spans.reserve(tensors.size());
    for (const auto& [data, elements] : tensors) {
      spans.emplace_back(static_cast<Value*>(data), data != nullptr ? elements : 0);
    }
    return spans;
  }

  std::shared_ptr<detail::TreeSumState<T>> sum_;
};

class AnySum {
 public:
  AnySum(const Group& group, int leaves, const std::vector<std::size_t>& sizes,
         const std::string& dtype, bool on_gpus, const std::string& name)
      : sizes_(sizes), dtype_(summable_named(dtype)), memory_(memory_of(group, on_gpus)) {
    const GilReleased released;
    if (on_gpus) {
      sum_ = std::make_unique<GpuSum>(group, dtype_, leaves, sizes, name);
      return;
    }
    with_summable(dtype_, [&]<class T>(T /*type*/) {
      sum_ = std::make_unique<HostSum<T>>(group, leaves, sizes, name);
    });
  }

  /// None stands for zeros.
  void add(int leaf, const nb::list& tensors, Stream stream) {
    std::vector<Array> arrays;
    std::vector<Input> inputs;
    for (const nb::handle tensor : tensors) {
      const std::size_t size = inputs.size() < sizes_.size() ? sizes_[inputs.size()] : 0;
      if (tensor.is_none()) {
        inputs.push_back({nullptr, size});
        continue;
      }
      const Array& array = arrays.emplace_back(tensor, "a leaf", Access::read, memory_);
      array.require(dtype_);
      if (array.size() == 0 && size != 0) {
        fail_input("leaf {} has an empty array in place of {}; for zeros, pass None", leaf,
                   detail::counted(size, "element"));
      }
      inputs.push_back({array.data(), array.size()});
    }

    const auto lock = exclusive_use();
    const GilReleased released;
    sum_->add(leaf, inputs, stream);
  }

  PendingWork finish(const nb::list& totals, Stream stream, Mode mode) {
    PendingWork work;
    std::vector<Output> outputs;
    for (const nb::handle total : totals) {
      const Array& array = work.keep({total, "the total", Access::write, memory_});
      array.require(dtype_);
      outputs.push_back({array.data(), array.size()});
    }
    const auto lock = exclusive_use();
    work.start([&] { return sum_->finish(outputs, stream, mode); });
    return work;
  }

  PendingWork finish_scatter(Mode mode) {
    PendingWork work;
    const detail::Result shard = work.expect_rows(dlpack_float(dtype_), {}, size_of(dtype_));
    const auto lock = exclusive_use();
    work.start([&] { return sum_->finish_scatter(work, shard, mode); });
    return work;
  }

  void reset() {
    const auto lock = exclusive_use();
    sum_->reset();
  }

 private:
  std::unique_lock<std::mutex> exclusive_use() {
    std::unique_lock lock(in_use_, std::try_to_lock);
    if (!lock)
      detail::refuse_call("this TreeSum is in use by another thread; call it from one at a time");
    return lock;
  }

  std::vector<std::size_t> sizes_;
  DType dtype_;
  Memory memory_;
  std::unique_ptr<ErasedSum> sum_;
  std::mutex in_use_;
};

void allreduce_array(const Group& group, nb::handle values, bool on_gpus, Stream stream,
                     const std::string& name) {
  const Array array(values, "the array to sum", Access::write, memory_of(group, on_gpus));
  const GilReleased released;
  with_summable(array.dtype(), [&]<class T>(T /*type*/) {
    if (!on_gpus) return allreduce_sum(group, array.elements<T>(), name);
    const auto call = detail::DeviceCall::in_place(detail::DeviceKind::allreduce,
                                                   array.elements<T>(), handle_of(stream), 0);
    detail::on_device(group, call, name, Mode::blocking).wait();
  });
}

/// Doubles whose exact sum is that of the integers.
template <std::integral T>
std::vector<double> terms_of(const Array& array) {
  __extension__ using Wide = __int128;
  Wide rest = 0;
  for (const T value : std::span(static_cast<const T*>(array.data()), array.size())) rest += value;
  std::vector<double> terms;
  for (; rest != 0; rest -= static_cast<Wide>(terms.back()))
    terms.push_back(static_cast<double>(rest));
  return terms;
}

template <Summable T>
std::vector<float> widened(const Array& array) {
  std::vector<float> values(array.size());
  detail::widen(array.elements<T>().data(), values.data(), values.size());
  return values;
}

double exact_sum_of(const Group& group, nb::handle values, const std::string& name) {
  const Array array(values, "the array to sum", Access::read);
  const GilReleased released;
  const auto sum = [&](const auto& terms) { return exact_sum(group, terms, name); };
  switch (array.dtype()) {
    case DType::boolean:
    case DType::uint8:
      return sum(terms_of<std::uint8_t>(array));
    case DType::uint16:
      return sum(terms_of<std::uint16_t>(array));
    case DType::uint32:
      return sum(terms_of<std::uint32_t>(array));
    case DType::uint64:
      return sum(terms_of<std::uint64_t>(array));
    case DType::int8:
      return sum(terms_of<std::int8_t>(array));
    case DType::int16:
      return sum(terms_of<std::int16_t>(array));
    case DType::int32:
      return sum(terms_of<std::int32_t>(array));
    case DType::int64:
      return sum(terms_of<std::int64_t>(array));
    case DType::float16:
      return sum(widened<Float16>(array));
    case DType::bfloat16:
      return sum(widened<BFloat16>(array));
    case DType::float32:
      return sum(array.elements<float>());
    default:
      return sum(array.elements<double>());
  }
}

/// If not, the group's first rank says why.
bool can_use_gpu(const Group& group) {
  detail::refuse_in_child("an operation on device memory");
  const std::string obstacle = detail::device::gpu_obstacle(Context(group.job()));
  if (!obstacle.empty() && group.rank() == 0)
    detail::device::warn_of_host_route(group.job(), detail::with_own_name(obstacle));
  return obstacle.empty();
}

}  // namespace

void bind_sums(nb::module_& module) {
  module.def("built_with_cuda", detail::device::built_with_cuda);
  module.def("suggest_nccl",
             [](const nb::bytes& path) { detail::device::suggest_nccl(path.c_str()); });
  module.def("can_use_gpu", can_use_gpu, WithoutGil());
  module.def("leaves_of", [](const Group& group, int leaves) {
    const LeafRange own = leaves_of(group, leaves);
    return std::pair(*own.begin(), *own.end());
  });
  nb::class_<AnySum>(module, "TreeSum")
      .def(nb::init<const Group&, int, const std::vector<std::size_t>&, const std::string&, bool,
                    const std::string&>())
      .def("add", &AnySum::add, nb::arg("leaf"), nb::arg("tensors"), nb::arg("stream").none())
      .def("finish", &AnySum::finish, nb::arg("totals"), nb::arg("stream").none(), nb::arg("mode"))
      .def("finish_scatter", &AnySum::finish_scatter)
      .def("reset", &AnySum::reset);
  module.def("allreduce_sum", allreduce_array, nb::arg("group"), nb::arg("values"),
             nb::arg("on_gpus"), nb::arg("stream").none(), nb::arg("name"));
  module.def("exact_sum", exact_sum_of);
}

}  // namespace distinit::python
