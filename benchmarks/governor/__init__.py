"""An unmodified PythonCall training loop, with each way of bounding its memory."""
