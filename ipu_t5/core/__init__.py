"""What every other package uses: batches, errors, checks, logging, seeds, atomic files and version differences."""

__version__ = "0.1.0"
