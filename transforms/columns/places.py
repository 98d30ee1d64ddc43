"""The columns that say where each row of a batch came from."""

import pyarrow as pa

# Rows count from 0 in each file, without the header and empty rows. A rejected row keeps its number.
FILE, FILE_NUMBER, ROW = "liftline.file", "liftline.file_number", "liftline.row"


def place(batch: pa.RecordBatch, index: int) -> str:
    if ROW not in batch.schema.names:
        return "a row"
    return spelled(batch[FILE][index].as_py(), batch[ROW][index].as_py())


def spelled(file: str, row: int) -> str:
    return f"data row {row + 1:,} of {file}"
