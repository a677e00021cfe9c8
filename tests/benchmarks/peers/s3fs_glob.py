"""List SOURCE with an s3fs glob and write the URIs to OUT as Parquet."""

import sys

import pyarrow as pa
import pyarrow.parquet as pq
import s3fs


def main() -> None:
    source, out = sys.argv[1:]
    keys = s3fs.S3FileSystem().glob(f"{source}**/*.tif")
    pq.write_table(pa.table({"uri": [f"s3://{key}" for key in keys]}), out)


if __name__ == "__main__":
    main()
