"""Entropies of heartbeat intervals: python examples/heartbeat.py [file with one interval a line]"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import jaxinfo as ji

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?")
path = parser.parse_args().file
rng = np.random.default_rng(0)

if path:
    title, intervals = path, np.loadtxt(path)
else:
    # Drift with a 1/f spectrum, and breathing every four beats or so.
    spectrum = np.fft.rfft(rng.normal(size=4000)) / np.sqrt(1 + np.arange(2001))
    title = "A synthetic series, not a recording"
    intervals = 850 + 800 * np.fft.irfft(spectrum) + 20 * np.sin(1.5 * np.arange(4000))

recordings = np.stack([intervals, rng.permutation(intervals)])
print(f"{title}: {len(intervals)} intervals. In nats, as it is and shuffled:")
for name in ("approximate", "sample", "fuzzy", "permutation"):
    print(
        f"  {name:<12}", *(f"{x:.3f}" for x in getattr(ji.estimate, f"{name}_entropy")(recordings))
    )

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
left.plot(intervals, linewidth=0.4)
left.set(title=title, xlabel="beat", ylabel="interval")
right.plot(
    range(1, 11), ji.estimate.multiscale_entropy(recordings).T, "o-", label=["as it is", "shuffled"]
)
right.set(xlabel="beats averaged", ylabel="sample entropy (nats)")
right.legend()
figure.savefig("heartbeat.png", dpi=90)
