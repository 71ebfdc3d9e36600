"""Check that a refactoring leaves every ranker's lists identical, on a fixed simulated log.

    python -m benchmarks.golden_lists record    # before the change
    python -m benchmarks.golden_lists check     # after it

The recording is not committed, because lists are reproducible only on one CPU type and set of library versions.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.support.feed import DAY1, Feed

Lists = dict[str, list[str]]

VARIANTS = {
    **{name: [f"ranker={name}"] for name in ("lightgbm", "neural", "fm", "hybrid", "popularity", "tag_rule")},
    "two_tower": ["coarse=two_tower"],
}


def compute_lists(source_feed: Feed, variant: str) -> Lists:
    feed = source_feed.copy(source_feed.directory.with_name(variant))
    if feed.run(DAY1, *VARIANTS[variant]) != "published":
        feed.cli("promote", feed.json("report")["version"], "--reason", "golden lists")
    if note := feed.json("report")["model"]["note"]:
        sys.exit(f"{variant} did not produce the lists. {note}")
    return feed.lists()


def count_changed_users(expected: Lists, actual: Lists) -> int:
    return sum(expected.get(user_id) != actual.get(user_id) for user_id in expected.keys() | actual.keys())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--directory", type=Path, default=Path("build/golden_lists"))
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    total_changed_count = 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        source_feed = Feed.create(Path(temporary_directory) / "source")
        for variant in arguments.variants:
            lists, path = compute_lists(source_feed, variant), arguments.directory / f"{variant}.json"
            if arguments.action == "record":
                path.write_text(json.dumps(lists))
                print(f"{variant}: recorded {len(lists):,} lists", flush=True)
            else:
                changed_count = count_changed_users(json.loads(path.read_text()), lists)
                total_changed_count += changed_count
                print(f"{variant}: {changed_count:,} of {len(lists):,} lists changed", flush=True)
    sys.exit(1 if total_changed_count else 0)


if __name__ == "__main__":
    main()
