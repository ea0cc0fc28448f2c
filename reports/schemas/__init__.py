"""The records that commands save, beside `reports.result`."""
