"""Speed and memory beside peers. Run from the checkout: python -m benchmarks.NAME"""
