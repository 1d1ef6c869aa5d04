"""The web page. `app.py` has its routes."""
