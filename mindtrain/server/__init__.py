"""The OpenAI API over the engine. `app.py` has the routes, and `running.py` starts them."""
