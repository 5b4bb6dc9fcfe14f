"""The instructions that a kernel across hardware may hold: those whose results are the same on every NVIDIA GPU."""

import re

_INTEGER = r"([usb](8|16|32|64|128)|[us]16x2|pred)"
_FLOAT = r"(f16|bf16|f32|f64)(x2)?"
_DEFINED = [
    # These move data, wait or branch.
    r"(mov|selp|ld|st|ldmatrix|stmatrix|cvta|shfl|vote|match|activemask|elect|prmt|prefetch)(\..*)?",
    r"(bra|ret|exit|trap|call|bar|barrier|mbarrier|fence|membar)(\..*)?",
    r"cp\.async\..*",
    r"wgmma\.(fence|commit_group|wait_group)\..*",
    # Integers.
    rf"(add|addc|sub|subc|mul|mad|div|rem|abs|neg|min|max)(\.(lo|hi|wide|cc|relu))*\.{_INTEGER}",
    rf"(and|or|xor|not|lop3|shl|shr|shf\.[lr]\.(wrap|clamp)|popc|clz|bfind|brev|bfe|bfi|bmsk\.\w+)\.{_INTEGER}",
    rf"(atom|red|redux)(\.(global|shared|gpu|cta|sys|relaxed|acquire|release|acq_rel|sync|add|min|max|and|or|xor))*"
    rf"\.{_INTEGER}",
    rf"(dp4a|dp2a\.(lo|hi)|cvt(\.sat)?)\.{_INTEGER}\.{_INTEGER}",
    r"(mma\.sync|wgmma\.mma_async\.sync)\.aligned\.m\d+n\d+k\d+(\.row\.col)?(\.satfinite)?\.s32\.[su]8\.[su]8(\.s32)?",
    # IEEE's operations. Without a rounding mode, ptxas may fuse a product and a sum.
    rf"(add|sub|mul|fma|div|rcp|sqrt)\.rn\.{_FLOAT}",
    rf"(abs|neg|copysign|(min|max)(\.NaN)?|testp\.\w+)\.{_FLOAT}",
    rf"(setp|set)\.(eq|ne|lt|le|gt|ge|lo|ls|hi|hs|num|nan)u?(\.(and|or|xor))?(\.({_INTEGER}|{_FLOAT}))+",
    rf"cvt(\.r[nzmp]i?)?\.({_FLOAT}|{_INTEGER})\.({_FLOAT}|{_INTEGER})",
]
_IS_DEFINED = re.compile("|".join(f"(?:{each})" for each in _DEFINED)).fullmatch
# libdevice's other functions may be made of defined instructions, but each release of it may round differently.
_EXACT = r"(math\.(fma|sqrt|absf|absi|floor|ceil)|__nv_(rint|trunc|floor|ceil|fabs|fmod|copysign|nearbyint|round)f?)"


def instructions(ptx):
    """Each opcode with its modifiers."""
    code = re.sub(r"//.*", "", ptx.partition(".entry")[2].partition("{")[2].partition(".section")[0])
    code = re.sub(r"^\s*\.(loc|file|pragma)\b.*|[$\w]+:(?!:)(?=\s)", "", code, flags=re.MULTILINE)
    found = (re.match(r"[\s{}]*(?:@!?[%\w]+\s+)?([a-z][\w.:]*)", statement) for statement in code.split(";"))
    return {each[1] for each in found if each}


def undefined(compiled):
    """What a compiled kernel holds that may give other bits on another GPU, or with another release of Triton."""
    ttir, found = compiled.asm["ttir"], instructions(compiled.asm["ptx"])
    assert "ret" in found, f"the PTX of {compiled.name} was not understood"
    library = set(re.findall(r"\bmath\.\w+|__nv_\w+", ttir))
    faults = [name for name in found if not _IS_DEFINED(name)]
    faults += [name for name in library if not re.fullmatch(_EXACT, name)]
    if any(name.startswith("fma.") for name in found) and not re.search(r"math\.fma|tt\.dot|fma\.rn", ttir):
        faults.append("a fused multiply-add that was not asked for")
    return sorted(faults)
