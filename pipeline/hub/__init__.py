"""Models and datasets on the Hugging Face Hub, or in a folder."""
