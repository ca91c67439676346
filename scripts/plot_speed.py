"""Draws docs/speed.svg from the first table in docs/performance.md."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    table = next(part for part in (DOCS / "performance.md").read_text().split("\n\n") if part.startswith("| Case"))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    cases, ours, default, best, limit = zip(*rows, strict=True)

    def speeds(times: tuple[str, ...]) -> list[float]:
        return [float(vllm) / float(time or "nan") for vllm, time in zip(default, times, strict=True)]

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "oarlock"})
    _, axes = pyplot.subplots(figsize=(8, 8), layout="constrained")
    axes.barh(cases, speeds(ours), label="Oarlock")
    axes.plot(speeds(best), cases, "d", color="tab:orange", label="vLLM's best")
    axes.plot(speeds(limit), cases, "|", color="black", markersize=12, label="The limit, where under 4")
    axes.axvline(1, color="gray")
    axes.set(xlabel="speed, as a multiple of vLLM's with its defaults", xlim=(0, 4), ylim=(len(cases) - 0.4, -0.6))
    axes.legend(loc="lower right")
    pyplot.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
