"""The command line, with a fault on one rank in step 3: FAULT=raise, or FAULT=kill."""

import os
import signal
import sys

from mindtrain.cli.main import main
from mindtrain.training import run

schedule = run.learning_rate


def faulty_schedule(config, step, total):
    first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if step == 3 and first_attempt and os.environ["RANK"] == "1":
        if os.environ["FAULT"] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ZeroDivisionError("planted in step 3")
    if step == 3 and os.environ.get("STUCK"):  # as inside a collective that will never return
        signal.pause()
    return schedule(config, step, total)


if __name__ == "__main__":
    run.learning_rate = faulty_schedule
    sys.exit(main())
