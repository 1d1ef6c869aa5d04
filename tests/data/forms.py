"""The same documents, in every format and as people really save them."""

import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq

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
