"""The state database: results, the index of files, and the outbox."""
