"""The record of calls: the ledger, its reports, and traces."""
