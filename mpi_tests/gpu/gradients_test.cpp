// The sum behind both GradientSums, on GPUs, with a made-up backward pass.

#include <list>
#include <numeric>
#include <random>
#include <thread>

#include "gpu/gpu_job.hpp"
#include "gradients/gradient_reducer.hpp"
#include "reduce/summable.hpp"
#include "support/catch.hpp"
#include "support/reducer_steps.hpp"

namespace distinit::test {
namespace {

const std::vector<detail::GradientForm> model_forms{
    {DType::float32, 700}, {DType::bfloat16, 1301}, {DType::float32, 1},   {DType::float64, 333},
    {DType::float32, 0},   {DType::float16, 900},   {DType::bfloat16, 64}, {DType::float32, 2000}};

Bytes gradient_of(int step, int leaf, std::size_t index) {
  const auto [dtype, elements] = model_forms[index];
  return detail::with_summable(dtype, [&, count = elements]<class T>(T /*type*/) {
    return made_up_values<T>(std::size_t{100} * step + index, leaf, count);
  });
}

/// As a framework would: on several streams, in any order, and with writes after a gradient's hook.
class MadeUpFramework {
 public:
  MadeUpFramework(int leaves, bool overlap)
      : leaves_(leaves),
        reducer_(std::make_unique<detail::GradientReducer>(job(), leaves, overlap, "model")),
        random_(job().rank()) {}

  [[nodiscard]] detail::GradientReducer& reducer() { return *reducer_; }

  void begin() {
    gradients_.clear();
    reducer_->prepare(model_forms, [this](std::size_t bytes, bool /*for_totals*/) {
      // Its earlier owner is still at work on this stream.
      const auto memory =
          std::make_shared<DeviceArray<std::byte>>(job(), Bytes(bytes), streams_[0]);
      return std::shared_ptr<void>(memory, memory->span().data());
    });
    begin_together(*reducer_, streams_[0]);
  }

  void backward(int step, int leaf, bool edits) {
    const bool takes_offers = reducer_->begin_leaf(leaf);
    const Stream& main = streams_.at(random_() % streams_.size());
    std::vector<std::size_t> order(model_forms.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);

    std::vector<const void*> values(order.size());
    std::vector<std::pair<DeviceArray<std::byte>*, std::size_t>> edited;
    for (const std::size_t index : order) {
      const Stream& stream = streams_.at(random_() % streams_.size());
      const bool is_edited = edits && takes_offers && index % 3 == 0;
      auto& gradient =
          gradients_.emplace_back(job(), gradient_of(is_edited ? 77 : step, leaf, index), stream);
      values[index] = gradient.span().data();
      if (is_edited) edited.emplace_back(&gradient, index);
      if (takes_offers && (is_edited || random_() % 6 != 0))
        reducer_->offer(index, values[index], stream);
      if (random_() % 4 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    for (const Stream& stream : streams_) order_after(stream, main);
    for (const auto& [gradient, index] : edited) {
      gradient->write(gradient_of(step, leaf, index), main);
      for (const Stream& stream : streams_) order_after(main, stream);
    }
    reducer_->end_leaf(leaf, values, main);
  }

  void check_step(int step, bool edits = false) {
    CAPTURE(leaves_, step);
    begin();
    for (const int leaf : leaves_of(job(), leaves_)) backward(step, leaf, edits);
    const Stream& reader = streams_.at(random_() % streams_.size());
    const std::vector<std::shared_ptr<void>> totals = finish_together(*reducer_, reader);
    for (std::size_t index = 0; index < totals.size(); ++index) {
      const Bytes expected =
          detail::with_summable(model_forms[index].dtype, [&]<class T>(T /*type*/) {
            return reference_reduction<T>(Op::sum, std::size_t{100} * step + index, leaves_, 0,
                                          model_forms[index].elements);
          });
      Bytes total(expected.size());
      must(cudaMemcpyAsync(total.data(), totals[index].get(), total.size(), cudaMemcpyDefault,
                           reader));
      must(cudaStreamSynchronize(reader));
      CHECK((total == expected));
      CHECK(reinterpret_cast<std::uintptr_t>(totals[index].get()) % 256 == 0);
    }
  }

 private:
  static void order_after(cudaStream_t earlier, cudaStream_t later) {
    cudaEvent_t event = nullptr;
    must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    must(cudaEventRecord(event, earlier));
    must(cudaStreamWaitEvent(later, event, 0));
    must(cudaEventDestroy(event));
  }

  int leaves_;
  std::array<Stream, 3> streams_;
  std::unique_ptr<detail::GradientReducer> reducer_;
  std::list<DeviceArray<std::byte>> gradients_;
  std::mt19937 random_;
};

TEST_CASE("gradients on GPUs get the tree's bits, whenever they arrive") {
  const SmallPieces pieces;
  const bool overlap = GENERATE(true, false);
  for (const int leaves : {1, job().size(), 2 * job().size() + 3}) {
    MadeUpFramework framework(leaves, overlap);
    const bool uses_gpus = framework.reducer().choose_gpus("");
    REQUIRE(uses_gpus == has_nccl());
    if (!uses_gpus) return;
    framework.check_step(0);
    framework.check_step(1, /*edits=*/job().rank() == 0);
    framework.check_step(2, /*edits=*/true);
  }
}

TEST_CASE("a step on GPUs can be left, and one rank can send the next to the host") {
  const SmallPieces pieces;
  MadeUpFramework framework(job().size(), /*overlap=*/true);
  if (!framework.reducer().choose_gpus("")) return;
  framework.check_step(0);
  framework.begin();
  if (job().rank() == 0) framework.backward(9, 0, /*edits=*/false);
  framework.reducer().abandon();

  CHECK_FALSE(framework.reducer().choose_gpus(job().rank() == 0 ? "its model has moved" : ""));
  CHECK(framework.reducer().choose_gpus(""));
  framework.check_step(1);
}

}  // namespace
}  // namespace distinit::test
