"""The indexer's scores, and its loss."""
