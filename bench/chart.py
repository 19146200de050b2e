"""Draws a race's results as an SVG: each engine's speed over that of the fastest peer.

python bench/chart.py race.json docs/race.svg
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ENGINES = {
    "eager": ("Eager PyTorch", "#b9bec7"),
    "inductor": ("torch.compile", "#7c8596"),
    "jax": ("JAX", "#7fb2d9"),
    "anfora": ("Anfora", "#c8552b"),
}
BAR, GAP, MARGIN, TOP, HEIGHT = 18, 24, 44, 70, 200


def text(x: float, y: float, words: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {more}>{words}</text>'


def speeds(results: dict[str, Any]) -> dict[str, float]:
    times = {
        engine: result["step_ms"]
        for engine, result in results.items()
        if engine in ENGINES and "error" not in result
    }
    best = min(time for engine, time in times.items() if engine != "anfora")
    return {engine: best / time for engine, time in times.items()}


def shapes(race: dict[str, dict[str, float]], width: int) -> Iterator[str]:
    unit, floor = HEIGHT / max(max(own.values()) for own in race.values()), TOP + HEIGHT
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield text(
        MARGIN, 22, "Training steps per second, over the fastest peer's", "start", 'font-weight="bold"'
    )
    for at, (label, colour) in enumerate(ENGINES.values()):
        yield f'<rect x="{MARGIN + 125 * at}" y="33" width="12" height="12" fill="{colour}"/>'
        yield text(MARGIN + 125 * at + 17, 44, label, "start")
    for level in range(int(HEIGHT / unit) + 1):
        yield f'<path d="M{MARGIN} {floor - level * unit:.1f}H{width - GAP // 2}" stroke="#ddd"/>'
        yield text(MARGIN - 8, floor - level * unit + 4, f"{level}x", "end")
    for group, (name, own) in enumerate(race.items()):
        left = MARGIN + GAP // 2 + group * (len(ENGINES) * BAR + GAP)
        yield text(left + len(ENGINES) * BAR / 2, floor + 18, name)
        for at, (engine, (_, colour)) in enumerate(ENGINES.items()):
            x, height = left + at * BAR, own.get(engine, 0) * unit
            yield f'<path d="M{x} {floor}v{-height:.1f}h{BAR - 2}V{floor}z" fill="{colour}"/>'
            if engine == "anfora" or engine not in own:
                yield text(
                    x + BAR / 2 - 1, floor - height - 5, f"{own[engine]:.2f}x" if engine in own else "-"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    race = {name: speeds(results) for name, results in json.loads(args.json.read_text()).items()}
    width = MARGIN + GAP // 2 + len(race) * (len(ENGINES) * BAR + GAP)
    size = f'width="{width}" height="{TOP + HEIGHT + 30}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    )
    args.svg.write_text("\n".join([opening, *shapes(race, width), "</svg>\n"]))


if __name__ == "__main__":
    main()
