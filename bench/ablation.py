"""What each optimisation is worth: a step's time with it switched off, over the time with all on.

python bench/ablation.py [WORKLOAD ...] [--rounds 7]
"""

import argparse

import race
import turns
import workloads

NAMES = [
    "jit",
    "fusion",
    "epilogues",
    "rematerialise",
    "claims",
    "winograd",
    "blocks",
    "in_place",
    "sparse_rows",
    "push_slices",
    "algebra",
]
SWITCHES = {"nothing (the noise)": [], **{f"`{name}`": [name] for name in NAMES}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=race.NAMES)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    # Both steps of a pair train the same tensors, so that neither has the luckier addresses.
    built = [workloads.build(workloads.WORKLOADS[name]) for name in args.workloads]
    whole = [turns.compiled(workload) for workload in built]
    print("| Switched off |", " | ".join(args.workloads), "|\n|---" + "|---" * len(built) + "|")
    for label, names in SWITCHES.items():
        pairs = ([turns.compiled(w, disable=names), step] for w, step in zip(built, whole, strict=True))
        cells = [f"{turns.ratio(*turns.take_turns(pair, args.rounds)):.2f}" for pair in pairs]
        print(f"| {label} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
