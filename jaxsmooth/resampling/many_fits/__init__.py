"""One formula fitted to many responses, or to many groups of rows, in batches."""
