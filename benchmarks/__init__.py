"""Speed, as ratios to a peer that is measured in turns within the same run."""
