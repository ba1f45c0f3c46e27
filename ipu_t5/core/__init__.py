"""What every other package uses: batches, errors, checks, logging, seeds, atomic files and version differences."""
