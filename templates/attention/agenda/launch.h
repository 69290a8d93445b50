#pragma once

#include <optional>

#include "attention/agenda/params.h"
#include "attention/decode/launch.h"
#include "attention/prefill/launch.h"
#include "attention/workspace.h"

namespace attngen::agenda {

// A prefill over a paged cache that is planned on the device. Its launches are
//
//   planner, prefill, [stage, prefill over the staged keys]..., (the rival, the last prefill again), combine
//
// Each starts while the one before it runs, and waits for that to end. Only those in round brackets
// wait as late as they can.
class Launch {
 public:
  // Whether the library has the kernels for that, and the planner room for the batch.
  static bool is_possible(const Problem& problem, const prefill::Launch& direct, const Target& target);

  // `kept_tiles`, unless 0, bounds the tiles of a prefill that leaves all its results to `combine`.
  Launch(const Problem& problem, const prefill::Launch& direct, const std::optional<prefill::Launch>& staged,
         const Target& target, attention::WorkspaceLayout& layout, int kept_tiles = 0);

  const Kernel& kernel() const { return kernel_; }
  const prefill::Launch& direct() const { return direct_; }
  const std::optional<prefill::Launch>& staged() const { return staged_; }
  // Whether a decode kernel could take the multiprocessors that the last prefill leaves.
  bool can_share_the_card() const { return direct_.kernel().backend == Backend::hopper; }

  // Gives where `rival`, unless null, will find its share of the card. It must be launched after `attend`.
  const int* plan(const Problem& problem, const decode::Launch* rival, const shared::Member* members,
                  const Call& call) const;
  // If its results are kept, it must follow a kernel that has waited for the planner, and does not wait
  // itself.
  void attend(const Problem& problem, const Call& call) const;
  // Launches the last prefill again, to take over the rival's multiprocessors if that ends first.
  void relieve_the_rival(const Problem& problem, const Call& call) const;
  void combine(const Problem& problem, const shared::Joining& joining, const Call& call) const;

 private:
  void reserve_results(attention::WorkspaceLayout& layout, int kept_tiles);
  void reserve_staging(const Problem& problem, const Target& target, attention::WorkspaceLayout& layout);
  Rival rival_of(const decode::Launch& rival, const Problem& problem, const shared::Member* members,
                 const Call& call) const;
  Agenda* agenda_of(int pass, const Call& call) const;
  Problem staged_problem(const Problem& problem, const Call& call) const;
  void run_staged_passes(const Problem& problem, const Call& call) const;

  const Kernel& kernel_;
  prefill::Launch direct_;
  std::optional<prefill::Launch> staged_;
  Staging staging_{};
  bool keeps_parts_, relieves_the_rival_;
  int most_results_ = 0, all_results_ = 0;  // of split tiles, and with the kept ones
  int result_rows_ = 0, result_channels_ = 0;
  size_t agenda_bytes_;

  attention::Reserved<char> agendas_, staged_k_, staged_v_;
  attention::Reserved<int> split_count_;
  attention::Reserved<int> teams_;
  attention::Reserved<prefill::SplitTile> splits_;
  attention::Reserved<float> results_, carried_, late_carried_;
};

}  // namespace attngen::agenda
