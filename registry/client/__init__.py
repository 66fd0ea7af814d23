"""What applications call: the sync and async clients, streams and batches."""
