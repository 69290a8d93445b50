from attngen_families.axes import Axis, flag
from attngen_families.common import DTYPE, portable
from attngen_families.family import Family, Rule

FAMILY = Family(
    name="toy",
    template="toy/kernel.cu.j2",
    axes=(DTYPE, Axis("width", (2, 4, 200), default=(2,), compiled=True), flag("negate")),
    rules=(Rule("fp16 is never negated", {"dtype": ["fp16"], "negate": [True]}),),
    backends=(portable(threads=1024),),
)
