# The size of each C struct in 0.2.0, and the offsets of its fields. Programs that were compiled then rely on them.
attngen_tensor: {sizeof: 112, data: 0, dtype: 8, ndim: 12, shape: 16, strides: 64}
attngen_call: {sizeof: 64, size: 0, stream: 8, device: 16, backend: 20, workspace: 24, workspace_bytes: 32,
  sm: 40, needs_planned_workspace: 48, defers_bad_values: 56, checks_only: 60}
attngen_plan: {sizeof: 96, size: 0, workspace_bytes: 8, kernel_count: 16, kernels: 24, note: 88}
attngen_bad_value: {sizeof: 48, operation: 0, argument: 8, message: 16, request: 24, is_real: 28, integer: 32,
  real: 40}
attngen_variant: {sizeof: 56, size: 0, name: 8, arrays: 16, ints: 24, floats: 32, array_count: 40,
  int_count: 44, float_count: 48}
attngen_attention_params: {sizeof: 3944, size: 0, q: 8, k: 120, v: 232, out: 344, lse: 456, stats: 568,
  cu_seqlens_q: 680, cu_seqlens_k: 792, q_lens: 904, kv_starts: 1016, kv_lens: 1128, page_table: 1240,
  max_seqlen_q: 1352, layout: 1356, scale: 1360, softcap: 1364, causal: 1368, has_window_left: 1372,
  window_left: 1376, has_window_right: 1380, window_right: 1384, alibi_slopes: 1392, sinks: 1504,
  batch_invariant: 1616, k_scale: 1624, v_scale: 1736, k_block_scales: 1848, v_block_scales: 1960,
  out_scale: 2072, out_block_scales: 2184, tree_mask: 2296, cache_indirection: 2408, kept_tokens: 2520,
  ring_size: 2524, chunk_size: 2528, key_ranges: 2536, mask_blocks: 2648, mask_block_tokens: 2760,
  mask_block_keys: 2764, mask_bits: 2768, bias: 2880, distance_bias: 2992, key_blocks: 3104,
  query_key_blocks: 3216, key_block_size: 3328, variant: 3336, q_scale: 3344, q_token_scales: 3456,
  k_token_scales: 3568, v_channel_scales: 3680, q_token_block: 3792, k_token_block: 3796, fast_fp8: 3800,
  skip_prefill_factor: 3804, skip_decode_factor: 3808, skip_counts: 3816, mask_keys: 3928,
  clears_unused_out: 3932, clears_unused_softmax: 3936}
attngen_append_kv_params: {sizeof: 2168, size: 0, k: 8, v: 120, k_cache: 232, v_cache: 344, page_table: 456,
  kv_lens: 568, slot_mapping: 680, cu_seqlens_q: 792, q_lens: 904, kv_starts: 1016, kept_tokens: 1128,
  ring_size: 1132, k_scale: 1136, v_scale: 1248, k_block_scales: 1360, v_block_scales: 1472, q: 1584,
  q_out: 1696, rope_cos: 1808, rope_sin: 1920, rope_interleaved: 2032, positions: 2040, mrope_sections: 2152,
  mrope_interleaved: 2164}
attngen_rotate_params: {sizeof: 592, size: 0, x: 8, out: 120, rope_cos: 232, rope_sin: 344,
  rope_interleaved: 456, positions: 464, mrope_sections: 576, mrope_interleaved: 588}
attngen_move_kv_params: {sizeof: 480, size: 0, caches: 8, count: 16, page_table: 24, prefix_lens: 136,
  accepted: 248, kv_starts: 360, kept_tokens: 472, ring_size: 476}
attngen_compact_kv_params: {sizeof: 360, size: 0, caches: 8, count: 16, page_table: 24, chosen: 136,
  kv_starts: 248}
attngen_merge_params: {sizeof: 256, size: 0, outs: 8, softmaxes: 16, count: 24, stacked: 28, out: 32,
  softmax_out: 144}
attngen_sequences: {sizeof: 448, tokens: 0, lengths: 112, cum_log_probs: 224, log_probs: 336}
attngen_beam_state: {sizeof: 1568, beams: 0, prompt_lengths: 448, pad_tokens: 560, length_penalty: 672,
  hypotheses: 784, hypothesis_scores: 1232, hypothesis_counts: 1344, done: 1456}
attngen_beam_step_params: {sizeof: 3392, size: 0, logits: 8, slots: 120, out: 232, parents: 344, state: 456,
  finished: 2024, end_tokens: 2136, stop_words: 2248, max_lengths: 2360, diversity_rate: 2472,
  early_stopping: 2584, keep_scale: 2696, cache_indirection: 2704, next_cache_indirection: 2816,
  kept_tokens: 2928, ring_size: 2932, trtllm_rules: 2936, worst_scores: 2944, tree_tokens: 3056,
  tree_parents: 3168, tree_log_probs: 3280}
attngen_gather_beams_params: {sizeof: 2248, size: 0, state: 8, out: 1576, scores: 2024, finished: 2136}
attngen_trace_beams_params: {sizeof: 792, size: 0, tree_tokens: 8, tree_parents: 120, lengths: 232,
  tokens: 344, tree_log_probs: 456, log_probs: 568, finished: 680}
attngen_collect_words_params: {sizeof: 456, size: 0, addresses: 8, widths: 120, out: 232, finished: 344}
attngen_fill_params: {sizeof: 368, size: 0, buffer: 8, slots: 120, values: 232, value: 344,
  element_bytes: 360}
attngen_gather_batch_params: {sizeof: 360, size: 0, buffer: 8, slots: 120, out: 232, element_bytes: 344,
  zeroes_skipped: 352}
attngen_copy_batch_params: {sizeof: 576, size: 0, source: 8, target: 120, source_offsets: 232,
  target_offsets: 344, sizes: 456, element_bytes: 568}
attngen_tile_beams_params: {sizeof: 248, size: 0, rows: 8, out: 120, beams: 232, first_beam_only: 236,
  element_bytes: 240}
attngen_merge_logits_params: {sizeof: 144, size: 0, out: 8, fragments: 120, count: 128, first_slot: 132,
  first_step: 136, element_bytes: 140}
attngen_requests: {sizeof: 1472, size: 0, tokens: 8, lengths: 120, prompt_lengths: 232, slots: 344,
  embedding_bias: 456, temperature: 568, repetition_penalty: 680, presence_penalty: 792,
  frequency_penalty: 904, min_new_tokens: 1016, end_tokens: 1128, no_repeat_ngram_size: 1240, bad_words: 1352,
  allows_virtual_tokens: 1464}
attngen_process_logits_params: {sizeof: 360, size: 0, logits: 8, out: 120, requests: 232,
  rows_per_setting: 240, finished: 248}
attngen_decoder_step_params: {sizeof: 1712, size: 0, logits: 8, out: 120, finished: 232, requests: 344,
  vocab_size: 352, pad_token: 356, top_k: 360, top_p: 472, min_p: 584, seed: 696, current_top_p: 808,
  top_p_decay: 920, top_p_floor: 1032, top_p_reset_token: 1144, stop_words: 1256, max_lengths: 1368,
  log_probs: 1480, cum_log_probs: 1592, drop_end_token: 1704}
attngen_gapped_gemm_params: {sizeof: 592, size: 0, a: 8, a_scales: 120, b: 232, b_scales: 344, out: 456,
  left: 568, gap: 576, right: 584}
attngen_indexer_logits_params: {sizeof: 1488, size: 0, q: 8, q_scales: 120, weights: 232, out: 344,
  clean: 456, k: 464, k_scales: 576, starts: 688, ends: 800, compressed: 912, cache: 920, page_table: 1032,
  kv_lens: 1144, indices: 1256, schedule: 1368, whole_ranges: 1480, first_request: 1484}
attngen_indexer_schedule_params: {sizeof: 352, size: 0, kv_lens: 8, indices: 120, out: 232, next_n: 344}
attngen_indexer_quantize_params: {sizeof: 344, size: 0, x: 8, values: 120, scales: 232}
attngen_indexer_append_params: {sizeof: 680, size: 0, k: 8, cache: 120, page_table: 232, kv_lens: 344,
  slot_mapping: 456, cu_seqlens_q: 568}
attngen_indexer_gather_params: {sizeof: 568, size: 0, cache: 8, page_table: 120, cu_seqlens_k: 232,
  values: 344, scales: 456}
attngen_mla_params: {sizeof: 2064, size: 0, q: 8, q_rope: 120, cache: 232, cache_rope: 344, out: 456,
  lse: 568, stats: 680, scale: 792, cache_scale: 800, sinks: 912, softmax_omits_sinks: 1024, page_table: 1032,
  kv_lens: 1144, causal: 1256, schedule: 1264, cu_seqlens_q: 1376, max_seqlen_q: 1488, indices: 1496,
  counts: 1608, extra_cache: 1720, extra_indices: 1832, extra_counts: 1944, clears_out: 2056,
  clears_softmax: 2060}
attngen_mla_schedule_params: {sizeof: 232, size: 0, kv_lens: 8, schedule: 120}
attngen_mla_append_params: {sizeof: 1696, size: 0, latent: 8, k_pe: 120, cache: 232, page_table: 344,
  kv_lens: 456, slot_mapping: 568, cu_seqlens_q: 680, q_lens: 792, cache_scale: 904, q_pe: 1016,
  q_pe_out: 1128, k_pe_out: 1240, rope_cos: 1352, rope_sin: 1464, rope_interleaved: 1576, positions: 1584}
attngen_mla_load_params: {sizeof: 688, size: 0, cache: 8, page_table: 120, kv_lens: 232, cache_scale: 344,
  start: 456, out: 464, cu_seqlens: 576}
attngen_mla_prefix_params: {sizeof: 584, size: 0, kv_lens: 8, cu_seqlens_q: 120, latent: 232, k: 344,
  capacity: 456, max_prefix_tokens: 460, covered: 464, prefix_lens: 472}
attngen_sage_quantize_params: {sizeof: 1592, size: 0, q: 8, k: 120, v: 232, q_out: 344, k_out: 456,
  v_out: 568, q_token_scales: 680, k_token_scales: 792, v_channel_scales: 904, q_token_block: 1016,
  k_token_block: 1020, smooth_k: 1024, cu_seqlens_q: 1032, cu_seqlens_k: 1144, q_lens: 1256, kv_starts: 1368,
  kv_lens: 1480}
attngen_sample_params: {sizeof: 1048, size: 0, logits: 8, out: 120, log_probs: 232, temperature: 344,
  top_k: 348, top_p: 352, min_p: 356, seed: 360, offset: 368, row_temperature: 376, row_top_k: 488,
  row_top_p: 600, row_min_p: 712, row_seed: 824, row_offset: 936}
attngen_topk_params: {sizeof: 816, size: 0, scores: 8, out: 120, counts: 232, starts: 344, ends: 456,
  page_table: 568, sequences: 680, page_size: 792, compressed: 796, relative: 800, first_request: 808}
