"""The writers of the export formats, which `export.py` lists."""
