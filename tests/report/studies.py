"""What the tests of the report share: studies, and ways to read a page and a PDF."""

import subprocess

from tests.programs import program
from xorjax.report.canvas import TEXT_WIDTH, Canvas

NAMES = ["<b>", "=1+1", "50%_a", "$x$", "결과", "_a|b", "[c]*\\", "</script>", "a&b#{}~^--"]
BLOCKS = {
    "seeds": 8,
    "second_try": False,
    "baseline": {"d_k": 2},
    "model": {"layer_norm": False, "softmax": False, "positional_encoding": False},
    "train": {"steps": 300},
    "grid": {"d_k": [1, 2, 12], "bias": [True, False]},
}


def odd_tokens(rng):
    return [*NAMES[:5], *(str(rng.randrange(99)) for _ in range(2))], rng.choice("ab")


odd_tokens.__name__ = "<i>과제 $t$"


def drawn_axes(draw, width=TEXT_WIDTH):
    canvas = Canvas(width)
    draw(canvas)
    return canvas.figure.axes


def column(page, sheet, title):
    index = page.locator(f"#{sheet} th").all_text_contents().index(title)
    return page.locator(f"#{sheet} tbody tr:visible td:nth-child({index + 1})").all_text_contents()


def pdf_text(path, *options):
    return subprocess.run([program("pdftotext"), *options, path, "-"], capture_output=True, check=True).stdout.decode()
