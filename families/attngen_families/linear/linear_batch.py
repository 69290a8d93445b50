"""Where the requests of a linear layer's call lie, and where their states do."""

from typing import Annotated

from attngen_families.dtypes import FLAGS, INDEX
from attngen_families.operation import Struct
from attngen_families.parameters import Flag, In, Int, Tensor, excludes, needs


class LinearBatch(Struct, name="linear_batch", sized=True):
    """A request starts from a state in one slot of a pool, and leaves its last state in one.

    By default both are slot b of `state` for request b. With `initial_state`, that pool is read in its place,
    at slot b or read_slots[b]. A slot of -1 or of pad_slot is padding: it reads as zeros, and is not written.
    Where slots are named, a request without tokens is padding too, and they may be anything.

    Ragged rows that belong to no request are left unwritten, unless clears_out is set.
    """

    cu_seqlens: Annotated[Tensor | None, In("batch+1", INDEX, "offsets of ragged tokens")] = None
    seq_lens: Annotated[
        Tensor | None, In("batch", INDEX, "how many leading tokens are real; the others get zeros")
    ] = None
    slots: Annotated[Tensor | None, In("batch", INDEX)] = None
    read_slots: Annotated[Tensor | None, In("batch", INDEX, "read in place of slots")] = None
    has_initial_state: Annotated[
        Tensor | None, In("batch", FLAGS, "a request with 0 starts from zeros, and reads no slot")
    ] = None

    draft_slots: Annotated[
        Tensor | None, In("batch drafts", INDEX, "in place of slots: for the state after each token")
    ] = None
    accepted: Annotated[
        Tensor | None, In("batch", INDEX, "how many tokens of the request's last step it goes on from")
    ] = None
    parents: Annotated[
        Tensor | None, In("batch drafts", INDEX, "the earlier token that each but the first follows")
    ] = None

    checkpoint_slots: Annotated[
        Tensor | None, In("batch checkpoints", INDEX, "these get states from within the request too")
    ] = None
    checkpoint_offsets: Annotated[
        Tensor | None, In("batch checkpoints", INDEX, "after so many of its tokens; ascending")
    ] = None

    pad_slot: Annotated[int | None, Int("a slot that means padding, as -1 does", tells_none=True)] = None
    starts_from_zeros: Annotated[
        bool, Flag("as has_initial_state of all zeros", label="has_initial_state=False")
    ] = False
    clears_out: Annotated[bool, Flag("rows of no request get zeros")] = False


TOKENS = {"...": {"cu_seqlens": "tokens", "": "batch tokens"}}
BATCH_RULES = (
    *needs("slots draft_slots checkpoint_slots", "state"),
    *needs("read_slots has_initial_state", "state", "initial_state"),
    *excludes("starts_from_zeros", "has_initial_state", "initial_state", "read_slots"),
    *excludes("draft_slots", "slots", "checkpoint_slots"),
    *excludes("accepted", "initial_state", "read_slots", "checkpoint_slots"),
    *needs("parents", "draft_slots"),
    *needs("checkpoint_slots", "checkpoint_offsets"),
    *needs("checkpoint_offsets", "checkpoint_slots"),
)
