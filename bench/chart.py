"""Draw speeds against memory, from JSON on standard input. It runs in the peers' environment, which has matplotlib."""

import json
import sys

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"potluck": "#d9541e", "llama.cpp": "#2a6fb0", "accelerate": "#6b6b6b"}

chart = json.load(sys.stdin)
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "potluck", "font.family": "sans-serif"})
figure = Figure(figsize=(7.2, 3.8), layout="constrained")
axes = figure.subplots()
for tool, colour in COLOURS.items():
    for name, style in ((f"{tool} with a draft", "o-"), (tool, "s--")):
        if line := chart["speeds"].get(name):
            axes.plot(list(map(int, line)), list(line.values()), style, color=colour, markersize=4, label=name)
axes.set_xticks(sorted({int(cap) for line in chart["speeds"].values() for cap in line}))
axes.set(title=chart["title"], xlabel="RAM, in MiB", ylabel="Tokens a second", ylim=(0, None))
axes.spines[["top", "right"]].set_visible(False)
axes.grid(axis="y", alpha=0.25)
figure.legend(loc="outside right center", frameon=False)
figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None} if sys.argv[1].endswith(".svg") else None)
