"""What MLA's kernels demand of the values in their tensors, beyond the shared demands."""

DEMANDS = {
    "mla_cache_scale": "cache_scale must be positive and finite",
    "mla_counts": "counts must not exceed the length of a row of indices",
    "mla_extra_counts": "extra_counts must not exceed the length of a row of extra_indices",
    "mla_longest": "longest must be at least the length of each range",
    "mla_bounds": "bounds must end within a row of the ranges' page table",
    "mla_sequences": "sequences must name rows of the ranges' page tables",
    "mla_max_seqlen_q": "max_seqlen_q must be at least the request's number of queries",
    "mla_new_tokens": "kv_lens must count the request's new tokens",
    "mla_max_prefix_tokens": "max_prefix_tokens must be at least the sum of the prefixes' lengths",
}
