// The Python bindings of TreeSum, ShardedSum, allreduce_sum and exact_sum.

#include <distinit/sum.hpp>
#include <mutex>

#include "device/sharded_sum.hpp"
#include "device/tree_sum.hpp"
#include "python/work.hpp"
#include "reduce/host_tree_sum.hpp"
#include "reduce/summable.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace distinit::python {
namespace {

using detail::fail_input;
using detail::Mode;
using detail::with_summable;

/// The memory of an array, in the form that `AnyTreeSum` takes. An empty view means zeros.
struct ArrayView {
  void* start = nullptr;
  std::size_t elements = 0;

  [[nodiscard]] void* data() const { return start; }
  [[nodiscard]] std::size_t size() const { return elements; }
};

/// The core of `distinit.TreeSum`. It converts Python's arrays, releases the GIL while the sum
/// works, and keeps a second thread out meanwhile.
class PythonTreeSum {
 public:
  PythonTreeSum(const Group& group, int leaves, const std::vector<std::size_t>& sizes,
                const std::string& dtype, bool on_gpus, const std::string& name)
      : sizes_(sizes), dtype_(summable_named(dtype)), memory_(memory_of(group, on_gpus)) {
    const GilReleased released;
    if (on_gpus) {
      sum_ = on_gpus_ =
          std::make_shared<detail::device::TreeSum>(group, dtype_, leaves, sizes, name);
    } else {
      sum_ = on_host_ = std::make_shared<detail::HostTreeSum>(group, dtype_, leaves, sizes, name);
    }
  }

  /// None in `tensors` means zeros.
  void add(int leaf, const nb::list& tensors, Stream stream) {
    std::vector<Array> arrays;
    std::vector<ArrayView> views;
    for (const nb::handle tensor : tensors) {
      if (tensor.is_none()) {
        views.emplace_back();
        continue;
      }
      const Array& array = arrays.emplace_back(tensor, "a leaf", Access::read, memory_);
      array.require(dtype_);
      const std::size_t expected = views.size() < sizes_.size() ? sizes_[views.size()] : 0;
      if (array.size() == 0 && expected != 0) {
        fail_input("leaf {} has an empty array in place of {}; for zeros, pass None", leaf,
                   detail::counted(expected, "element"));
      }
      views.push_back({array.data(), array.size()});
    }

    const auto lock = exclusive_use();
    const GilReleased released;
    sum_->add(leaf, views, /*may_be_empty=*/true, handle_of(stream));
    // Without a stream to order its later writes, the caller may reuse the arrays at once.
    if (on_gpus_ && !stream) on_gpus_->wait_for_leaves();
  }

  PendingWork finish(const nb::list& totals, Stream stream, Mode mode) {
    PendingWork work;
    std::vector<ArrayView> views;
    for (const nb::handle total : totals) {
      const Array& array = work.keep({total, "the total", Access::write, memory_});
      array.require(dtype_);
      views.push_back({array.data(), array.size()});
    }
    const auto lock = exclusive_use();
    work.start([&] { return sum_->finish(views, mode, handle_of(stream)); });
    return work;
  }

  PendingWork finish_scatter(Mode mode) {
    PendingWork work;
    const detail::Result shard = work.expect_rows(dlpack_float(dtype_), {}, size_of(dtype_));
    const auto lock = exclusive_use();
    work.start([&] {
      return on_gpus_ ? on_gpus_->finish_scatter(work.device_result(), /*stream=*/nullptr, mode)
                      : on_host_->finish_scatter(shard, mode);
    });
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
  /// One of these two is set, and `sum_` points to the same object.
  std::shared_ptr<detail::HostTreeSum> on_host_;
  std::shared_ptr<detail::device::TreeSum> on_gpus_;
  std::shared_ptr<detail::AnyTreeSum> sum_;
  std::mutex in_use_;
};

/// A `ShardedSum` of Python's arrays.
class PythonShardedSum {
 public:
  /// The sum runs on GPUs if it has `allocate`, which returns a tensor with a number of bytes.
  PythonShardedSum(const Group& group, int leaves, std::size_t elements, const std::string& dtype,
                   nb::object allocate, const std::string& name)
      : dtype_(summable_named(dtype)),
        memory_(memory_of(group, !allocate.is_none())),
        allocate_(std::move(allocate)) {
    if (allocate_.is_none()) {
      sum_ = std::make_shared<detail::AnyShardedSum>(group, dtype_, leaves, elements, name);
      return;
    }
    sum_ = std::make_shared<detail::device::ShardedSum>(
        group, dtype_, leaves, elements, name,
        [allocator = nb::handle(allocate_)](std::size_t bytes) {
          const nb::gil_scoped_acquire gil;
          return memory_of_array(allocator(bytes));
        });
  }

  /// None for `values` means zeros.
  void add_round(int round, nb::handle values, nb::handle shard, Stream stream) {
    std::optional<Array> leaf;
    if (!values.is_none()) leaf.emplace(values, "a leaf", Access::read, memory_).require(dtype_);
    const Array total(shard, "the shard", Access::write, memory_);
    total.require(detail::wide_type_of(dtype_));
    const detail::Values own = leaf ? leaf->values() : detail::Values{.dtype = dtype_};
    const GilReleased released;
    sum_->add_round(round, own, total.values(), handle_of(stream));
  }

 private:
  DType dtype_;
  Memory memory_;
  nb::object allocate_;
  std::shared_ptr<detail::AnyShardedSum> sum_;
};

void allreduce_array(const Group& group, nb::handle values, bool on_gpus, Stream stream,
                     const std::string& name) {
  const Array array(values, "the array to sum", Access::write, memory_of(group, on_gpus));
  const GilReleased released;
  with_summable(array.dtype(), [&]<class T>(T /*type*/) {
    if (!on_gpus) return allreduce_sum(group, array.elements<T>(), name);
    const auto call = detail::DeviceCall::in_place(
        detail::DeviceKind::allreduce, array.elements<T>(), handle_of(stream), /*peer=*/0);
    detail::on_device(group, call, name, Mode::blocking).wait();
  });
}

/// Returns a few doubles whose exact sum equals the sum of the array's integers.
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

std::vector<float> widened(const Array& array) {
  std::vector<float> values(array.size());
  detail::Reduction(array.dtype(), Op::sum)
      .widen(array.bytes().data(), reinterpret_cast<std::byte*>(values.data()), values.size());
  return values;
}

double exact_sum_of(const Group& group, nb::handle values, const std::string& name) {
  const Array array(values, "the array to sum", Access::read);
  const GilReleased released;
  const auto sum = [&](const auto& terms) { return exact_sum(group, terms, name); };
  return detail::with_reduced_type(array.dtype(), [&]<class T>(T /*type*/) {
    if constexpr (std::integral<T>) {
      return sum(terms_of<T>(array));
    } else if constexpr (std::floating_point<T>) {
      return sum(array.elements<T>());
    } else {
      return sum(widened(array));
    }
  });
}

/// Whether this rank can work on its GPU. If the group's rank 0 cannot, it warns with the reason.
bool can_use_gpu(const Group& group) {
  detail::refuse_in_child("an operation on device memory");
  const std::string reason = detail::device::gpu_fallback_reason(Context(group.job()));
  if (!reason.empty() && group.rank() == 0)
    detail::device::warn_of_host_route(group.job(), detail::with_own_name(reason));
  return reason.empty();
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
  nb::class_<PythonTreeSum>(module, "TreeSum")
      .def(nb::init<const Group&, int, const std::vector<std::size_t>&, const std::string&, bool,
                    const std::string&>())
      .def("add", &PythonTreeSum::add, nb::arg("leaf"), nb::arg("tensors"),
           nb::arg("stream").none())
      .def("finish", &PythonTreeSum::finish, nb::arg("totals"), nb::arg("stream").none(),
           nb::arg("mode"))
      .def("finish_scatter", &PythonTreeSum::finish_scatter)
      .def("reset", &PythonTreeSum::reset);
  nb::class_<PythonShardedSum>(module, "ShardedSum")
      .def(nb::init<const Group&, int, std::size_t, const std::string&, nb::object,
                    const std::string&>(),
           nb::arg("group"), nb::arg("leaves"), nb::arg("elements"), nb::arg("dtype"),
           nb::arg("allocate").none(), nb::arg("name"))
      .def("add_round", &PythonShardedSum::add_round, nb::arg("round"), nb::arg("values").none(),
           nb::arg("shard"), nb::arg("stream").none());
  module.def("allreduce_sum", allreduce_array, nb::arg("group"), nb::arg("values"),
             nb::arg("on_gpus"), nb::arg("stream").none(), nb::arg("name"));
  module.def("exact_sum", exact_sum_of);
}

}  // namespace distinit::python
