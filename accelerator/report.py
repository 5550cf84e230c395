"""The Markdown report, which is printed and written line by line, so that a run that is cut off leaves a part."""

import concurrent.futures
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
Task = Callable[[], object]


def in_threads(tasks: dict[str, Task]) -> Iterator[tuple[str, Task]]:
    """Starts tasks that mostly compile side by side. Gives each name, and a function that waits for its result."""
    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        yield from [(name, pool.submit(task).result) for name, task in tasks.items()]
    finally:
        pool.shutdown(cancel_futures=True)


class Report:
    def __init__(self, path: Path):
        self.path, self.failures = path, {}
        path.write_text("")

    def write(self, text: str) -> None:
        print(text, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def table(self, title: str, columns: list[str], rows: Iterable[tuple[str, Task]]) -> None:
        """A row for each name. Its task returns the other cells, or None if it has passed, or raises if it fails."""
        self.write(f"\n## {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        for name, task in rows:
            try:
                cells = task() or ["passed"]
            except Exception as error:
                self.failures[f"{title}: {name}"] = error
                cells = ["**FAILED**"] + [""] * (len(columns) - 2)
            self.write(f"| {' | '.join([name, *cells])} |")

    def conclude(self, seconds: float) -> None:
        verdict = f"**{len(self.failures)} FAILED.**" if self.failures else "Nothing failed."
        self.write(f"\n## Verdict\n\n{verdict} The run took {seconds:.0f} s.")
        for name, error in self.failures.items():
            cause = "".join(traceback.format_exception(error, limit=-3, chain=False)).replace(f"{ROOT}{os.sep}", "")
            self.write(f"\n### {name}\n\n```text\n{cause}```")
