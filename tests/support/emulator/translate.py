"""Turns a preprocessed CUDA source into C++ for the host. Every line keeps its number."""

import re
from itertools import pairwise

from tests.support.emulator.instructions import Operand, to_cpp

STRING = r'"(?:[^"\\]|\\.)*"'
LINE_MARKER = re.compile(r"^# \d+ .*$", re.MULTILINE)
INPUT_TYPES = {"r": "uint32_t", "h": "uint16_t", "l": "uint64_t", "f": "float", "d": "double", "n": "int"}
REGISTER_TYPES = {"pred": "bool", "f32": "float", "16": "uint16_t", "32": "uint32_t", "64": "uint64_t"}


def translate(source):
    source = rewrite_calls(source, r"\basm\s*(?:volatile\s*)?\(", inline_ptx)
    source = re.sub(r"extern\s+__shared__[^;]*?(\w+)\s*\[\];", dynamic_shared, source)
    # The runtime finds a module's thread-local variables in one piece, and takes that for shared memory.
    source = re.sub(r"(\bstatic\s+)?\b__shared__\b", "static thread_local", source)
    source = re.sub(r"\b__noinline__\b(?!\s*[,)])", "", source)
    return re.sub(
        r"__global__\s+void\s+(?:__launch_bounds__(\(.*?\))\s+)?(\w+)\(([^()]*?)(\w+)\)\s*\{",
        entry,
        source,
        flags=re.DOTALL,
    )


def dynamic_shared(match):
    return f"unsigned char* const {match[1]} = emulator::dynamic_shared();" + line_breaks(match[0])


def entry(match):
    """It takes its struct by reference, and has its launch bounds beside it."""
    bounds, name, struct, parameter = (
        LINE_MARKER.sub("", part).replace("\n", " ") for part in match.groups("(1024)")
    )
    exported = '__attribute__((visibility("default")))'
    return (
        f"{exported} const long {name}_bounds[2] = {{{bounds[1:-1]}}}; "
        f'extern "C" {exported} void {name}({struct}& {parameter}) {{{line_breaks(match[0])}'
    )


def line_breaks(text):
    return "\n".join(line if LINE_MARKER.match(line) else "" for line in text.split("\n"))


def rewrite_calls(source, opening, rewrite):
    pieces, done = [], 0
    for match in re.finditer(opening, source):
        end = match.end() + next(find_outside_brackets(source[match.end() :], ")"))
        inside = LINE_MARKER.sub("", source[match.end() : end]).replace("\n", " ")
        pieces += [source[done : match.start()], rewrite(inside), line_breaks(source[match.start() : end])]
        done = end + 1
    return "".join(pieces) + source[done:]


def find_outside_brackets(text, wanted):
    depth = 0
    for token in re.finditer(STRING + r"|[][(){}:,]", text):
        if depth == 0 and token[0] == wanted:
            yield token.start()
        depth += (token[0] in "([{") - (token[0] in ")]}")


def split(text, separator):
    cuts = [-1, *find_outside_brackets(text, separator), len(text)]
    return [text[start + 1 : end].strip() for start, end in pairwise(cuts)]


def inline_ptx(statement):
    strings, outputs, inputs, *_ = *split(statement, ":"), "", ""
    ptx = "".join(string[1:-1] for string in re.findall(STRING, strings))
    ptx = re.sub(r"\\[nt]", " ", ptx).replace("%%", "%")
    if not ptx.strip():
        return "void()"
    values, copies = [expression for _, expression in constrained(outputs)], []
    for constraint, expression in constrained(inputs):
        values.append(f"ptx_input{len(values)}")
        copies.append(f"const auto {values[-1]} = ({INPUT_TYPES[constraint]}){expression};")
    labels = [f"__label__ {label};" for label in re.findall(r"(?<![:\w])(\w+):\s", ptx)]
    if ptx.lstrip().startswith("{"):
        ptx = ptx.strip()[1:-1]
    body = [instruction(text.strip(), values) for text in ptx.split(";") if text.strip()]
    return " ".join(["({", *labels, *copies, "bool carry;", *body, "})"])


def constrained(operands):
    return [re.fullmatch(r'"[=+&]*(\w)"\s*(.*)', text).groups() for text in split(operands, ",") if text]


def instruction(text, values):
    if declared := re.fullmatch(r"\.reg\s+\.(pred|f32|[bus](\d+))\s+(.*)", text):
        names = re.sub(r"\w+", r"ptx_\g<0>", declared[3])
        return f"{REGISTER_TYPES[declared[2] or declared[1]]} {names};"
    label, negation, guard, opcode, rest = re.fullmatch(
        r"(\w+:\s)?\s*(?:@(!?)(\w+)\s+)?(\S+)\s*(.*)", text
    ).groups("")
    operands = [
        Operand(
            part if opcode == "bra" else register(part, values)
            for part in re.findall(r"[^][{},|\s]+", operand)
        )
        for operand in split(re.sub(r"\s*\+\s*", "+", rest), ",")
        if operand
    ]
    cpp = to_cpp(opcode, rest, operands)
    return f"{label}{f'if ({negation}ptx_{guard}) ' if guard else ''}{cpp};"


def register(text, values):
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return f"emulator::bits_as<float>(0x{text[2:]}u)"
    if re.match(r"[a-zA-Z]", text):
        return f"ptx_{text}"
    return re.sub(r"%(\d+)", lambda number: values[int(number[1])], text)
