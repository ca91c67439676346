"""Draws docs/speed.svg and docs/context.svg from the tables in docs/performance.md."""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"


def columns_of(first_heading: str) -> list[tuple[str, ...]]:
    """Of the first table that begins so."""
    parts = (DOCS / "performance.md").read_text().split("\n\n")
    table = next(part for part in parts if part.startswith(f"| {first_heading} |"))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    return list(zip(*rows, strict=True))


def plot_contexts() -> None:
    contexts, first, vllm, limit, step = ([cell.replace(",", "") for cell in each] for each in columns_of("Context"))

    def points(times: list[str], unit: float) -> tuple[list[int], list[float]]:
        return [int(x) for x, y in zip(contexts, times, strict=True) if y], [float(y) / unit for y in times if y]

    _, (left, right) = pyplot.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    left.plot(*points(first, 1e3), "o-", label="Oarlock")
    left.plot(*points(vllm, 1e3), "d-", label="vLLM's best")
    left.plot(*points(limit, 1e3), ":", color="black", label="The limit")
    left.set(xlabel="tokens of context", ylabel="first token, seconds", xlim=0, ylim=0)
    left.legend()
    right.plot(*points(step, 1), "o-")
    right.set(xlabel="tokens of context", ylabel="step, milliseconds", xlim=0, ylim=0)
    pyplot.savefig(DOCS / "context.svg", metadata={"Date": None})


def plot_speeds() -> None:
    cases, ours, default, best, limit = columns_of("Case")

    def speeds(times: tuple[str, ...]) -> list[float]:
        return [float(vllm) / float(time or "nan") for vllm, time in zip(default, times, strict=True)]

    _, axes = pyplot.subplots(figsize=(8, 8), layout="constrained")
    axes.barh(cases, speeds(ours), label="Oarlock")
    axes.plot(speeds(best), cases, "d", color="tab:orange", label="vLLM's best")
    axes.plot(speeds(limit), cases, "|", color="black", markersize=12, label="The limit, where under 4")
    axes.axvline(1, color="gray")
    axes.set(xlabel="speed, as a multiple of vLLM's with its defaults", xlim=(0, 4), ylim=(len(cases) - 0.4, -0.6))
    axes.legend(loc="lower right")
    pyplot.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "oarlock"})
    plot_speeds()
    plot_contexts()
