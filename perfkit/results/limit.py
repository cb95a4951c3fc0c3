"""How tables and sentences say that a limit is not shown, or is in doubt."""

from collections.abc import Sequence

import pandas as pd

from perfkit.plumbing.words import first_few, plural
from perfkit.results.rows import Row


def for_reading(lines: pd.DataFrame, has_limits: bool) -> pd.DataFrame:
    """Return `lines` with peak memory in MiB, and with the reason in place of each share that a right row lacks."""
    reasons = lines.no_limit if has_limits else lines.no_limit.replace("unknown", "")
    shares = lines.share_of_limit.astype(object)
    shares = shares.mask(
        (lines.status == "ok") & (reasons.fillna("") != ""), reasons.replace("zero", "no work")
    )
    return lines.assign(share_of_limit=shares, peak_mib=lines.peak_bytes / 2**20)


def limit_caveats(rows: Sequence[Row], has_limits: bool) -> list[str]:
    """Return a sentence for each reason that timed rows lack a share. `has_limits` says if the GPU's were measured."""
    timed = [row for row in rows if row.timings]
    beating = [row for row in timed if row.beaten_phases]
    names = first_few(list(dict.fromkeys(row.variant for row in beating)))
    phases = " or ".join(dict.fromkeys(phase for row in beating for phase in row.beaten_phases))
    unlimited = [row for row in timed if not row.limit_us]
    reasons = {
        f"{names} beat the {phases} estimate, so it is no lower bound. State the Op's work": beating,
        "no work was found in the reference. State the Op's work": [
            row for row in timed if row.limit_us and not any(row.limit_us.values())
        ],
        "the rate of matrix products in that dtype was not measured": [
            row for row in unlimited if row.traffic
        ],
        "the reference's work could not be counted. State the Op's work": [
            row for row in unlimited if has_limits and not row.traffic
        ],
    }
    sentences = [
        f"No limit is shown in {plural(len({row.key().point for row in chosen}), 'case')}: {reason}."
        for reason, chosen in reasons.items()
        if chosen
    ]
    return [*sentences, *dict.fromkeys(note for row in timed if row.limit_us for note in row.limit_notes)]
