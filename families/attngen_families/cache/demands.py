"""What the cache's kernels demand of the values in their tensors, beyond the shared demands."""

DEMANDS = {
    "kv_lens_in_rope": "kv_lens must not give positions past the RoPE tables",
    "prefix_lens": "prefix_lens must leave the drafts within the request's room for keys",
    "accepted": "accepted must name drafts within the request's room for keys, or be -1",
    "chosen": "chosen must name tokens within the request's room for keys, or be -1",
    "chosen_order": "chosen must ascend, with any -1 at its end",
}
