"""The same documents, in every format and as people really save them."""

import bz2
import csv
import gzip
import html
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from mindtrain.data.chat.conversations import RecordReader
from mindtrain.data.formats.decoding import zstd

TEXTS = [
    "Plain words, with a comma; and a semicolon.",
    '他说："这是我们的中文。"\n第二行\t有制表符',
    " text",
    '{"text": [1]} | 007',
]


def records(key="text", **extra):
    return [{**extra, key: text} for text in TEXTS]


def jsonl(rows=None, end="\n", ascii=False):
    return "".join(json.dumps(row, ensure_ascii=ascii) + end for row in rows or records())


def table(header=("id", "text"), **dialect):
    out = io.StringIO()
    rows = (
        [text if "text" in name.lower() or name == "评论" else n for name in header]
        for n, text in enumerate(TEXTS)
    )
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return out.getvalue()


def parquet(rows, **options):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out, **options)
    return out.getvalue()


def arrow(rows, writer=pa.ipc.new_stream, schema=None):
    out, rows = io.BytesIO(), pa.Table.from_pylist(rows, schema)
    with writer(out, rows.schema) as file:
        file.write_table(rows, max_chunksize=3)
    return out.getvalue()


def saved_dataset(rows, folder=""):
    """The files of `save_to_disk`, with one row in the first of two shards."""
    shards = {f"data-0000{n}-of-00002.arrow": arrow(p) for n, p in enumerate((rows[:1], rows[1:]))}
    state = {"_data_files": [{"filename": name} for name in shards], "_split": None}
    files = shards | {"state.json": json.dumps(state).encode(), "dataset_info.json": b"{}"}
    return {folder + name: content for name, content in files.items()}


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def articles(texts=TEXTS):
    """WikiExtractor's default form."""
    return "".join(
        f'<doc id="{n}" url="?curid={n}" title="A "{n}" & B">\nA "{n}" & B\n\n'
        f"{html.escape(text, quote=False)}\n\n</doc>\n"
        for n, text in enumerate(texts)
    )


ARRAY = json.dumps(records(), ensure_ascii=False, indent=2)
HALF = len(jsonl(ascii=True)) // 2
FORMS = {
    "clean.jsonl": jsonl(),
    "bom.jsonl": jsonl().encode("utf-8-sig"),
    "utf16.jsonl": jsonl(end="\r\n").encode("utf-16"),
    "blank lines.jsonl": "\n" + jsonl(end="\r\n \r\n"),
    "no final newline.jsonl": jsonl().rstrip(),
    "extra keys.jsonl": jsonl(records(meta={"a": [1]}, title="A title")),
    "a list first.jsonl": jsonl(records(data=[{"text": "no"}])),
    "我的 语料.JSONL": jsonl(records("Text")),
    "content.jsonl": jsonl(records("content", url="a.b")),
    "only words.jsonl": jsonl(records("passage", id="17")),
    "array in.jsonl": ARRAY,
    "lines in.json": jsonl(),
    "array.json": ARRAY,
    "one line.json": json.dumps(records()),
    "windows.json": ARRAY.replace("\n", "\r\n").encode("utf-16"),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"data": records()}, indent=1),
    "described.json": json.dumps({"Data": records(), "version": "v1", "notes": ["a"] * 3000}),
    "no mark.jsonl": jsonl().encode("utf-16-be"),
    "utf32.jsonl": jsonl().encode("utf-32-le"),
    "spread.json": "\n".join(json.dumps(row, indent=2) for row in records()),
    "comma.csv": table(),
    "excel.CSV": table(lineterminator="\r\n").encode("utf-8-sig"),
    "semicolon.csv": table(delimiter=";"),
    "sep line.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "My corpus, 2026\n\n" + table(("TEXT ", "n")) + ",\n\n",
    "title is text.csv": "Text\n" + table(),
    "one column.csv": table(("text",)),
    "unusual name.csv": table(("label", "评论")),
    "tabs.tsv": table(delimiter="\t"),
    "unicode text.tsv": table(delimiter="\t").encode("utf-16"),
    "rows.parquet": parquet(records(n=1), row_group_size=3),
    "content.PARQUET": parquet(records("Content", url="a"), compression="zstd"),
    "a.jsonl.gz": gzip.compress(jsonl().encode()),
    "a.jsonl.xz": lzma.compress(jsonl().encode()),
    "a.jsonl.bz2": bz2.compress(jsonl().encode()),
    "two streams.csv.BZ2": bz2.compress(table().encode()[:9], 1)
    + bz2.compress(table().encode()[9:]),
    "stream.arrow": arrow(records(n=1)),
    "file.arrow": arrow(records("Content", url="a"), pa.ipc.new_file),
    "wiki_00": articles(),
    "wiki_01": jsonl(records(id="1", revid="2", url="a", title="A title"), ascii=True),
    "wiki_02.bz2": bz2.compress(articles().encode()),
    "wiki_03": articles().replace("\n", "\r\n").encode("utf-16"),
    "wiki_04": "".join(f"{text}\n\n\n" for text in TEXTS),
    "joined wiki": articles(),
    "joined json wiki.gz": gzip.compress(jsonl(records(id="1", url="a", title="A title")).encode()),
    "lenient.json": json.dumps(records(score=float("nan"))).replace("\\t", "\t")[:-1] + ",]",
    "unpacked already.jsonl.gz": jsonl(),
    "a.csv.GZ": gzip.compress(table().encode("utf-16")),
    "a.json.zst": zstd.compress(ARRAY.encode()),
    "two frames.jsonl.zst": b"".join(
        zstd.compress(part.encode())
        for part in (jsonl(ascii=True)[:HALF], jsonl(ascii=True)[HALF:])
    ),
}
FORMS = {name: data.encode() if isinstance(data, str) else data for name, data in FORMS.items()}


def read_conversation(fields):
    return RecordReader(fields).conversation()


def read_pair(fields):
    return RecordReader(fields).pair()
