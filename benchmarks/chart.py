"""The rows of table.py as an SVG chart: each workload's time over the default's, on a log scale."""

import math
from html import escape

from samebits.tools.bench.targets import caveats

WIDTH, TOP, ROW = 560, 56, 14
LETTER = 6.5  # the mean width in the widest common sans-serif fonts
OURS, MISSED, FLAG, FAINT = "#0969da", "#cf222e", "#9a6700", "#d0d7de"


def text(x, y, words, anchor="start", colour="#1f2328"):
    return f'<text x="{x:.0f}" y="{y + 4}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def rule(x, top, bottom, colour):
    return f'<path d="M{x:.0f} {top}V{bottom}" stroke="{colour}"/>'


def dot(x, y, colour, filled=True):
    return f'<circle cx="{x:.0f}" cy="{y}" r="3.5" stroke="{colour}" fill="{colour if filled else "none"}"/>'


def ratio_of(variants, name):
    return float(variants.get(name, {}).get("ratio") or 0)


def svg(workloads):
    """Takes each workload's lines by variant, and draws those that have a ratio for samebits."""
    shown = [(name, variants) for name, variants in workloads.items() if ratio_of(variants, "samebits")]
    shown.sort(key=lambda row: ratio_of(row[1], "samebits"))
    ratios = [ratio_of(variants, name) or 1 for _, variants in shown for name in ("samebits", "flag")]
    low, high = math.floor(math.log2(min([0.5, *ratios]))), math.ceil(math.log2(max([2, *ratios])))
    left = max([250, *(math.ceil(LETTER * len(name)) for name, _ in shown)])
    bottom, right = TOP + ROW * len(shown), left + WIDTH + 60

    def place(ratio):
        return left + WIDTH * (math.log2(ratio) - low) / (high - low)

    marks = [text(10, 14, "Time over PyTorch's default. Left is faster.")]
    for x, colour, words in ((left + 50, OURS, "samebits"), (left + 140, MISSED, "misses its target")):
        marks += [dot(x, 14, colour), text(x + 8, 14, words)]
    marks += [dot(left + 270, 14, FLAG, False), text(left + 278, 14, "PyTorch's deterministic flag")]
    for power in range(low, high + 1):
        marks.append(rule(place(2**power), TOP - 10, bottom, FAINT if power else "#1f2328"))
        marks.append(text(place(2**power), TOP - 18, f"{2**power}x" if power >= 0 else f"1/{2**-power}", "middle"))
    for number, (name, variants) in enumerate(shown):
        y, flag = TOP + ROW * number, variants.get("flag", {})
        marks.append(text(left - 8, y, name, "end"))
        if ratio_of(variants, "flag"):
            marks.append(dot(place(ratio_of(variants, "flag")), y, FLAG, False))
        if flag and (flag["status"] != "ok" or flag["distinct"] != "1"):
            marks.append(
                text(left + WIDTH + 10, y, "varies" if flag["status"] == "ok" else flag["status"], colour=FLAG)
            )
        missed = variants["samebits"].get("verdict") == "missed"
        marks.append(dot(place(ratio_of(variants, "samebits")), y, MISSED if missed else OURS))
    for caveat in caveats(dict(shown)):
        marks.append(text(10, bottom + 8, caveat))
        bottom += ROW
    size = f'width="{right}" height="{bottom + 6}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *marks, "</svg>"])
