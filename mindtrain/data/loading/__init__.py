"""From stored tokens to the rows and batches of each step."""
