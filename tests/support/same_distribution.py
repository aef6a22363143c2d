"""Compares two samples of starts, feature by feature."""

from collections import Counter

from scipy.stats import chi2_contingency


def assert_same_distribution(ours, theirs):
    """Each sample is a list of dicts of hashable features. Rare values are counted together."""
    for name in theirs[0]:
        counts = [Counter(start[name] for start in sample) for sample in (ours, theirs)]
        common = [value for value, count in (counts[0] + counts[1]).items() if count >= 10]
        table = [[own[value] for value in common] for own in counts]
        rest = [own.total() - sum(line) for own, line in zip(counts, table, strict=True)]
        if any(rest):
            table = [[*line, other] for line, other in zip(table, rest, strict=True)]
        assert chi2_contingency(table).pvalue > 1e-4, (name, counts)
