"""What every other part builds on: errors, formats, layouts, what a back end is given, and guards of the process."""
