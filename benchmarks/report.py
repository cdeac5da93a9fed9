"""The table and the chart."""

import json

from .race import OURS

BLUE, GREY = "#2563eb", "#6b7280"
# What the hardware can do with no hand-off.
NOT_PEERS = "memcpy", "decoding alone", "no transport"


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def figure(row, seconds):
    return f"{float(f'{1 / seconds:.3g}'):,.0f}/s" if row["item"] == "sample" else duration(seconds)


def times(ratio):
    return f"{float(f'{ratio:.3g}'):g}x"


def summary(name, row):
    cells = ", ".join(f"{who} {figure(row, result['median'])}" for who, result in row["results"].items())
    verdict = "" if row["ratio"] >= row["target"] else ", MISSED"
    return f"{name}: {times(row['ratio'])} {row['rival']} (target {times(row['target'])}{verdict}); {cells}"


def spread(row, result):
    ends = sorted([result["least"], result["most"]], reverse=row["item"] == "sample")
    return f"{figure(row, result['median'])} ({' to '.join(figure(row, end) for end in ends)})"


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def overview(rows):
    def cells(name, row):
        ours, rival = (figure(row, row["results"][who]["median"]) for who in (OURS, row["rival"]))
        ratio = times(row["ratio"]) if row["ratio"] >= row["target"] else f"**{times(row['ratio'])}, missed**"
        return [name, ours, f"{row['rival']}, {rival}", ratio, times(row["target"])]

    return table(["Workload", OURS, "Beside", "Ratio", "Target"], [cells(*each) for each in rows.items()])


def details(rows):
    def cells(name, row, who, result):
        extras = [duration(result[key]) if result.get(key) else "" for key in ("p99", "cpu", "cold")]
        return [name if who == OURS else "", who, spread(row, result), *extras]

    lines = [cells(name, row, *each) for name, row in rows.items() for each in row["results"].items()]
    return table(["Workload", "", "Median (spread)", "p99 latency", "CPU time", "Cold"], lines)


def chart(suites, path):
    """For each workload, how many times as fast as PyTorch we are, and the best other peer is."""
    import matplotlib

    matplotlib.use("svg")
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": OURS, "font.size": 9}
    rows = {name: row for suite in suites for name, row in suite.items() if "PyTorch" in row["results"]}
    figure_, axes = plt.subplots(figsize=(9, 0.8 + 0.34 * len(rows)), layout="constrained")
    for place, row in enumerate(rows.values()):
        ratios = {who: row["results"]["PyTorch"]["median"] / result["median"] for who, result in row["results"].items()}
        peers = [who for who in ratios if who not in (OURS, "PyTorch", *NOT_PEERS)]
        bars = [(OURS, BLUE), *([(max(peers, key=ratios.get), GREY)] if peers else [])]
        for index, (who, colour) in enumerate(bars):
            offset = 0.4 * index - 0.2 * (len(bars) - 1)
            bar = axes.barh(place + offset, ratios[who] - 1, 0.38, left=1, color=colour)
            axes.bar_label(bar, [times(ratios[who]) + f" {who}" * index], padding=3, color=colour, fontsize=8)
    axes.set(xscale="log", yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5))
    axes.set(
        xlabel="Times as fast as PyTorch: tensorferry in blue, the best other peer in grey",
        xlim=(1, 4 * axes.get_xlim()[1]),
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    figure_.savefig(path, metadata={"Date": None})


def write(folder):
    """Makes `results.md` and `chart.svg` from the suites' results in `folder`."""
    suites = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    parts = [f"## {name}\n\n{overview(rows)}\n{details(rows)}" for name, rows in suites.items()]
    (folder / "results.md").write_text("\n".join(parts))
    if charted := [rows for name, rows in suites.items() if name != "sweep"]:
        chart(charted, folder / "chart.svg")
