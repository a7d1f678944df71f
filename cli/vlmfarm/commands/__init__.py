"""One module for each group of commands. Each imports what is slow inside its commands, to keep --help quick."""
