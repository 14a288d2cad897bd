"""A running clock on standard error for a fit that takes long. A fit is one call to XLA."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from jaxsmooth.core.model.working_model import WorkingModel

MIN_ENTRIES = 10**6  # of the design; a smaller fit is short, and a thread would slow it
DELAY_SECONDS, REFRESH_SECONDS = 10.0, 1.0


@contextmanager
def show_progress(model: WorkingModel) -> Iterator[None]:
    """Show the model's size and the elapsed time, once `DELAY_SECONDS` have passed."""
    design = model.design
    column_count = sum(design.sizes) + (0 if design.groups is None else design.groups.size)
    if design.n * sum(design.sizes) < MIN_ENTRIES:
        yield
        return
    is_finished = Event()
    description = f"Fitting {column_count:,} columns"
    thread = Thread(target=_run_clock, args=(description, is_finished), daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()


def _run_clock(description: str, is_finished: Event) -> None:
    if is_finished.wait(DELAY_SECONDS):
        return
    from tqdm import tqdm

    with tqdm(
        desc=description, initial=DELAY_SECONDS, bar_format="{desc}: {n:.0f} s", leave=False
    ) as bar:
        while not is_finished.wait(REFRESH_SECONDS):
            bar.update(REFRESH_SECONDS)
