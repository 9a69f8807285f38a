"""Reading /metrics pages and NVML again and again, for a load test and for `observe --scrape` alike."""
