"""What attention's kernels demand of the values in their tensors, beyond the shared demands."""

DEMANDS = {
    "beam": "cache_indirection must name beams of the request",
    "beam_slot": "cache_indirection must have a column for each slot in use",
    "ring_queries": "ring_size must hold the kept tokens, the window and the request's number of queries",
    "invariant_queries": "max_seqlen_q must reach the request's number of queries under batch_invariant",
    "mask_queries": "mask must cover the request's number of queries",
    "mask_keys": "mask must cover the request's number of keys",
    "mask_block": "mask.blocks must hold 0, 1 or 2",
    "bias_queries": "bias must cover the request's number of queries",
    "bias_keys": "bias must cover the request's number of keys",
    "variant_keys": "variant must have arrays that cover the request's number of keys",
    "key_blocks": "key_blocks must not list a block twice",
    "query_key_blocks": "query_key_blocks must not list a block twice",
    "sage_q": "sage.q must be positive",
}
