"""The C++ that stands for each PTX instruction. It calls what kernel/machine.h and kernel/numbers.h declare.

A pattern matches an opcode. In its C++, {0}, {1}, ... are the operands and {name} a group of the pattern.
"""

import re

SHARED = r"shared(::cta|::cluster)?"
HINTS = r"(\.L[12]::\w+)*"
MATRICES = r"sync\.aligned\.m8n8\.x(?P<count>\d)(?P<trans>\.trans)?\." + SHARED + r"\.b16"
VECTOR = r"(\.v(?P<count>[24]))?\.[bufs](?P<bits>32)"
SCALAR = r"\.[bu](?P<bits>8|16)(?P<count>)"
GLOBAL = r"(\.(volatile|relaxed|acquire|release|gpu|sys))*\.global(\.(nc|ca|cg|cs|wb))?" + HINTS
COMPLETES = r"\.mbarrier::complete_tx::bytes"
FORMATS = r"(?P<format>b?f16|e\dm\d|s8)\.(?P=format)"
BYTES = "{bits} / 8 * max({count} + 0, 1)"

INSTRUCTIONS = {
    # Hints, and orders that hold anyway when one thread runs at a time
    r"(prefetch|cp\.async\.bulk\.prefetch|fence\.mbarrier_init|fence\.acq_rel|membar)\..*": "",
    r"griddepcontrol\.launch_dependents": "",
    # Registers
    r"bra": "goto {0}",
    r"mov\.[bu]\d+ \{.*": "split({1}, {0})",
    r"mov\.[bu]\d+ .*\}": "join({0}, {1})",
    r"mov\.[buf]\d+ (?!.*%[a-z]).*": "{0} = bits_as<std::decay_t<decltype({0})>>({1})",
    r"setp\.ne\.[bus]32": "{0} = {1} != {2}",
    r"setp\.eq\.[bus]32": "{0} = {1} == {2}",
    r"selp\.[busf]32": "{0} = {3} ? {1} : {2}",
    r"mul\.wide\.u32": "{0} = uint64_t({1}) * {2}",
    r"add\.cc\.u32": "carry = __builtin_add_overflow({1}, {2}, &{0})",
    r"addc\.u32": "{0} = {1} + {2} + carry",
    r"prmt\.b32": "{0} = permute_bytes({1}, {2}, {3})",
    r"setmaxnreg\.(dec|(?P<grows>inc))\.sync\.aligned\.u32": 'set_registers(*"{grows}", {0})',
    # Numbers
    r"cvt\.rn(?P<finite>\.satfinite)?\.(?P<to>\w+)x2\.f32": (
        '{0} = encode_pair(Format::{to}, {1}, {2}, *"{finite}")'
    ),
    r"cvt\.rn\.(?P<to>b?f16)\.f32": "{0} = encode(Format::{to}, {1})",
    r"cvt\.f32\.(?P<source>b?f16)": "{0} = decode(Format::{source}, {1})",
    r"cvt\.rn\.f16x2\.(?P<source>e\dm\d)x2": "{0} = widen_pair(Format::{source}, {1})",
    r"cvt\.rn\.satfinite\.(?P<to>e\dm\d)x2\.f16x2": "{0} = narrow_pair(Format::{to}, {1})",
    r"fma\.rn\.(?P<format>b?f16)x2": "{0} = fma_pairs(Format::{format}, {1}, {2}, {3})",
    r"(?P<function>\w+)\.approx\.ftz\.f32": "{0} = flushed(approximate_{function}(flushed({1})))",
    r"(?P<function>\w+)\.approx\.f32": "{0} = approximate_{function}({1})",
    r"(?P<function>min|max)\.NaN\.f32": "{0} = {function}_or_nan({1}, {2})",
    # Loads and stores
    **{rf"ld\.{SHARED}{size}": f"spread(load_shared({{1}}, {BYTES}), {{0}})" for size in (VECTOR, SCALAR)},
    **{rf"st\.{SHARED}{size}": f"store_shared({{0}}, {BYTES}, words({{1}}))" for size in (VECTOR, SCALAR)},
    rf"ld{GLOBAL}{VECTOR}": f"spread(load_global({{1}}, {BYTES}), {{0}})",
    rf"st{GLOBAL}{VECTOR}": f"store_global({{0}}, {BYTES}, words({{1}}))",
    # Barriers
    r"elect\.sync": "{0[1]} = elect({1})",
    r"bar\.sync": "barrier_sync({all})",
    r"bar\.arrive": "barrier_arrive({all})",
    r"bar\.red\.or\.pred": "{0} = barrier_sync({1}, {2}, {3}).ayes",
    rf"mbarrier\.init\.{SHARED}\.b64": "mbarrier_init({0}, {1})",
    rf"mbarrier\.arrive\.{SHARED}\.b64": "mbarrier_arrive({1})",
    rf"mbarrier\.arrive\.expect_tx\.{SHARED}\.b64": "mbarrier_arrive({1}, {2})",
    rf"mbarrier\.try_wait\.parity\.{SHARED}\.b64": "{0} = mbarrier_wait({1}, {2})",
    rf"fence\.proxy\.async(\.{SHARED})?": "fence_async_proxy()",
    r"griddepcontrol\.wait": "wait_for_previous_kernel()",
    # Asynchronous copies
    rf"cp\.async\.c[ag]\.{SHARED}\.global(\.L2::\d+B)?": "copy_async({all})",
    r"cp\.async\.commit_group": "commit_copies()",
    r"cp\.async\.wait_group": "wait_for_copies({0})",
    r"cp\.async\.wait_all": "commit_copies(), wait_for_copies(0)",
    rf"cp\.async\.mbarrier\.arrive(?P<noinc>\.noinc)?\.{SHARED}\.b64": 'arrive_after_copies({0}, *"{noinc}")',
    rf"cp\.async\.bulk\.tensor\.(?P<rank>\d)d\.{SHARED}\.global{COMPLETES}{HINTS}": (
        "tma_load({0}, {1[0]}, {rank}, coordinates({1}), {2})"
    ),
    rf"cp\.async\.bulk\.tensor\.(?P<rank>\d)d\.global\.{SHARED}\.bulk_group{HINTS}": (
        "tma_store({0[0]}, {rank}, coordinates({0}), {1})"
    ),
    rf"cp\.async\.bulk\.{SHARED}\.global{COMPLETES}{HINTS}": "bulk_load({0}, {1}, {2}, {3})",
    rf"cp\.async\.bulk\.global\.{SHARED}\.bulk_group{HINTS}": "bulk_store({0}, {1}, {2})",
    rf"cp\.reduce\.async\.bulk\.global\.{SHARED}\.bulk_group\.add\.f32": "bulk_add({0}, {1}, {2})",
    r"cp\.async\.bulk\.commit_group": "commit_stores()",
    r"cp\.async\.bulk\.wait_group(\.read)?": "wait_for_stores({0})",
    # Matrices
    rf"ldmatrix\.{MATRICES}": 'spread(load_matrices({count}, *"{trans}", {1}), {0})',
    rf"stmatrix\.{MATRICES}": 'store_matrices({count}, *"{trans}", {0}, words({1}))',
    r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16": "{0} = transpose_matrix({1})",
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(?P<format>b?f16)\.(?P=format)\.f32": (
        "spread(mma(Format::{format}, words({1}), words({2}), words({3})), {0})"
    ),
    rf"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k\d+\.[fs]32\.{FORMATS}": (
        "wgmma(Format::{format}, {columns}, &{0[0]}, WgmmaA({1}), {2}, {3}, words({after_four}))"
    ),
    r"wgmma\.fence\.sync\.aligned": "wgmma_fence()",
    r"wgmma\.commit_group\.sync\.aligned": "wgmma_commit()",
    r"wgmma\.wait_group\.sync\.aligned": "wgmma_wait({0})",
}


class Operand(list):
    """Its registers, without braces or brackets."""

    def __format__(self, _):
        return ", ".join(self)


def qualified(cpp):
    """The wrappers that hold the PTX have many of the same names."""
    return re.sub(
        r"(?<![\w{}])(?!max\(|decltype|uint64_t|std|decay_t|__)[\w{}]+(\(|::|<)", r"emulator::\g<0>", cpp
    )


def to_cpp(opcode, text, operands):
    """An instruction that has no model fails only when a thread reaches it."""
    for pattern, cpp in INSTRUCTIONS.items():
        if match := re.fullmatch(pattern, f"{opcode} {text}" if " " in pattern else opcode):
            joined = [format(operand) for operand in operands]
            lists = {"all": Operand(joined), "after_four": Operand(joined[4:])}
            return qualified(cpp).format(*operands, **match.groupdict(""), **lists)
    return f'emulator::unsupported("{opcode}")'
