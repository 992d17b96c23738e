"""`disagg resize`."""

from disagg.cli.output import console, print_json
from disagg.config.schema import Config
from disagg.errors import ConfigError
from disagg.launch.resizing import find_launcher, request_resize


def run_resize(config: Config, prefill: int | None, decode: int | None, as_json: bool) -> None:
    if prefill is None and decode is None:
        raise ConfigError("Give --prefill, --decode or both.")
    launcher = find_launcher(config)
    progress = console(progress=True)
    progress.print("Starting any new workers, and then draining any old ones.")
    with progress.status(""):
        sizes = request_resize(config, launcher, prefill=prefill, decode=decode)
    if as_json:
        print_json(sizes)
    else:
        print(f"The pools have {sizes['prefill']} prefill and {sizes['decode']} decode workers.")
