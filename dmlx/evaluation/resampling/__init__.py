"""The bootstrap. A resample is a count for each row, regenerated where it is needed and never stored."""
