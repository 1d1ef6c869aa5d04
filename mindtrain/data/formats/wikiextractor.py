"""WikiExtractor's files, such as AA/wiki_00. All its three forms give the same documents."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document, json_records
from mindtrain.data.formats.decoding import ARCHIVE_ERRORS, open_text, read_lines
from mindtrain.data.formats.document import BadRecord, Document, Item, RecordError
from mindtrain.errors import DataError

FILE_NAME = re.compile(r"wiki_\d\d(\.\w+)?", re.IGNORECASE)
_START = re.compile(r'<doc id=|\{\s*"id":\s*"?\d+"?,\s*"(revid|url)":')
# The tags only look like XML: there is no root, and a title may hold a bare quote.
_OPENING_TAG = re.compile(r'<doc (?:.*?\btitle="(.*)"|.*)>\s*')


def is_its_output(path: Path) -> bool:
    """Knows a file that was renamed, or joined from several, by its start."""
    with suppress(DataError, OSError, *ARCHIVE_ERRORS):
        return bool(_START.match(_head(path, None)))
    return False


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    head = _head(path, config.encoding)
    if head.startswith("<doc"):
        items: Iterator[Item] = _read_tagged(path, config.encoding)
    elif head.startswith(("{", "[")):
        items = json_records.read_documents(path, config)
    else:
        items = _read_untagged(path, config.encoding)
    for item in items:
        if isinstance(item, Document):
            item = item._replace(chunks=[_unescape("".join(item.chunks))])
        yield item


def _head(path: Path, encoding: str | None) -> str:
    with open_text(path, encoding) as stream:
        return stream.read(4096).lstrip()


def _unescape(text: str) -> str:
    """It escapes only these. html.unescape would also change `&copy=1` in an address."""
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")


def _read_tagged(path: Path, encoding: str | None) -> Iterator[Document | BadRecord]:
    start, title, size = 0, "", 0  # `start` is 0 between articles.
    lines: list[str] = []
    problem: BadRecord | None = None
    for number, line in enumerate(read_lines(path, encoding), 1):
        if isinstance(line, RecordError):
            if not start or line.reason == "miscoded":
                yield line.at(number)
            problem = problem or line.at(number)
        elif tag := _OPENING_TAG.fullmatch(line):
            if start:
                yield _unclosed(start)
            start, title, size, lines, problem = number, tag[1] or "", 0, [], None
        elif not start:
            if line.strip():
                yield BadRecord(number, "broken", "this line is outside <doc>. Remove it.")
        elif line.strip() == "</doc>":
            yield problem or Document(start, [_without_title(lines, title)])
            start = 0
        elif (size := size + len(line)) > document.MAX_RECORD_CHARS:
            problem = problem or document.too_long().at(start)
        else:
            lines.append(line)
    if start:
        yield _unclosed(start)


def _read_untagged(path: Path, encoding: str | None) -> Iterator[Document | BadRecord]:
    """In the --text form only empty lines part the articles."""
    numbered = enumerate(read_lines(path, encoding), 1)
    for is_gap, article in itertools.groupby(numbered, lambda pair: pair[1] in ("\n", "")):
        if is_gap:
            continue
        lines: list[str] = []
        size = 0
        for number, line in article:
            if isinstance(line, RecordError):
                yield line.at(number)
                break
            if (size := size + len(line)) > document.MAX_RECORD_CHARS:
                yield document.too_long().at(number - len(lines))
                break
            lines.append(line)
        else:
            yield Document(number + 1 - len(lines), ["".join(lines).rstrip("\n")])


def _without_title(lines: list[str], title: str) -> str:
    """A redirect is only its title, which would otherwise be learned as a document."""
    has_title = lines and _unescape(lines[0].strip()) == _unescape(title.strip())
    return "".join(lines[1:] if has_title else lines).strip("\n")


def _unclosed(line: int) -> BadRecord:
    return BadRecord(line, "broken", "this <doc> has no </doc>. If it is cut off, extract again.")
