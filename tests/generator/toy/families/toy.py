from attngen_generator._axes import Axis, flag
from attngen_generator._families._common import DTYPE, portable
from attngen_generator._family import Family, Rule

FAMILY = Family(
    name="toy",
    axes=(DTYPE, Axis("width", (2, 4, 200), default=(2,), compiled=True), flag("negate")),
    rules=(Rule("fp16 is never negated", {"dtype": ["fp16"], "negate": [True]}),),
    backends=(portable(threads=1024),),
)
