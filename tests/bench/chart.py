"""The headline rows as an SVG of bars. It follows the reader's light or dark scheme."""

from html import escape

from tests.bench.report import quantity

PANELS = ("sqlite-200", "postgres-200", "wait", "start-memory")
PEERS_SHOWN = 3
COLUMNS, MARGIN = 2, 20
PANEL_WIDTH, PANEL_HEIGHT = 370, 138
LABEL_WIDTH, BAR_WIDTH, LINE_HEIGHT = 152, 138, 23

# It has its own background, so it stays readable on a page that ignores the scheme.
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --soft: #59636e; --peer: #afb8c1; --ours: #0969da }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --soft: #9198a1; --peer: #4d5561; --ours: #4493f8 }
}
text { font: 13px system-ui, sans-serif; fill: var(--soft) }
rect { fill: var(--peer) }
.paper { fill: var(--paper) }
.title, .ours text { fill: var(--ink); font-weight: 600 }
.ours rect { fill: var(--ours) }
"""
CAPTION = "Time against the fastest peers. Shorter is better, and each panel has its own scale."


def draw(results):
    by_id = {result.row.id: result for result in results}
    width = COLUMNS * PANEL_WIDTH + 2 * MARGIN
    height = -(-len(PANELS) // COLUMNS) * PANEL_HEIGHT + 2 * MARGIN + 10
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img">',
        f"<title>{CAPTION}</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="paper" width="{width}" height="{height}" rx="8"/>',
    ]
    for place, id in enumerate(PANELS):
        down, across = divmod(place, COLUMNS)
        corner = MARGIN + across * PANEL_WIDTH, MARGIN + down * PANEL_HEIGHT
        lines += [f'<g transform="translate{corner}">', *panel(by_id[id]), "</g>"]
    lines += [f'<text x="{MARGIN}" y="{height - MARGIN}">{CAPTION}</text>', "</svg>", ""]
    return "\n".join(lines)


def panel(result):
    row = result.row
    peers = result.ranked(row.others)
    figures = sorted([row.ours, *peers[:PEERS_SHOWN]], key=result.values.get)
    longest = result.values[figures[-1]]
    yield f'<text class="title" y="13">{escape(row.title)}</text>'
    for line, figure in enumerate(figures):
        value, top = result.values[figure], 26 + line * LINE_HEIGHT
        length = max(round(BAR_WIDTH * value / longest), 1)
        yield (
            f'<g class="{"ours" if figure == row.ours else "peer"}">'
            f'<text y="{top + 12}">{escape(figure.label)}</text>'
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{length}" height="15" rx="2"/>'
            f'<text x="{LABEL_WIDTH + length + 6}" y="{top + 12}">'
            f"{quantity(value, result.kind)}</text></g>"
        )
