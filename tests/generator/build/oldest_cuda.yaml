# One kernel of each family and back end. Code for SM90 has clusters and dependent launches; that for SM86 has not.
version: 1

prefill:
  - matrix: {sm: 86, dtype: bf16, head_dim: 64, kv_dtype: nvfp4, bias: true}
  - matrix: {sm: 90, dtype: fp8, head_dim: 64, layout: separate_q_k_v}
  - matrix: {sm: 90, dtype: fp16, head_dim: 64, layout: q_paged_kv}
decode: {matrix: {sm: 90, dtype: fp16, head_dim: 64, kv_dtype: fp8, rows: 16}}
backward: {matrix: {sm: [86, 90], dtype: fp16, head_dim: 64}}
bias_gradients: {matrix: {sm: 86, dtype: fp16}}
merge_gradients: {matrix: {sm: 86}}
agenda: {matrix: {sm: 90}}
shared_prefixes: {matrix: {sm: 86}}
query_lists: {matrix: {sm: [86, 90], dtype: fp16}}
append_kv: {matrix: {sm: 86, dtype: bf16}}
merge: {matrix: {sm: 86}}
move_kv: {matrix: {sm: 86}}
sage_quantize: {matrix: {sm: 90}}

mla: {matrix: {sm: [86, 90], dtype: bf16, latent_dim: 256}}
mla_schedule: {matrix: {sm: 86}}
mla_cache: {matrix: {sm: 90, dtype: bf16}}
indexer: {matrix: {sm: [86, 90], format: fp4}}
index_cache: {matrix: {sm: 86}}
topk: {matrix: {sm: [86, 90]}}
compress_kv: {matrix: {sm: 86}}
gapped_gemm: {matrix: {sm: [86, 90]}}

linear:
  - matrix: {sm: 86, dtype: fp16, mixer: gdn}
  - matrix: {sm: 90, dtype: bf16, mixer: kda}
linear_step: {matrix: {sm: 90}}
causal_conv: {matrix: {sm: 86}}
gated_norm: {matrix: {sm: 86}}

sample: {matrix: {sm: 86}}
decoder: {matrix: {sm: 90}}
beam_search: {matrix: {sm: 86}}
buffers: {matrix: {sm: 86}}
