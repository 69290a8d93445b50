"""What the kernels of linear attention demand of the values in their tensors."""

DEMANDS = {
    "linear_cu_seqlens": "cu_seqlens must give each request rows of its own, within the tensor",
    "linear_seq_lens": "seq_lens must not exceed the request's rows",
    "linear_slots": "slots must name slots of state, or be padding",
    "linear_read_slots": "read_slots must name slots of the state that is read, or be padding",
    "linear_draft_slots": "draft_slots must name slots of state, or be padding",
    "linear_drafts": "draft_slots must have a column for each of the request's tokens",
    "linear_accepted": "accepted must count tokens of the request's last step",
    "linear_parents": "parents must name earlier tokens whose states are stored",
    "linear_checkpoint_offsets": "checkpoint_offsets must ascend, from 1 to the request's length",
    "linear_checkpoint_slots": "checkpoint_slots must name slots of state, or be padding",
    "linear_replay_tokens": "replay must have room for the request's tokens",
    "linear_replay_counts": "replay must hold what the request's last step left there",
    "linear_conv_tokens": "state must have room for the request's drafts",
}
