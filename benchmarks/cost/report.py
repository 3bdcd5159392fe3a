"""Markdown tables and a plot of the benchmark samples."""

from dataclasses import dataclass
from statistics import median

from benchmarks.cost.bench import OURS
from benchmarks.repair import print_table

_PEERS = ("smg", "vllm-rs", "LiteLLM")


@dataclass
class MetricDefinition:
    title: str
    unit: str
    goals: dict[str, float]  # the maximum acceptable ratio to each peer


FIGURES = {
    "next turn 200K": MetricDefinition("Next turn at 200K tokens", "CPU ms", {"smg": 0.25}),
    "next turn 1M": MetricDefinition("Next turn at 1M tokens", "CPU ms", {"smg": 0.25}),
    "cold 200K": MetricDefinition("Cold prompt of 200K tokens", "CPU ms", {}),
    "cold 1M": MetricDefinition("Cold prompt of 1M tokens", "CPU ms", {"vllm-rs": 1.2}),
    "random phases": MetricDefinition(
        "64 streams at random phases", "CPU µs a token", {"smg": 0.9, "vllm-rs": 1.0}
    ),
    "steps": MetricDefinition(
        "64 streams that tick together", "CPU µs a token", {"smg": 0.9, "vllm-rs": 1.0}
    ),
    "10 KB": MetricDefinition("A 10 KB tool argument", "CPU µs a token", {"vllm-rs": 1.0}),
    "50 KB": MetricDefinition("A 50 KB tool argument", "CPU µs a token", {"vllm-rs": 1.0}),
    "first token": MetricDefinition("First token, alone", "ms", {}),
    "first token beside streams": MetricDefinition("First token beside 64 streams", "ms", {"vllm-rs": 1.2}),
    "memory after streams": MetricDefinition("Memory after the streams", "MB", {}),
    "memory after histories": MetricDefinition("Memory after the long histories", "MB", {"vllm-rs": 1.0}),
    "chat mode": MetricDefinition("8 streams in chat mode", "CPU µs a token", {"LiteLLM": 0.15}),
}
_PLOTTED = ("next turn 1M", "cold 1M", "steps", "10 KB", "memory after histories", "chat mode")


def format_number(value):
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.1f}"


def compute_best_medians(by_gateway):
    """Return each product's lowest median across settings: {"smg": [3], "smg/1": [2]} returns {"smg": 2}."""
    medians = {}
    for gateway, values in by_gateway.items():
        medians.setdefault(gateway.partition("/")[0], []).append(median(values))
    return {product: min(medians[product]) for product in (OURS, *_PEERS) if product in medians}


def print_report(samples):
    """Print the range of `samples` across rounds, the summary table for the docs, and the goals."""
    results = [(FIGURES[name], compute_best_medians(samples[name])) for name in FIGURES if name in samples]
    print_table(
        ["Samples", "Gateway", "Median", "Min", "Max"],
        [
            [name, gateway, *(format_number(statistic(values)) for statistic in (median, min, max))]
            for name in FIGURES
            for gateway, values in sorted(samples.get(name, {}).items())
        ],
    )
    print_table(
        ["Work", "Unit", OURS, *_PEERS, "Ratio to the best peer"],
        [_build_metric_row(figure, medians) for figure, medians in results],
    )
    print_table(
        ["Work", "Against", "Ratio", "Goal", "Met"],
        [
            _build_goal_row(figure, peer, medians[OURS] / medians[peer])
            for figure, medians in results
            for peer in figure.goals
            if {OURS, peer} <= medians.keys()
        ],
    )


def _build_metric_row(figure, medians):
    cells = [format_number(medians[product]) if product in medians else "" for product in (OURS, *_PEERS)]
    peers = [medians[peer] for peer in _PEERS if peer in medians]
    ratio = f"{medians[OURS] / min(peers):.2f}" if peers and OURS in medians else ""
    return [figure.title, figure.unit, *cells, ratio]


def _build_goal_row(figure, peer, ratio):
    goal = figure.goals[peer]
    return [figure.title, peer, f"{ratio:.2f}", f"{goal:g}", "yes" if ratio <= goal else "no"]


def save_plot(samples, path):
    import matplotlib.figure

    names = [name for name in _PLOTTED if name in samples]
    rows = -(-len(names) // 2)
    canvas = matplotlib.figure.Figure(figsize=(10, 1.6 * rows), layout="constrained")
    for position, name in enumerate(names, 1):
        axes, medians = canvas.add_subplot(rows, 2, position), compute_best_medians(samples[name])
        colours = ["#1f6feb" if product == OURS else "#9aa4b2" for product in medians]
        bars = axes.barh(list(medians), list(medians.values()), color=colours, height=0.6)
        axes.bar_label(bars, [format_number(value) for value in medians.values()], padding=3)
        axes.set_title(f"{FIGURES[name].title}: {FIGURES[name].unit}", loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.15 * max(medians.values())), ylim=(2.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.savefig(path, dpi=110)
