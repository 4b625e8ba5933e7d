"""Fine-tunes a model: python scripts/train.py +experiment=gateskip"""

from megaplug.app.cli import main

if __name__ == "__main__":
    main("train")
