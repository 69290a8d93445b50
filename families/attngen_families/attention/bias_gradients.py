"""The gradients of ALiBi's slopes and of biases. One kernel serves every head size, mask and option."""

from attngen_families.common import DTYPE, portable
from attngen_families.family import Family

FAMILY = Family(
    name="bias_gradients",
    template="attention/backward/biases/kernel.cu.j2",
    axes=(DTYPE,),
    backends=(portable(threads=128, shared_bytes=33792, blocks_per_sm=2),),
)
