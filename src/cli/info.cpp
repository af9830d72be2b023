// `distinit info`: starts a job, and prints what each rank was given.

#include "cli/commands.hpp"
#include "cli/output.hpp"
#include "cli/placement.hpp"
#include "collective/job.hpp"
#include "facts/topology.hpp"
#include "runtime/exchange.hpp"

namespace distinit::cli {
namespace {

class InfoCommand : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"--json", &json_, "Print one JSON document, with each rank's facts"}};
  }

  int run(const Invocation& invocation) override {
    const Context& dist = dist_init(invocation.flags, {});
    // `plan --facts` reads this JSON, and needs each host's topology to bind cores and to draw.
    std::optional<detail::Topology>& topology = dist.job().facts.topology;
    if (json_ && dist.local_rank() == 0 && !topology) {
      topology = detail::read_topology(detail::read_environment());
    }
    const Placement placement = detail::gather_placement(dist);
    if (dist.rank() != 0) return exit_ok;
    print_result(json_ ? placement_json(placement) : placement_table(placement));
    return exit_ok;
  }

 private:
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> make_info_command() { return std::make_unique<InfoCommand>(); }

}  // namespace distinit::cli
