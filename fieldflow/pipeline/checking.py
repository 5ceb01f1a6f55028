"""What `fieldflow check` does."""

from pathlib import Path
from tempfile import TemporaryDirectory

from fieldflow.core.progress import progress_bar
from fieldflow.core.runtime import resolve_device
from fieldflow.pipeline.axes import described
from fieldflow.pipeline.config import Config
from fieldflow.pipeline.points import points_of
from fieldflow.pipeline.scan import Entry
from fieldflow.pipeline.scan_tables import print_failures
from fieldflow.pipeline.tables import print_understood
from fieldflow.pipeline.terminal import plain_console


def check(config: Config) -> bool:
    """Print what the config describes, and return whether a run would accept every point."""
    if config.scans_only_numbers:
        print_understood(config)
        return True
    resolve_device(config.device)
    config.input_files()
    console, refused, first = plain_console(), [], None
    with TemporaryDirectory() as folder:
        points = list(points_of(config, Path(folder)))
        with progress_bar("points", True) as update:
            for point in points:
                update(point.number / len(points), f"point {point.name}")
                try:
                    (own := point._replace(neighbour=None).config(config, begun=False)).prepare()
                    first = first or (point, own)
                except Exception as error:  # as in a run, the other points go on
                    refused.append(Entry(point, reason=point.reason_for(error)))
        if first:
            console.print(f"Point {first[0].name}: {described(first[0].values)}")
            print_understood(first[1])
    print_failures(refused, "Why it would be refused")
    console.print(f"{len(points) - len(refused)} of {len(points)} points would run.")
    return not refused
