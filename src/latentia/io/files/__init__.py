"""Reading and writing files.

`reading` detects a file's format. Delimited text and worksheets pass through `layout` and `header` into a `text_table`,
which infers the column types that the file does not declare. Parquet becomes a `database_table`. `writing` appends
results to either.
"""
