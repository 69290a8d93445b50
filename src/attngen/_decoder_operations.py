"""The decoder's operations. They keep no state, and work on tensors that the caller owns."""

from attngen._operation import Operation
from attngen.reference._decoder_arguments import ProcessArguments, StepArguments, check_device_values
from attngen.reference._decoder_step import decoder_step
from attngen.reference._process_logits import process_logits

PROCESS_LOGITS = Operation(
    "process_logits",
    ProcessArguments,
    writes=("out",),
    on_cpu=process_logits,
    check_values=check_device_values,
)
DECODER_STEP = Operation(
    "decoder_step",
    StepArguments,
    writes=("out", "finished", "tokens", "lengths", "current_top_p", "log_probs", "cum_log_probs"),
    on_cpu=decoder_step,
    check_values=check_device_values,
)
