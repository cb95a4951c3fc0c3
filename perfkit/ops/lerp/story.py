"""The tables that lerp's notebook shows."""

import pandas as pd

from perfkit.device import shipped_folder
from perfkit.report import readable
from perfkit.results import Results


def beside_published(results: Results) -> pd.DataFrame:
    """The last rung's gain over the first, beside the gain that PaddlePaddle published for its own change."""
    published = pd.read_csv(shipped_folder("data") / "lerp" / "published.csv")
    table = results.df[lambda rows: rows.role == "variant"]
    gains = table[table.variant == table.variant.iloc[-1]].pivot(
        index=["label", "dtype"], columns="phase", values="speedup"
    )
    both = published.join(gains, on=["label", "dtype"])
    names = {"total_gain": "published_total_gain", "total": "our_total_gain"}
    names |= {"backward_gain": "published_backward_gain", "backward": "our_backward_gain"}
    return readable(both.reindex(columns=["label", "dtype", *names]).rename(columns=names))


def rung_gains(results: Results) -> pd.DataFrame:
    """For results that hold one case: each rung's times, and its gain over the rung before."""
    table = results.df[lambda rows: rows.role == "variant"]
    times = table.pivot_table("device_us", "variant", "phase", sort=False).add_suffix("_us")
    right = table.groupby("variant").status.first() == "ok"
    times["this_rung's_gain"] = (times.total_us.shift() / times.total_us).where(right)
    times["kernels_and_copies"] = results.kernels.groupby("variant").calls.sum().round().astype(int)
    return readable(times.reset_index())
