"""The comparison as an SVG bar chart. Each workload is scaled to its fastest engine."""

from html import escape

COLOURS = {"kit": "#3b6cf0", "unhinged": "#e8963a", "dbos": "#8b93a1"}
NAMES = {"kit": "kit", "unhinged": "unhinged", "dbos": "DBOS"}
BAR, GROUP, LEFT, LENGTH = 18, 92, 90, 520


def draw(speeds):
    """`speeds` maps a workload's title to each engine's speed, where more is faster."""
    height = 44 + GROUP * len(speeds)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 {height}" font-family="sans-serif" font-size="13">',
        f'<rect width="680" height="{height}" rx="8" fill="#fff"/>',
        '<text x="16" y="26" fill="#555">Speed, as a share of the fastest engine. Longer is better.</text>',
    ]
    for index, (title, speed) in enumerate(speeds.items()):
        top = 56 + GROUP * index
        parts.append(f'<text x="16" y="{top}" font-weight="bold">{escape(title)}</text>')
        for place, (engine, value) in enumerate(speed.items()):
            share, y = value / max(speed.values()), top + 8 + place * (BAR + 2)
            parts += [
                f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{NAMES[engine]}</text>',
                f'<rect x="{LEFT}" y="{y}" width="{LENGTH * share:.0f}" height="{BAR}" fill="{COLOURS[engine]}"/>',
                f'<text x="{LEFT + LENGTH * share + 6:.0f}" y="{y + 13}">{share:.0%}</text>',
            ]
    return "\n".join([*parts, "</svg>\n"])
