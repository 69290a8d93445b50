"""What several families demand of the values in their tensors.

A kernel reports a bad value by its name here, as `Demand::NAME`. Each text starts with the argument's name.
"""

DEMANDS = {
    "page_table": "page_table must name pages of the cache",
    "kv_lens": "kv_lens must fit the request's room for keys",
    "kv_starts": "kv_starts must lie within the request's room for keys",
    "q_lens": "q_lens must not exceed the request's query rows",
    "cu_seqlens_q": "cu_seqlens_q must give each request rows of its own, within the tensor",
    "cu_seqlens_k": "cu_seqlens_k must give each request rows of its own, within the tensor",
    "slot_mapping": "slot_mapping must name slots of the cache",
    "positions": "positions must name rows of the RoPE tables",
    "q_scale": "q_scale must be positive and finite",
    "k_scale": "k_scale must be positive and finite",
    "v_scale": "v_scale must be positive and finite",
    "out_scale": "out_scale must be positive and finite",
}
