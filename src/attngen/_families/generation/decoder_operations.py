"""The decoder's operations. They keep no state, and work on tensors that the caller owns."""

from attngen._core.old_operation import Operation
from attngen._families.generation.reference.decoder_arguments import (
    PROCESS_WRITES,
    STEP_WRITES,
    ProcessArguments,
    StepArguments,
)
from attngen._families.generation.reference.decoder_step import decoder_step
from attngen._families.generation.reference.process_logits import process_logits

PROCESS_LOGITS = Operation("process_logits", ProcessArguments, writes=PROCESS_WRITES, on_cpu=process_logits)
DECODER_STEP = Operation("decoder_step", StepArguments, writes=STEP_WRITES, on_cpu=decoder_step)
