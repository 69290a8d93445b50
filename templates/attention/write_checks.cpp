#include "attention/write_checks.h"

#include "host/checks/overlap.h"
#include "host/kernel.h"

namespace attngen::attention {
namespace {

using Params = attngen_attention_params;

struct Field {
  const char* name;
  attngen_tensor Params::* view;
};

constexpr int kOutputs = 5;  // which come first
constexpr Field kFields[] = {{"out", &Params::out},
                             {"lse", &Params::lse},
                             {"stats", &Params::stats},
                             {"out_block_scales", &Params::out_block_scales},
                             {"skip_counts", &Params::skip_counts},
                             {"cu_seqlens_q", &Params::cu_seqlens_q},
                             {"cu_seqlens_k", &Params::cu_seqlens_k},
                             {"q_lens", &Params::q_lens},
                             {"kv_starts", &Params::kv_starts},
                             {"kv_lens", &Params::kv_lens},
                             {"page_table", &Params::page_table},
                             {"alibi_slopes", &Params::alibi_slopes},
                             {"sinks", &Params::sinks},
                             {"q_scale", &Params::q_scale},
                             {"k_scale", &Params::k_scale},
                             {"v_scale", &Params::v_scale},
                             {"k_block_scales", &Params::k_block_scales},
                             {"v_block_scales", &Params::v_block_scales},
                             {"out_scale", &Params::out_scale},
                             {"tree_mask", &Params::tree_mask},
                             {"cache_indirection", &Params::cache_indirection},
                             {"key_ranges", &Params::key_ranges},
                             {"mask.blocks", &Params::mask_blocks},
                             {"mask.bits", &Params::mask_bits},
                             {"bias", &Params::bias},
                             {"distance_bias", &Params::distance_bias},
                             {"key_blocks", &Params::key_blocks},
                             {"query_key_blocks", &Params::query_key_blocks},
                             {"sage.q", &Params::q_token_scales},
                             {"sage.k", &Params::k_token_scales},
                             {"sage.v", &Params::v_channel_scales}};

}  // namespace

void check_writes(const Params& params, const TensorReader& read, const Tensor& q, const Tensor& k,
                  const Tensor& v, const Problem& problem) {
  const auto is_given = [&](const Field* field) { return (params.*field->view).dtype != ATTNGEN_ABSENT; };
  for (const Field* output = kFields; output != kFields + kOutputs; ++output) {
    if (!is_given(output)) continue;
    const Tensor written = read.required(output->name, params.*output->view);
    // A row of q is read before its own result is written, unless a second slice of V needs it again.
    const bool is_in_place =
        output->view == &Params::out && problem.head_dim.v <= kSliceChannels && is_same_view(written, q);
    if (!is_in_place) require_apart(written, q);
    require_apart(written, k, v);
    for (const Field* other = output + 1; other != std::end(kFields); ++other)
      if (is_given(other)) require_apart(written, read.required(other->name, params.*other->view));
  }
}

}  // namespace attngen::attention
