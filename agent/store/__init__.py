"""The state database: results, the ledger of files, and the outbox."""
