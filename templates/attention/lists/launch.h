// The two ways in which prompts follow lists of key blocks. The decode kernel takes all other such calls.
#pragma once

#include <optional>

#include "attention/lists/params.h"
#include "attention/prefill/launch.h"
#include "attention/workspace.h"

namespace attngen::lists {

// Whether the call has lists that no prefill kernel of the library can follow.
bool are_left_to_decode(const Problem& problem, const Target& target);

// What a prefill kernel needs at the start of the workspace; 0 without lists.
size_t sorted_bytes(const Problem& problem);

// Sorts the lists into the workspace, and attends them.
void run_sorted(const prefill::Launch& prefill, const Problem& problem, const Call& call);

// For a list of each query. Its launches are: invert, and then attend and combine for each pass.
class InvertedLaunch {
 public:
  // Empty if the library lacks the kernel, or the decode kernel would be quicker.
  static std::optional<InvertedLaunch> plan(const Problem& problem, const Target& target);
  // The same call in smaller passes, if need be, and if they are still worth it.
  std::optional<InvertedLaunch> within(size_t bytes, const Problem& problem) const;

  const Kernel& kernel() const { return *kernel_; }
  size_t workspace_bytes() const { return workspace_.bytes(); }
  void run(const Problem& problem, const Call& call) const;

 private:
  InvertedLaunch(const Problem& problem, const Kernel& kernel, size_t result_bytes);
  bool pays(const Problem& problem) const;
  int windows() const { return inversion_.window_tokens.ceiling(inversion_.tokens); }

  const Kernel* kernel_;
  Inversion inversion_{};
  attention::WorkspaceLayout workspace_;
  size_t cleared_bytes_, result_bytes_;
  attention::Reserved<Tally> tallies_;
  attention::Reserved<int> owners_, entries_;
  attention::Reserved<Bucket> buckets_;
  attention::Reserved<float> totals_;
  attention::Reserved<char> means_;
};

}  // namespace attngen::lists
