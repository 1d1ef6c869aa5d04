"""Runs commands for the web page in one process, which has to import torch only once.

Each line of standard input is a command's words, as JSON. Each is answered by a line with what
`--json` prints, or null after an error. When the page's process ends, this one ends with it.
"""

import io
import json
import os
import queue
import sys
import threading
from contextlib import redirect_stdout

from mindtrain.cli.main import main


def serve_commands() -> None:
    commands: queue.SimpleQueue[list[str]] = queue.SimpleQueue()

    def listen() -> None:
        with os.fdopen(sys.stdin.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                commands.put(json.loads(line))
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        with redirect_stdout(io.StringIO()) as output:
            status = main([*commands.get(), "--json"])
        print("null" if status else output.getvalue().splitlines()[-1], flush=True)


if __name__ == "__main__":
    serve_commands()
