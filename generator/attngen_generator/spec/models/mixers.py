"""The mixer of a model's linear layers. Configs call them all "linear_attention", so its fields decide."""

from typing import NamedTuple

from attngen_generator.spec.models.config import Config

_SIZE_STEP, _USUAL_WIDTH = 8, 4
_WIDTHS = range(2, 5)
_TITLES = {"gdn": "Gated DeltaNet", "kda": "Kimi Delta Attention", "mamba2": "Mamba-2"}
_KEY_DIMS = {"gdn": (128,), "kda": (128,), "mamba2": (128, 256)}  # each kernel takes smaller ones too

_WIDTH_FIELDS = ("short_conv_kernel_size", "linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "d_conv")
_MAMBA2_HEAD_SIZES = ("mamba_head_dim", "mamba_d_head", "mamba_headdim")
_MAMBA2_GROUPS = ("n_groups", "mamba_n_groups", "mamba_ngroups", "mamba_num_groups")


class Mixer(NamedTuple):
    name: str  # as in a spec
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def kernel_key_dim(self) -> int:
        return min(dim for dim in _KEY_DIMS[self.name] if dim >= self.key_dim)

    @property
    def has_conv_kernel(self) -> bool:
        return self.conv_width in _WIDTHS

    @property
    def obstacle(self) -> str | None:
        title, largest = _TITLES[self.name], _KEY_DIMS[self.name][-1]
        keys, values = ("a state", "heads") if self.name == "mamba2" else ("keys", "values")
        if self.key_dim > largest:
            return f"{title} with {keys} of size {self.key_dim}; the largest is {largest}"
        for what, size in ((keys, self.key_dim), (values, self.value_dim)):
            if size % _SIZE_STEP or not size:
                return f"{title} with {what} of size {size}; sizes must be multiples of {_SIZE_STEP}"
        return None


def mixer_of(config: Config) -> Mixer | None:
    """None if the fields define none of these, as for Mamba-1 and lightning attention."""
    for name, read_sizes in (("kda", _kda_sizes), ("gdn", _gdn_sizes), ("mamba2", _mamba2_sizes)):
        if sizes := read_sizes(config):
            parts = config.section("linear_attn_config"), config.section("ssm_cfg"), config
            width = next(filter(None, (part.size(*_WIDTH_FIELDS) for part in parts)), _USUAL_WIDTH)
            return Mixer(name, *sizes, width)
    return None


def _kda_sizes(config: Config) -> tuple[int, int] | None:
    size = config.section("linear_attn_config").size("head_dim") or config.size("linear_head_dim")
    if size is None and config.has("kda_safe_gate", "kda_lower_bound"):
        size = config.size("head_dim")
    return None if size is None else (size, size)


def _gdn_sizes(config: Config) -> tuple[int, int] | None:
    key_dim, value_dim = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    if config.model_type == "olmo_hybrid":  # whose defaults follow from its width
        heads = config.size("linear_num_key_heads", "num_attention_heads") or 1
        key_dim = key_dim or 3 * (config.size("hidden_size") or 0) // (4 * heads)
        value_dim = value_dim or 2 * key_dim
    return (key_dim, value_dim) if key_dim and value_dim else None


def _mamba2_sizes(config: Config) -> tuple[int, int] | None:
    if (own := config.section("ssm_cfg")).text("layer") == "mamba2":  # as mamba_ssm saves it
        return own.size("d_state") or 128, own.size("headdim") or 64
    state_size = config.size("ssm_state_size", "mamba_d_state", "mamba_state_dim", "state_size")
    if state_size is None or not config.has(*_MAMBA2_HEAD_SIZES, *_MAMBA2_GROUPS):
        return None
    stated = [name for name in _MAMBA2_HEAD_SIZES if config.fields.get(name) != "auto"]
    if head_size := config.size(*stated, *["head_dim"] * config.has("state_size")):
        return state_size, head_size
    heads = config.size("mamba_n_heads", "mamba_num_heads", "n_mamba_heads")
    width = config.size("mamba_d_ssm") or config.number("mamba_expand", "expand") * config.number(
        "hidden_size"
    )
    return (state_size, int(width) // heads) if heads and 0 < width < 2**40 else None
