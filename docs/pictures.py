"""Draw the manual's diagrams from real plans: python docs/pictures.py."""

from pathlib import Path

import numpy as np

import agnoload as ag

LENGTHS = [3, 11, 4, 7, 2, 12, 4, 5, 3, 9, 3, 6]
SLOT = 16


def text(x, y, words, style=""):
    return f'<text x="{x}" y="{y}" {style}>{words}</text>'


def box(x, y, slots, colour):
    size = f'width="{slots * SLOT}" height="{SLOT}"'
    return f'<rect x="{x}" y="{y}" {size} fill="{colour}" stroke="#fff"/>'


def rows(step, x, y):
    """Grey rows, and on them a lettered box for each example."""
    count, width = step.shape["tokens"]
    parts = [box(x, y + row * SLOT, width, "#e4e4e4") for row in range(count)]
    used = np.zeros(count, int)
    for example, row, length in zip(step.indices, step.rows, step.lengths["tokens"], strict=True):
        left, top = x + used[row] * SLOT, y + row * SLOT
        parts += [box(left, top, length, f"hsl({example * 150 % 360}, 65%, 76%)")]
        parts += [text(left + 4, top + 12, chr(ord("a") + example))]
        used[row] += length
    return parts


def svg(width, height, parts):
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
    head += f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def planners():
    options = {"max_tokens": 36, "shuffle": False}
    plans = {
        "bucket: one example a row": ag.bucket(LENGTHS, max_shapes=2, **options),
        "pack: whole examples share a row": ag.pack(LENGTHS, row_length=12, **options),
        "chunk: documents are cut to fit": ag.chunk(LENGTHS, row_length=12, **options),
    }
    parts, height = [], 0
    for column, (title, plan) in enumerate(plans.items()):
        x, y = 12 + 240 * column, 44
        parts.append(text(x, 20, title, 'font-weight="bold"'))
        for step in plan:
            parts += [text(x, y, f"step {step.number}"), *rows(step, x, y + 6)]
            y += step.num_rows * SLOT + 26
        height = max(height, y - 8)
    return svg(720, height, parts)


def hosts():
    step = ag.pack(LENGTHS[2:5] + LENGTHS[6:11], max_tokens=48, row_length=11, row_multiple=4)[0]
    parts = []
    for column, count in enumerate((1, 2, 4)):
        x, y = 12 + 240 * column, 32
        parts.append(text(x, 20, f"On {count} host{'s' * (count > 1)}", 'font-weight="bold"'))
        for host in range(count):
            shard = step.shard(host, count)
            label = text(x + 11 * SLOT + 6, y + shard.num_rows * SLOT // 2 + 4, f"host {host}")
            parts += [*rows(shard, x, y), label]
            y += shard.num_rows * SLOT + 8
    return svg(720, 132, parts)


PICTURES = {"planners.svg": planners, "hosts.svg": hosts}

if __name__ == "__main__":
    for name, draw in PICTURES.items():
        (Path(__file__).parent / "pictures" / name).write_text(draw())
