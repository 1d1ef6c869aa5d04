"""Commands that live only as long as a page is open: plan, prepare, report and serve."""

import asyncio
import json
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindtrain.errors import MindtrainError
from mindtrain.ui.jobs import ENVIRONMENT, PYTHON, error_in, tail


class Helper:
    """A process of `cli/helper.py`. The page's own then holds neither torch nor a card's memory."""

    def __init__(self, **variables: str) -> None:
        self._environment = os.environ | ENVIRONMENT | variables
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name)

    @property
    def said(self) -> str:
        """What the latest command has told the user so far."""
        return tail(self.folder / "log")

    async def run(self, *words: str) -> dict[str, Any]:
        """Returns what the command prints with --json. Cancelling this ends the command."""
        async with self._turn:
            with (self.folder / "log").open("ab") as log:
                log.truncate(0)
                if not self._process or self._process.returncode is not None:
                    self._process = await asyncio.create_subprocess_exec(
                        *(*PYTHON, "mindtrain.cli.helper"),
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        stderr=log,
                        env=self._environment,
                        limit=2**26,
                        start_new_session=True,
                    )
            process = self._process
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps(words).encode() + b"\n")
            try:
                # A library may print there too.
                while (line := await process.stdout.readline()) and not line.startswith(
                    (b'{"', b"null")
                ):
                    pass
            except asyncio.CancelledError:
                self.stop()
                raise
            if not line:
                self.stop()
            if (result := json.loads(line or "null")) is None:
                raise MindtrainError(
                    error_in(self.said) or "The command was ended, perhaps for lack of memory."
                )
            return result

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
