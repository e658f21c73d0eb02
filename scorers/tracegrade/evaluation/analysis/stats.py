"""Intervals and tests, on the standard library alone."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance

_NORMAL = NormalDist()
_EXACT_MCNEMAR = 25  # changed pairs from which the chi-square approximation is used
_EXACT_WILCOXON = 50  # changed pairs up to which the exact distribution is used


def share_interval(share: float, rows: float, level: float) -> tuple[float, float]:
    """Wilson's interval, which stays honest at 0% and 100%."""
    z = _NORMAL.inv_cdf((1 + level) / 2)
    centre = share + z * z / (2 * rows)
    spread = z * math.sqrt(share * (1 - share) / rows + z * z / (4 * rows * rows))
    scale = 1 + z * z / rows
    return (centre - spread) / scale if share > 0 else 0.0, (centre + spread) / scale if share < 1 else 1.0


def exact_share_interval(share: float, rows: float, level: float) -> tuple[float, float]:
    """Clopper and Pearson's interval. It is wider than Wilson's, which covers too little when one row in 25 differs."""
    tail, hits, misses = (1 - level) / 2, share * rows, (1 - share) * rows
    low = _beta_quantile(tail, hits, misses + 1) if hits else 0.0
    return low, 1 - _beta_quantile(tail, misses, hits + 1) if misses else 1.0


def _beta_quantile(p: float, a: float, b: float) -> float:
    """For p below a half, where the series converges fast."""
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    low, high = 0.0, a / (a + b)
    for _ in range(50):
        x = (low + high) / 2
        total, term, n = 0.0, 1.0, 0
        while term > total * 1e-12:
            total += term
            term *= x * (a + b + n) / (a + 1 + n)
            n += 1
        below = math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) * total / a
        low, high = (x, high) if below < p else (low, x)
    return low


def log_fisher(hits: int, misses: int, other_hits: int, other_misses: int) -> float:
    """The log of Fisher's one-sided p-value, for a first group whose share of hits is the higher."""
    margins = hits + misses, other_hits + other_misses, hits + other_hits, misses + other_misses
    cells = hits, misses, other_hits, other_misses, margins[0] + margins[1]
    first = sum(math.lgamma(n + 1) for n in margins) - sum(math.lgamma(n + 1) for n in cells)
    total, term, moved = 0.0, 1.0, 0
    while term > total * 1e-12:
        total += term
        term *= (misses - moved) * (other_hits - moved) / ((hits + moved + 1) * (other_misses + moved + 1))
        moved += 1
    return first + math.log(total)


def mean_interval(sums: Sequence[float], counts: Sequence[int], level: float) -> tuple[float, float] | None:
    """Student's interval for a pooled mean. Values of one row are not independent, so rows are the sample."""
    rows, total = len(sums), sum(counts)
    if rows < 2:
        return None
    mean = math.fsum(sums) / total
    residuals = [part - mean * count for part, count in zip(sums, counts, strict=True)]
    error = math.hypot(*residuals) * math.sqrt(rows / (rows - 1)) / total
    spread = _t_quantile((1 + level) / 2, rows - 1) * error
    return mean - spread, mean + spread


def _t_quantile(p: float, df: int) -> float:
    if df == 1:
        return math.tan(math.pi * (p - 0.5))
    if df == 2:
        return (2 * p - 1) / math.sqrt(2 * p * (1 - p))
    z = _NORMAL.inv_cdf(p)  # the Cornish-Fisher expansion
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + math.fsum(term / df**power for power, term in enumerate(terms, 1))


def mcnemar(changes: Sequence[float]) -> tuple[str, float]:
    """The method and two-sided p-value for paired 0/1 values."""
    up, down = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    changed = up + down
    if changed < _EXACT_MCNEMAR:
        return "mcnemar_exact", min(1.0, 2 * sum(math.comb(changed, k) for k in range(min(up, down) + 1)) / 2**changed)
    return "mcnemar_chi2", math.erfc(max(abs(up - down) - 1, 0) / math.sqrt(2 * changed))


def wilcoxon(changes: Sequence[float]) -> tuple[str, float]:
    """The method and two-sided p-value of the signed-rank test. Unchanged pairs are left out."""
    changes = [change for change in _rounded(changes) if change]
    n = len(changes)
    tied = Counter(map(abs, changes))
    doubled_rank, below = {}, 0  # doubled, so that the mean rank of a tie is whole
    for size in sorted(tied):
        doubled_rank[size] = 2 * below + tied[size] + 1
        below += tied[size]
    positive = sum(doubled_rank[change] for change in changes if change > 0)
    smaller = min(positive, n * (n + 1) - positive)
    if n > _EXACT_WILCOXON:
        spread = n * (n + 1) * (2 * n + 1) / 24 - sum(count**3 - count for count in tied.values()) / 48
        return "wilcoxon_asymptotic", math.erfc((n * (n + 1) / 4 - smaller / 2) / math.sqrt(2 * spread))
    ways = [1] + [0] * smaller  # how many choices of signs give each rank sum
    for change in changes:
        rank = doubled_rank[abs(change)]
        for total in range(smaller, rank - 1, -1):
            ways[total] += ways[total - rank]
    return "wilcoxon_exact", min(1.0, 2 * sum(ways) / 2**n)


def share_change_interval(changes: Sequence[float], level: float) -> tuple[float, float]:
    """Bonett and Price's interval for the change of a share in paired rows: Wald's, with one more pair each way."""
    padded = [*changes, 1, -1]
    centre, change = fmean(padded), fmean(changes)
    spread = _NORMAL.inv_cdf((1 + level) / 2) * math.sqrt(pvariance(padded) / len(padded))
    return max(-1.0, min(change, centre - spread)), min(1.0, max(change, centre + spread))


def mean_change_interval(changes: Sequence[float], scale: float, level: float) -> tuple[float, float]:
    """Student's interval for the mean change, widened in the two cases where it covers too little.

    Where changes repeat, as when most rows stay the same, a few rows understate their spread. So one more pair goes
    each way: as far as the largest change or, where few rows changed, a share of the `scale` of the scores. Where
    changes are skewed, the side of the long tail moves out by Johnson's correction.
    """
    change = fmean(changes)
    values = _rounded(changes)
    if len(set(values)) < len(values):
        step = max(*map(abs, values), scale / (1 + sum(map(bool, values))))
        values += [step, -step]
    n, centre = len(values), fmean(values)
    norm = math.hypot(*(value - centre for value in values))
    if not norm:
        return change, change
    skewness = math.fsum(((value - centre) / norm) ** 3 for value in values) * n * math.sqrt(n - 1) / (n - 2)
    t = _t_quantile((1 + level) / 2, n - 1)
    tail = skewness * (2 * t * t + 1) / (6 * math.sqrt(n))
    error = norm / math.sqrt(n * (n - 1))
    return min(change, centre - (t - min(tail, 0)) * error), max(change, centre + (t + max(tail, 0)) * error)


def _rounded(changes: Sequence[float]) -> list[float]:
    """So that 0.3 - 0.2 and 0.2 - 0.1 tie."""
    return [float(f"{change:.12g}") for change in changes]


def effect_size(changes: Sequence[float]) -> float:
    """Cohen's d_z, or NaN where every pair changed alike."""
    if min(changes) == max(changes):
        return math.nan
    mean = fmean(changes)
    return mean * math.sqrt(len(changes) - 1) / math.hypot(*(change - mean for change in changes))
