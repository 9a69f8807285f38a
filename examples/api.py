"""A sweep from Python. Usage: api.py URL"""

import sys

import infermeter

result = infermeter.run(sys.argv[1], concurrency="1,4", requests=8, output_tokens=16)
for point in result.points:
    print(f"{point.load}: {point.figure('output_tps'):.0f} tokens/s ({result.kind}, valid: {point.valid})")
