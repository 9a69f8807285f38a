# Runs with no GPU. For a real engine, name its preset and add `model:`.
engines: [simulated]
space:
  serving_capacity: [4, 16]
  memory_fraction: [0.4, 0.9]  # the simulated model does not fit into 0.4
run:
  concurrency: 16
  requests: 32
cohorts:
  chat: {input_tokens: 128, output_tokens: 32}
  summary: {input_tokens: 1024, output_tokens: 16}
objectives: {latency: tpot.p50, throughput: output_tps}
slo: [ttft.p95<2s]
