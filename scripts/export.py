"""Writes a GGUF: python scripts/export.py model.model_name_or_path=RUN/model"""

from megaplug.app.cli import main

if __name__ == "__main__":
    main("export")
