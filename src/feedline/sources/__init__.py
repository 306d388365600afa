"""Where a pipeline's rows come from: files, Python objects and extensions.

`fl.read` starts in `read.py`, which asks `discovery/` for the files and then opens one of:

- `streamed/`: files whose rows are found by reading them, such as JSON and CSV.
- `tables/`: files that state their numbers of rows, such as Parquet.
- `media_files/`: a tree of images or sounds, or a file that describes them.
- `tokens/`: files of token ids.
- `index/`: files whose rows have been counted by `read(index=)`.
- `extensions/`: the formats and sources of `feedline.ext`, and so Delta Lake, Lance and MDS.

`fl.source` starts in `objects/dispatch.py`. The other modules here hold what several kinds share.
"""
