"""What the back end takes for granted of vLLM, beyond the names that it imports."""

from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl, MLACommonMetadataBuilder
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.worker.workspace import WorkspaceManager

from attngen.integrations._serving.interface import require_members, require_parameters


def check() -> None:
    require_parameters(
        AttentionImpl.__init__,
        "num_heads head_size scale num_kv_heads alibi_slopes sliding_window kv_cache_dtype logits_soft_cap "
        "attn_type kv_sharing_target_layer_name",
    )
    require_parameters(
        AttentionImpl.forward,
        "layer query key value kv_cache attn_metadata output output_scale output_block_scale",
    )
    require_parameters(AttentionMetadataBuilder.__init__, "kv_cache_spec layer_names vllm_config device")
    require_parameters(AttentionMetadataBuilder.build, "common_prefix_len common_attn_metadata fast_build")
    require_parameters(AttentionMetadataBuilder.build_for_cudagraph_capture, "common_attn_metadata")
    require_members(AttentionBackend, "forward_includes_kv_cache_update full_cls_name validate_configuration")
    require_members(
        CommonAttentionMetadata,
        "num_actual_tokens max_query_len max_seq_len query_start_loc query_start_loc_cpu seq_lens "
        "seq_lens_cpu_upper_bound block_table_tensor slot_mapping causal mm_req_doc_ranges",
    )
    require_members(WorkspaceManager, "get_simultaneous reserve_ubatch_workspaces")
    require_members(MLACommonImpl, "reserve_workspace")
    require_parameters(MLACommonImpl.forward_mqa, "q kv_c_and_k_pe_cache attn_metadata layer")
    require_parameters(
        MLACommonImpl.forward_mha,
        "q kv_c_normed k_pe kv_c_and_k_pe_cache attn_metadata k_scale output output_scale",
    )
    require_parameters(
        MLACommonImpl.do_kv_cache_update,
        "kv_c_normed k_pe kv_cache slot_mapping kv_cache_dtype k_scale skip_scale",
    )
    require_members(MLACommonMetadataBuilder, "_build_decode query_len_support")
    require_parameters(
        MMEncoderAttention.forward_cuda, "query key value cu_seqlens max_seqlen sequence_lengths"
    )
