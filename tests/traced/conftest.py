"""These need the extra `torch`. Without it nothing is collected, which fails CI's run of them."""

from npuc.importers.traced.extra import versions

collect_ignore_glob = [] if versions() else ["test_*.py"]
