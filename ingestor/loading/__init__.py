"""From descriptor files to engines: the formats, finding and reading the files, and linking them."""
