"""One file per API: request to bytes, bytes to a reply. No I/O and no clock."""
