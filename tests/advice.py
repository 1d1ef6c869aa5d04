"""What mindtrain tells a user to type must be something that it takes."""

import re
import shlex

from mindtrain.cli.main import COMMANDS
from mindtrain.config.names import normalise

FLAG = re.compile(r"(?<![\w-])--[a-z][\w.-]*\w")
# These belong to other programs, or to no one command.
FOREIGN = {
    *("--help", "--help-all", "--version", "--print-completion", "--nproc_per_node", "--module"),
    *("--nnodes", "--master_port", "--master_addr", "--node_rank", "--num_gpus", "--gpus"),
    *(
        "--gpus-per-task",
        "--upgrade",
        "--index-url",
        "--force-reinstall",
        "--max-restarts",
        "--signals-to-handle",
    ),
}


def takes(name, flag):
    key = re.sub(r"(\.init_args)\..*", r"\1", normalise(flag))
    return flag in FOREIGN or key in COMMANDS[name].parser().keys


def unusable_flags(words, said):
    """A flag may also be for another command that its line names, or one that the user typed."""
    if not words or words[0] not in COMMANDS:
        return []
    typed = {normalise(word.partition("=")[0]) for word in words}
    found = []
    for line in said.splitlines():
        named = COMMANDS.keys() & re.findall(r"(?:mindtrain |`)(\w+)", line)
        found += [
            f"`{words[0]}` advises {flag}: {line}"
            for flag in FLAG.findall(line)
            if normalise(flag) not in typed and not any(takes(n, flag) for n in {words[0], *named})
        ]
    return found


def last_command(said):
    """Returns the words of the last command that was printed, without `mindtrain`."""
    return shlex.split(re.findall(rf"mindtrain ((?:{'|'.join(COMMANDS)}) .*)", said)[-1])
